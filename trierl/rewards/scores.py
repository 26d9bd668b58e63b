"""What rewards say of a batch of completions, and the checks on what they return."""

import inspect
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trierl.core.batch import Sample
from trierl.core.errors import SharedError, UserError, last_line_in, summarize
from trierl.core.secrets import masked
from trierl.data.files import Row, plain_rows


@dataclass
class Scores:
    """Tensors are [rows, completions per row]."""

    rewards: Tensor  # float64; NaN where a sample is unscored
    correct: Tensor
    metrics: dict[str, float] = field(default_factory=dict)  # each reward's mean, and what it logs
    extras: dict[str, list[Any]] = field(default_factory=dict)  # per completion, for samples.jsonl
    parts: list[dict[str, float]] = field(default_factory=list)  # per completion, by reward
    # Per completion, where they are parted: the `metrics` of its batch, and its own `extra`.
    logged: list[dict[str, Any]] = field(default_factory=list)

    def with_logs_per_sample(self) -> "Scores":
        """With `metrics` and `extras` in `logged`, for samples that are mixed with others."""
        (extras,) = plain_rows([self.extras])
        logged = []
        for index in range(self.rewards.numel()):
            extra = {name: column[index] for name, column in extras.items() if index < len(column)}
            logged.append({"metrics": self.metrics, "extra": extra})
        return Scores(self.rewards, self.correct, parts=self.parts, logged=logged)

    def to_record(self) -> dict[str, Any]:
        """As JSON holds it, for another process."""
        tables = {"rewards": self.rewards.tolist(), "correct": self.correct.tolist()}
        tables |= {"parts": self.parts, "logged": self.logged}
        return {**tables, "metrics": self.metrics, "extras": plain_rows([self.extras])[0]}

    @classmethod
    def from_records(cls, records: Sequence[dict[str, Any] | None]) -> "Scores":
        """The scores of consecutive shares of the rows. An empty share is None."""
        parts = [record for record in records if record]
        rewards = torch.tensor([x for part in parts for x in part["rewards"]], dtype=torch.float64)
        joined = cls(rewards, torch.tensor([x for part in parts for x in part["correct"]]))
        for name in dict.fromkeys(name for part in parts for name in part["metrics"]):
            means = [part["metrics"].get(name, 0.0) for part in parts]
            counts = [_samples_behind(name, part) for part in parts]
            joined.metrics[name] = (
                float(np.average(means, weights=counts)) if parts[1:] else means[0]
            )
        for part in parts:
            joined.parts += part["parts"]
            joined.logged += part["logged"]
            for name, values in part["extras"].items():
                joined.extras.setdefault(name, []).extend(values)
        return joined


def _samples_behind(metric: str, record: dict[str, Any]) -> int:
    """How many of a record's samples its metric is a mean over."""
    kind, _, name = metric.partition("/")
    if kind == "reward":
        return sum(not math.isnan(parts[name]) for parts in record["parts"])
    return len(record["parts"]) if kind == "failed_share" or metric in record["metrics"] else 0


def place_in(function: Callable[..., Any], error: BaseException) -> str:
    """The last line that the error passed in the function's file, or else its own first line."""
    if (code := getattr(function, "__code__", None)) is None:
        return ""
    line = last_line_in(code.co_filename, error) or code.co_firstlineno
    return f" ({code.co_filename}, line {line})"


def fault(function: Callable[..., Any], row: Row, problem: str) -> UserError:
    name = getattr(function, "__name__", repr(function))
    return UserError(f"on the row {row!r:.200}, the task's function `{name}` {problem}")


def call(function: Callable[..., Any], row: Row, *arguments: str) -> Any:
    try:
        return function(row, *arguments)
    except (Exception, SystemExit) as error:
        raise raised(function, row, error, *arguments) from error


def raised(
    function: Callable[..., Any], row: Row, error: BaseException, *arguments: str
) -> UserError:
    given = f", given the completion {arguments[0]!r:.200}" if arguments else ""
    problem = f"raised {summarize(error)}{place_in(function, error)}{given}{thread_hint(error)}"
    return fault(function, row, problem)


def needs_its_thread(error: BaseException) -> bool:
    """Signals work only on the main thread, and a SQLite connection on the one that made it."""
    said = str(error)
    return "only works in main thread" in said or "SQLite objects created in a thread" in said


def thread_hint(error: BaseException) -> str:
    flags = "--reward_workers 1 --reward_timeout 0" + " --tool_workers 0" * ("SQLite" in str(error))
    return f"; pass {flags}" if needs_its_thread(error) else ""


def is_async(function: Callable[..., Any]) -> bool:
    """Is it an `async def`, or an object whose __call__ is one?"""
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def reward_or_nan(function: Callable[..., Any], row: Row, reward: Any) -> float:
    """None becomes NaN. A NaN from the function itself is more likely a bug, and is refused."""
    if reward is None:
        return math.nan
    if type(reward) is float and math.isfinite(reward):
        return reward
    if hasattr(reward, "item") and getattr(reward, "ndim", None) == 0:
        reward = reward.item()  # a numpy or torch scalar
    if not isinstance(reward, numbers.Real) or not math.isfinite(reward):
        raise fault(
            function, row, f"returned {masked(repr(reward)):.60}, not a finite number or None"
        )
    return float(reward)


def judges_among(names: Sequence[str]) -> list[str]:
    """The rewards that can say whether an answer is right: a check of its format cannot."""
    judges = [name for name in names if "format" not in name.lower().split("_")]
    return judges or list(names)


def texts_of(completions: Sequence[Sample | str]) -> list[str]:
    return [c if isinstance(c, str) else c.text for c in completions]


def check_scored(rows: Sequence[Row], rewards: Tensor) -> None:
    """For a script whose advantages cannot leave a sample out. `rewards` is [rows, group]."""
    if unscored := rewards.isnan().any(dim=1).nonzero()[:, 0].tolist():
        raise SharedError(
            f"on the row {rows[unscored[0]]!r:.200}, every reward is None or one ran out of "
            "time, and this script cannot leave a sample out: see docs/rewards.md"
        )
