"""Episodes, and what a multi-turn run carries from step to step: its curriculum and its replay."""

import json
import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trierl.core.batch import Sample

RECENT_EPISODES = 100  # over which a stage's success rate is measured


@dataclass(frozen=True)
class Turn:
    sample: Sample  # all that the model read, and the tokens of its action
    prompt: str  # the part that is new in this turn: observation, reflection and menu
    action: str
    reward: float


@dataclass
class Episode:
    row: dict[str, Any]
    turns: list[Turn] = field(default_factory=list)
    success: bool = False
    last_observation: str = ""
    # If a time limit cut it off, the turn that would have come next, for a critic to value.
    next_turn: Sample | None = None

    @property
    def truncated(self) -> bool:
        return self.next_turn is not None

    @property
    def total_reward(self) -> float:
        return sum(turn.reward for turn in self.turns)

    @property
    def actions(self) -> str:
        return ", ".join(turn.action for turn in self.turns)

    def to_record(self) -> dict[str, Any]:
        turns = [{**vars(turn), "sample": turn.sample.to_record()} for turn in self.turns]
        return {
            **vars(self),
            "turns": turns,
            "next_turn": self.next_turn and self.next_turn.to_record(),
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Episode":
        turns = [Turn(**{**x, "sample": Sample.from_record(x["sample"])}) for x in record["turns"]]
        next_turn = record["next_turn"] and Sample.from_record(record["next_turn"])
        return cls(**{**record, "turns": turns, "next_turn": next_turn})

    def describe(self) -> dict[str, Any]:
        """For logs and people. A turn's return is the plain sum of the rewards from it on."""
        turns, to_come = [], self.total_reward
        for turn in self.turns:
            turns.append(
                {
                    "prompt": turn.prompt,
                    "generation": turn.sample.text,
                    "action": turn.action,
                    "probability": math.exp(sum(turn.sample.logprobs)),
                    "entropy": turn.sample.entropy,
                    "reward": turn.reward,
                    "return": to_come,
                }
            )
            to_come -= turn.reward
        about = {"row": self.row, "success": self.success, "truncated": self.truncated}
        return {**about, "turns": turns, "last_observation": self.last_observation}


def samples_of(episodes: Iterable[Episode]) -> list[Sample]:
    """A sample for each turn, episode by episode. On the trie they share their history."""
    return [turn.sample for episode in episodes for turn in episode.turns]


def reward_table(episodes: Sequence[Episode]) -> tuple[Tensor, Tensor]:
    """[episodes, turns] rewards, and the mask of real turns. `table[mask]` follows `samples_of`."""
    rows = [torch.tensor([turn.reward for turn in episode.turns]) for episode in episodes]
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True) > 0
    return pad_sequence(rows, batch_first=True), mask


class Curriculum:
    """The stage to train on, from 0. With neither `starts` nor `thresholds` it is the last.

    Stage i + 1 begins at step `starts[i]`, or when the success rate reaches `thresholds[i]`.
    """

    def __init__(
        self, stages: int, starts: Sequence[int] = (), thresholds: Sequence[float] = ()
    ) -> None:
        self._last = max(0, stages - 1)
        self._starts, self._thresholds = starts, thresholds
        self.stage = 0 if starts or thresholds else self._last
        self._recent: list[bool] = []

    def advance(self, step: int, episodes: Sequence[Episode]) -> bool:
        """Take in the episodes of `step`. True when the next step is in a new stage."""
        successes = [episode.success for episode in episodes]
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


class Replay(deque[Episode]):
    """The latest `maxlen` episodes that were added, with their probabilities as sampled."""

    def state_dict(self) -> dict[str, Any]:
        return {"episodes": json.dumps([episode.to_record() for episode in self])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.extend(map(Episode.from_record, json.loads(state["episodes"])))
