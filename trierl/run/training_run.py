"""A run's bookkeeping: which rows come next, what is logged, and when things are saved."""

import math
import shlex
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from trierl.config import TrainConfig
from trierl.core import ranks
from trierl.core.errors import (
    Restart,
    SharedError,
    UserError,
    is_out_of_memory,
    note,
    on_main,
    together,
    warn,
)
from trierl.core.migrations import migrate
from trierl.core.run_folder import Origin, list_checkpoints, read_origin
from trierl.core.seeds import generator
from trierl.core.trajectory import Trajectories
from trierl.data.files import Row
from trierl.model.lora import has_lora
from trierl.model.optimizer import Optimizer, scheduled_lr
from trierl.model.sampler_gap import check_gap_at_step
from trierl.model.sharding import cut_like
from trierl.model.state_dicts import read_tensors
from trierl.run import checkpoints, lifecycle
from trierl.run.changes import describe_work
from trierl.run.dev import (
    dev_attempts,
    dev_rows_of,
    dev_samples,
    dev_scores,
    is_best,
    last_rescoring,
    say_how_it_went,
    scores_enough_rows,
)
from trierl.run.metrics import StepMetrics
from trierl.run.model_saver import ModelSaver
from trierl.run.order import count_steps, order_of
from trierl.run.reference import AdapterState
from trierl.run.signals import StepAbandoned, deferred_stop
from trierl.run.source_logs import SourceLogs
from trierl.run.sources import describe_sources
from trierl.run.step_log import StepLog
from trierl.run.trackers import Tracker, check_tracker
from trierl.tasks.splits import Splits
from trierl.tasks.task import Task


class TrainingRun(StepLog):
    """Enter it with `with`. Until it `is_finished`, do a step's work and then call `end_step`."""

    def __init__(
        self,
        config: TrainConfig,
        task: Task,
        splits: Splits,
        optimizer: Optimizer,
        saved: Mapping[str, Any] | None = None,
        *,
        full_batches: bool = False,
    ) -> None:
        """Checkpoints also hold the `state_dict()` of each value in `saved`, such as a critic.

        An epoch's last batch may be short, unless `full_batches` fills it from the next epoch.
        """
        self._full_batches = full_batches
        self._saved = dict(saved or {})
        if has_lora(optimizer.policy.model):
            self._saved["adapter"] = AdapterState(config, task, optimizer.policy)
        if optimizer.policy.loss_scaler:
            self._saved["loss_scaler"] = optimizer.policy.loss_scaler
        self.config, self.splits = config, splits
        self.optimizer, self.policy = optimizer, optimizer.policy
        self.dir = Path(config.output_dir)
        self.steps_per_epoch = math.ceil(len(splits.train) / config.batch_size)
        self.total_steps = count_steps(config, len(splits.train), full_batches=full_batches)
        logs_all = config.log_samples == "all"
        super().__init__(task, splits.train, self.policy.device, self.total_steps, logs_all)
        self._learns_from_rewards = config.learns_from_rewards
        self._order = order_of(task, splits.train, config.seed, config.rows_per_image)
        self._has_signal: list[bool] | None = None  # of the step under way, if the script says
        self._source_logs = SourceLogs(
            task, splits.train, self.policy.device, self.total_steps, config
        )
        self.step = 0  # the last one finished
        self._dev_rows = dev_rows_of(config, task, splits) if config.eval_interval else []
        self._dev_samples: list[dict[str, Any]] = []  # that are not yet logged
        self._shown: dict[str, str] = {}  # beside the progress bar
        self._unlogged: tuple[dict[str, float], list[dict[str, Any]]] | None = None
        self._avg_reward: float | None = None
        self._best = Origin()
        self._saver = ModelSaver(config, task, splits, self.policy, self.steps_per_epoch)
        self._saved_step = 0
        self._version_at_step_end = 0
        self._is_saving = self._is_closing = False

    def __enter__(self) -> "TrainingRun":
        self._open()
        try:
            self._start()
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise
        return self

    def _open(self) -> None:
        config, task = self.config, self.task
        check_tracker(config.report_to)
        with ExitStack() as stack:
            on_main(lambda: lifecycle.claim_folder(config, stack))
            lifecycle.check_folder_is_shared(self.dir)
            self._signals = stack.enter_context(deferred_stop(self._can_abandon_step))
            log_sizes = together(self._restore)[0] if config.resume else {}
            work = describe_work(config.script, task, self.splits)
            work["sources"] = describe_sources(task, self.splits, config.max_new_tokens)
            run_id = on_main(lambda: lifecycle.open_run(config, log_sizes=log_sizes, **work))
            self._tracker = Tracker(config, run_id, self.step + 1)
            stack.push(lambda error_type, *_: self._tracker.close(failed=error_type is not None))
            note(f"run: {self.dir} ({self.total_steps:,} steps)")
            if config.warmup_steps > self.total_steps:
                warn(f"--warmup_steps {config.warmup_steps} outlasts the run: the rate never peaks")
            self._cleanup = stack.pop_all()

    def __exit__(self, *error: Any) -> None:
        self._is_closing = True
        try:
            self._save_after(error[1])
        finally:
            self._cleanup.__exit__(*error)
        if isinstance(error[1], StepAbandoned):
            note("stopped within a step, which had not ended soon enough after SIGTERM")
            raise SystemExit(128 + signal.SIGTERM) from None
        if error[1] is None and (signals := self._signals_of_all_ranks()):  # in the last step
            note(f"stopped before any closing score; to get it, run {self._resume_command}")
            raise SystemExit(128 + signals[0])
        # The script's variables still hold the failed pass, and part of its gradient has been
        # added. So the script is called again, to resume, which is exact.
        budget = min(self.policy.token_budget, self.policy.largest_batch) // 2
        if is_out_of_memory(error[1]) and budget and ranks.count() == 1:
            warn(f"out of memory: going on from the last checkpoint with --token_budget {budget}")
            raise self._restart(budget)

    def _save_after(self, error: BaseException | None) -> None:
        """Save the finished steps of a run that this error ends, where that can be done."""
        # Ranks save together, so they must all be here.
        shared = SharedError if ranks.count() > 1 else (Exception, StepAbandoned)
        if not (isinstance(error, shared) and self._is_whole and self.step > self._saved_step):
            return
        try:
            self._save_checkpoint(spare=1)  # the error may lie in these weights
            note(f"saved step {self.step} in {self.dir}; --resume continues from there")
        except UserError as save_error:
            if str(save_error) != str(error):
                warn(str(save_error))

    @property
    def _resume_command(self) -> str:
        return shlex.join(["trierl", self.config.script, "--resume", "--output_dir", str(self.dir)])

    @property
    def _is_whole(self) -> bool:
        """Are the weights those of a finished step, with no update of the next one?"""
        return self.policy.version == self._version_at_step_end

    def _can_abandon_step(self) -> bool:
        """Not under torchrun, where one rank alone cannot save."""
        return self._is_whole and not (self._is_saving or self._is_closing) and ranks.count() == 1

    def _signals_of_all_ranks(self) -> list[int]:
        return [number for own in ranks.gather(self._signals) for number in own]

    def _restart(self, token_budget: int) -> Exception:
        config = replace(self.config, resume=True, overwrite=False, token_budget=token_budget)
        return Restart(lambda main: main(config))

    def _start(self) -> None:
        if self.step == 0 and self._dev_rows:
            for name, score in self._dev_scores().items():
                self._metrics.add_mean(f"dev/start_{name}", score)
        if self._unlogged:
            self._record_step()
        elif self._dev_rows and self.is_finished and self._was_just_rescored():
            self._evaluate()  # none is to come, and under a new reward this model may beat best/
        if self.is_finished:  # resumed, perhaps for its --save_path
            self._saver.export(self.step)
        # A log file keeps every redraw.
        redraw_seconds = 0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 10
        self._bar = tqdm(
            initial=self.step,
            total=self.total_steps,
            unit="step",
            mininterval=redraw_seconds,
            disable=not ranks.is_main(),
        )
        self._cleanup.enter_context(self._bar)
        self._go_on()

    def _was_just_rescored(self) -> bool:
        return on_main(lambda: last_rescoring(self.dir)).get("after_step") == self.step

    def end_step(self) -> None:
        """Log the step, and evaluate and save if that is due. After Ctrl-C, it saves and exits."""
        self._finish_step(self.step + 1)
        # Saved before anything is drawn: Ctrl-C may have closed the pipe behind stderr.
        signals = self._signals_of_all_ranks()
        if is_stopping := bool(signals) and not self.is_finished:
            self._save_checkpoint()
        self._bar.set_postfix(self._shown, refresh=False)
        self._bar.update()
        if is_stopping:
            self._bar.close()
            note(f"saved step {self.step}; continue with {self._resume_command}")
            raise SystemExit(128 + signals[0])
        self._go_on()

    def _go_on(self) -> None:
        """Begin the next step, or after the last one save the final model."""
        if self.is_finished:
            self._bar.close()
            self._saver.ship("final", self.step)
            metric = self.config.best_metric
            on_main(lambda: say_how_it_went(self.dir, self.step, self._best, metric))
        else:
            self.task.tell_reward_the_step(self.step, self.total_steps)
            self.policy.meter.reset()
            self._step_began = time.perf_counter()

    @property
    def learning_rate(self) -> float:
        """That of the step under way, from the schedule."""
        return scheduled_lr(self.config, self.step + 1, self.total_steps)

    @property
    def must_stop_soon(self) -> bool:
        """Has a signal come that a kill will follow, from a scheduler or from torchrun?"""
        return signal.SIGTERM in self._signals or (bool(self._signals) and ranks.count() > 1)

    def rows(self, step: int) -> list[Row]:
        """The training rows of any step, counting from 1."""
        size, seed = self.config.batch_size, self.config.seed
        rows = self._order.rows_for_step(size, step, full_batches=self._full_batches)
        return self.task.draw_variants(rows, generator(seed, "variants", step))

    def choose_rows_by(self, has_signal: Tensor) -> None:
        """Draw later steps' rows by signal: those with a flat group less often, the others sooner.

        `has_signal` is [rows], for the groups that the collector gave, before any is replaced.
        """
        count = len(self.rows(self.step + 1))
        if has_signal.shape != (count,):
            raise UserError(
                f"choose_rows_by takes one value for each of the step's {count} rows, and got "
                f"the shape {list(has_signal.shape)}"
            )
        # Kept until the step ends, as an error before then saves the previous step.
        self._has_signal = has_signal.bool().tolist()

    def extra_rows(self, attempt: int) -> list[Row]:
        """Another batch for the step under way, drawn apart from the epoch's order."""
        rng = generator(self.config.seed, "extra rows", self.step + 1, attempt)
        rows = self._order.random_rows(self.config.batch_size, rng)
        return self.task.draw_variants(rows, rng)

    def log_sources(self, trajectories: Trajectories) -> None:
        """For a mixture's player: log by source, and in total."""
        metrics, examples = self._source_logs.take(trajectories)
        for name, value in metrics.items():
            self.log_as(name, value)
        self._examples += examples

    @property
    def is_finished(self) -> bool:
        target, best = self.config.stop_at_accuracy, self._best
        accuracy = best.dev_scores["accuracy"] if best.dev_scores else 0
        is_reached = target is not None and accuracy >= target
        # After a kill, best/ may be ahead of the checkpoint: those steps are then made again.
        return self.step == self.total_steps or (is_reached and best.step == self.step)

    def _is_due(self, interval: int) -> bool:
        return self.is_finished or (interval > 0 and self.step % interval == 0)

    def _finish_step(self, step: int) -> None:
        self._log_meter(self.policy.meter)
        self.log_seconds("step", time.perf_counter() - self._step_began)
        self.log(lr=self.optimizer.learning_rate)
        if scaler := self.policy.loss_scaler:
            self.log(loss_scale=scaler.scale, skipped_updates=self.policy.meter.skipped_updates)
        metrics, examples = self._take_step(step)
        check_gap_at_step(self.config, self.policy, metrics.get("train/sampler_gap", 0.0), step)
        self._unlogged = metrics, examples
        if (reward := metrics.get("train/reward")) is not None:
            previous = reward if self._avg_reward is None else self._avg_reward
            self._avg_reward = 0.9 * previous + 0.1 * reward
            self._shown["avg_reward"] = f"{self._avg_reward:.3f}"
            metrics["train/avg_reward"] = self._avg_reward
        elif "train/loss" in metrics:
            self._shown["loss"] = f"{metrics['train/loss']:.3f}"
        size = self.config.batch_size
        self._order.end_step(size, step, self._has_signal, full_batches=self._full_batches)
        self._has_signal = None
        self.step, self._version_at_step_end = step, self.policy.version
        self._record_step()

    def _record_step(self) -> None:
        """Evaluate, log and save. If evaluation fails, a resume starts by doing this again."""
        assert self._unlogged is not None
        metrics, examples = self._unlogged
        if self._dev_rows and self._is_due(self.config.eval_interval):
            metrics = {**metrics, **self._evaluate()}
        if ranks.is_main():
            self._thumbnails.keep(self._dev_samples)
        logs = [metrics], examples, self._dev_samples
        on_main(lambda: lifecycle.append_logs(self.dir, self.step, *logs))
        self._unlogged, self._dev_samples = None, []
        self._tracker.log(self.step, metrics)
        if self._is_due(self.config.save_interval):
            self._save_checkpoint()

    def _dev_scores(self) -> dict[str, float]:
        self.task.tell_reward_the_step(self.step, self.total_steps)
        task, rows = self.task, self._dev_rows
        trajectories = dev_attempts(self.config, task, self.policy, rows)
        scores = dev_scores(task, rows, trajectories)
        self._dev_samples += [
            {"step": self.step} | x for x in dev_samples(task, rows, trajectories)
        ]
        score = scores.get(self.config.best_metric, scores["accuracy"])
        self._shown["dev"] = f"{score:.3f} at step {self.step}"
        return scores

    def _evaluate(self) -> dict[str, float]:
        metrics, target = StepMetrics(self.policy.device), self.config.stop_at_accuracy
        with metrics.timer("eval"):
            scores = self._dev_scores()
            is_reached = target is not None and scores["accuracy"] >= target
            is_reached = is_reached and scores_enough_rows(scores, self._best)
            if is_reached or is_best(self.config.best_metric, scores, self._best):
                self._best = self._saver.ship("best", self.step, scores)
        return {**{f"dev/{name}": x for name, x in scores.items()}, **metrics.values()}

    def _save_checkpoint(self, spare: int = 0) -> None:
        if self._saved_step == self.step:
            return
        self._is_saving = True
        state = {
            "step": self.step,
            "policy_version": self.policy.version,
            "optimizer": self.optimizer.adamw.state_dict(),
            "avg_reward": self._avg_reward,
            "unlogged": self._unlogged,
            "order": self._order.state_dict(),
            "log_sizes": on_main(lambda: lifecycle.measure_logs(self.dir)),
            "saved": {name: part.state_dict() for name, part in self._saved.items()},
        }
        # First, so that a finished checkpoint implies a finished file.
        self._saver.export(self.step)
        folder = self.dir / f"checkpoint-{self.step}"
        origin = self._saver.origin(self.step)
        checkpoints.save_model(folder, self.policy, origin, state, self._take_files())
        self._saved_step, self._is_saving = self.step, False
        on_main(lambda: lifecycle.keep_latest(self.dir, self.config.keep_checkpoints + spare))

    def _restore(self) -> dict[str, int]:
        """Take up the last checkpoint, whose weights the policy has. Returns its log sizes."""
        log_sizes = {}
        if saved := list_checkpoints(self.dir):
            if self.policy.loaded_from not in (None, str(saved[-1])):
                raise UserError(f"--resume: another run has just saved in {self.dir}; try again")
            # AdamW's state is twice the model, and the host need not hold what goes elsewhere.
            leaves_host = self.policy.shards is not None or self.policy.device.type == "cuda"
            state = read_tensors(saved[-1] / "state.pt", mmap=leaves_host)
            try:
                state = migrate("state", state)
                self.optimizer.load_state_dict(state["optimizer"])
                self.step = self._saved_step = state["step"]
                self.policy.version = self._version_at_step_end = state["policy_version"]
                self._avg_reward, self._unlogged = state["avg_reward"], state["unlogged"]
                log_sizes = state["log_sizes"]
                self._order.load_state_dict(state.get("order", {}))
                for name, part in self._saved.items():
                    if name in state["saved"]:  # a part may be new, as when KL is added
                        live = part.state_dict() if self.policy.shards else None
                        part.load_state_dict(cut_like(state["saved"][name], live))
            except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
                raise UserError(f"{saved[-1]}: state.pt does not belong to this model") from error
            checkpoints.release_files(self.optimizer)
        if self.step > self.total_steps:
            raise UserError(f"--resume: {self.dir} is at step {self.step}; raise --max_steps")
        is_last = self.step == self.total_steps
        note(
            f"resuming after step {self.step}" + ", the last: raise --max_steps to go on" * is_last
        )
        if (self.dir / "best").is_dir():
            self._best = read_origin(str(self.dir / "best"))
            self._saver.follow_moved_data(self._best)
        return log_sizes
