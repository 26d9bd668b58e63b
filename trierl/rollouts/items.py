"""What evaluation records of a row, and how a terminal shows it. Players extend it.

repr() keeps line breaks and terminal escapes in data and model output visible and inert.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from trierl.core.trajectory import Trajectory
from trierl.data.files import Row
from trierl.tasks.task import Task


@dataclass
class Item:
    """One row's outcome. The completion is the greedy one."""

    row: Row
    prompt: str
    solution: str | None
    completion: str
    reward: float | None  # None where the reward did not apply
    correct: bool
    truncated: bool = False
    sampled: list[str] = field(default_factory=list)
    sampled_correct: list[bool] = field(default_factory=list)
    variant_accuracy: float | None = None  # greedy, over every way to put the question
    kl: float | None = None  # from a reference, in nats per sampled completion
    reward_parts: dict[str, float | None] = field(default_factory=dict)  # if there are several
    source: str | None = field(default=None, kw_only=True)  # its name in a mixture

    @staticmethod
    def of(trajectory: Trajectory, task: Task) -> "Item":
        parts = trajectory.reward_parts if len(trajectory.reward_parts) > 1 else {}
        return Item(
            trajectory.row,
            str(trajectory.prompt),
            next(iter(task.right_answers(trajectory.row)), None),
            trajectory.last_turn.action,
            none_if_nan(trajectory.total_reward),
            trajectory.success,
            trajectory.joined().stop_reason == "length",
            reward_parts={name: none_if_nan(part) for name, part in parts.items()},
        )

    @classmethod
    def summarize(cls, items: Sequence[Any]) -> dict[str, Any]:
        """The figures that only this kind of item has."""
        return {}

    @classmethod
    def format_examples(cls, name: str, items: Sequence["Item"]) -> str:
        """Each row's first sample, right or wrong: a collapse into one phrase shows here."""
        lines = [f"{name}: samples"]
        for item in items:
            text = item.sampled[0] if item.sampled else item.completion
            lines.append(f"  {item.format_start()} -> {text!r:.400}")
        return "\n".join(lines)

    def format_start(self) -> str:
        return without_middle(repr(self.prompt))

    def format_turns(self, width: int) -> list[str]:
        """The lines that come between the prompt and the answer."""
        return []

    def format_answer(self, name: str) -> str:
        verdict = "unscored" if self.solution else "none, with no answer to check against"
        if self.reward is not None:
            verdict = f"{'correct' if self.correct else 'wrong'} (reward {self.reward:g})"
        lines = [
            name,
            f"  prompt:  {self.prompt!r}",
            *self.format_turns(4000),
            f"  answer:  {self.completion!r}",
            f"  verdict: {verdict}",
        ]
        if self.solution is not None and not self.correct:
            lines.append(f"  a right answer: {self.solution!r}")
        return "\n".join(lines)


def without_middle(text: str) -> str:
    """A long prompt loses its middle, as its question may follow a long instruction."""
    return text if len(text) <= 200 else f"{text[:80]} ... {text[-115:]}"


def none_if_nan(reward: float) -> float | None:
    return None if math.isnan(reward) else reward
