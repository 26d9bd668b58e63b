"""Decoding attention for bf16 on a CPU, where SDPA is slow on a few queries.

`embedding_bag` sums a sequence's values where they lie. Its keys are gathered, a whole slot at a
time. Sequences of about one length attend together, so little is padding.
"""

import math
import sys
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trierl.core.trie import Indices
from trierl.engine.attention import WIDTH_MULTIPLE, AttentionSpec, shifted_scores
from trierl.engine.kv_cache import LayerCache
from trierl.engine.paged_attention import GATHERED_ELEMENTS

# A further bucket takes operations that cost as much as this many keys.
SPLIT_COST = 1024


class _Bucket(NamedTuple):
    """Sequences of about one length."""

    rows: Tensor
    slots: Tensor  # [rows * width]
    mask: Tensor  # [rows, 1, width]
    cache_rows: Tensor  # [rows * heads * width] a bag of values for each query head
    offsets: Tensor  # where each bag starts

    def attend(
        self, spec: AttentionSpec, query: Tensor, key: Tensor, kv_cache: LayerCache
    ) -> Tensor:
        # With zeros against the keys of other heads, one product serves all of a sequence's heads.
        spread = (query[:, :, None] * _own_heads(spec.heads, spec.kv_heads)).flatten(2)
        own_scores = (spread * key.reshape(len(key), 1, -1)).sum(2, keepdim=True)
        keys = kv_cache.keys.flatten(1).index_select(0, self.slots)
        keys = keys.view(len(query), -1, keys.shape[1])
        scores = shifted_scores(spread, keys, own_scores, self.mask, spec.scale)
        bags = kv_cache.values.flatten(0, 1), self.cache_rows, self.offsets
        sums, *_ = torch.embedding_bag(*bags, per_sample_weights=scores.softmax(-1).view(-1))
        return sums.view(*query.shape[:2], -1)


class BagLayout:
    """One new token per sequence. It has neither softcaps nor sinks."""

    def __init__(self, block_table: Indices, positions: Indices) -> None:
        """[sequences, longest] slots, and the [sequences] positions of the new tokens."""
        self._block_table, self._positions = block_table, positions
        self._new_slots = torch.from_numpy(block_table[np.arange(len(positions)), positions])
        self._buckets: dict[AttentionSpec, list[_Bucket]] = {}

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
        kind = spec._replace(scale=1.0)
        if kind not in self._buckets:  # once for all the layers of a kind
            self._buckets[kind] = self._split(spec)
        buckets = self._buckets[kind]
        if len(buckets) == 1:
            return buckets[0].attend(spec, query, key, kv_cache)
        output = value.new_empty(len(query), spec.heads, spec.value_size)
        for bucket in buckets:
            queries, keys = (x.index_select(0, bucket.rows) for x in (query, key))
            output.index_copy_(0, bucket.rows, bucket.attend(spec, queries, keys, kv_cache))
        return output

    def _split(self, spec: AttentionSpec) -> list[_Bucket]:
        counts = np.minimum(self._positions + 1, spec.window or sys.maxsize)  # of keys
        widths = -(-counts // WIDTH_MULTIPLE) * WIDTH_MULTIPLE
        parts = similar_widths(widths, GATHERED_ELEMENTS // (spec.kv_heads * spec.key_size))
        return [self._bucket(spec, rows, counts[rows], widths[rows].max()) for rows in parts]

    def _bucket(self, spec: AttentionSpec, rows: Indices, counts: Indices, width: int) -> _Bucket:
        last = self._positions[rows, None]
        columns = last + 1 - counts[:, None] + np.arange(width)
        # Padding repeats the new slot, as unwritten ones may hold NaN.
        slots = self._block_table[rows[:, None], np.minimum(columns, last)]
        kv_head = np.arange(spec.heads)[:, None] // (spec.heads // spec.kv_heads)
        cache_rows = slots[:, None] * spec.kv_heads + kv_head
        return _Bucket(
            torch.from_numpy(rows),
            torch.from_numpy(slots.ravel()),
            torch.where(torch.from_numpy(columns <= last), 0.0, -math.inf).bfloat16()[:, None],
            torch.from_numpy(cache_rows.ravel()),
            torch.arange(0, cache_rows.size, width),
        )


def similar_widths(widths: Indices, most: int) -> list[Indices]:
    """Rows in parts of up to `most` entries, so that little is padded to a part's widest."""
    order, parts = np.argsort(-widths, kind="stable"), []
    while len(order):
        widest = widths[order[0]]
        # What a new part would save, if it started at each row.
        savings = (widest - widths[order]) * np.arange(len(order), 0, -1)
        end = savings.argmax() if savings.max() > SPLIT_COST else len(order)
        end = min(end, max(1, most // widest))
        parts.append(np.sort(order[:end]))
        order = order[end:]
    return parts


@cache
def _own_heads(heads: int, kv_heads: int) -> Tensor:
    """[heads, kv_heads, 1] with a 1 where a query head has that key head."""
    return torch.eye(kv_heads).repeat_interleave(heads // kv_heads, 0).bfloat16()[:, :, None]
