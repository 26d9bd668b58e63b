"""Plain attention over a trie, in blocks of nodes that see only the paths that lead to them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trierl.core.trie import Indices, Trie
from trierl.engine.attention import AttentionSpec, TwoWay, masked_attention

BLOCK_NODES = 64  # the least; deep blocks are larger
MIN_PREFILL_BLOCK = 32


class TrieLayout(NamedTuple):
    """Blocks of Q queries by K keys. Blocks of one shape are a stack, and attend in one call."""

    shapes: list[tuple[int, int, int]]  # blocks, Q and K of each stack
    query_rows: Tensor | None  # the stacks' queries, end to end; None if that is their order
    key_rows: Tensor | None
    output_rows: Tensor | None  # where each node's output is among those of the stacks
    masks: dict[AttentionSpec, list[Tensor]]  # [blocks, 1, heads / kv_heads * Q, K] for each stack

    def attend(
        self,
        spec: AttentionSpec,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Any = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        blocks, queries, keys = zip(*self.shapes, strict=True)
        stacks = zip(
            _stacked(query, self.query_rows, blocks, queries),
            _stacked(key, self.key_rows, blocks, keys),
            _stacked(value, self.key_rows, blocks, keys),
            self.masks[_mask_key(spec)],
            strict=True,
        )
        outputs = [_attend_stack(spec, *stack, sinks) for stack in stacks]
        if self.output_rows is not None:
            return torch.cat(outputs).index_select(0, self.output_rows)
        return outputs[0] if len(outputs[0]) == len(query) else outputs[0][: len(query)]


def trie_layout(
    trie: Trie,
    specs: Sequence[AttentionSpec],
    dtype: torch.dtype,
    device: torch.device,
    new: Indices | None = None,  # the nodes that have queries, when the others are in a cache
    two_way: TwoWay | None = None,
) -> TrieLayout:
    count = len(trie if new is None else new)
    # With a cache, a block is about one sequence's new tokens, as it copies their whole history.
    size = None if new is None else max(MIN_PREFILL_BLOCK, count // len(trie.paths))
    multiple = 1 if device.type == "cpu" else 16  # a GPU's kernel would copy other masks
    queries, keys = cut_blocks(trie, new, size, multiple, two_way)
    query_rows, key_rows = (
        np.concatenate([x[0].ravel() for x in part]) for part in (queries, keys)
    )

    def unless_in_order(rows: Indices, count: int) -> Tensor | None:
        is_in_order = np.array_equal(rows, np.arange(count))
        return None if is_in_order else torch.as_tensor(rows, device=device)

    stacks = [
        [torch.as_tensor(x, device=device) for x in pair]
        for pair in zip(queries, keys, strict=True)
    ]

    def masks(spec: AttentionSpec) -> list[Tensor]:
        by_block = (block_mask(q, k, spec.window, two_way, dtype) for q, k in stacks)
        return [mask.repeat(1, spec.heads // spec.kv_heads, 1)[:, None] for mask in by_block]

    return TrieLayout(
        [(*q.shape[1:], k.shape[2]) for q, k in stacks],  # type: ignore[misc]
        unless_in_order(query_rows, count),
        unless_in_order(key_rows, len(trie)),
        # Spare places repeat the last query, and sort after it.
        torch.as_tensor(query_rows.argsort(kind="stable")[:count], device=device)
        if len(stacks) > 1
        else None,
        {spec: masks(spec) for spec in {*map(_mask_key, specs)}},
    )


def _mask_key(spec: AttentionSpec) -> AttentionSpec:
    """Layers that differ only in their scale share a mask."""
    return spec._replace(scale=1.0)


def block_mask(
    queries: Tensor, keys: Tensor, window: int | None, two_way: TwoWay | None, dtype: torch.dtype
) -> Tensor:
    """[blocks, Q, K], to add to the scores of one of `cut_blocks`' stacks."""
    _, node, position, last_of_run = queries[:, :, :, None]
    if two_way is not None and (window or not two_way.only_in_windows):
        node = last_of_run
    key_node, key_position, subtree_end = keys[:, :, None, :]
    visible = (key_node <= node) & (node < subtree_end)
    if window is not None:
        visible &= position < key_position + window
    return torch.where(visible, 0.0, -math.inf).to(dtype)


def _stacked(
    states: Tensor, rows: Tensor | None, blocks: Sequence[int], sizes: Sequence[int]
) -> list[Tensor]:
    """[nodes, heads, D] to [blocks, heads, Q or K, D] for each stack."""
    if rows is not None:
        # Unlike states[rows], index_select has a backward pass that is deterministic on CPU.
        states = states.index_select(0, rows)
    shapes = list(zip(blocks, sizes, strict=True))
    parts = states.split([*map(math.prod, shapes)]) if len(shapes) > 1 else [states]
    return [x.unflatten(0, shape).transpose(1, 2) for x, shape in zip(parts, shapes, strict=True)]


def _attend_stack(
    spec: AttentionSpec,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    sinks: Tensor | None,
) -> Tensor:
    blocks, heads, size, _ = query.shape
    query = query.reshape(blocks, spec.kv_heads, -1, spec.key_size)
    output = masked_attention(spec, query, key, value, mask, sinks)
    return output.reshape(blocks, heads, size, -1).transpose(1, 2).flatten(0, 1)


def cut_blocks(
    trie: Trie,
    new: Indices | None = None,  # the nodes to run, when the others are in a cache
    size: int | None = None,  # for one stack of blocks of this size
    key_multiple: int = 1,
    two_way: TwoWay | None = None,
) -> tuple[list[Indices], list[Indices]]:
    """Cut the nodes into blocks, whose cost grows with the nodes' real depths.

    For each stack, returns [4, blocks, Q] queries (place in `new`, node, position, last node of
    its two-way run) and [3, blocks, K] keys (node, position, end of its subtree).

    A block is consecutive nodes, and its keys are they and their ancestors: in depth-first order,
    the path to its first node. A deep block is larger, so that copying that path stays cheap.
    """
    new = np.arange(len(trie)) if new is None else new
    last = np.arange(len(trie)) if two_way is None else two_way.last
    if size is None and len(new) <= 3 * BLOCK_NODES:
        size = len(new)
    stacks = defaultdict(list)
    start = 0
    while start < len(new):
        wanted = min(int(trie.positions[new[start]]) // 4, len(new) - start - 1)
        own_size = size or max(BLOCK_NODES, 1 << wanted.bit_length())
        rows = np.arange(start, start + own_size).clip(max=len(new) - 1)  # spares repeat the last
        block = last[new[rows]]
        seen = np.flatnonzero(trie.subtree_end[: block[-1] + 1] > block[0])
        # Where cached nodes lie between the new ones, keep only those with a new one below them.
        seen = seen[block.searchsorted(seen) < block.searchsorted(trie.subtree_end[seen])]
        shape = 0 if size else (own_size, (len(seen) // (2 * BLOCK_NODES)).bit_length())
        stacks[shape].append((rows, seen))
        start += own_size

    queries, keys = [], []
    for blocks in stacks.values():
        rows = np.stack([rows for rows, _ in blocks])
        queries.append(np.stack([rows, new[rows], trie.positions[new[rows]], last[new[rows]]]))
        width = math.ceil(max(len(seen) for _, seen in blocks) / key_multiple) * key_multiple
        keys.append(np.zeros((3, len(blocks), width), dtype=np.int64))  # no node sees padding
        for number, (_, seen) in enumerate(blocks):
            facts = seen, trie.positions[seen], trie.subtree_end[seen]
            keys[-1][:, number, : len(seen)] = facts
    return queries, keys
