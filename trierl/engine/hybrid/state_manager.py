"""Which slots hold a hybrid model's states, and the prefixes that those belong to. On the host.

A state is that of one whole prefix, and cannot be wound back. So a sequence goes on from the
longest of its prefixes whose state is kept, and runs the tokens after it again.

A forward pass reads a layer's states before it writes any. So it may write to a slot that it reads.
"""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from trierl.core.trie import Indices, Tokens

# Never given out. The first holds zeros, and a padded batch's spare rows write to the second.
EMPTY, SPARE = 0, 1


class PrefillStates(NamedTuple):
    """The slots of the states after some of a trie's nodes."""

    sources: dict[int, int]  # by node: those that are read
    targets: list[tuple[int, int]]  # node and slot: those that are written


class StateManager:
    def __init__(self) -> None:
        self.capacity = 0
        self._cached: OrderedDict[Tokens, int] = OrderedDict()  # the next to be evicted is first

    @property
    def slots(self) -> int:
        return SPARE + 1 + self.capacity

    def find_free(self, count: int, taken: Indices) -> Indices:
        """`count` slots that are not `taken`. It evicts cached states if it must."""
        holders = np.bincount([EMPTY, SPARE, *taken, *self._cached.values()], minlength=self.slots)
        while np.count_nonzero(holders == 0) < count:
            holders[self._cached.popitem(last=False)[1]] -= 1
        return np.flatnonzero(holders == 0)[:count]

    def cache(self, tokens: Tokens, slot: int) -> None:
        self._cached[tokens] = slot
        self._cached.move_to_end(tokens)

    def match(self, tokens: Tokens) -> int:
        """The length of the longest prefix of `tokens` whose state is cached."""
        lengths = sorted({len(x) for x in self._cached if len(x) <= len(tokens)}, reverse=True)
        return next((length for length in lengths if tokens[:length] in self._cached), 0)

    def schedule_prefill(
        self,
        paths: dict[Tokens, Indices],  # each sequence's nodes
        resumed: dict[Tokens, int],  # each sequence's `match`
        to_cache: dict[Tokens, int],  # prefixes that are worth keeping, and their last nodes
        taken: Indices,
    ) -> tuple[PrefillStates, dict[Tokens, int]]:
        """The states that a prefill reads and writes, and the slot that each sequence gets."""
        sources = {}
        for sequence, path in paths.items():
            if length := resumed[sequence]:
                sources[int(path[length - 1])] = self._cached[prefix := sequence[:length]]
                # An episode that has gone on from a state has no more use for it.
                self._cached.move_to_end(prefix, last=length == len(sequence) - 1)
        room = self.capacity - len(set(taken)) - len(paths)
        prefixes = [*to_cache][:room]
        slots = self.find_free(len(paths) + len(prefixes), taken).tolist()
        for prefix, slot in zip(prefixes, slots[len(paths) :], strict=True):
            self.cache(prefix, slot)
        nodes = [*(int(path[-1]) for path in paths.values()), *map(to_cache.__getitem__, prefixes)]
        states = PrefillStates(sources, [*zip(nodes, slots, strict=True)])
        return states, dict(zip(paths, slots, strict=False))
