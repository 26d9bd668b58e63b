"""Keys and values that outlive a turn, so that an episode's history is run once."""

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from trierl.core.trie import Indices, Tokens, Trie, build_trie
from trierl.model.attention import KVCache, Layout, run_nodes

MIN_BLOCK_NODES = 32


class Memory:
    """It holds for one set of weights."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.cache = KVCache(0)
        self._slots: dict[Tokens, Indices] = {}  # of the last call's prompts, in the cache

    def read(
        self, model: PreTrainedModel, prompts: list[Tokens], room: int
    ) -> tuple[Tensor, list[Indices]]:
        """Run what the prompts add to the last call's, and leave `room` slots for decoding.

        Returns the hidden states of the cache's newest slots, and the slots of each prompt.
        """
        trie = build_trie([*prompts, *self._slots])
        paths, old_paths = trie.paths[: len(prompts)], trie.paths[len(prompts) :]
        slots = np.full(len(trie), -1)
        for path, known in zip(old_paths, self._slots.values(), strict=True):
            slots[path] = known
        slots[[path[-1] for path in paths]] = -1  # their hidden states were not kept
        new = np.flatnonzero(slots < 0)
        slots[new] = self.cache.length + np.arange(len(new))
        self.cache.reserve(len(new) + room)
        # About one episode's new tokens, as each block copies the histories of its episodes.
        size = max(MIN_BLOCK_NODES, len(new) // len(prompts))
        layout = _layout(trie, new, size, slots, self.cache, model.device)
        self._slots = {prompt: slots[path] for prompt, path in zip(prompts, paths, strict=True)}
        hidden = run_nodes(model, trie.tokens[new], trie.positions[new], layout)
        return hidden, [self._slots[prompt] for prompt in prompts]


def _layout(
    trie: Trie, new: Indices, size: int, slots: Indices, cache: KVCache, device: torch.device
) -> Layout:
    """Blocks of new nodes, whose keys are the cache slots of all their ancestors."""
    places = np.arange(-(-len(new) // size) * size).reshape(-1, size)
    places = places.clip(max=len(new) - 1)  # spare places repeat the last node, and are dropped
    queries, nodes = new[places], np.arange(len(trie))
    seen = [
        nodes[np.searchsorted(block, nodes) < np.searchsorted(block, trie.subtree_end)]
        for block in queries
    ]
    keys = np.full((len(seen), max(map(len, seen))), -1)
    for row, ancestors in zip(keys, seen, strict=True):
        row[: len(ancestors)] = ancestors
    visible = trie.sees(queries, keys) & (keys >= 0)[:, None]
    arrays = visible, trie.positions[queries], trie.positions[keys], places, slots[keys]
    sees, at, key_at, query_nodes, key_slots = (torch.as_tensor(x, device=device) for x in arrays)
    return Layout(sees, at, key_at, (query_nodes, key_slots), cache)
