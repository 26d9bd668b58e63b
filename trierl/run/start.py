"""Where training starts: at a model for a new run, or at a checkpoint for a resumed one."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from trierl.config import TrainConfig
from trierl.core.errors import UserError
from trierl.core.lineage import find_model, weights_checksum
from trierl.core.run_folder import RUN_FILE, Origin, locate_model, read_origin, read_record
from trierl.model.building import precision_for
from trierl.run.changes import precision_to_resume
from trierl.run.damage import newest_whole_checkpoint

Config = TypeVar("Config", bound=TrainConfig)


@dataclass(frozen=True)
class Start:
    """The weights that training goes on from, and the settings that were recorded with them."""

    first_model: str  # the model or adapter that the run began with, where it now lies
    checkpoint: Path | None  # the resume point; None if the run is new, or has saved nothing
    origin: Origin  # what `source` was trained on
    record: dict[str, Any] | None  # the run.json of the run that is resumed; None for a new run

    @property
    def source(self) -> str:
        return str(self.checkpoint or self.first_model)

    @property
    def is_resume(self) -> bool:
        return self.record is not None

    @property
    def recorded_flags(self) -> dict[str, Any]:
        return self.record["flags"] if self.record else {}

    @property
    def first_checksum(self) -> str | None:
        """The checksum of `first_model`, as it was when the run began."""
        if self.checkpoint:
            return self.origin.start_checksum
        return weights_checksum(locate_model(self.first_model))


def resolve_start(config: TrainConfig) -> Start:
    """Read the start from the starting model, or on a resume from the run folder."""
    run_dir, first_model = Path(config.output_dir or ""), config.starting_model
    record = read_record(run_dir / RUN_FILE) if config.resume else None
    checkpoint = newest_whole_checkpoint(run_dir) if config.resume else None
    origin = read_origin(str(checkpoint or first_model))
    if checkpoint:
        first_model = _where_it_now_is(first_model, origin.start_checksum, run_dir)
    return Start(first_model, checkpoint, origin, record)


def _where_it_now_is(model: str, checksum: str | None, run_dir: Path) -> str:
    try:
        return find_model(model, checksum, run_dir)
    except UserError:  # only LoRA and KL need it, and they say so when it fails to load
        return model


def with_start(config: Config, start: Start) -> Config:
    """The config with its starting model where that now lies, and with what it inherits."""
    changes: dict[str, Any] = {}
    if start.first_model != config.starting_model:
        flag = "sft_model_path" if getattr(config, "sft_model_path", None) else "model_name"
        changes[flag] = start.first_model
    if config.split_seed is None:
        changes["split_seed"] = start.origin.split_seed or 0
    if config.max_image_tokens is None:
        changes["max_image_tokens"] = start.origin.max_image_tokens
    return replace(config, **changes)


def with_precision(config: Config, start: Start) -> Config:
    """The config with the precision that the resumed run had, or else that suits the model."""
    if start.record:
        config = replace(config, precision=precision_to_resume(config, start.record))
    return replace(config, precision=precision_for(config, start.source))
