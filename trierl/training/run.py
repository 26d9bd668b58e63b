"""A run's bookkeeping: which rows come next, what is logged, and when things are saved."""

import json
import math
import platform
import sys
import uuid
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from filelock import FileLock, Timeout
from torch import Tensor
from tqdm import tqdm

from trierl.core.batch import Sample
from trierl.core.errors import UserError, note, warn
from trierl.core.run_folder import RUN_FILE, Origin, list_checkpoints, read_origin, read_record
from trierl.core.seeds import generator
from trierl.core.version import __version__
from trierl.data.files import Row
from trierl.data.splits import Splits
from trierl.data.tasks import Task
from trierl.model.loading import read_tensors
from trierl.model.optimizer import Optimizer, cosine_schedule
from trierl.model.sampling import sample
from trierl.training import checkpoints
from trierl.training.metrics import StallWatch, StepMetrics, rollout_metrics
from trierl.training.signals import deferred_stop
from trierl.training.trackers import Tracker, check_tracker


@lru_cache(maxsize=1)
def _epoch_order(seed: int, epoch: int, rows: int) -> np.ndarray:
    return generator(seed, "data order", epoch).permutation(rows)


def rows_for_step(rows: Sequence[Row], batch_size: int, seed: int, step: int) -> list[Row]:
    """Every epoch visits each row once, in an order of its own. Steps count from 1."""
    epoch, batch = divmod(step - 1, math.ceil(len(rows) / batch_size))
    order = _epoch_order(seed, epoch, len(rows))
    return [rows[index] for index in order[batch * batch_size : (batch + 1) * batch_size]]


class Run:
    """Enter it with `with`, then loop over `steps()`. It logs, evaluates and saves between them."""

    def __init__(self, args: Namespace, task: Task, splits: Splits, optimizer: Optimizer) -> None:
        self.args, self.task, self.splits = args, task, splits
        self.optimizer, self.policy = optimizer, optimizer.policy
        self.dir = Path(args.output_dir)
        self.steps_per_epoch = math.ceil(len(splits.train) / args.batch_size)
        self.total_steps: int = args.max_steps or args.num_epochs * self.steps_per_epoch
        self.step = 0  # the last one finished
        self.learning_rate = 0.0  # for the step under way
        self._dev_rows = splits.dev[: args.eval_limit] if args.eval_interval else []
        self._metrics = StepMetrics(self.policy.device)
        self._stalls = StallWatch(min(10, self.total_steps), task.correct_reward)
        self._shown: dict[str, float] = {}
        self._examples: list[dict[str, Any]] = []
        self._avg_reward: float | None = None
        self._best = Origin()
        self._saved_step = 0
        self._version_at_step_end = 0

    def __enter__(self) -> "Run":
        check_tracker(self.args.report_to)
        self.dir.mkdir(parents=True, exist_ok=True)
        if self.args.save_path:
            Path(self.args.save_path).parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(self.dir / ".lock", timeout=0))
            except Timeout:
                raise UserError(f"--output_dir {self.dir} is in use by another run") from None
            self._signals = stack.enter_context(deferred_stop())
            checkpoints.recover(self.dir)
            run_id = self._resume() if self.args.resume else self._start()
            self._write_run_file(run_id)
            self._tracker = Tracker(self.args, run_id, self.step + 1)
            stack.push(lambda error_type, *_: self._tracker.close(failed=error_type is not None))
            note(f"run: {self.dir} ({self.total_steps:,} steps)")
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        try:
            # After an error, the weights can be saved only if they hold no part of a step.
            is_whole = self.policy.version == self._version_at_step_end
            if isinstance(error[1], Exception) and is_whole and self.step > self._saved_step:
                self._save_checkpoint()
                note(f"saved step {self.step} in {self.dir}; --resume continues from there")
        except UserError as save_error:
            if str(save_error) != str(error[1]):
                warn(str(save_error))
        finally:
            self._cleanup.__exit__(*error)

    def steps(self) -> Iterator[tuple[int, list[Row]]]:
        """Yield (step, its training rows), counting from 1."""
        args = self.args
        if self.step == 0 and self._dev_rows:
            self._metrics.add_mean("dev/start_accuracy", self._dev_accuracy())
        redraw = 0.2 if sys.stderr.isatty() else 10  # seconds; a log file keeps every redraw
        with tqdm(
            initial=self.step, total=self.total_steps, unit="step", mininterval=redraw
        ) as bar:
            for step in range(self.step + 1, self.total_steps + 1):
                schedule = cosine_schedule(step, self.total_steps, args.warmup_steps)
                self.learning_rate = args.learning_rate * schedule
                with self.timer("step"):
                    yield step, rows_for_step(self.splits.train, args.batch_size, args.seed, step)
                self._finish_step(step)
                bar.set_postfix(
                    {name: f"{x:.3f}" for name, x in self._shown.items()}, refresh=False
                )
                bar.update()
                if self._signals and step < self.total_steps:
                    bar.close()
                    self._save_checkpoint()
                    note(f"saved step {step}; continue with --resume --output_dir {self.dir}")
                    raise SystemExit(128 + self._signals[0])
        checkpoints.save_model(self.dir / "final", self.policy, self._origin())
        best = self._best
        chosen = (
            f"; best on dev is {best.dev_accuracy:.1%}, at step {best.step}" if best.step else ""
        )
        note(f"finished {self.dir}{chosen}")

    def timer(self, phase: str) -> AbstractContextManager[None]:
        return self._metrics.timer(phase)

    def log(self, **values: Tensor | float) -> None:
        """Log as train/NAME the mean of all the elements given under NAME in this step."""
        for name, value in values.items():
            self._metrics.add_mean(f"train/{name}", value)

    def log_sum(self, **values: Tensor | float) -> None:
        """Log as train/NAME the sum of what is given in this step, such as shares of a loss."""
        for name, value in values.items():
            self._metrics.add_sum(f"train/{name}", value)

    def log_rollouts(self, rows: Sequence[Row], samples: Sequence[Sample], rewards: Tensor) -> None:
        """Log reward, entropy and so on, and keep the first prompt's samples for samples.jsonl."""
        metrics = rollout_metrics(samples, rewards)
        self.log(**metrics)
        self._stalls.observe(metrics)
        prompt = self.task.prompt(rows[0])
        self._examples += [
            {"prompt": prompt, "completion": s.text, "reward": reward, "stop_reason": s.stop_reason}
            for s, reward in zip(samples, rewards[0].tolist(), strict=False)
        ]

    def _is_due(self, interval: int, step: int) -> bool:
        return step == self.total_steps or (interval > 0 and step % interval == 0)

    def _finish_step(self, step: int) -> None:
        self.log(lr=self.learning_rate)
        if (reward := self._metrics.values().get("train/reward")) is not None:
            previous = reward if self._avg_reward is None else self._avg_reward
            self._avg_reward = self._shown["reward"] = 0.9 * previous + 0.1 * reward
            self.log(avg_reward=self._avg_reward)
        elif (loss := self._metrics.values().get("train/loss")) is not None:
            self._shown["loss"] = loss
        self.step, self._version_at_step_end = step, self.policy.version
        try:
            if self._dev_rows and self._is_due(self.args.eval_interval, step):
                self._evaluate()
        finally:
            metrics = self._metrics.values()
            self._append("metrics.jsonl", [metrics])
            self._append("samples.jsonl", self._examples)
            self._metrics, self._examples = StepMetrics(self.policy.device), []
        self._tracker.log(step, metrics)
        if self._is_due(self.args.save_interval, step):
            self._save_checkpoint()

    def _append(self, name: str, records: Sequence[dict[str, Any]]) -> None:
        with (self.dir / name).open("a") as file:
            file.writelines(json.dumps({"step": self.step, **record}) + "\n" for record in records)

    def _dev_accuracy(self) -> float:
        with self.timer("eval"):
            prompts, limit = self.task.prompts(self._dev_rows), self.args.max_new_tokens
            samples = sample(self.policy, prompts, max_new_tokens=limit, greedy=True)
            correct = self.task.score(self._dev_rows, samples) >= self.task.correct_reward
        self._shown["dev"] = correct.double().mean().item()
        return self._shown["dev"]

    def _evaluate(self) -> None:
        accuracy = self._dev_accuracy()
        self._metrics.add_mean("dev/accuracy", accuracy)
        if accuracy >= (self._best.dev_accuracy or 0):
            self._best = self._origin(accuracy)
            checkpoints.save_model(self.dir / "best", self.policy, self._best)

    def _origin(self, dev_accuracy: float | None = None) -> Origin:
        return Origin(
            task=self.task.name,
            data=self.splits.source,
            data_hash=self.splits.hash,
            split_seed=self.args.split_seed,
            max_new_tokens=self.args.max_new_tokens,
            step=self.step,
            dev_accuracy=dev_accuracy,
            model_name=self.args.model_name,
        )

    def _save_checkpoint(self) -> None:
        if self._saved_step == self.step:
            return
        state = {
            "step": self.step,
            "policy_version": self.policy.version,
            "optimizer": self.optimizer.adamw.state_dict(),
            "avg_reward": self._avg_reward,
            "log_sizes": {name: (self.dir / name).stat().st_size for name in checkpoints.LOG_FILES},
        }
        if self.args.save_path:  # first, so that a finished checkpoint implies a finished file
            epoch = (self.step - 1) // self.steps_per_epoch
            info = {**vars(self.args), **asdict(self._origin()), "epoch": epoch}
            checkpoints.save_state_dict(Path(self.args.save_path), self.policy, info)
        folder = self.dir / f"checkpoint-{self.step}"
        checkpoints.save_model(folder, self.policy, self._origin(), state)
        self._saved_step = self.step
        for old in list_checkpoints(self.dir)[: -self.args.keep_checkpoints]:
            checkpoints.remove(old)

    def _start(self) -> str:
        for path in checkpoints.run_contents(self.dir):
            if not self.args.overwrite:
                raise UserError(f"--output_dir {self.dir} was just taken by another run")
            checkpoints.remove(path)
        return uuid.uuid4().hex[:12]

    def _resume(self) -> str:
        record = read_record(self.dir / RUN_FILE)
        log_sizes = {}
        if saved := list_checkpoints(self.dir):
            state = read_tensors(saved[-1] / "state.pt")
            try:
                self.optimizer.adamw.load_state_dict(state["optimizer"])
                self.step = self._saved_step = state["step"]
                self.policy.version = self._version_at_step_end = state["policy_version"]
                self._avg_reward, log_sizes = state["avg_reward"], state["log_sizes"]
            except (KeyError, TypeError, ValueError) as error:
                raise UserError(f"{saved[-1]}: state.pt does not belong to this model") from error
        if self.step > self.total_steps:
            raise UserError(f"--resume: {self.dir} is at step {self.step}; raise --max_steps")
        note(f"resuming after step {self.step}")
        for flag, old in record["flags"].items():
            new = getattr(self.args, flag)
            if new != old and flag not in ("resume", "overwrite", "output_dir"):
                warn(f"--{flag} was {old}, and from here on is {new}")
        if (self.dir / "best").is_dir():
            self._best = read_origin(str(self.dir / "best"))
        if self.step < self.total_steps:
            checkpoints.remove(self.dir / "final")
        for name in checkpoints.LOG_FILES:  # lines after the checkpoint are about to be rewritten
            with (self.dir / name).open("ab") as file:
                file.truncate(min(file.tell(), log_sizes.get(name, 0)))
        return str(record.get("id"))

    def _write_run_file(self, run_id: str) -> None:
        versions = {
            "trierl": __version__,
            "python": platform.python_version(),
            "torch": torch.__version__,
            "transformers": transformers.__version__,
        }
        record = {"id": run_id, "task": self.task.name, "data_hash": self.splits.hash}
        record_with_flags = {**record, "flags": vars(self.args), "versions": versions}
        checkpoints.write_record(self.dir / RUN_FILE, record_with_flags)
