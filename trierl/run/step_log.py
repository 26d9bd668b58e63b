"""What a script can log during a step."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from trierl.config import RLConfig, TrainConfig
from trierl.core import ppo, ranks
from trierl.core.batch import Sample
from trierl.core.errors import UserError
from trierl.core.trajectory import Trajectories, Trajectory
from trierl.data.files import Row, plain_rows
from trierl.model.meter import Meter
from trierl.rollouts.rollout import player_of
from trierl.run.metrics import StallWatch, StepMetrics, peak_bytes, rollout_metrics, unscored_shares
from trierl.run.thumbnails import Thumbnails
from trierl.run.trackers import Tracker
from trierl.tasks.task import Task


class StepLog:
    """The part of `TrainingRun` that collects a step's figures, until the step ends."""

    config: TrainConfig
    _tracker: Tracker  # from when the run is entered
    _learns_from_rewards: bool

    def __init__(
        self, task: Task, rows: list[Row], device: torch.device, total_steps: int, logs_all: bool
    ) -> None:
        self.task, self._logs_all = task, logs_all
        self._metrics = StepMetrics(device)
        self._examples: list[dict[str, Any]] = []
        self._origins: list[tuple[dict[str, Any], Trajectory]] = []  # of each example
        self._episodes: list[dict[str, Any]] = []  # of the step under way
        self._episode_lines: list[str] = []  # of the steps since the last checkpoint
        self._stalls = StallWatch(min(10, total_steps), task, lambda: task.has_answers(rows))

    def timer(self, phase: str) -> AbstractContextManager[None]:
        return self._metrics.timer(phase)

    def _log_meter(self, meter: Meter) -> None:
        """What the engine has measured. Figures that differ between reruns go under time/."""
        metrics = self._metrics
        fresh_tokens = int(meter.fresh_tokens)
        if fresh_tokens:
            metrics.add_total("train/sampler_gap", meter.gap_sum, fresh_tokens)
        if meter.sampled_tokens:
            rate = meter.sampled_tokens / meter.sampling_seconds
            metrics.add_sum("time/sampled_tokens_per_second", rate)
        peak = peak_bytes(metrics.device)
        if peak:
            metrics.add_unshared("time/peak_memory_gb", peak / 1e9)

    def log_seconds(self, phase: str, seconds: float) -> None:
        """Like `timer`, for time that was measured elsewhere."""
        self._metrics.add_unshared(f"time/{phase}", seconds)

    def log(self, **values: Tensor | float) -> None:
        """Log as train/NAME the mean of all the elements given under NAME in this step."""
        for name, value in values.items():
            self._metrics.add_mean(f"train/{name}", value)

    def log_sum(self, **values: Tensor | float) -> None:
        """Log as train/NAME the sum of what is given in this step, such as shares of a loss.

        Under torchrun, the sum is also over the ranks.
        """
        for name, value in values.items():
            self._metrics.add_sum(f"train/{name}", value)

    def log_update(self, loss: Tensor, log_ratio: Tensor, is_clipped: Tensor | None) -> None:
        """Log a micro-batch's part of train/loss, train/kl and train/clip_fraction.

        A scalar `loss` is the micro-batch's share of one pass over the step's samples, and the mean
        pass is logged. Of [T] losses, the mean token is. The KL is estimated from [T] `log_ratio`.
        """
        if loss.dim() == 0:
            self.log_sum(loss=loss / self.config.part(RLConfig).ppo_epochs)
        else:
            self.log(loss=loss)
        self.log(kl=ppo.kl_estimate(log_ratio.detach()))
        if is_clipped is not None:
            self.log(clip_fraction=is_clipped)

    def count(self, name: str) -> None:
        """Log as train/NAME how often this step did something that all ranks do together."""
        self._metrics.add_unshared(f"train/{name}", 1)

    def log_as(self, name: str, values: Tensor | float) -> None:
        """Like `log`, under a full name such as env/reward_mean."""
        self._metrics.add_mean(name, values)

    def log_table(self, name: str, **columns: Sequence[Any]) -> None:
        """Send this step's table to wandb."""
        self._tracker.tables[name] = columns

    def log_histogram(self, name: str, values: Tensor) -> None:
        """Send this step's histogram to wandb or TensorBoard."""
        self._tracker.histograms[name] = values.detach().flatten().cpu().double().numpy()

    def log_trajectories(self, trajectories: Trajectories) -> None:
        """Log reward, entropy and so on, and keep the first row's samples for samples.jsonl."""
        earlier = len(self._examples)
        player_of(self.task).log(self, trajectories)
        groups = [iter(group) for group in trajectories.groups]
        self._origins += [(x, next(groups[x.get("group", 0)])) for x in self._examples[earlier:]]

    def log_advantages(
        self, samples: Sequence[Sample], advantages: Tensor, keep: Tensor | None = None
    ) -> None:
        """Add to samples.jsonl the advantage that each sample is trained on.

        Call it after `log_trajectories`. A sample that is not among `samples`, or for which `keep`
        is false, gets null. An episode gets the mean over its turns.
        """
        values = advantages.flatten().tolist()
        kept = [True] * len(values) if keep is None else keep.flatten().tolist()
        # By identity, as a group often holds equal samples.
        trained = {id(s): x for s, x, is_kept in zip(samples, values, kept, strict=True) if is_kept}
        for example, trajectory in self._origins:
            keys = [id(turn.sample) for turn in trajectory.turns]
            own = [trained[key] for key in keys if key in trained]
            example["advantage"] = fmean(own) if own else None

    def log_completions(self, trajectories: Trajectories, shown: Sequence[str] = ()) -> None:
        """For a player whose trajectories earn one reward. Examples get their `shown` fields."""
        samples = [trajectory.joined() for trajectory in trajectories]
        metrics = rollout_metrics(samples, trajectories.rewards, trajectories.correct)
        if not self._learns_from_rewards:
            del metrics["no_signal_share"]
        self.log(**metrics)
        by_reward = unscored_shares(trajectories)
        for name, value in (trajectories.metrics | by_reward).items():
            self.log_as(name, value)
        if self._learns_from_rewards:
            self._stalls.observe_unscored(metrics["unscored_share"], by_reward)
        self._stalls.observe(metrics)
        extras = plain_rows([trajectories.extras])[0]
        size = trajectories.group_size
        for index, trajectory in enumerate(trajectories if self._logs_all else trajectories[:size]):
            turn = trajectory.last_turn
            example: dict[str, Any] = {
                "prompt": str(trajectory.prompt),
                "completion": turn.sample.text,
                "reward": None if math.isnan(turn.reward) else turn.reward,
                "stop_reason": turn.sample.stop_reason,
                "correct": bool(trajectory.success),
            }
            if index % size == 0:
                example |= self._solution_of(trajectory.row)
            example |= {name: getattr(trajectory, name) for name in shown}
            if self._logs_all:
                example["group"] = index // size
            parts = trajectory.reward_parts
            if len(parts) > 1:
                example["parts"] = {name: None if math.isnan(x) else x for name, x in parts.items()}
            logged = {name: values[index] for name, values in extras.items() if index < len(values)}
            logged |= trajectory.extra
            self._examples.append({**example, "extra": logged} if logged else example)

    def _solution_of(self, row: Row) -> dict[str, str]:
        """A right answer, from which `trierl inspect` sees what answers should be like."""
        with suppress(UserError):  # RL needs no solution, so a faulty one must not end the run
            answers = [] if self.task.slow_solution else self.task.right_answers(row)
            if answers:
                return {"solution": answers[0]}
        return {}

    def warn_if_lasting(self, signs: Mapping[str, bool]) -> None:
        """For a player: give each warning once, when it has held for several steps in a row."""
        self._stalls.observe_signs(signs)

    def keep_episodes(self, episodes: Sequence[Trajectory]) -> None:
        """For a player: keep examples, and every turn of each episode for the next checkpoint."""
        size = episodes.group_size if isinstance(episodes, Trajectories) else 1
        self._examples += [
            {
                "prompt": episode.turns[0].prompt,
                "completion": episode.actions,
                "reward": episode.total_reward,
                "stop_reason": "length" if episode.truncated else "stop",
                **({"group": index // size} if self._logs_all else {}),
            }
            for index, episode in enumerate(episodes if self._logs_all else episodes[:1])
        ]
        self._episodes += [episode.describe() for episode in episodes if ranks.is_main()]

    def _take_files(self) -> dict[str, list[str]]:
        """The lines of the logs that go into a checkpoint, by file name."""
        lines, self._episode_lines = self._episode_lines, []
        return {"episodes.jsonl": lines} if lines else {}

    @cached_property
    def _thumbnails(self) -> Thumbnails:
        return Thumbnails(Path(self.config.output_dir))

    def _take_step(self, step: int) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """`_take_logged`, once the examples' pictures are in the run's folder."""
        if ranks.is_main():
            self._thumbnails.keep(self._examples)
        return self._take_logged(step)

    def _take_logged(self, step: int) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """The step's metrics and examples. What is logged next belongs to the next step."""
        taken = self._metrics.values(), self._examples
        self._episode_lines += [json.dumps({"step": step, **x}) + "\n" for x in self._episodes]
        self._metrics, self._examples, self._episodes = StepMetrics(self._metrics.device), [], []
        self._origins = []
        return taken
