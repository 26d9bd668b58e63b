"""Plain attention on the paged KV cache. Each layout first stores the new keys and values."""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trierl.core.trie import Indices
from trierl.engine.attention import (
    WIDTH_MULTIPLE,
    AttentionSpec,
    Layout,
    masked_attention,
    softcapped,
)
from trierl.engine.kv_cache import LayerCache

GATHERED_ELEMENTS = 2**26  # of keys, in one copy


class PrefillLayout(NamedTuple):
    """A trie of prompts, of which some nodes may be in the cache already."""

    trie: Layout
    new_slots: Tensor  # of the nodes that run
    slots: Tensor | None  # of every node; None if they all run

    def attend(
        self,
        spec: AttentionSpec,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: LayerCache,
        sinks: Tensor | None = None,
    ) -> Tensor:
        kv_cache.store(self.new_slots, key, value)
        if self.slots is not None:
            key, value = (states.index_select(0, self.slots) for states in kv_cache)
        return self.trie.attend(spec, query, key, value, None, sinks)


class GatherLayout:
    """One new token per sequence. It copies each sequence's keys, and runs on any device."""

    def __init__(self, block_table: Tensor, positions: Tensor) -> None:
        """[sequences, longest] slots, and the [sequences] positions of the new tokens."""
        self._block_table = F.pad(block_table, (0, -block_table.shape[1] % WIDTH_MULTIPLE))
        self._new_slots = block_table.gather(1, positions[:, None])[:, 0]
        every = torch.arange(self._block_table.shape[1], device=positions.device)
        self._distances = positions[:, None] - every
        self._parts: dict[AttentionSpec, list[tuple[slice, Tensor, Tensor]]] = {}

    def _split(self, spec: AttentionSpec, dtype: torch.dtype) -> list[tuple[slice, Tensor, Tensor]]:
        """The sequences of each copy, their rows of the flattened cache, and their mask."""
        count, width = self._block_table.shape
        visible = (self._distances >= 0) & (self._distances < (spec.window or width))
        # Unwritten slots may hold NaN.
        slots = torch.where(visible, self._block_table, self._new_slots[:, None])
        heads = torch.arange(spec.kv_heads, device=slots.device)[:, None]
        rows = slots[:, None] * spec.kv_heads + heads  # [sequences, kv_heads, width]
        masks = torch.where(visible, 0.0, -math.inf).to(dtype)[:, None, None]
        size = max(1, GATHERED_ELEMENTS // (width * spec.kv_heads * spec.key_size))
        parts = (slice(start, start + size) for start in range(0, count, size))
        return [(part, rows[part].flatten(), masks[part]) for part in parts]

    def attend(
        self,
        spec: AttentionSpec,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: LayerCache,
        sinks: Tensor | None = None,
    ) -> Tensor:
        kv_cache.store(self._new_slots, key, value)
        if spec not in self._parts:  # once for all the layers of a kind
            self._parts[spec] = self._split(spec, value.dtype)
        query, outputs = query.reshape(len(query), spec.kv_heads, -1, spec.key_size), []
        for part, rows, mask in self._parts[spec]:
            # On a CPU, index_select is several times as fast as indexing.
            copies = (states.flatten(0, 1).index_select(0, rows) for states in kv_cache)
            keys, values = (x.view(len(mask), spec.kv_heads, -1, x.shape[1]) for x in copies)
            outputs.append(masked_attention(spec, query[part], keys, values, mask, sinks))
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).flatten(1, 2)


class SparseLayout(NamedTuple):
    """One new token per sequence, for fp32 on a CPU, where a copy of the keys would cost the most.

    Scores are a sparse matrix, with a row for each query head and a column for each cached key.
    """

    new_slots: Tensor  # [sequences]
    patterns: dict[tuple[int, int, int | None], tuple[Tensor, Tensor]]  # see `_pattern`

    def attend(
        self,
        spec: AttentionSpec,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: LayerCache,
        sinks: Tensor | None = None,
    ) -> Tensor:
        kv_cache.store(self.new_slots, key, value)
        pattern, rows = self.patterns[spec.heads, spec.kv_heads, spec.window]
        offsets, columns = pattern.crow_indices(), pattern.col_indices()
        keys, values = (states.flatten(0, 1) for states in kv_cache)
        scores = torch.sparse.sampled_addmm(pattern, query.flatten(0, 1), keys.T, alpha=spec.scale)
        scores = softcapped(scores.values(), spec.softcap)
        highest = torch.segment_reduce(scores, "max", offsets=offsets, unsafe=True)
        weights = (scores - highest.index_select(0, rows)).exp_()
        totals = torch.segment_reduce(weights, "sum", offsets=offsets, unsafe=True)
        if sinks is not None:
            totals += (sinks.repeat(len(query)) - highest).exp_()
        sums = F.embedding_bag(
            columns, values, offsets[:-1], mode="sum", per_sample_weights=weights
        )
        return sums.div_(totals[:, None]).view(len(query), spec.heads, -1)


def sparse_layout(
    block_table: Indices, positions: Indices, specs: Sequence[AttentionSpec], slots: int
) -> SparseLayout:
    new_slots = torch.from_numpy(block_table[np.arange(len(positions)), positions])
    kinds = {(spec.heads, spec.kv_heads, spec.window) for spec in specs}
    return SparseLayout(new_slots, {x: _pattern(block_table, positions, slots, *x) for x in kinds})


def _pattern(
    block_table: Indices,
    positions: Indices,
    slots: int,
    heads: int,
    kv_heads: int,
    window: int | None,
) -> tuple[Tensor, Tensor]:
    """A CSR matrix with a zero wherever a query sees a key, and the row of each such entry."""
    distances = positions[:, None] - np.arange(block_table.shape[1])
    visible = (distances >= 0) & (distances < (window or block_table.shape[1]))
    seen, counts = np.sort(np.where(visible, block_table, slots)), visible.sum(1).repeat(heads)
    kv_head = np.arange(heads)[:, None] // (heads // kv_heads)
    columns = (seen[:, None] * kv_heads + kv_head).reshape(len(counts), -1)
    entries = torch.from_numpy(columns[columns < slots * kv_heads])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse")  # that the format is in beta
        pattern = torch.sparse_csr_tensor(
            torch.from_numpy(np.concatenate([[0], counts.cumsum()])),
            entries,
            torch.zeros(len(entries)),
            size=(len(counts), slots * kv_heads),
            check_invariants=False,
        )
    return pattern, torch.from_numpy(np.arange(len(counts)).repeat(counts))
