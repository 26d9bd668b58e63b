"""Attention over a trie, in blocks of nodes that each see only the paths that lead to them."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trierl.core.trie import Indices, Trie
from trierl.model.attention import Layer, Layout

BLOCK_NODES = 64  # the least; deep blocks are larger


class KVCache:
    """Keys and values of every node run so far, stored once however many samples share it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.layers: list[tuple[Tensor, ...]] = []  # keys and values, each [capacity, heads, D]

    def write(self, layer: int, *states: Tensor) -> tuple[Tensor, ...]:
        """Store a layer's new keys and values after the `length` old ones."""
        if layer == len(self.layers):
            self.layers.append(tuple(x.new_empty(self.capacity, *x.shape[1:]) for x in states))
        for stored, new in zip(self.layers[layer], states, strict=True):
            stored[self.length : self.length + len(new)] = new
        return self.layers[layer]

    def reserve(self, more: int) -> None:
        """Make room for `more` nodes. It at least doubles, so a node is seldom copied."""
        if self.length + more > self.capacity:
            self.capacity = max(self.length + more, 2 * self.capacity)
            for layer, states in enumerate(self.layers):
                self.layers[layer] = tuple(
                    F.pad(x, (0, 0, 0, 0, 0, self.capacity - len(x))) for x in states
                )


class TrieLayout(Layout):
    """Blocks of Q queries by K keys. The blocks of one shape are a stack, and attend in one call.

    For each stack, `queries` has [3, blocks, Q] and `keys` has [4, blocks, K]: where the node's
    states lie, its number in the trie, its position, and for a key the end of its subtree.
    """

    def __init__(
        self, queries: Sequence[Tensor], keys: Sequence[Tensor], cache: KVCache | None = None
    ) -> None:
        super().__init__(queries[0].device)
        self.queries, self.keys, self.cache = queries, keys, cache
        self._query_rows = torch.cat([stack[0].flatten() for stack in queries])
        self._key_rows = torch.cat([stack[0].flatten() for stack in keys])
        # Where each node's output is found among those of the stacks. Spare places sort last.
        self._output_rows = self._query_rows.argsort(stable=True) if len(queries) > 1 else None
        self._masks: dict[tuple[int | None, int], list[Tensor]] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        nodes, heads = query.shape[:2]
        if self.cache is not None:
            key, value = self.cache.write(layer.number, key, value)
        # Unlike states[rows], index_select has a backward pass that is deterministic on CPU.
        if len(self._query_rows) != nodes or self._output_rows is not None:
            query = query.index_select(0, self._query_rows)
        if len(self._key_rows) != nodes or self.cache is not None or self._output_rows is not None:
            key, value = key.index_select(0, self._key_rows), value.index_select(0, self._key_rows)
        stacks = zip(
            _stacked(query, self.queries),
            _stacked(key, self.keys),
            _stacked(value, self.keys),
            self._additive_masks(layer.window, heads // key.shape[1], value.dtype),
            strict=True,
        )
        outputs = [_attend_stack(layer, *stack) for stack in stacks]
        if self._output_rows is not None:
            return torch.cat(outputs).index_select(0, self._output_rows[:nodes])
        return outputs[0] if len(outputs[0]) == nodes else outputs[0][:nodes]

    def _additive_masks(self, window: int | None, repeats: int, dtype: torch.dtype) -> list[Tensor]:
        """[blocks, 1, repeats * Q, K] for each stack, built once for all the layers alike."""
        if (window, repeats) not in self._masks:
            masks = self._masks[window, repeats] = []
            for queries, keys in zip(self.queries, self.keys, strict=True):
                _, node, position = queries[:, :, :, None]
                _, key_node, key_position, subtree_end = keys[:, :, None, :]
                visible = (key_node <= node) & (node < subtree_end)
                if window is not None:
                    visible &= position < key_position + window
                mask = torch.where(visible, 0.0, -math.inf).to(dtype)
                masks.append(mask.repeat(1, repeats, 1)[:, None])
        return self._masks[window, repeats]


def _stacked(states: Tensor, stacks: Sequence[Tensor]) -> list[Tensor]:
    """[rows, heads, D] to [blocks, heads, Q or K, D] for each stack."""
    parts = states.split([x[0].numel() for x in stacks]) if len(stacks) > 1 else [states]
    pairs = zip(parts, stacks, strict=True)
    return [part.unflatten(0, stack.shape[1:]).transpose(1, 2) for part, stack in pairs]


def _attend_stack(layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    blocks, heads, size, _ = query.shape
    # Query heads that share a key head become extra query rows, so keys are never repeated.
    query = query.reshape(blocks, key.shape[1], -1, query.shape[3])
    if layer.softcap:
        scores = layer.capped(query @ key.mT * layer.scale) + mask
        output = scores.float().softmax(-1).to(value.dtype) @ value
    else:
        output = F.scaled_dot_product_attention(query, key, value, mask, scale=layer.scale)
    return output.reshape(blocks, heads, size, -1).transpose(1, 2).flatten(0, 1)


def cut_blocks(
    trie: Trie,
    new: Indices | None = None,  # the nodes to run, when the others are in a cache
    slots: Indices | None = None,  # then, where each node lies in that cache
    size: int | None = None,  # for one stack of blocks of this size
    key_multiple: int = 1,
) -> tuple[list[Indices], list[Indices]]:
    """The queries and keys of a `TrieLayout`, whose cost grows with the nodes' real depths.

    A block is consecutive nodes, and its keys are they and their ancestors: in depth-first order,
    the path to its first node. A deep block is larger, so that copying that path stays cheap.
    """
    nodes = np.arange(len(trie))
    new, slots = nodes if new is None else new, nodes if slots is None else slots
    if size is None and len(new) <= 3 * BLOCK_NODES:
        size = len(new)
    stacks = defaultdict(list)
    start = 0
    while start < len(new):
        wanted = min(int(trie.positions[new[start]]) // 4, len(new) - start - 1)
        own_size = size or max(BLOCK_NODES, 1 << wanted.bit_length())
        rows = np.arange(start, start + own_size).clip(max=len(new) - 1)  # spares repeat the last
        block = new[rows]
        seen = np.flatnonzero(trie.subtree_end[: block[-1] + 1] > block[0])
        # Where cached nodes lie between the new ones, keep only those with a new one below them.
        seen = seen[block.searchsorted(seen) < block.searchsorted(trie.subtree_end[seen])]
        shape = 0 if size else (own_size, (len(seen) // (2 * BLOCK_NODES)).bit_length())
        stacks[shape].append((rows, seen))
        start += own_size

    queries, keys = [], []
    for blocks in stacks.values():
        rows = np.stack([rows for rows, _ in blocks])
        queries.append(np.stack([rows, new[rows], trie.positions[new[rows]]]))
        width = math.ceil(max(len(seen) for _, seen in blocks) / key_multiple) * key_multiple
        keys.append(np.zeros((4, len(blocks), width), dtype=np.int64))  # no node sees padding
        for number, (_, seen) in enumerate(blocks):
            facts = slots[seen], seen, trie.positions[seen], trie.subtree_end[seen]
            keys[-1][:, number, : len(seen)] = facts
    return queries, keys


def trie_layout(
    trie: Trie, device: torch.device, cache: KVCache | None = None, **cutting: Indices | int
) -> TrieLayout:
    """`cutting` is for `cut_blocks`."""
    multiple = 1 if device.type == "cpu" else 16  # a GPU's kernel would copy other masks
    arrays = cut_blocks(trie, key_multiple=multiple, **cutting)  # type: ignore[arg-type]
    queries, keys = ([torch.as_tensor(x, device=device) for x in part] for part in arrays)
    return TrieLayout(queries, keys, cache)
