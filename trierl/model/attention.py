"""Attention over a trie, plugged into a stock transformers model.

The model's own layers run once per node. Only attention needs to know that the nodes form a
tree, and it learns that from the `Layout` passed through the model's keyword arguments.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from trierl.core.trie import Indices, Trie

MIN_BLOCK_NODES = 128


class KVCache:
    """Keys and values of every node run so far, stored once however many samples share it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.layers: list[tuple[Tensor, Tensor]] = []  # each [1, kv heads, capacity, head size]

    def write(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new nodes after the `length` old ones, and return views of them all."""
        if layer == len(self.layers):
            self.layers.append(
                (self._allocate(key, value.dtype), self._allocate(value, value.dtype))
            )
        keys, values = self.layers[layer]
        end = self.length + key.shape[2]
        keys[:, :, self.length : end], values[:, :, self.length : end] = key, value
        return keys[:, :, :end], values[:, :, :end]

    def reserve(self, more: int) -> None:
        """Make room for `more` nodes. It at least doubles, so a node is seldom copied."""
        if self.length + more > self.capacity:
            self.capacity = max(self.length + more, 2 * self.capacity)
            for layer, (keys, values) in enumerate(self.layers):
                self.layers[layer] = self._grown(keys), self._grown(values)

    def _grown(self, states: Tensor) -> Tensor:
        grown = self._allocate(states, states.dtype)
        grown[:, :, : self.length] = states[:, :, : self.length]
        return grown

    def _allocate(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        # A node's heads are adjacent in memory, which makes gathering nodes a plain copy.
        shape = (1, self.capacity, like.shape[1], like.shape[3])
        return like.new_empty(shape, dtype=dtype).transpose(1, 2)


class Layout:
    """Which keys each query sees in one forward pass, in blocks of Q queries by K keys."""

    def __init__(
        self,
        visible: Tensor,  # [blocks, Q, K]
        query_positions: Tensor,  # [blocks, Q]
        key_positions: Tensor,  # [blocks, K]
        block_nodes: tuple[Tensor, Tensor] | None = None,  # the same two shapes; None: one block
        cache: KVCache | None = None,
    ) -> None:
        self.visible = visible
        self.query_positions = query_positions
        self.key_positions = key_positions
        self.block_nodes = block_nodes
        self.cache = cache
        self.layer_windows: list[int | None] = []  # the sliding window of each layer run so far
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def additive_mask(self, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        """[blocks, 1, repeats * Q, K], built once for all the layers that need it."""
        if (window, repeats) not in self._masks:
            visible = self.visible
            if window is not None:
                distance = self.query_positions[:, :, None] - self.key_positions[:, None, :]
                visible = visible & (distance < window)
            mask = torch.where(visible, 0.0, -math.inf).to(dtype)
            self._masks[window, repeats] = mask.repeat(1, repeats, 1)[:, None]
        return self._masks[window, repeats]


def trie_layout(trie: Trie, device: torch.device, cache: KVCache | None = None) -> Layout:
    """Cut the nodes into blocks, so that cost grows with nodes x depth and not nodes squared.

    In depth-first order, all that a block sees outside itself is the path to its first node.
    """
    blocks = max(1, len(trie) // max(MIN_BLOCK_NODES, int(trie.positions.max()) // 2))
    size = math.ceil(len(trie) / blocks)
    starts = np.arange(0, len(trie), size)
    slots = starts[:, None] + np.arange(size)
    queries = slots.clip(max=len(trie) - 1)  # spare slots repeat the last node, and are dropped

    paths = [np.flatnonzero(trie.subtree_end[:start] > start) for start in starts]
    above = np.full((len(starts), max(map(len, paths))), len(trie))
    for row, path in zip(above, paths, strict=True):
        row[: len(path)] = path
    keys = np.concatenate([above, slots], axis=1)
    is_real = keys < len(trie)
    keys = keys.clip(max=len(trie) - 1)

    def on_device(array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=device)

    return Layout(
        on_device(trie.sees(queries, keys) & is_real[:, None, :]),
        on_device(trie.positions[queries]),
        on_device(trie.positions[keys]),
        (on_device(queries), on_device(keys)) if len(starts) > 1 else None,
        cache,
    )


def path_layout(paths: Indices, device: torch.device, cache: KVCache) -> Layout:
    """One block per new node. `paths` is [new nodes, depth] cache slots, after padding of -1."""
    keys = torch.as_tensor(paths, device=device)
    positions = (keys >= 0).cumsum(dim=1) - 1
    queries = torch.arange(len(keys), device=device)[:, None]
    block_nodes = (queries, keys.clamp(min=0))
    return Layout((keys >= 0)[:, None], positions[:, -1:], positions, block_nodes, cache)


def _gather_blocks(states: Tensor, nodes: Tensor) -> Tensor:
    """[1, heads, nodes, D] to [blocks, heads, block size, D]."""
    # Unlike states[nodes], index_select has a backward pass that is deterministic on CPU.
    gathered = states[0].transpose(0, 1).index_select(0, nodes.flatten())
    return gathered.unflatten(0, nodes.shape).transpose(1, 2)


def trie_attention(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, nodes, D]
    key: Tensor,  # [1, kv heads, nodes, D]
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    trie_layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    layout = trie_layout
    _, heads, nodes, head_size = query.shape
    if layout.cache is not None:
        key, value = layout.cache.write(len(layout.layer_windows), key, value)
    layout.layer_windows.append(sliding_window)
    if layout.block_nodes is not None:
        query_nodes, key_nodes = layout.block_nodes
        query = _gather_blocks(query, query_nodes)
        key, value = _gather_blocks(key, key_nodes), _gather_blocks(value, key_nodes)

    # Query heads that share a key head become extra query rows, so keys are never repeated.
    blocks, kv_heads = key.shape[:2]
    query = query.reshape(blocks, kv_heads, -1, head_size)
    mask = layout.additive_mask(sliding_window, heads // kv_heads, value.dtype)
    if softcap is None:
        output = F.scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=scaling)
    else:
        scores = query @ key.transpose(2, 3) * (scaling or head_size**-0.5)
        scores = softcap * torch.tanh(scores / softcap) + mask
        output = scores.float().softmax(-1).to(value.dtype) @ value
    output = output.reshape(blocks, heads, -1, value.shape[3]).transpose(1, 2)
    return output.reshape(1, -1, heads, value.shape[3])[:, :nodes].contiguous(), None


# With no mask function under this name, transformers builds no mask of its own.
AttentionInterface.register("trie", trie_attention)


@contextmanager
def attention_named(model: PreTrainedModel, name: str) -> Iterator[None]:
    before, model.config._attn_implementation = model.config._attn_implementation, name
    try:
        yield
    finally:
        model.config._attn_implementation = before


def run_nodes(
    model: PreTrainedModel, tokens: Indices, positions: Indices, layout: Layout
) -> Tensor:
    """The last hidden state of each node, [nodes, hidden]. Outside this call the model is stock."""
    device = layout.visible.device
    with attention_named(model, "trie"):
        output = model.base_model(
            input_ids=torch.as_tensor(tokens, device=device)[None],
            position_ids=torch.as_tensor(positions, device=device)[None],
            use_cache=False,
            trie_layout=layout,
        )
    if layout.cache is not None:
        layout.cache.length += len(tokens)
    return output.last_hidden_state[0]


def node_logits(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """The output layer alone, in fp32, with the softcap that the model's forward would apply."""
    logits = model.get_output_embeddings()(hidden).float()
    cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    return cap * torch.tanh(logits / cap) if cap else logits
