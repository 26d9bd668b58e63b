"""A run folder at the start of a new or resumed run, and its logs."""

import glob
import json
import os
import platform
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from filelock import FileLock, Timeout

from trierl.config import TrainConfig
from trierl.core import ranks
from trierl.core.errors import UserError, on_main, summarize, together
from trierl.core.run_folder import LOCAL_FILE, RUN_FILE, list_checkpoints, read_record
from trierl.core.version import __version__
from trierl.run import thumbnails
from trierl.run.changes import changed_flags, hash_files, warn_of_changes
from trierl.run.checkpoints import recover, remove, write_record
from trierl.run.damage import set_damaged_aside

LOG_FILES = ("metrics.jsonl", "samples.jsonl", "dev_samples.jsonl")
# run.json is last, so that a folder that is partly cleared is still known to be a run's.
RUN_NAMES = (
    "best",
    "final",
    "tensorboard",
    thumbnails.FOLDER,
    "result.json",
    LOCAL_FILE,
    *LOG_FILES,
    RUN_FILE,
)
PREFLIGHT_FILE = "preflight.json"
SHARING_SECONDS = 10  # a network file system may be slow to show a new file


def _run_contents(run_dir: Path) -> list[Path]:
    """What a run has put in this folder. Anything else there is the user's, and is left alone."""
    named = [run_dir / name for name in RUN_NAMES]
    return list_checkpoints(run_dir) + [path for path in named if path.exists()]


def _holds_work(run_dir: Path) -> bool:
    """A run that failed before its first step has left nothing to lose."""
    contents = [path for path in _run_contents(run_dir) if path.name != RUN_FILE]
    return any(path.name not in LOG_FILES or path.stat().st_size for path in contents)


def _is_our_record(path: Path, *keys: str) -> bool:
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(record, dict) and record.keys() >= {"format_version", *keys}


def _refuse_users_files(run_dir: Path) -> None:
    """Files that only have the names of a run's are never replaced, even by --overwrite."""
    if _is_our_record(run_dir / RUN_FILE, "data_hash", "flags"):
        return
    in_the_way = _run_contents(run_dir)
    preflight = run_dir / PREFLIGHT_FILE
    if preflight.exists() and not _is_our_record(preflight):
        in_the_way.append(preflight)
    if in_the_way:
        raise UserError(
            f"{in_the_way[-1]} is not part of a trierl run, and a run would replace it: move it, "
            "or choose another --output_dir"
        )


def check_destination(config: TrainConfig, own_save_path: str | None = None) -> None:
    """Refuse to write over earlier work unasked, or over the model that the run starts from.

    `own_save_path` is the file that a resumed run has been writing, and may write again.
    """
    run_dir = Path(config.output_dir)
    start_path = Path(config.starting_model).expanduser().resolve()
    contents = _run_contents(run_dir)
    if run_dir.exists() and not run_dir.is_dir():
        raise UserError(f"--output_dir {run_dir} is a file, not a folder")
    if start_path in [path.resolve() for path in (run_dir, *contents) if path.exists()]:
        raise UserError(f"--output_dir {run_dir} holds the starting model; choose another")
    _refuse_users_files(run_dir)
    if _holds_work(run_dir) and not (config.resume or config.overwrite):
        raise UserError(
            f"--output_dir {run_dir} already holds a run: pass --resume to continue it, "
            "--overwrite to replace it, or choose another folder"
        )
    if config.resume and (run_dir / "final").exists() and not list_checkpoints(run_dir):
        raise UserError(
            f"--resume: {run_dir} has finished and its checkpoints are gone; start a new run from "
            "its model"
        )
    if config.save_path:
        save_path = Path(config.save_path).expanduser().resolve()
        if save_path.is_dir() or save_path in (start_path, run_dir.resolve()):
            raise UserError(f"--save_path {save_path} must be a file, and not the starting model")
        if save_path.exists() and not config.overwrite and str(save_path) != own_save_path:
            advice = "choose another name" + ("" if config.resume else ", or pass --overwrite")
            raise UserError(f"--save_path {save_path} exists: {advice}")


def _lock(run_dir: Path, stack: ExitStack) -> None:
    try:
        stack.enter_context(FileLock(run_dir / ".lock", timeout=0))
    except Timeout:
        raise UserError(f"--output_dir {run_dir} is in use by another run") from None


def check_unused(run_dir: Path) -> None:
    """Early, before a model is loaded or a preflight is written. `claim_folder` decides."""
    if (run_dir / ".lock").exists():
        with ExitStack() as stack:
            _lock(run_dir, stack)


def claim_folder(config: TrainConfig, stack: ExitStack) -> None:
    """Make the run folder, lock it until `stack` closes, and clear up after any kill."""
    run_dir = Path(config.output_dir)
    run_dir.mkdir(parents=True, exist_ok=True)
    if config.save_path:
        Path(config.save_path).parent.mkdir(parents=True, exist_ok=True)
    _lock(run_dir, stack)
    _refuse_users_files(run_dir)
    saved = [*RUN_NAMES, PREFLIGHT_FILE, "checkpoint-*", "start"]
    if config.save_path:
        saved.append(glob.escape(Path(config.save_path).name))
    recover(run_dir, saved)
    if config.resume:
        set_damaged_aside(run_dir)


def check_folder_is_shared(run_dir: Path) -> None:
    """Every rank reads what the main one saves, to score it and to resume."""
    if ranks.count() == 1:
        return
    probe = run_dir / on_main(lambda: f".shared-{uuid.uuid4().hex}")
    on_main(probe.touch)
    try:
        together(lambda: _wait_for(probe))
    finally:
        if ranks.is_main():
            probe.unlink()


def _wait_for(probe: Path) -> None:
    deadline = time.monotonic() + SHARING_SECONDS
    while not any(probe.parent.glob(probe.name + "*")):  # a listing gets past NFS's cache
        if time.monotonic() > deadline:
            raise UserError(
                f"rank {ranks.rank()} does not see what rank 0 writes in --output_dir "
                f"{probe.parent}: choose a folder that all the machines share"
            )
        time.sleep(0.1)


def open_run(
    config: TrainConfig, task: str, data_hash: str, log_sizes: dict[str, int], **facts: Any
) -> str:
    """Write run.json, cut the logs back to `log_sizes`, and return the run's id."""
    run_dir = Path(config.output_dir)
    work: dict[str, Any] = {"task": task, "data_hash": data_hash, **facts}
    if config.resume:
        record = read_record(run_dir / RUN_FILE)
        run_id = str(record.get("id"))
        warn_of_changes(config, record, work)
        # A module that a reward imports as it runs may not have been imported yet.
        work["code_hashes"] = hash_files(record["code_hashes"]) | work["code_hashes"]
        changed = {*record.get("changed_flags", []), *changed_flags(config, record["flags"])}
        work["changed_flags"] = sorted(changed)
        if "rescored" in record:
            work["rescored"] = record["rescored"]
    else:
        run_id = uuid.uuid4().hex[:12]
        if _holds_work(run_dir) and not config.overwrite:
            raise UserError(f"--output_dir {run_dir} was just taken by another run")
        for path in _run_contents(run_dir):
            remove(path)
    versions = {
        "trierl": __version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    about = {"id": run_id, **work}
    write_record(run_dir / RUN_FILE, {**about, "flags": config.as_flags(), "versions": versions})
    for name in LOG_FILES:  # lines after the checkpoint are about to be written again
        with (run_dir / name).open("ab") as file:
            file.truncate(min(file.tell(), log_sizes.get(name, 0)))
    return run_id


def measure_logs(run_dir: Path) -> dict[str, int]:
    paths = {name: run_dir / name for name in LOG_FILES}
    return {name: path.stat().st_size if path.exists() else 0 for name, path in paths.items()}


def append_logs(run_dir: Path, step: int, *records: list[dict[str, Any]]) -> None:
    """A list of records for each of LOG_FILES. All are written or none, as a resume tries again."""
    sizes = measure_logs(run_dir)
    for name, lines in zip(LOG_FILES, records, strict=True):
        try:
            with (run_dir / name).open("a") as file:
                file.writelines(json.dumps({"step": step, **line}) + "\n" for line in lines)
        except OSError as error:
            for log, size in sizes.items():
                with suppress(FileNotFoundError):
                    os.truncate(run_dir / log, size)
            raise UserError(f"could not write {run_dir / name} ({summarize(error)})") from error


def keep_latest(run_dir: Path, count: int) -> None:
    for old in list_checkpoints(run_dir)[:-count]:
        remove(old)
