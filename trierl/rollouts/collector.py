"""The collector, which gives each training step its trajectories.

Step s is sampled by the weights that step s - 1 - max_staleness left. The lag is fixed, and not
left to a race between the processes, so an asynchronous run repeats and resumes exactly.
"""

import json
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from trierl.config import RLConfig
from trierl.core import ranks
from trierl.core.curriculum import Stages
from trierl.core.errors import SharedError, together, warn
from trierl.core.trajectory import Trajectories, Trajectory
from trierl.data.files import Row
from trierl.model.policy import Policy
from trierl.rewards.scores import Scores, check_scored
from trierl.rollouts.episode_images import made_in, pack_images, share_images, unpack_images
from trierl.rollouts.player import RolloutOptions, add_scores
from trierl.rollouts.rollout import player_of
from trierl.rollouts.worker.process import NoWorker, WorkerProcess
from trierl.tasks.task import Task

# A resume that changes one of these drops the rollouts that were in flight.
SAMPLING_FLAGS = (
    "seed",
    "batch_size",
    "num_samples_per_prompt",
    "max_new_tokens",
    "temperature",
    "top_k",
    "top_p",
)
GRACE_SECONDS = 15  # for the worker, of the 30 that torchrun and many schedulers give before a kill


class Progress(Protocol):
    """What the collector needs of a `TrainingRun`."""

    step: int  # the last one finished
    total_steps: int

    @property
    def must_stop_soon(self) -> bool: ...
    def rows(self, step: int) -> list[Row]: ...
    def log(self, **values: Any) -> None: ...
    def log_seconds(self, phase: str, seconds: float) -> None: ...


@dataclass
class _InFlight:
    """A step's rollout, from when the worker is asked for it until it has been trained on."""

    weights_step: int  # the step that left the weights which sample it
    records: list[dict[str, Any]] | None = None  # None until the worker has sent it
    scores: Scores | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    reward_error: str | None = None

    def conversations(self) -> Iterator[Trajectory]:
        """Its episodes with tools or an agent."""
        return (Trajectory.from_record(x) for x in self.records or [] if x.get("messages"))


class Collector:
    """Samples from a frozen old policy, here or in a worker, and scores the samples.

    Enter it before the `TrainingRun`, and put it in the run's `saved` for the rollouts in flight.
    With `allow_unscored`, a reward of None becomes NaN, and is not an error.
    """

    def __init__(
        self, config: RLConfig, task: Task, policy: Policy, *, allow_unscored: bool = False
    ) -> None:
        self._config, self._task, self._policy = config, task, policy
        self._player = player_of(task)
        self._allow_unscored = allow_unscored
        # For a script that samples more within a step. After `collect`, it has the newest weights.
        samples_elsewhere = config.has_worker or policy.external_sampler
        self.old_policy = policy if samples_elsewhere else policy.frozen_copy()
        self._in_flight: dict[int, _InFlight] = {}  # by the step that trains on them
        self._failure: SharedError | None = None
        self._run: Progress | None = None
        self._stop_at = math.inf
        self._cleanup = ExitStack()

    def __enter__(self) -> Any:
        if self._config.has_worker:
            with ExitStack() as stack:
                self._worker: WorkerProcess | NoWorker = NoWorker(self._policy)
                if ranks.is_main() or not self._policy.shares_sampler:
                    self._worker = WorkerProcess(self._config, self._task, self._policy, stack)
                self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._run = None  # the run holds the collector, and a cycle would keep the model alive
        self._cleanup.close()

    def collect(self, run: Progress, stage: Stages = -1) -> Trajectories:
        """The trajectories of the step under way. With a worker, it also starts later steps'.

        `stage` is that of an environment's curriculum, for the trajectories that start now.
        """
        self._run = run
        start = time.perf_counter()
        rows = run.rows(run.step + 1)
        self._in_flight = {step: x for step, x in self._in_flight.items() if step > run.step}
        if self._config.has_worker:
            self._send_jobs(run, stage)
            rollout = self._wait_for(run.step + 1)
            trajectories = self._player.from_records(rows, rollout.records or [])
            if "sample" in rollout.seconds:  # the worker's, for this rank's share
                workers = 1 if self._policy.shares_sampler else ranks.count()
                tokens = sum(len(x.completion_ids) for x in trajectories.samples) // workers
                self._policy.meter.sampled_tokens += tokens
                self._policy.meter.sampling_seconds += rollout.seconds["sample"]
        else:
            self.old_policy.copy_from(self._policy)
            prompts = self._player.prompts(rows)
            options = RolloutOptions.for_step(self._config, run.step + 1)
            trajectories = self._player.play(self.old_policy, rows, prompts, options, stage)
            rollout = _InFlight(run.step, seconds={"sample": time.perf_counter() - start})
        if not self._player.scores_while_playing:
            self._score(trajectories, rollout)
        if not self._allow_unscored:
            check_scored(trajectories.rows, trajectories.rewards)
        trajectories.seconds = {**rollout.seconds, "trainer_idle": time.perf_counter() - start}
        for phase, seconds in trajectories.seconds.items():
            run.log_seconds(phase, seconds)
        run.log(staleness=run.step - rollout.weights_step)
        return trajectories

    def _score(self, trajectories: Trajectories, rollout: _InFlight) -> None:
        """Here, unless the worker has. A resume scores again, as the reward may be mended."""
        if rollout.scores is None:
            start = time.perf_counter()
            rollout.scores = self._task.assess(trajectories.rows, trajectories.samples)
            rollout.seconds["reward"] = time.perf_counter() - start
        add_scores(trajectories, rollout.scores)

    @property
    def _source_limits(self) -> dict[str, int] | None:
        """A mixture's, which JSON would not keep with the limit itself."""
        return getattr(self._config.token_limit, "by_source", None)

    def _send_jobs(self, run: Progress, stage: Stages) -> None:
        last = min(run.step + 1 + self._config.max_staleness, run.total_steps)
        steps = [step for step in range(run.step + 1, last + 1) if step not in self._in_flight]
        if steps:
            self._worker.send_weights(run.step)
        for step in steps:
            rows = run.rows(step)
            own = self._policy.sampling_share(len(rows))
            self._worker.send_job(
                rows[own],
                self._player.prompts(rows)[own],
                options=vars(RolloutOptions.for_step(self._config, step, own.start)),
                source_limits=self._source_limits,
                stage=stage,
                weights_step=run.step,
                version=self._policy.version,
                total_steps=run.total_steps,
            )
            self._in_flight[step] = _InFlight(run.step)

    def _receive_until(self, last_step: int) -> None:
        """A failure is kept for the step that needs the rollout: earlier ones can still be used."""
        for step, rollout in self._in_flight.items():  # in the order that they were sent
            if step <= last_step and rollout.records is None and not self._failure:
                try:
                    timeout = self._config.rollout_timeout
                    parts = together(partial(self._worker.receive, timeout, self._last_moment))
                except SharedError as error:
                    self._failure = error
                    return
                rollout.records = [record for part in parts for record in part["records"]]
                share_images(rollout.conversations())
                rollout.reward_error = next(filter(None, (x["reward_error"] for x in parts)), None)
                if any(part["scores"] for part in parts):
                    rollout.scores = Scores.from_records([part["scores"] for part in parts])
                rollout.seconds = parts[ranks.rank()]["seconds"]

    def _last_moment(self) -> float:
        if self._run and self._run.must_stop_soon:
            self._stop_at = min(self._stop_at, time.monotonic() + GRACE_SECONDS)
        return self._stop_at

    def _wait_for(self, step: int) -> _InFlight:
        self._receive_until(step)
        if self._failure and self._in_flight[step].records is None:
            raise self._failure
        message = self._in_flight[step].reward_error
        if message:
            raise SharedError(message)
        return self._in_flight[step]

    def _settings(self) -> str:
        """What the rollouts in flight depend on, as JSON."""
        settings = {flag: getattr(self._config, flag) for flag in SAMPLING_FLAGS}
        limits = self._player.limits  # of which tool_workers changes no sample
        settings["tool_limits"] = limits and {
            k: x for k, x in limits.items() if k != "tool_workers"
        }
        settings["source_limits"] = self._source_limits
        settings["source_weights"] = self._task.weights
        settings["task_options"] = dict(self._task.options)
        return json.dumps(settings)

    def state_dict(self) -> dict[str, Any]:
        """It waits for the rollouts in flight, as the weights behind them are in no checkpoint."""
        self._receive_until(max(self._in_flight, default=0))
        received = {
            step: (rollout.weights_step, json.dumps(rollout.records))
            for step, rollout in self._in_flight.items()
            if rollout.records is not None
        }
        lost = len(self._in_flight) - len(received)
        if lost:
            warn(
                f"{lost} rollouts in flight are not saved: a resume samples them with newer weights"
            )
        state = {"settings": self._settings(), "in_flight": received}
        episodes = (x for rollout in self._in_flight.values() for x in rollout.conversations())
        images = pack_images(made_in(episodes))
        return {**state, "images": images} if images else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if json.loads(state["settings"]) != json.loads(self._settings()):
            return
        unpack_images(state.get("images", {}))
        for step, (weights_step, records) in state["in_flight"].items():
            is_fresh = step - 1 - weights_step <= self._config.max_staleness
            if is_fresh:
                self._in_flight[step] = _InFlight(weights_step, json.loads(records))
