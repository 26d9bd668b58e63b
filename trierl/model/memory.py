"""Keys and values that outlive a turn, so that an episode's history is run once."""

from typing import NamedTuple

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from trierl.core.trie import Indices, Tokens, build_trie
from trierl.model.attention import run_nodes
from trierl.model.blocks import KVCache, trie_layout

MIN_BLOCK_NODES = 32


class Reading(NamedTuple):
    """Prompts that the model has run."""

    cache: KVCache
    paths: list[Indices]  # where each prompt's tokens lie in the cache
    hidden: Tensor  # [prompts, hidden] at each one's last token


class Memory:
    """It holds for one set of weights."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.cache = KVCache(0)
        self._slots: dict[Tokens, Indices] = {}  # of the last call's prompts, in the cache

    def read(self, model: PreTrainedModel, prompts: list[Tokens]) -> Reading:
        """Run what the prompts add to the last call's."""
        trie, cache = build_trie([*prompts, *self._slots]), self.cache
        paths, old_paths = trie.paths[: len(prompts)], trie.paths[len(prompts) :]
        slots, ends = np.full(len(trie), -1), [path[-1] for path in paths]
        for path, known in zip(old_paths, self._slots.values(), strict=True):
            slots[path] = known
        slots[ends] = -1  # their hidden states were not kept
        new = np.flatnonzero(slots < 0)
        slots[new] = cache.length + np.arange(len(new))
        cache.reserve(len(new))
        # About one episode's new tokens, as each block copies the histories of its episodes.
        size = max(MIN_BLOCK_NODES, len(new) // len(prompts))
        layout = trie_layout(trie, model.device, cache, new=new, slots=slots, size=size)
        hidden = run_nodes(model, trie.tokens[new], trie.positions[new], layout)
        reading = Reading(
            cache, [slots[path] for path in paths], hidden[slots[ends] - cache.length]
        )
        self._slots = dict(zip(prompts, reading.paths, strict=True))
        cache.length += len(new)
        return reading
