"""Which weights sample which step.

Step s is sampled by the weights that step s - 1 - max_staleness left. The lag is fixed, and not
left to a race between the processes, so an asynchronous run repeats and resumes exactly.
"""

import json
import math
import os
import time
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from trierl.core import ranks
from trierl.core.batch import Sample
from trierl.core.chat import Chat
from trierl.core.errors import SharedError, UserError, note, together, warn
from trierl.data.files import plain_rows
from trierl.data.scores import Scores
from trierl.data.tasks import Task
from trierl.model.loading import choose_device
from trierl.model.policy import Policy
from trierl.model.sampling import sample
from trierl.rollouts.link import WeightSlots, nameless_file
from trierl.rollouts.process import WorkerProcess
from trierl.rollouts.worker import reward_name
from trierl.training.run import Run

# A resume that changes one of these drops the rollouts that were in flight.
SAMPLING_FLAGS = (
    *("seed", "batch_size", "num_samples_per_prompt", "max_new_tokens", "temperature", "top_k"),
)
GRACE_SECONDS = 15  # for the worker, of the 30 that torchrun and many schedulers give before a kill


@dataclass
class _Rollout:
    weights_step: int  # the step that left the weights which sample it
    samples: list[Sample] | None = None  # None while the worker has it
    scores: Scores | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    reward_error: str | None = None


class Rollouts:
    """Enter it before the `Run`, and give it to the run's `saved`. See `flags.add_rollouts`."""

    def __init__(self, args: Namespace, task: Task, policy: Policy) -> None:
        self._args, self._task, self._policy = args, task, policy
        self._has_worker = bool(args.max_staleness or args.rollout_device)
        # For a script that samples more within a step. After `take`, it has the newest weights.
        self.sampler = policy if self._has_worker else policy.frozen_copy()
        self._rollouts: dict[int, _Rollout] = {}  # by the step that trains on them
        self._failure: SharedError | None = None
        self._run: Run | None = None
        self._stop_at = math.inf
        self._cleanup = ExitStack()

    def __enter__(self) -> "Rollouts":
        if self._has_worker:
            with ExitStack() as stack:
                self._start_worker(stack)
                self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._cleanup.close()

    def take(self, run: Run) -> tuple[list[Sample], Scores]:
        """The samples and scores of the step under way. It also starts those of later steps."""
        self._run, step = run, run.step + 1
        self._rollouts = {s: rollout for s, rollout in self._rollouts.items() if s >= step}
        if self._has_worker:
            self._send_jobs(run)
        with run.timer("trainer_idle"):
            rollout = self._wait_for(step) if self._has_worker else self._sample_here(run)
            assert rollout.samples is not None
            if rollout.scores is None:  # also after a resume, as the reward may have been mended
                with run.timer("reward"):
                    rollout.scores = self._task.assess(run.rows(step), rollout.samples)
        run.log(staleness=run.step - rollout.weights_step)
        for phase, seconds in rollout.seconds.items():
            run.log_seconds(phase, seconds)
        if "sample" in rollout.seconds:  # in the worker, for this rank's share
            tokens = sum(len(x.completion_ids) for x in rollout.samples) // ranks.count()
            self._policy.meter.sampled_tokens += tokens
            self._policy.meter.sampling_seconds += rollout.seconds["sample"]
        return rollout.samples, rollout.scores

    def _sampling(self, step: int) -> dict[str, Any]:
        return {
            "samples_per_prompt": self._args.num_samples_per_prompt,
            "max_new_tokens": self._args.max_new_tokens,
            "top_k": getattr(self._args, "top_k", 0),
            "seed": self._args.seed,
            "step": step,
        }

    def _sample_here(self, run: Run) -> _Rollout:
        step = run.step + 1
        with run.timer("sample"):
            self.sampler.copy_from(self._policy)
            prompts = self._task.prompts(run.rows(step))
            return _Rollout(run.step, sample(self.sampler, prompts, **self._sampling(step)))

    def _start_worker(self, stack: ExitStack) -> None:
        args, task, policy = self._args, self._task, self._policy
        if os.name != "posix":
            raise UserError("the rollout worker needs Linux, macOS or WSL: pass --max_staleness 0")
        device = policy.device
        if args.rollout_device:
            device = choose_device(args.rollout_device, flag="--rollout_device")
        threads = torch.get_num_threads()
        if device.type == policy.device.type == "cpu":  # each takes half of the cores
            stack.callback(torch.set_num_threads, threads)
            torch.set_num_threads(max(1, threads // 2))
            threads = max(1, threads - threads // 2)
        stack.callback(os.close, file := nameless_file())
        self._slots = WeightSlots(file, policy, args.max_staleness + 1)
        self._worker = WorkerProcess(file)
        stack.callback(self._worker.end)
        precision = "bf16" if policy.bf16 else "fp32"
        self._worker.channel.send(
            {
                "flags": {
                    **plain_rows([vars(args)])[0],
                    "device": str(device),
                    "precision": precision,
                },
                "threads": threads,
                "cache_tokens": policy.cache_tokens,
                "merges_lora": policy.merges_lora,
                "sizes": self._slots.sizes,
                "task": task.name,
                "options": dict(task.options),
                "reward": reward_name(task),
                "correct_reward": task.correct_reward,
            }
        )
        note(f"rollout worker: on {device}, {args.max_staleness} steps behind (loads in step 1)")

    def _send_jobs(self, run: Run) -> None:
        last = min(run.step + 1 + self._args.max_staleness, run.total_steps)
        steps = [step for step in range(run.step + 1, last + 1) if step not in self._rollouts]
        if steps:
            self._slots.write(run.step)  # whatever last used this slot has been trained on
        for step in steps:
            rows = run.rows(step)
            own = ranks.share(len(rows))
            first_index = own.start * self._args.num_samples_per_prompt
            self._worker.channel.send(
                {
                    "rows": rows[own],
                    "prompts": [
                        [p.messages, p.uses_template] if isinstance(p, Chat) else p
                        for p in self._task.prompts(rows)[own]
                    ],
                    "sampling": {**self._sampling(step), "first_index": first_index},
                    "weights_step": run.step,
                    "version": self._policy.version,
                    "total_steps": run.total_steps,
                }
            )
            self._rollouts[step] = _Rollout(run.step)

    def _receive_until(self, last_step: int) -> None:
        """A failure is kept for the step that needs the rollout: earlier ones can still be used."""
        for step, rollout in self._rollouts.items():  # in the order that they were sent
            if step <= last_step and rollout.samples is None and not self._failure:
                try:
                    timeout = self._args.rollout_timeout
                    parts = together(partial(self._worker.receive, timeout, self._last_moment))
                except SharedError as error:
                    self._failure = error
                    return
                rollout.samples = [Sample.from_record(x) for part in parts for x in part["samples"]]
                rollout.reward_error = next(filter(None, (x["reward_error"] for x in parts)), None)
                if not rollout.reward_error:
                    rollout.scores = Scores.from_records([part["scores"] for part in parts])
                rollout.seconds = parts[ranks.rank()]["seconds"]

    def _last_moment(self) -> float:
        if self._run and self._run.must_stop_soon:
            self._stop_at = min(self._stop_at, time.monotonic() + GRACE_SECONDS)
        return self._stop_at

    def _wait_for(self, step: int) -> _Rollout:
        self._receive_until(step)
        if self._failure and self._rollouts[step].samples is None:
            raise self._failure
        if message := self._rollouts[step].reward_error:
            raise SharedError(message)
        return self._rollouts[step]

    def _settings(self) -> str:
        flags = [getattr(self._args, flag, None) for flag in SAMPLING_FLAGS]
        return json.dumps([flags, dict(self._task.options)], sort_keys=True)

    def state_dict(self) -> dict[str, Any]:
        """It waits for the rollouts in flight, as the weights behind them are in no checkpoint."""
        self._receive_until(max(self._rollouts, default=0))
        in_flight = {
            step: (rollout.weights_step, json.dumps([x.to_record() for x in rollout.samples]))
            for step, rollout in self._rollouts.items()
            if rollout.samples is not None
        }
        if lost := len(self._rollouts) - len(in_flight):
            warn(
                f"{lost} rollouts in flight are not saved: a resume samples them with newer weights"
            )
        return {"settings": self._settings(), "in_flight": in_flight}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for step, (weights_step, records) in state["in_flight"].items():
            is_fresh = step - 1 - weights_step <= self._args.max_staleness
            if is_fresh and state["settings"] == self._settings():
                samples = [Sample.from_record(record) for record in json.loads(records)]
                self._rollouts[step] = _Rollout(weights_step, samples)
