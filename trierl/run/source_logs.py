"""A mixture's step, logged by source and in total."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch

from trierl.config import TrainConfig
from trierl.core.trajectory import Trajectories
from trierl.data.files import Row
from trierl.run.metrics import rollout_metrics
from trierl.run.step_log import StepLog
from trierl.tasks.sources import metric_of_source, naming_source
from trierl.tasks.task import Task

Metrics = dict[str, float]


class SourceLog(StepLog):
    """What a run on this source alone would log and warn of."""

    def __init__(self, name: str, learns_from_rewards: bool, *arguments: Any) -> None:
        """`arguments` are those of `StepLog`."""
        super().__init__(*arguments)
        self._stalls.prefix = f"source {name}: "
        self._learns_from_rewards = learns_from_rewards

    def take(self, trajectories: Trajectories) -> tuple[Metrics, list[dict[str, Any]]]:
        self.log_trajectories(trajectories)
        return self._take_logged(0)


class SourceLogs:
    def __init__(
        self,
        task: Task,
        rows: Sequence[Row],
        device: torch.device,
        total_steps: int,
        config: TrainConfig,
    ) -> None:
        self._task = task
        self._logs: dict[str, SourceLog] = {}
        by_source = task.split(rows)
        for name, source in task.sources.items():
            own = source, by_source.get(name, []), device, total_steps, config.log_samples == "all"
            self._logs[name] = SourceLog(name, config.learns_from_rewards, *own)

    def take(self, trajectories: Trajectories) -> tuple[Metrics, list[dict[str, Any]]]:
        """The metrics, and the lines for samples.jsonl."""
        groups, metrics, examples = trajectories.groups, {}, []
        means: dict[str, list[tuple[float, int]]] = {}  # each source's, and its count
        for name, places in self._task.places(trajectories.rows).items():
            own = _as_its_source_played([groups[place] for place in places])
            with naming_source(name):
                own_metrics, own_examples = self._logs[name].take(own)
            for metric, value in own_metrics.items():
                metrics[metric_of_source(metric, name)] = value
                means.setdefault(metric, []).append((value, _samples_behind(metric, own)))
            metrics[metric_of_source("train/rows", name)] = len(places)
            for example in own_examples:
                group = places[example.get("group", 0)]
                examples.append({"source": name, **example, "group": group})
        totals = {metric: fmean(*zip(*pairs, strict=True)) for metric, pairs in means.items()}
        samples = [trajectory.joined() for trajectory in trajectories]
        exact = rollout_metrics(samples, trajectories.rewards, trajectories.correct)
        totals |= {f"train/{x}": value for x, value in exact.items() if f"train/{x}" in totals}
        return totals | metrics, examples


def _as_its_source_played(groups: Sequence[Trajectories]) -> Trajectories:
    """With the source's own rows, and what its rewards logged."""
    own = [replace(x, row=x.row["row"]) for group in groups for x in group]
    trajectories = Trajectories(own, len(groups[0]))
    for name in dict.fromkeys(name for trajectory in own for name in trajectory.metrics):
        trajectories.metrics[name] = fmean(x.metrics[name] for x in own if name in x.metrics)
    return trajectories


def _samples_behind(metric: str, trajectories: Trajectories) -> int:
    """A reward's mean leaves out the samples that it declined."""
    kind, _, name = metric.partition("/")
    if kind != "reward":
        return len(trajectories)
    return max(1, sum(not math.isnan(x.reward_parts.get(name, 0)) for x in trajectories))
