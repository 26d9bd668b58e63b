"""What rewards say of a batch of completions, and the checks on what they return."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from trierl.core.batch import Sample
from trierl.core.errors import UserError, summarize
from trierl.data.files import Row


@dataclass
class Scores:
    """Tensors are [rows, completions per row]."""

    rewards: Tensor  # float64; NaN where every reward function gave None
    correct: Tensor
    metrics: dict[str, float] = field(default_factory=dict)  # each reward's mean, and what it logs
    extras: dict[str, list[Any]] = field(default_factory=dict)  # per completion, for samples.jsonl


def fault(function: Callable[..., Any], row: Row, problem: str) -> UserError:
    name = getattr(function, "__name__", repr(function))
    return UserError(f"on the row {row!r:.200}, the task's function `{name}` {problem}")


def call(function: Callable[..., Any], row: Row, *arguments: str) -> Any:
    try:
        return function(row, *arguments)
    except Exception as error:
        raise fault(function, row, f"raised {summarize(error)}") from error


def finite_reward(function: Callable[..., Any], row: Row, reward: Any) -> float:
    if hasattr(reward, "item") and getattr(reward, "ndim", None) == 0:
        reward = reward.item()  # a numpy or torch scalar
    if not isinstance(reward, numbers.Real) or not math.isfinite(reward):
        raise fault(function, row, f"returned {reward!r:.60}, not a finite number")
    return float(reward)


def texts_of(completions: Sequence[Sample | str]) -> list[str]:
    return [c if isinstance(c, str) else c.text for c in completions]


def reward_each(
    function: Callable[[Row, str], Any], rows: Sequence[Row], texts: Sequence[str]
) -> list[float]:
    """Call a reward that takes one row and one completion, on each pair."""
    pairs = zip(rows, texts, strict=True)
    return [finite_reward(function, row, call(function, row, text)) for row, text in pairs]
