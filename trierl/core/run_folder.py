"""The layout of a run folder, and reading it. docs/runs.md describes the format."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from trierl.core.errors import UserError, summarize
from trierl.core.local_paths import public
from trierl.core.migrations import FORMAT_VERSION, is_of_custom_task, migrate

RUN_FILE = "run.json"
ORIGIN_FILE = "trierl.json"
LOCAL_FILE = "local_paths.json"  # in the run folder: what best/ and final/ leave out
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
    model_name: str | None = None
    task_options: dict[str, Any] | None = None
    reflect_model_path: str | None = None
    load_in_4bit: bool | None = None
    max_image_tokens: int | None = None
    eval_data: str | None = None
    earlier_splits: list[dict[str, Any]] | None = None  # its starting model's `split_recipes`
    dev_scores: dict[str, float] | None = None
    date: str | None = None  # what chat templates print as today's date
    adds_bos: bool = False
    spell_answers: bool | None = None
    tool_limits: dict[str, Any] | None = None
    weights_checksum: str | None = None
    start_checksum: str | None = None  # of the model that its run started from
    reward_timeout: float | None = None
    source_limits: dict[str, int] | None = None  # in a mixture, each source's `max_new_tokens`
    trained_questions: str | None = None  # their hashes; see tasks/trained_rows.py

    @property
    def is_custom(self) -> bool:
        """Was its task a `custom_task`, in whatever file?"""
        return is_of_custom_task(self.task_options or {})

    def names_task(self, name: str) -> bool:
        """Away from its run folder, a model knows its task's file only by name."""
        return self.task in (name, public(name))

    @property
    def split_recipes(self) -> list[dict[str, Any]]:
        """What rebuilds each split that it has been trained on, its own last."""
        own = {x: getattr(self, x) for x in ("data", "split_seed", "eval_data", "data_hash")}
        earlier = [x for x in self.earlier_splits or [] if x != own and x.keys() == own.keys()]
        return [*earlier, own] if self.data and self.data_hash else earlier


_ORIGIN = TypeAdapter(Origin)


def read_record(path: Path) -> dict[str, Any]:
    """One of our JSON files, in today's format. The file itself is left as it is."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path}: missing or damaged ({summarize(error)})") from error
    if not isinstance(record, dict) or not isinstance(record.get("format_version", 0), int):
        raise UserError(f"{path}: damaged (not a record that trierl wrote)")
    if record.get("format_version", 0) > FORMAT_VERSION:
        raise UserError(f"{path}: written by a newer trierl; upgrade to open it")
    try:
        return _migrated(path.name, record)
    except (AttributeError, TypeError) as error:  # a value has the wrong type
        raise UserError(f"{path}: damaged (not a record that trierl wrote)") from error


def _migrated(file_name: str, record: dict[str, Any]) -> dict[str, Any]:
    if file_name == RUN_FILE:
        return migrate("run", record)
    if file_name == ORIGIN_FILE:
        return migrate("origin", record)
    if file_name == STATE_DICT_INFO_FILE:
        for origin in record.get("origins", {}).values():
            origin.setdefault("format_version", record.get("format_version", 1))
            migrate("origin", origin)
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


def local_facts(location: Path) -> dict[str, Any]:
    """The paths and secrets that a model folder leaves out, if it is still in its run's folder."""
    folder = _with_its_model(location.resolve())
    local, origin = folder.parent / LOCAL_FILE, folder / ORIGIN_FILE
    if not (local.is_file() and origin.is_file()):
        return {}
    facts = read_record(local).get(str(read_record(origin).get("weights_checksum")), {})
    if not isinstance(facts, dict):
        raise UserError(f"{local}: damaged (not a record that trierl wrote)")
    return facts


def read_origin(source: str) -> Origin:
    """Empty for a model that was saved by something else."""
    location = Path(locate_model(source))
    if location.is_file():
        path = location.with_name(STATE_DICT_INFO_FILE)
        record = state_dict_origins(location.parent).get(location.name, {})
    else:
        path = location / ORIGIN_FILE
        if not path.is_file():
            path = _with_its_model(location) / ORIGIN_FILE
        record = read_record(path) | local_facts(location) if path.is_file() else {}
    try:
        return _ORIGIN.validate_python(record)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{path}: damaged ({first['loc'][0]} has {first['input']!r:.60})") from None
