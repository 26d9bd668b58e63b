"""A run's bookkeeping: which rows come next, what is logged, and when things are saved."""

import json
import math
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from torch import Tensor
from tqdm import tqdm

from trierl.core.batch import Sample
from trierl.core.errors import UserError, note, warn
from trierl.core.run_folder import Origin, list_checkpoints, read_origin
from trierl.core.seeds import generator
from trierl.data.files import Row
from trierl.data.splits import Splits
from trierl.data.tasks import Task
from trierl.model.loading import read_tensors
from trierl.model.optimizer import Optimizer, cosine_schedule
from trierl.model.sampling import sample
from trierl.training import checkpoints
from trierl.training.lifecycle import LOG_FILES, open_run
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
        self._unlogged: tuple[dict[str, float], list[dict[str, Any]]] | None = None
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
            log_sizes = self._restore() if self.args.resume else {}
            run_id = open_run(self.args, self.task.name, self.splits.hash, log_sizes)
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
        if self._unlogged:
            self._record_step()
        if self._is_finished():  # resumed, perhaps for its --save_path
            self._export()
        redraw = 0.2 if sys.stderr.isatty() else 10  # seconds; a log file keeps every redraw
        with tqdm(
            initial=self.step, total=self.total_steps, unit="step", mininterval=redraw
        ) as bar:
            while not self._is_finished():
                step = self.step + 1
                schedule = cosine_schedule(step, self.total_steps, args.warmup_steps)
                self.learning_rate = args.learning_rate * schedule
                with self.timer("step"):
                    yield step, rows_for_step(self.splits.train, args.batch_size, args.seed, step)
                self._finish_step(step)
                # Saved before anything is drawn: Ctrl-C may have closed the pipe behind stderr.
                if is_stopping := bool(self._signals) and not self._is_finished():
                    self._save_checkpoint()
                bar.set_postfix(
                    {name: f"{x:.3f}" for name, x in self._shown.items()}, refresh=False
                )
                bar.update()
                if is_stopping:
                    bar.close()
                    note(f"saved step {step}; continue with --resume --output_dir {self.dir}")
                    raise SystemExit(128 + self._signals[0])
        checkpoints.save_model(self.dir / "final", self.policy, self._origin())
        best = self._best
        chosen = (
            f"; best on dev is {best.dev_accuracy:.1%}, at step {best.step}" if best.step else ""
        )
        if chosen and (self.dir / "metrics.jsonl").stat().st_size:
            with (self.dir / "metrics.jsonl").open() as file:
                start = json.loads(file.readline()).get("dev/start_accuracy")
            chosen += "" if start is None else f" (it started at {start:.1%})"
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

    def _is_finished(self) -> bool:
        target, best = self.args.stop_at_accuracy, self._best
        is_reached = target is not None and (best.dev_accuracy or 0) >= target
        # After a kill, best/ may be ahead of the checkpoint: those steps are then made again.
        return self.step == self.total_steps or (is_reached and best.step == self.step)

    def _is_due(self, interval: int) -> bool:
        return self._is_finished() or (interval > 0 and self.step % interval == 0)

    def _finish_step(self, step: int) -> None:
        self.log(lr=self.learning_rate)
        if (reward := self._metrics.values().get("train/reward")) is not None:
            previous = reward if self._avg_reward is None else self._avg_reward
            self._avg_reward = self._shown["reward"] = 0.9 * previous + 0.1 * reward
            self.log(avg_reward=self._avg_reward)
        elif (loss := self._metrics.values().get("train/loss")) is not None:
            self._shown["loss"] = loss
        self.step, self._version_at_step_end = step, self.policy.version
        self._unlogged = (self._metrics.values(), self._examples)
        self._metrics, self._examples = StepMetrics(self.policy.device), []
        self._record_step()

    def _record_step(self) -> None:
        """Evaluate, log and save. If evaluation fails, a resume starts by doing this again."""
        assert self._unlogged is not None
        metrics, examples = self._unlogged
        if self._dev_rows and self._is_due(self.args.eval_interval):
            metrics = {**metrics, **self._evaluate()}
        self._append("metrics.jsonl", [metrics])
        self._append("samples.jsonl", examples)
        self._unlogged = None
        self._tracker.log(self.step, metrics)
        if self._is_due(self.args.save_interval):
            self._save_checkpoint()

    def _append(self, name: str, records: Sequence[dict[str, Any]]) -> None:
        with (self.dir / name).open("a") as file:
            file.writelines(json.dumps({"step": self.step, **record}) + "\n" for record in records)

    def _dev_accuracy(self) -> float:
        prompts, limit = self.task.prompts(self._dev_rows), self.args.max_new_tokens
        samples = sample(self.policy, prompts, max_new_tokens=limit, greedy=True)
        correct = self.task.score(self._dev_rows, samples) >= self.task.correct_reward
        self._shown["dev"] = correct.double().mean().item()
        return self._shown["dev"]

    def _evaluate(self) -> dict[str, float]:
        start = time.perf_counter()
        accuracy = self._dev_accuracy()
        if accuracy >= (self._best.dev_accuracy or 0):
            self._best = self._origin(accuracy)
            checkpoints.save_model(self.dir / "best", self.policy, self._best)
        return {"dev/accuracy": accuracy, "time/eval": time.perf_counter() - start}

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
            "unlogged": self._unlogged,
            "log_sizes": {name: (self.dir / name).stat().st_size for name in LOG_FILES},
        }
        self._export()  # first, so that a finished checkpoint implies a finished file
        folder = self.dir / f"checkpoint-{self.step}"
        checkpoints.save_model(folder, self.policy, self._origin(), state)
        self._saved_step = self.step
        for old in list_checkpoints(self.dir)[: -self.args.keep_checkpoints]:
            checkpoints.remove(old)

    def _export(self) -> None:
        if self.args.save_path:
            epoch = (self.step - 1) // self.steps_per_epoch
            info = {"epoch": epoch, "step": self.step, **vars(self.args)}
            path = Path(self.args.save_path)
            checkpoints.save_state_dict(path, self.policy, self._origin(), info)

    def _restore(self) -> dict[str, int]:
        """Take up the last checkpoint, whose weights the policy has. Returns its log sizes."""
        log_sizes = {}
        if saved := list_checkpoints(self.dir):
            state = read_tensors(saved[-1] / "state.pt")
            try:
                self.optimizer.adamw.load_state_dict(state["optimizer"])
                self.step = self._saved_step = state["step"]
                self.policy.version = self._version_at_step_end = state["policy_version"]
                self._avg_reward, self._unlogged = state["avg_reward"], state["unlogged"]
                log_sizes = state["log_sizes"]
            except (KeyError, TypeError, ValueError) as error:
                raise UserError(f"{saved[-1]}: state.pt does not belong to this model") from error
        if self.step > self.total_steps:
            raise UserError(f"--resume: {self.dir} is at step {self.step}; raise --max_steps")
        note(f"resuming after step {self.step}")
        if (self.dir / "best").is_dir():
            self._best = read_origin(str(self.dir / "best"))
        if not self._is_finished():
            checkpoints.remove(self.dir / "final")
        return log_sizes
