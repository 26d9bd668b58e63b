"""Which slots of the KV cache are in use, and the prefix cache. It all lives on the host.

A block is one token. So sequences share exactly their common prefix, and none is ever copied.
"""

from bisect import bisect_left, insort

import numpy as np

from trierl.core.trie import Indices, Tokens, shared_length

NO_SLOTS = np.zeros(0, dtype=np.int64)


class BlockManager:
    """A slot is free when no running sequence and no cached prefix refers to it."""

    def __init__(self) -> None:
        # Reference counts by slot. Slot 0 is never given out: a padded batch's spare rows use it.
        self._running = np.ones(1, dtype=np.int64)
        self._cached = np.zeros(1, dtype=np.int64)
        self._prefixes: dict[Tokens, Indices] = {}  # their slots, oldest first
        self._sorted: list[Tokens] = []

    @property
    def slots(self) -> int:
        return len(self._running)

    @property
    def capacity(self) -> int:
        return self.slots - 1

    @property
    def available(self) -> int:
        """Slots that are free, or would be if the prefix cache were emptied."""
        return self.slots - int(np.count_nonzero(self._running))

    @property
    def cached(self) -> int:
        return int(np.count_nonzero(self._cached))

    def grow(self, capacity: int) -> None:
        more = np.zeros(capacity - self.capacity, dtype=np.int64)
        self._running, self._cached = np.append(self._running, more), np.append(self._cached, more)

    def find_free(self, count: int) -> Indices:
        """`count` slots for the caller to `acquire`. It evicts the oldest prefixes if it must."""
        missing = count - self.slots + np.count_nonzero(self._running + self._cached)
        while missing > 0:
            slots = self._prefixes.pop(oldest := next(iter(self._prefixes)))
            del self._sorted[bisect_left(self._sorted, oldest)]
            self._cached[slots] -= 1
            missing -= np.count_nonzero(self._running[slots] + self._cached[slots] == 0)
        return np.flatnonzero(self._running + self._cached == 0)[:count]

    def acquire(self, slots: Indices) -> None:
        np.add.at(self._running, slots, 1)

    def release(self, slots: Indices) -> None:
        np.subtract.at(self._running, slots, 1)

    def count_running(self, slots: Indices) -> int:
        return int(np.count_nonzero(self._running[slots]))

    def cache_prefix(self, tokens: Tokens, slots: Indices) -> None:
        if tokens not in self._prefixes:
            self._prefixes[tokens] = slots
            self._cached[slots] += 1
            insort(self._sorted, tokens)

    def match_prefix(self, tokens: Tokens) -> Indices:
        """The slots of the longest prefix of `tokens` that is cached."""
        # In sorted order, a sequence shares the most with one of its two neighbours.
        place = bisect_left(self._sorted, tokens)
        neighbours = self._sorted[max(0, place - 1) : place + 1]
        matches = (self._prefixes[x][: shared_length(x, tokens)] for x in neighbours)
        return max(matches, key=len, default=NO_SLOTS)
