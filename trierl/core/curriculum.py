"""What a multi-turn run carries from step to step: its curriculum and its replay buffer."""

import json
from collections import deque
from collections.abc import Sequence
from itertools import cycle, islice
from statistics import fmean
from typing import Any

from trierl.core.trajectory import Trajectory

Stages = int | Sequence[int]  # one for all of a step's episodes, or one for each
RECENT_EPISODES = 100  # over which a stage's success rate is measured


class Curriculum:
    """The stage to train on, from 0. With neither `starts` nor `thresholds` it is the last.

    Stage i + 1 begins at step `starts[i]`, or when the success rate reaches `thresholds[i]`.
    A `share` of the episodes are in that stage, and `mix` spreads the rest over others.
    """

    def __init__(
        self,
        stages: int,
        starts: Sequence[int] = (),
        thresholds: Sequence[float] = (),
        share: float = 1.0,
    ) -> None:
        self._last = max(0, stages - 1)
        self._starts, self._thresholds, self._share = starts, thresholds, share
        self.stage = 0 if starts or thresholds else self._last
        self._recent: list[bool] = []

    def mix(self, episodes: int) -> list[int]:
        """The stage of each of a step's episodes, those of the current stage first.

        The rest take the whole task and the earlier stages in turn, so that none is forgotten.
        """
        others = [x for x in (self._last, *range(self.stage)) if x != self.stage]
        rest = min(round((1 - self._share) * episodes), episodes - 1) if others else 0
        return [self.stage] * (episodes - rest) + list(islice(cycle(others), rest))

    def advance(self, step: int, episodes: Sequence[Trajectory]) -> bool:
        """Take in the episodes of `step`. True when the next step is in a new stage."""
        # A rollout worker may have begun some of them before this stage did.
        successes = [x.success for x in episodes if x.stage in (self.stage, -1)]
        self._recent = (self._recent + successes)[-max(RECENT_EPISODES, len(successes)) :]
        if self.stage == self._last:
            return False
        if self._starts:
            is_due = step + 1 >= self._starts[self.stage]
        else:
            is_known = len(self._recent) >= RECENT_EPISODES
            is_due = is_known and fmean(self._recent) >= self._thresholds[self.stage]
        if is_due:
            self.stage, self._recent = self.stage + 1, []
        return is_due

    def state_dict(self) -> dict[str, Any]:
        return {"stage": self.stage, "recent": self._recent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stage, self._recent = min(state["stage"], self._last), state["recent"]


class Replay(deque[Trajectory]):
    """The latest `maxlen` episodes that were added, with their probabilities as sampled."""

    def state_dict(self) -> dict[str, Any]:
        return {"episodes": json.dumps([episode.to_record() for episode in self])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.extend(map(Trajectory.from_record, json.loads(state["episodes"])))
