"""The paged KV cache: one pool of slots, each of which holds one token's keys and values.

A hybrid model has a second pool, each of whose slots holds one sequence's states.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trierl.engine.attention import AttentionSpec
from trierl.engine.block_manager import BlockManager
from trierl.engine.hybrid.hooks import StateSpecs
from trierl.engine.hybrid.state_manager import StateManager


class LayerCache(NamedTuple):
    keys: Tensor  # [slots, kv_heads, D]
    values: Tensor

    def store(self, slots: Tensor, key: Tensor, value: Tensor) -> None:
        self.keys.index_copy_(0, slots, key)
        self.values.index_copy_(0, slots, value)


def bytes_per_token(specs: Sequence[AttentionSpec], dtype: torch.dtype) -> int:
    return sum(x.kv_heads * (x.key_size + x.value_size) for x in specs) * dtype.itemsize


class KVCache:
    """It starts empty and grows on demand. What it holds is right for one set of weights only."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Forget everything, and give the memory back."""
        self.layers: list[LayerCache] = []
        self.blocks = BlockManager()
        self.state_pools: dict[int, list[Tensor]] = {}  # [slots, ...], as in `StateSpecs`
        self.states = StateManager()

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for layer in (*self.layers, *self.state_pools.values()) for x in layer)

    def grow(
        self,
        capacity: int,
        specs: Sequence[AttentionSpec],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """Make room for `capacity` tokens. A layer at a time, so two whole caches never exist."""
        self.blocks.grow(capacity)
        for number, spec in enumerate(specs):
            shapes = (
                (self.blocks.slots, spec.kv_heads, x) for x in (spec.key_size, spec.value_size)
            )
            larger = LayerCache(*(torch.empty(x, dtype=dtype, device=device) for x in shapes))
            if number == len(self.layers):
                self.layers.append(larger)
                continue
            for old, new in zip(self.layers[number], larger, strict=True):
                new[: len(old)] = old
            self.layers[number] = larger

    def grow_states(
        self, capacity: int, specs: StateSpecs, dtype: torch.dtype, device: torch.device
    ) -> None:
        """Make room for the states of `capacity` sequences, also a layer at a time."""
        self.states.capacity = capacity
        for number, layer in specs.items():
            larger = [
                torch.zeros(self.states.slots, *x.shape, dtype=x.dtype(dtype), device=device)
                for x in layer
            ]
            for old, new in zip(self.state_pools.get(number, ()), larger, strict=False):
                new[: len(old)] = old
            self.state_pools[number] = larger
