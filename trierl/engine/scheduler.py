"""Which requests run next: it admits waiting ones as others end, and pre-empts if the cache fills.

A pre-empted request keeps its tokens, and is prefilled again later. Its random numbers are its own,
so scheduling changes no sample.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trierl.core.trie import Indices, Tokens, Trie, build_trie, shared_length
from trierl.engine.block_manager import NO_SLOTS, BlockManager
from trierl.engine.hybrid.state_manager import PrefillStates, StateManager
from trierl.engine.requests import Request

REFILL_AT = 0.75  # of the batch still running: a prefill for every ended request would cost more


class Prefill(NamedTuple):
    requests: list[Request]
    trie: Trie  # with a path for each request
    slots: Indices  # of each node
    new: Indices  # the nodes to run, as the others are cached
    states: PrefillStates | None = None  # of a hybrid model


class Decode(NamedTuple):
    """Rows to run for `steps` tokens. Requests that hold the same tokens may share a row."""

    requests: list[Request]
    rows: Indices  # [requests]
    tokens: Indices  # [rows] the last one drawn, which is not in the cache yet
    positions: Indices  # [rows] of that token
    block_table: Indices  # [rows, longest + steps] the slot of each position
    steps: int
    state_slots: Indices | None = None  # [2, rows] what the first step reads, and what all write
    rotary_shifts: Indices | int = 0  # [rows] a rotary position, less its place in the cache


class Scheduler:
    def __init__(
        self,
        blocks: BlockManager,
        *,
        max_sequences: int,
        prefill_tokens: int,  # in one forward pass
        lookahead: int,  # tokens to decode before the host looks at them
        cache_completions: bool,  # for a later turn
        states: StateManager | None = None,  # of a hybrid model
    ) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self._blocks, self._max_sequences = blocks, max_sequences
        self._prefill_tokens, self._lookahead = prefill_tokens, lookahead
        self._cache_completions = cache_completions
        # A row for each running request: the slots that it holds, and how many they are.
        self._block_table = np.zeros((0, 0), dtype=np.int64)
        self._lengths = NO_SLOTS
        self._states, self._state_slots = states, NO_SLOTS  # and the slot of its states
        self._refill_at = 0.0
        self._ended = self._ended_tokens = 0

    def add(self, requests: Sequence[Request]) -> None:
        """Queue requests, in an order that puts shared prefixes together."""
        self.waiting += sorted(requests, key=lambda request: request.prompt)
        width = max(len(request.prompt) + request.tokens_left for request in requests)
        missing = max(0, width - self._block_table.shape[1])
        self._block_table = np.pad(self._block_table, ((0, 0), (0, missing)))
        self._refill_at = self._max_sequences  # they join at once, if they fit

    def schedule_prefill(self) -> Prefill | None:
        """Admit the waiting requests that fit, and give their tokens slots."""
        if len(self.running) > self._refill_at or not self.waiting:
            return None
        admitted, sequences, matches, resumed = self._admit()
        if not admitted:
            self._refill_at = REFILL_AT * len(self.running)
            return None
        self._refill_at = self._max_sequences  # go on, until no more fit
        trie = build_trie(sequences)
        paths = dict(zip(sequences, trie.paths, strict=True))
        slots = np.zeros(len(trie), dtype=np.int64)
        for sequence, path in reversed(paths.items()):  # the first match wins, as `_admit` counts
            slots[path[: len(matches[sequence])]] = matches[sequence]
        is_new = slots == 0
        self._blocks.acquire(matched := slots[~is_new])  # so that eviction spares them
        slots[is_new] = self._blocks.find_free(int(is_new.sum()))
        is_new[[path[-1] for path in paths.values()]] = True  # for their hidden states
        states = self._prefill_states(admitted, sequences, paths, resumed, is_new)

        lengths = np.array([*map(len, sequences)])
        table = np.zeros((len(admitted), self._block_table.shape[1]), dtype=np.int64)
        table[np.arange(table.shape[1]) < lengths[:, None]] = slots[np.concatenate(trie.paths)]
        self._blocks.acquire(table[table > 0])
        self._blocks.release(matched)
        self.running += admitted
        self._block_table = np.concatenate([self._block_table, table])
        self._lengths = np.concatenate([self._lengths, lengths])
        for sequence, path in paths.items() if self.waiting else ():
            self._blocks.cache_prefix(sequence, slots[path])
        return Prefill(admitted, trie, slots, np.flatnonzero(is_new), states)

    def _prefill_states(
        self,
        admitted: list[Request],
        sequences: list[Tokens],
        paths: dict[Tokens, Indices],
        resumed: dict[Tokens, int],
        is_new: np.ndarray,
    ) -> PrefillStates | None:
        """Give a hybrid model's states their slots, and mark the nodes that must run again."""
        if not self._states:
            return None
        for sequence, path in paths.items():
            is_new[path[resumed[sequence] :]] = True
        # The state before a prompt's last token, which a later sample runs for its hidden state.
        to_cache, next_prompt = {}, self.waiting[0].prompt if self.waiting else None
        for request, sequence in zip(admitted, sequences, strict=True):
            prompt = request.prompt
            is_wanted = self._cache_completions or prompt == next_prompt
            if is_wanted and resumed[sequence] < len(prompt) - 1:
                to_cache[prompt[:-1]] = int(paths[sequence][len(prompt) - 2])
        states, slots = self._states.schedule_prefill(paths, resumed, to_cache, self._state_slots)
        self._state_slots = np.append(self._state_slots, [slots[x] for x in sequences])
        return states

    @property
    def _usual_length(self) -> int:
        """Each request is left room to grow by this: the mean so far, or at first half its limit.

        Samples end at different lengths, and a pre-emption costs less than a late start.
        """
        if self._ended:
            return self._ended_tokens // self._ended
        return -(-self.waiting[0].params.max_new_tokens // 2)

    def _admit(
        self,
    ) -> tuple[list[Request], list[Tokens], dict[Tokens, Indices], dict[Tokens, int]]:
        """The requests, their tokens, the cached slots that those begin with, and a count for each.

        That many tokens need not run: for a hybrid model, only those up to a cached state.
        """
        usual = self._usual_length

        def growth(request: Request) -> int:
            return min(usual, request.tokens_left)

        room = self._blocks.available - sum(map(growth, self.running))
        work = 0
        previous: Tokens = ()
        admitted: list[Request] = []
        sequences, matches, resumed = [], {}, {}
        while self.waiting and len(self.running) + len(admitted) < self._max_sequences:
            request = self.waiting[0]
            sequence = request.prompt + tuple(request.tokens)
            if sequence not in matches:
                match = matches[sequence] = self._blocks.match_prefix(sequence)
                shared = shared_length(previous, sequence)
                # Slots that running requests hold are paid for. Others that are cached are not.
                room -= len(sequence) - shared - self._blocks.count_running(match[shared:])
                resumed[sequence] = len(match)
                if self._states:
                    resumed[sequence] = self._states.match(sequence[:-1][: len(match)])
                work += len(sequence) - max(shared, resumed[sequence])
                # What it shares with the one before, which that one skips and it cannot.
                work += max(0, min(shared, resumed.get(previous, 0)) - resumed[sequence])
                if admitted and work > self._prefill_tokens:
                    break
            room -= growth(request)
            if room < 0 and (admitted or self.running):
                break
            admitted.append(self.waiting.popleft())
            sequences.append(previous := sequence)
        return admitted, sequences, matches, resumed

    def schedule_decode(self) -> Decode:
        """Give the running requests slots for their next tokens."""
        steps = min(self._lookahead, *(request.tokens_left for request in self.running))
        while len(self.running) * steps > self._blocks.available:
            self.waiting.appendleft(self.running[-1])  # the newest has the least to redo
            self._keep(np.arange(len(self.running)) < len(self.running) - 1)
        tokens = np.array([request.tokens[-1] for request in self.running])
        firsts = rows = every = np.arange(len(tokens))
        if self._lookahead == 1:  # the host sees each token, so equal sequences can run as one
            edges = self._block_table[every, self._lengths - 1] * (tokens.max() + 1) + tokens
            _, firsts, rows = np.unique(edges, return_index=True, return_inverse=True)
        slots = self._blocks.find_free(len(firsts) * steps).reshape(-1, steps)[rows]
        self._blocks.acquire(slots.ravel())
        positions, self._lengths = self._lengths, self._lengths + steps
        self._block_table[every[:, None], positions[:, None] + np.arange(steps)] = slots
        table = self._block_table[firsts, : self._lengths.max()]
        batch = Decode(self.running, rows, tokens[firsts], positions[firsts], table, steps)
        shifts = np.array([request.rotary_shift for request in self.running])
        batch = batch._replace(rotary_shifts=shifts[firsts])
        if not self._states:
            return batch
        sources, targets = self._state_slots[firsts], self._states.find_free(len(firsts), NO_SLOTS)
        self._state_slots = targets[rows]
        return batch._replace(state_slots=np.stack([sources, targets]))

    def retire(self) -> list[Request]:
        """Take out the requests that have ended, and return them."""
        goes_on = np.array([not request.stop_reason for request in self.running])
        ended = []
        for row in np.flatnonzero(~goes_on).tolist():
            ended.append(request := self.running[row])
            self._ended += 1
            self._ended_tokens += len(request.tokens)
            if self._cache_completions:
                known = request.prompt + tuple(request.tokens[:-1])
                self._blocks.cache_prefix(known, self._block_table[row, : len(known)].copy())
                # A GPU decodes past a sample's end, and that state is of no use.
                if self._states and self._lengths[row] == len(known):
                    self._states.cache(known, int(self._state_slots[row]))
        if ended:
            self._keep(goes_on)
        return ended

    def _keep(self, stays: np.ndarray) -> None:
        freed = self._block_table[~stays]
        self._blocks.release(freed[freed > 0])
        self.running = [x for x, keep in zip(self.running, stays.tolist(), strict=True) if keep]
        self._block_table, self._lengths = self._block_table[stays], self._lengths[stays]
        if self._states:
            self._state_slots = self._state_slots[stays]
