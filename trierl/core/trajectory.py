"""Trajectories: what the policy did from a row, in one turn or many, and what that earned."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trierl.core import algorithms
from trierl.core.batch import Sample

CALL_ERRORS = ("malformed", "unknown_tool", "wrong_arguments", "exception", "timeout")
CALL_OUTCOMES = ("ok", "result_cut", *CALL_ERRORS)
STOP_REASONS = (
    *("stop", "length", "max_turns", "max_episode_tokens", "tool_timeout", "template_error"),
)
AGENT_STOP_REASONS = (
    *(reason for reason in STOP_REASONS if reason != "tool_timeout"),
    *("agent_error", "agent_timeout", "no_request", "bad_request", "bad_return"),
)


def error_rate(outcomes: Sequence[str]) -> float:
    return sum(outcome in CALL_ERRORS for outcome in outcomes) / max(1, len(outcomes))


@dataclass(frozen=True, kw_only=True)
class Reply(Sample):
    """An episode with tools, as rewards see it. `text` is the content of its last turn."""

    written: str  # that turn as it was sampled, with its reasoning and markup
    prompt_messages: list[dict[str, Any]]
    messages: list[dict[str, Any]]
    environment: Any

    def as_written(self) -> str:
        return self.written


@dataclass
class Turn:
    sample: Sample  # all that the model read, and the tokens of its action
    prompt: str  # the text that is new in this turn
    action: str  # the completion, or the name of the action that it chose
    reward: float  # NaN until it is scored, and where every reward function gave None


@dataclass
class Trajectory:
    """One attempt at a row. A plain completion is a trajectory of one turn.

    An agent that never calls the model leaves one with no turn, which is unscored.
    """

    row: dict[str, Any]
    turns: list[Turn] = field(default_factory=list)
    success: bool = False  # a correct answer, or a solved episode
    last_observation: str = ""
    # If a time limit cut the episode off, the turn that would have come next, for a critic.
    next_turn: Sample | None = None
    stage: int = -1  # of the environment's curriculum; -1 is the last
    reward_parts: dict[str, float] = field(default_factory=dict)  # by name, before weighting
    # With tools
    messages: list[dict[str, Any]] = field(default_factory=list)  # all that follows the prompt
    call_outcomes: list[str] = field(default_factory=list)  # each is one of CALL_OUTCOMES
    stop_reason: str = "stop"  # one of STOP_REASONS or AGENT_STOP_REASONS
    metrics: dict[str, float] = field(default_factory=dict)  # of those that it was scored with
    extra: dict[str, Any] = field(default_factory=dict)  # what the rewards logged of it

    @property
    def truncated(self) -> bool:
        return self.next_turn is not None or self.stop_reason != "stop"

    @property
    def prompt(self) -> str:
        return self.turns[0].prompt if self.turns else ""

    @property
    def last_turn(self) -> Turn:
        """If there is none, an empty one."""
        return self.turns[-1] if self.turns else Turn(Sample((), ()), "", "", math.nan)

    def joined(self) -> Sample:
        """All its sampled tokens as one sample, to count and compare. It cannot be trained."""
        samples = [turn.sample for turn in self.turns or [self.last_turn]]
        if len(samples) == 1 and not self.truncated:
            return samples[0]
        return Sample(
            samples[0].prompt_ids,
            tuple(token for sample in samples for token in sample.completion_ids),
            samples[-1].text,
            entropy=sum(sample.entropy for sample in samples),
            stop_reason="length" if self.truncated else "stop",
        )

    @property
    def turn_lengths(self) -> list[int]:
        return [len(turn.sample.completion_ids) for turn in self.turns]

    @property
    def total_reward(self) -> float:
        return sum(turn.reward for turn in self.turns) if self.turns else math.nan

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
    def from_record(cls, record: dict[str, Any]) -> "Trajectory":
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
        about |= {"stage": self.stage} if self.stage >= 0 else {}
        return {**about, "turns": turns, "last_observation": self.last_observation}


class Trajectories(list[Trajectory]):
    """Those of a batch of rows. A row has `group_size` of them, side by side."""

    def __init__(self, trajectories: Iterable[Trajectory] = (), group_size: int = 1) -> None:
        super().__init__(trajectories)
        self.group_size = group_size
        self.metrics: dict[str, float] = {}  # each reward's mean, and what the rewards logged
        self.extras: dict[str, list[Any]] = {}  # columns that the rewards logged, for samples.jsonl
        self.seconds: dict[str, float] = {}  # spent on them, by phase

    @classmethod
    def of_one_turn(
        cls, rows: Sequence[dict[str, Any]], prompts: Sequence[str], samples: Sequence[Sample]
    ) -> "Trajectories":
        """Not yet scored. There is a prompt for each row, and a row's samples are adjacent."""
        size = len(samples) // len(rows)
        trajectories = (
            Trajectory(rows[i // size], [Turn(sample, prompts[i // size], sample.text, math.nan)])
            for i, sample in enumerate(samples)
        )
        return cls(trajectories, size)

    @classmethod
    def of_groups(cls, groups: Sequence["Trajectories"]) -> "Trajectories":
        return cls((trajectory for group in groups for trajectory in group), len(groups[0]))

    @property
    def groups(self) -> list["Trajectories"]:
        """Each row's trajectories."""
        size = self.group_size
        return [Trajectories(self[i : i + size], size) for i in range(0, len(self), size)]

    @property
    def has_signal(self) -> bool:
        """Do rewards differ within a group, so that there is something to learn?"""
        return bool(algorithms.has_signal(self.rewards).any())

    @property
    def rows(self) -> list[dict[str, Any]]:
        return [trajectory.row for trajectory in self[:: self.group_size]]

    @property
    def samples(self) -> list[Sample]:
        """One for each turn, in order."""
        return samples_of(self)

    def per_turn(self, values: Tensor) -> Tensor:
        """Repeat each of [rows, group] values for its trajectory's turns, as in `samples`."""
        return values.flatten().repeat_interleave(torch.tensor([len(x.turns) for x in self]))

    @property
    def rewards(self) -> Tensor:
        """[rows, group] float64 sums over the turns."""
        totals = [trajectory.total_reward for trajectory in self]
        return torch.tensor(totals, dtype=torch.float64).view(-1, self.group_size)

    @property
    def correct(self) -> Tensor:
        """[rows, group]"""
        return self._table([trajectory.success for trajectory in self])

    @property
    def truncated(self) -> Tensor:
        """[rows, group]: did a limit end it?"""
        return self._table([trajectory.joined().stop_reason == "length" for trajectory in self])

    @property
    def lengths(self) -> Tensor:
        """[rows, group] sampled tokens, over all the turns."""
        return self._table([sum(trajectory.turn_lengths) for trajectory in self])

    @property
    def longest_turns(self) -> Tensor:
        """[rows, group] sampled tokens in the longest turn."""
        return self._table([max(trajectory.turn_lengths, default=0) for trajectory in self])

    @property
    def turn_lengths(self) -> Tensor:
        """[turns] sampled tokens, in the order of `samples`."""
        return torch.tensor([length for trajectory in self for length in trajectory.turn_lengths])

    def _table(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values).view(-1, self.group_size)


def samples_of(episodes: Iterable[Trajectory]) -> list[Sample]:
    """A sample for each turn, episode by episode. On the trie they share their history."""
    return [turn.sample for episode in episodes for turn in episode.turns]


def reward_table(episodes: Sequence[Trajectory]) -> tuple[Tensor, Tensor]:
    """[episodes, turns] rewards, and the mask of real turns. `table[mask]` follows `samples_of`."""
    rows = [torch.tensor([turn.reward for turn in episode.turns]) for episode in episodes]
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True) > 0
    return pad_sequence(rows, batch_first=True), mask
