"""A run's bookkeeping: which rows come next, what is logged, and when things are saved."""

import math
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tqdm import tqdm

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
from trierl.core.run_folder import Origin, list_checkpoints, read_origin
from trierl.core.seeds import generator
from trierl.data.files import Row
from trierl.data.splits import Splits
from trierl.data.tasks import Task
from trierl.episodes.playing import play
from trierl.model.loading import read_tensors
from trierl.model.lora import has_lora
from trierl.model.optimizer import Optimizer, cosine_schedule
from trierl.model.quantization import is_quantized
from trierl.model.sampling import sample
from trierl.model.sharding import cut_like
from trierl.training import checkpoints, lifecycle
from trierl.training.changes import describe_work
from trierl.training.metrics import StepMetrics
from trierl.training.order import count_steps, full_rows_for_step, rows_for_step
from trierl.training.reference import AdapterState
from trierl.training.signals import deferred_stop
from trierl.training.step_log import StepLog
from trierl.training.trackers import Tracker, check_tracker


class Run(StepLog):
    """Enter it with `with`, then loop over `steps()`. It logs, evaluates and saves between them."""

    def __init__(
        self,
        args: Namespace,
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
        self._take_rows = full_rows_for_step if full_batches else rows_for_step
        self._saved = dict(saved or {})
        if has_lora(optimizer.policy.model):
            self._saved["adapter"] = AdapterState(args, task, optimizer.policy)
        self.args, self.splits = args, splits
        self.optimizer, self.policy = optimizer, optimizer.policy
        self.dir = Path(args.output_dir)
        self.steps_per_epoch = math.ceil(len(splits.train) / args.batch_size)
        self.total_steps = count_steps(args, len(splits.train), full_batches=full_batches)
        super().__init__(task, self.policy.device, self.total_steps)
        self.step = 0  # the last one finished
        self.learning_rate = 0.0  # for the step under way
        dev_rows = splits.dev[: args.eval_limit] if args.eval_interval else []
        self._dev_rows = [variant for row in dev_rows for variant in task.variants_of(row)]
        self._shown: dict[str, float] = {}
        self._unlogged: tuple[dict[str, float], list[dict[str, Any]]] | None = None
        self._avg_reward: float | None = None
        self._best = Origin()
        self._saved_step = 0
        self._version_at_step_end = 0

    def __enter__(self) -> "Run":
        args, task = self.args, self.task
        check_tracker(args.report_to)
        with ExitStack() as stack:
            on_main(lambda: lifecycle.claim_folder(args, stack))
            self._signals = stack.enter_context(deferred_stop())
            log_sizes = together(self._restore)[0] if args.resume else {}
            work = describe_work(task, self.splits)
            run_id = on_main(lambda: lifecycle.open_run(args, log_sizes=log_sizes, **work))
            self._tracker = Tracker(args, run_id, self.step + 1)
            stack.push(lambda error_type, *_: self._tracker.close(failed=error_type is not None))
            note(f"run: {self.dir} ({self.total_steps:,} steps)")
            if args.warmup_steps > self.total_steps:
                warn(f"--warmup_steps {args.warmup_steps} outlasts the run: the rate never peaks")
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        try:
            # After an error, the weights can be saved only if they hold no part of a step.
            is_whole = self.policy.version == self._version_at_step_end
            # Ranks save together, so they must all be here.
            is_everyones = isinstance(error[1], SharedError if ranks.count() > 1 else Exception)
            if is_everyones and is_whole and self.step > self._saved_step:
                self._save_checkpoint(spare=1)  # the error may lie in these weights
                note(f"saved step {self.step} in {self.dir}; --resume continues from there")
        except UserError as save_error:
            if str(save_error) != str(error[1]):
                warn(str(save_error))
        finally:
            self._cleanup.__exit__(*error)
        # The script's own variables hold the failed pass, and half its gradient may be in. So the
        # run is resumed, which is exact, and not patched up where it stands.
        budget = min(self.policy.token_budget, self.policy.largest_batch) // 2
        if is_out_of_memory(error[1]) and budget and ranks.count() == 1:
            warn(f"out of memory: going on from the last checkpoint with --token_budget {budget}")
            raise Restart("--resume", f"--output_dir={self.dir}", f"--token_budget={budget}")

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
            initial=self.step,
            total=self.total_steps,
            unit="step",
            mininterval=redraw,
            disable=not ranks.is_main(),
        ) as bar:
            while not self._is_finished():
                step = self.step + 1
                self.learning_rate = args.learning_rate * self._schedule(step)
                self.task.tell_reward_the_step(self.step, self.total_steps)
                with self.metering(self.policy.meter), self.timer("step"):
                    yield step, self.rows(step)
                self._finish_step(step)
                # Saved before anything is drawn: Ctrl-C may have closed the pipe behind stderr.
                signals = [number for own in ranks.gather(self._signals) for number in own]
                if is_stopping := bool(signals) and not self._is_finished():
                    self._save_checkpoint()
                bar.set_postfix(
                    {name: f"{x:.3f}" for name, x in self._shown.items()}, refresh=False
                )
                bar.update()
                if is_stopping:
                    bar.close()
                    note(f"saved step {step}; continue with --resume --output_dir {self.dir}")
                    raise SystemExit(128 + signals[0])
        checkpoints.save_model(self.dir / "final", self.policy, self._origin())
        on_main(lambda: note(f"finished {self.dir}{lifecycle.describe_best(self.dir, self._best)}"))

    @property
    def must_stop_soon(self) -> bool:
        """Has a signal come that a kill will follow, from a scheduler or from torchrun?"""
        return signal.SIGTERM in self._signals or (bool(self._signals) and ranks.count() > 1)

    def rows(self, step: int) -> list[Row]:
        """The training rows of any step, earlier or later."""
        rows = self._take_rows(self.splits.train, self.args.batch_size, self.args.seed, step)
        return self.task.draw_variants(rows, generator(self.args.seed, "variants", step))

    def extra_rows(self, attempt: int) -> list[Row]:
        """Another batch for the step under way, drawn apart from the epoch's order."""
        rng = generator(self.args.seed, "extra rows", self.step + 1, attempt)
        places = rng.integers(len(self.splits.train), size=self.args.batch_size)
        return self.task.draw_variants([self.splits.train[place] for place in places], rng)

    def _schedule(self, step: int) -> float:
        warmup = self.args.warmup_steps
        is_flat = getattr(self.args, "lr_schedule", None) == "constant" and step > warmup
        return 1.0 if is_flat else cosine_schedule(step, self.total_steps, warmup)

    def _is_finished(self) -> bool:
        target, best = self.args.stop_at_accuracy, self._best
        is_reached = target is not None and (best.dev_accuracy or 0) >= target
        # After a kill, best/ may be ahead of the checkpoint: those steps are then made again.
        return self.step == self.total_steps or (is_reached and best.step == self.step)

    def _is_due(self, interval: int) -> bool:
        return self._is_finished() or (interval > 0 and self.step % interval == 0)

    def _finish_step(self, step: int) -> None:
        self.log(lr=self.learning_rate)
        metrics, _ = self._unlogged = self._take_step(step)
        if (reward := metrics.get("train/reward")) is not None:
            previous = reward if self._avg_reward is None else self._avg_reward
            self._avg_reward = self._shown["reward"] = 0.9 * previous + 0.1 * reward
            metrics["train/avg_reward"] = self._avg_reward
        elif "train/loss" in metrics:
            self._shown["loss"] = metrics["train/loss"]
        self.step, self._version_at_step_end = step, self.policy.version
        self._record_step()

    def _record_step(self) -> None:
        """Evaluate, log and save. If evaluation fails, a resume starts by doing this again."""
        assert self._unlogged is not None
        metrics, examples = self._unlogged
        if self._dev_rows and self._is_due(self.args.eval_interval):
            metrics = {**metrics, **self._evaluate()}
        on_main(lambda: lifecycle.append_logs(self.dir, self.step, [metrics], examples))
        self._unlogged = None
        self._tracker.log(self.step, metrics)
        if self._is_due(self.args.save_interval):
            self._save_checkpoint()

    def _dev_accuracy(self) -> float:
        if self.task.env:
            limit, seed = self.args.max_new_tokens, self.args.seed
            episodes = play(
                self.policy, self.task, self._dev_rows, max_new_tokens=limit, greedy=True, seed=seed
            )
            self._shown["dev"] = sum(episode.success for episode in episodes) / len(episodes)
            return self._shown["dev"]
        flags = vars(self.args)
        samples = sample(
            self.policy,
            self.task.prompts(self._dev_rows),
            max_new_tokens=self.args.max_new_tokens,
            greedy=flags.get("dev_decoding") != "sampled",
            top_k=flags.get("top_k") or 0,
            seed=self.args.seed,  # the same draws each time, so that checkpoints compare closely
        )
        self.task.tell_reward_the_step(self.step, self.total_steps)
        correct = self.task.assess(self._dev_rows, samples).correct
        self._shown["dev"] = correct.double().mean().item()
        return self._shown["dev"]

    def _evaluate(self) -> dict[str, float]:
        metrics = StepMetrics(self.policy.device)
        with metrics.timer("eval"):
            accuracy = self._dev_accuracy()
            if accuracy >= (self._best.dev_accuracy or 0):
                self._best = self._origin(accuracy)
                checkpoints.save_model(self.dir / "best", self.policy, self._best)
        return {"dev/accuracy": accuracy, **metrics.values()}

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
            task_options=dict(self.task.options) or None,
            reflect_model_path=getattr(self.policy.reflect, "source", None),
            load_in_4bit=is_quantized(self.policy.model) or None,
        )

    def _save_checkpoint(self, spare: int = 0) -> None:
        if self._saved_step == self.step:
            return
        state = {
            "step": self.step,
            "policy_version": self.policy.version,
            "optimizer": self.optimizer.adamw.state_dict(),
            "avg_reward": self._avg_reward,
            "unlogged": self._unlogged,
            "log_sizes": on_main(lambda: lifecycle.measure_logs(self.dir)),
            "saved": {name: part.state_dict() for name, part in self._saved.items()},
        }
        self._export()  # first, so that a finished checkpoint implies a finished file
        folder = self.dir / f"checkpoint-{self.step}"
        checkpoints.save_model(folder, self.policy, self._origin(), state, self._take_files())
        self._saved_step = self.step
        on_main(lambda: lifecycle.keep_latest(self.dir, self.args.keep_checkpoints + spare))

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
            if self.policy.loaded_from not in (None, str(saved[-1])):
                raise UserError(f"--resume: another run has just saved in {self.dir}; try again")
            state = read_tensors(saved[-1] / "state.pt", mmap=self.policy.shards is not None)
            try:
                self.optimizer.load_state_dict(state["optimizer"])
                self.step = self._saved_step = state["step"]
                self.policy.version = self._version_at_step_end = state["policy_version"]
                self._avg_reward, self._unlogged = state["avg_reward"], state["unlogged"]
                log_sizes = state["log_sizes"]
                for name, part in self._saved.items():
                    if name in state.get("saved", {}):  # a part may be new, as when KL is added
                        live = part.state_dict() if self.policy.shards else None
                        part.load_state_dict(cut_like(state["saved"][name], live))
            except (KeyError, TypeError, ValueError, RuntimeError) as error:
                raise UserError(f"{saved[-1]}: state.pt does not belong to this model") from error
        if self.step > self.total_steps:
            raise UserError(f"--resume: {self.dir} is at step {self.step}; raise --max_steps")
        is_last = self.step == self.total_steps
        note(
            f"resuming after step {self.step}" + ", the last: raise --max_steps to go on" * is_last
        )
        if (self.dir / "best").is_dir():
            self._best = read_origin(str(self.dir / "best"))
        if not self._is_finished() and ranks.is_main():
            checkpoints.remove(self.dir / "final")
        return log_sizes
