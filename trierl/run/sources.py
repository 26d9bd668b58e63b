"""A mixture's sources in a run: their shares and limits, as they are shown and recorded."""

from dataclasses import replace
from typing import Any, TypeVar

from trierl.config import TrainConfig
from trierl.core.algorithms import ALGORITHMS
from trierl.core.errors import UserError, note
from trierl.run.start import Start
from trierl.tasks.sources import SourceLimits, limit_of
from trierl.tasks.splits import Splits
from trierl.tasks.task import Task

Config = TypeVar("Config", bound=TrainConfig)


def shares_of(task: Task, splits: Splits) -> dict[str, float]:
    """Of the rows that training sees."""
    weights = task.weights_for(splits.train)
    return {name: weights.get(name, 0) / sum(weights.values()) for name in task.parts}


def describe_sources(task: Task, splits: Splits, limit: int | None) -> dict[str, Any]:
    """For run.json."""
    shares = shares_of(task, splits)
    return {x: {"share": shares[x], "max_new_tokens": limit_of(limit, x)} for x in task.sources}


def with_resumed_limits(config: Config, start: Start) -> Config:
    """--max_new_tokens records the largest limit. If it is unchanged, each source keeps its own."""
    recorded = (start.record or {}).get("sources")
    is_unchanged = config.max_new_tokens == start.recorded_flags.get("max_new_tokens")
    if not (recorded and is_unchanged):
        return config
    limits = {name: source["max_new_tokens"] for name, source in recorded.items()}
    return replace(config, max_new_tokens=SourceLimits(limits))


def note_sources(task: Task, splits: Splits, limit: int) -> None:
    shares = shares_of(task, splits)
    for name in task.sources:
        share = shares[name]
        note(f"source {name}: {share:.1%} of training, up to {limit_of(limit, name):,} new tokens")


def check_length_penalty(config: TrainConfig, limit: int) -> None:
    """A script's overlong penalty knows one limit, so it would never reach a shorter source."""
    flags = config.as_flags()
    if "overlong_share" not in flags or not isinstance(limit, SourceLimits):
        return
    share = flags["overlong_share"]
    algorithm = ALGORITHMS.get(flags.get("algorithm", ""))
    if share is None and algorithm:
        share = algorithm.overlong_share
    if share and len(set(limit.by_source.values())) > 1:
        limits = ", ".join(f"{name} {tokens}" for name, tokens in limit.by_source.items())
        raise UserError(
            f"the overlong penalty needs one limit, and the sources have several ({limits}): "
            "pass --max_new_tokens, or --overlong_share 0"
        )
