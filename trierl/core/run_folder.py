"""The layout of a run folder, and reading it. docs/runs.md describes the format."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_type_hints

from trierl.core.errors import UserError, summarize

FORMAT_VERSION = 2
RUN_FILE = "run.json"
ORIGIN_FILE = "trierl.json"
STATE_DICT_INFO_FILE = "latest_checkpoint_info.json"
MODEL_CONFIGS = ("config.json", "adapter_config.json")
HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


@dataclass(frozen=True)
class Origin:
    """What a saved model was trained on. Later runs and eval.py take their defaults from it."""

    task: str | None = None
    data: str | None = None
    data_hash: str | None = None
    split_seed: int | None = None
    max_new_tokens: int | None = None
    step: int | None = None
    dev_accuracy: float | None = None
    model_name: str | None = None
    task_options: dict | None = None
    reflect_model_path: str | None = None
    load_in_4bit: bool | None = None
    eval_data: str | None = None
    earlier_splits: list | None = None  # the `split_recipes` of the model that it started from
    dev_scores: dict | None = None
    date: str | None = None  # that chat templates printed
    adds_bos: bool | None = None
    spell_answers: bool | None = None
    tool_limits: dict | None = None
    weights_checksum: str | None = None
    start_checksum: str | None = None  # of the model that its run started from
    reward_timeout: float | None = None
    source_limits: dict | None = None  # in a mixture, each source's `max_new_tokens`

    @property
    def split_recipes(self) -> list[dict[str, Any]]:
        """What rebuilds each split that it has been trained on, its own last."""
        own = {x: getattr(self, x) for x in ("data", "split_seed", "eval_data", "data_hash")}
        earlier = [x for x in self.earlier_splits or [] if x != own and x.keys() == own.keys()]
        return [*earlier, own] if self.data and self.data_hash else earlier


def read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path}: missing or damaged ({summarize(error)})") from error
    if not isinstance(record, dict) or not isinstance(record.get("format_version", 0), int):
        raise UserError(f"{path}: damaged (not a record that trierl wrote)")
    if record.get("format_version", 0) > FORMAT_VERSION:
        raise UserError(f"{path}: written by a newer trierl; upgrade to open it")
    return record


def list_checkpoints(run_dir: Path) -> list[Path]:
    """The run's checkpoint-N folders, oldest first."""
    found = [path for path in run_dir.glob("checkpoint-*") if path.name[11:].isdecimal()]
    return sorted(found, key=lambda path: int(path.name[11:]))


def locate_model(source: str) -> str:
    """The folder, file or name to load. A run folder means best/, else its newest weights."""
    path = Path(source).expanduser()
    if (path / RUN_FILE).is_file():
        for folder in [path / "best", path / "final", *reversed(list_checkpoints(path))]:
            if folder.is_dir():
                return str(folder)
        raise UserError(f"{source}: this run has not saved a model yet")
    if path.is_dir() and not any((path / name).is_file() for name in MODEL_CONFIGS):
        raise UserError(f"{source}: not a model or run folder (no config.json or {RUN_FILE})")
    if path.exists():
        return str(path)
    is_in_local_folder = len(path.parts) > 1 and Path(path.parts[0]).is_dir()
    if is_in_local_folder or path.suffix in (".pt", ".pth", ".bin") or not HUB_ID.fullmatch(source):
        raise UserError(f"{source}: no such file or folder")
    return source


def run_folder_of(source: str) -> Path | None:
    """The run that saved a model, if the model is still in that run's folder."""
    location = Path(locate_model(source))
    return location.parent if location.is_dir() and (location.parent / RUN_FILE).is_file() else None


def _with_its_model(location: Path) -> Path:
    """For the adapter/ of one of our model folders, that folder."""
    is_inside = location.name == "adapter" and (location.parent / ORIGIN_FILE).is_file()
    return location.parent if is_inside else location


def may_have_come_with(code: Path, source: str) -> bool:
    """Might this file, which the model `source` names, have been downloaded along with it?"""
    location = _with_its_model(Path(locate_model(source)).resolve())
    is_inside = location.is_file() or (location.parent / RUN_FILE).is_file()
    return code != code.resolve() or code.is_relative_to(location.parent if is_inside else location)


def state_dict_origins(folder: Path) -> dict[str, dict[str, Any]]:
    """What is recorded of the raw .pt files in a folder, by file name."""
    path = folder / STATE_DICT_INFO_FILE
    return read_record(path).get("origins", {}) if path.is_file() else {}


def read_origin(source: str) -> Origin:
    """All None for a model that was saved by something else."""
    location = Path(locate_model(source))
    if location.is_file():
        path = location.with_name(STATE_DICT_INFO_FILE)
        record = state_dict_origins(location.parent).get(location.name, {})
    else:
        path = location / ORIGIN_FILE
        path = path if path.is_file() else _with_its_model(location) / ORIGIN_FILE  # in format 1
        record = read_record(path) if path.is_file() else {}
    types = get_type_hints(Origin)
    for name, expected in types.items():
        if not isinstance(record.get(name), expected):
            raise UserError(f"{path}: damaged ({name} is {record[name]!r:.60})")
    return Origin(**{name: record.get(name) for name in types})
