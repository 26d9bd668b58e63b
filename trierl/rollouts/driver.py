"""The one turn loop. It plays episodes of any kind, whose turns share a running batch.

An episode asks for completions and takes their samples, until it is over. Between turns it may be
busy with the user's code, on another thread, while the others' turns are sampled.
"""

import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from trierl.core.batch import Sample
from trierl.model.completions import Completions, Request
from trierl.model.policy import Policy

ROUND_TOKENS = 24  # for episodes that can be busy: their turns join the batch this often
# Sampling waits for busy episodes while one of them makes progress within this many seconds. So
# with quick tools and agents, batches do not depend on timing, and a run repeats bit for bit.
BATCH_WAIT = 0.3
POLL = 0.05  # the wait for others once some episode has been later than that


class Ask(NamedTuple):
    episode: "Episode"
    request: Request
    take: Callable[[Sample], None]  # is given the sample


class Episode(ABC):
    """One attempt at a row. Only the driver's thread calls its methods."""

    @property
    @abstractmethod
    def is_over(self) -> bool: ...

    def start(self, notify: Callable[[], None]) -> None:  # noqa: B027
        """Begin. From any thread, call `notify` whenever the user's code has made progress."""

    @property
    def is_busy(self) -> bool:
        """Is the user's code running, with nothing for the model to do until it is done?"""
        return False

    @property
    @abstractmethod
    def is_ready(self) -> bool:
        """Has `advance` anything to do?"""

    @abstractmethod
    def advance(self) -> list[Ask]:
        """Take in what has happened since the last turn, and ask for the next one, or end."""

    @classmethod
    def advance_all(cls, episodes: Sequence[Any]) -> list[Ask]:
        """A kind of episode may do this for many at once, to tokenise them together."""
        return [ask for episode in episodes for ask in episode.advance()]


@dataclass(frozen=True)
class Schedule:
    """How a kind of episode is batched. It changes speed, and samples only through rounding."""

    keeps_cache: bool = False  # do later turns continue earlier ones?
    round_tokens: float = math.inf  # that are decoded before new turns may join the batch
    at_once: float = math.inf  # episodes under way
    calls_overlap: bool = False  # a turn's calls run during the next round, and are then waited for
    most_wait: float = math.inf  # seconds before a round, for busy episodes
    quiet_wait: float = 0.0  # seconds more, for requests that an episode sends together


class Driver:
    """Plays episodes of one kind, under a policy that is ready for sampling, on this rank."""

    def __init__(self, policy: Policy, schedule: Schedule) -> None:
        self.is_sampling = False  # other threads may read it
        self._policy = policy
        self._schedule = schedule
        self._unstarted: deque[Episode] = deque()
        self._live: dict[Episode, None] = {}  # in their order
        self._progress: SimpleQueue[Episode] = SimpleQueue()
        self._has_been_late = False

    def play(self, episodes: Sequence[Episode], progress: str | None = None) -> None:
        """`progress` labels a progress bar, for episodes of one turn."""
        self._unstarted.extend(episodes)
        keys = count()
        asks: dict[int, Ask] = {}  # those that are being sampled, by key
        is_hidden = None if progress else True
        with (
            tqdm(desc=progress, total=len(episodes), leave=False, disable=is_hidden) as bar,
            Completions(self._policy, self._schedule.keeps_cache, bar.update) as completions,
        ):
            resting: set[Episode] = set()
            while self._unstarted or self._live:
                ready = self._wait_for_ready(resting if asks else set(), is_idle=not asks)
                for ask in type(ready[0]).advance_all(ready) if ready else ():
                    key = next(keys)
                    asks[key] = ask
                    completions.submit(key, ask.request)

                resting = set()
                for key, sample in self._sample_round(completions).items():
                    ask = asks.pop(key)
                    ask.take(sample)
                    if self._schedule.calls_overlap:
                        resting.add(ask.episode)
                self._drop_ended()

    def _sample_round(self, completions: Completions) -> dict[int, Sample]:
        self.is_sampling = True
        try:
            return completions.run(self._schedule.round_tokens) if completions.unfinished else {}
        finally:
            self.is_sampling = False

    def _wait_for_ready(self, resting: set[Episode], is_idle: bool) -> list[Episode]:
        """The episodes to advance before the next round. Those `resting` sit that round out.

        If nothing is being sampled, this waits until there is one, or until all are over.
        """
        deadline = time.monotonic() + self._schedule.most_wait
        while True:
            self._start_episodes()
            is_any_busy = any(x.is_busy for x in self._live if x not in resting)
            if not is_any_busy:
                has_asked = any(x.is_ready for x in self._live)
                seconds = self._schedule.quiet_wait if has_asked else 0
            elif self._has_been_late:  # the run can no longer repeat exactly, so go for speed
                seconds = POLL
            else:
                seconds = min(BATCH_WAIT, deadline - time.monotonic())
            if self._has_been_late and not is_idle:
                seconds = 0
            if self._wait_for_progress(seconds):
                continue
            ready = [x for x in self._live if x not in resting and x.is_ready]
            if ready or not is_idle or not self._live:
                self._has_been_late |= is_any_busy
                return ready

    def _drop_ended(self) -> None:
        self._live = {episode: None for episode in self._live if not episode.is_over}

    def _start_episodes(self) -> None:
        if self._unstarted:
            self._drop_ended()
        while self._unstarted and len(self._live) < self._schedule.at_once:
            episode = self._unstarted.popleft()
            self._live[episode] = None
            episode.start(partial(self._progress.put, episode))

    def _wait_for_progress(self, seconds: float) -> bool:
        try:
            episode = self._progress.get(timeout=max(0, seconds))
        except Empty:
            return False
        if episode.is_over:
            self._live.pop(episode, None)
        return True
