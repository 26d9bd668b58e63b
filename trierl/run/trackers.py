"""Copies of the metrics in wandb or TensorBoard. A tracker that fails never ends a run."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from trierl.config import TrainConfig
from trierl.core import ranks
from trierl.core.errors import note, summarize, warn
from trierl.core.extras import require

STEP_METRIC = "trierl/step"  # the x axis, in a wandb run that was already open


def check_tracker(report_to: str) -> None:
    if report_to == "tensorboard":
        require("tensorboard", "--report_to tensorboard")


class Tracker:
    def __init__(self, config: TrainConfig, run_id: str, first_step: int) -> None:
        self.wandb_run: Any = None
        self.tensorboard: Any = None
        self._has_failed = False
        self._is_borrowed = False  # the caller opened the wandb run, and will finish it
        self._name = config.report_to if ranks.is_main() else "none"
        self.tables: dict[str, Mapping[str, Sequence[Any]]] = {}  # sent with the next metrics
        self.histograms: dict[str, np.ndarray] = {}
        with self._giving_up_on_failure():
            if self._name == "wandb":
                import wandb

                self._is_borrowed = wandb.run is not None
                if wandb.run is None:
                    self.wandb_run = _start_wandb(config, run_id)
                else:
                    self.wandb_run = _join_wandb(config, wandb.run)
            elif self._name == "tensorboard":
                from torch.utils.tensorboard import SummaryWriter

                folder = Path(config.output_dir) / "tensorboard"
                self.tensorboard = SummaryWriter(str(folder), purge_step=first_step)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        tables, histograms, self.tables, self.histograms = self.tables, self.histograms, {}, {}
        with self._giving_up_on_failure():
            if self.wandb_run is not None:
                self._log_to_wandb(step, {**metrics, **_wandb_media(tables, histograms)})
            if self.tensorboard is not None:
                for name, value in metrics.items():
                    self.tensorboard.add_scalar(name, value, step)
                # No tables: TensorBoard would render model output as Markdown.
                for name, values in histograms.items():
                    self.tensorboard.add_histogram(name, values, step)

    def _log_to_wandb(self, step: int, values: dict[str, Any]) -> None:
        if self._is_borrowed:  # its own step counts whatever else the caller has logged
            self.wandb_run.log({**values, STEP_METRIC: step})
        elif step >= self.wandb_run.step:  # after a resume, it may be ahead of the checkpoint
            self.wandb_run.log(values, step=step, commit=True)

    def close(self, failed: bool) -> None:
        with self._giving_up_on_failure():
            if self.wandb_run is not None and not self._is_borrowed:
                self.wandb_run.finish(exit_code=int(failed))
            if self.tensorboard is not None:
                self.tensorboard.close()
        if self._has_failed and self._name == "wandb" and not self._is_borrowed:
            with suppress(Exception):  # or else it fails again at exit, with a traceback
                import wandb

                wandb.teardown()

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            warn(f"{self._name} failed ({summarize(error)}); metrics go on in metrics.jsonl")
            self.wandb_run = self.tensorboard = None
            self._has_failed = True


def _wandb_media(
    tables: Mapping[str, Mapping[str, Sequence[Any]]], histograms: Mapping[str, np.ndarray]
) -> dict[str, Any]:
    import wandb

    media: dict[str, Any] = {name: wandb.Histogram(x.tolist()) for name, x in histograms.items()}
    for name, columns in tables.items():
        rows = [list(row) for row in zip(*columns.values(), strict=True)]
        media[name] = wandb.Table(columns=list(columns), data=rows)
    return media


def _join_wandb(config: TrainConfig, run: Any) -> Any:
    run.config.setdefaults(config.as_flags())  # the caller's values, or a sweep's, stay
    for group in ("train", "dev", "reward", "time"):
        run.define_metric(f"{group}/*", step_metric=STEP_METRIC)
    return run


def _start_wandb(config: TrainConfig, run_id: str) -> Any:
    import wandb

    for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR"):  # or else it writes in the home folder
        os.environ.setdefault(name, str(Path(config.output_dir, "wandb").resolve()))
    mode = wandb.setup().settings.mode
    if mode == "disabled":
        return None
    is_offline = mode in ("offline", "dryrun")
    if not is_offline and not wandb.login(prompt=False, verify=False):
        note("wandb: not logged in, so metrics go to metrics.jsonl only")
        return None
    return wandb.init(
        project=config.wandb_project,
        name=config.wandb_run_name or Path(config.output_dir).name,
        id=run_id,
        resume=None if is_offline else "allow",
        config=config.as_flags(),
        dir=config.output_dir,
        settings=wandb.Settings(init_timeout=30, quiet=True),
    )
