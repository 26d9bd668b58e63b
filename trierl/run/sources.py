"""A mixture's sources in a run: each as a run of its own would see it, and what is recorded."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

from trierl.config import TrainConfig
from trierl.core.algorithms import ALGORITHMS
from trierl.core.errors import UserError, note
from trierl.run.start import Start
from trierl.tasks.mixture import Mixture, SourceLimits, limit_of
from trierl.tasks.splits import Splits
from trierl.tasks.task import Task

Config = TypeVar("Config", bound=TrainConfig)


def each_source(
    config: Config, task: Mixture, splits: Splits
) -> Iterator[tuple[str, Config, Task, Splits]]:
    """Its name, the config with its limit, its task, and its rows."""
    for name, source in task.sources.items():
        limit = limit_of(config.max_new_tokens, name)
        yield name, replace(config, max_new_tokens=limit), source, splits.by_source[name]


def shares_of(task: Mixture, splits: Splits) -> dict[str, float]:
    """Of the rows that training sees."""
    weights = task.weights_for(splits.train)
    return {name: weights.get(name, 0) / sum(weights.values()) for name in task.sources}


def describe_sources(task: Task, splits: Splits, limit: int | None) -> dict[str, Any]:
    """For run.json."""
    if not isinstance(task, Mixture):
        return {}
    shares = shares_of(task, splits).items()
    return {"sources": {x: {"share": s, "max_new_tokens": limit_of(limit, x)} for x, s in shares}}


def with_resumed_limits(config: Config, task: Task, start: Start) -> Config:
    """--max_new_tokens records the largest limit. If it is unchanged, each source keeps its own."""
    recorded = (start.record or {}).get("sources")
    is_unchanged = config.max_new_tokens == start.recorded_flags.get("max_new_tokens")
    if not (isinstance(task, Mixture) and recorded and is_unchanged):
        return config
    limits = {name: source["max_new_tokens"] for name, source in recorded.items()}
    return replace(config, max_new_tokens=SourceLimits(limits))


def note_sources(task: Mixture, splits: Splits, limit: int) -> None:
    for name, share in shares_of(task, splits).items():
        note(f"source {name}: {share:.1%} of training, up to {limit_of(limit, name):,} new tokens")


def check_length_penalty(config: TrainConfig, limit: int) -> None:
    """A script's overlong penalty knows one limit, so it would never reach a shorter source."""
    flags = config.as_flags()
    if "overlong_share" not in flags or not isinstance(limit, SourceLimits):
        return
    share = flags["overlong_share"]
    if share is None and (algorithm := ALGORITHMS.get(flags.get("algorithm", ""))):
        share = algorithm.overlong_share
    if share and len(set(limit.by_source.values())) > 1:
        limits = ", ".join(f"{name} {tokens}" for name, tokens in limit.by_source.items())
        raise UserError(
            f"the overlong penalty needs one limit, and the sources have several ({limits}): "
            "pass --max_new_tokens, or --overlong_share 0"
        )
