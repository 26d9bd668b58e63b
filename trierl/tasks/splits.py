"""Train, dev and test rows that share no prompt."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path

from trierl.core import in_memory
from trierl.core.errors import UserError, note, warn
from trierl.core.paths import BUNDLED_ROOT
from trierl.data.files import SPLITS, Row, read_rows
from trierl.data.hub import HUB_PREFIX, read_dataset
from trierl.data.objects import read_object
from trierl.tasks.checks import check_definition, generated_rows
from trierl.tasks.scores import call
from trierl.tasks.task import Task

BUNDLED_PREFIX = "bundled:"  # recorded in place of a path, so a run opens in any clone
GENERATED = "generated:"  # likewise, for the rows that a task makes itself


@dataclass(frozen=True)
class Splits:
    train: list[Row]
    dev: list[Row]
    test: list[Row]
    source: str  # the file, as --data takes it from any folder
    hash: str  # of the rows in each split, however the file was saved
    as_read: list[Row] = field(
        default_factory=list, compare=False
    )  # every row, in the file's order

    @property
    def all(self) -> list[Row]:
        return self.train + self.dev + self.test


def data_path(data: str | Path) -> Path:
    if str(data).startswith(BUNDLED_PREFIX):
        return BUNDLED_ROOT / str(data).removeprefix(BUNDLED_PREFIX)
    return Path(data).expanduser()


def leak_keys(task: Task, rows: list[Row]) -> list[str]:
    """Rows with the same key are the same question, and must stay on one side of a split."""
    if task.question:
        return [str(call(task.question, row)) for row in rows]
    if task.shape:
        return [task.shape.question(row).casefold() for row in rows]
    return [min(task.prompts(task.variants_of(row))).casefold() for row in rows]


def shuffle_key(seed: int, key: object) -> bytes:
    """Sorting by this shuffles: the old order is irrelevant, and a new item moves few others."""
    return hashlib.sha256(f"{seed}:{key}".encode(errors="replace")).digest()


def load_splits(
    task: Task, data: str | Path | None = None, split_seed: int = 0, *, quiet: bool = False
) -> Splits:
    """Read `data`, or the task's own rows. Those that are not already split go 80/10/10."""
    check_definition(task)
    defaults = (x for x in task.default_data if str(x).startswith(HUB_PREFIX) or Path(x).is_file())
    data = data or next(defaults, GENERATED)
    content, source = _read(task, data if isinstance(data, str) else str(data), split_seed)
    parts = content if isinstance(content, dict) else {"": content}
    kept = {name: list(filter(task.keeps, rows)) for name, rows in parts.items()}
    splits = kept if isinstance(content, dict) else _split(task, kept[""], split_seed)
    read, passed, used = (sum(map(len, stage.values())) for stage in (parts, kept, splits))
    if not passed:
        options = f", with the options {dict(task.options)}" if task.options else ""
        raise UserError(f"{data}: the task keeps none of its {read:,} rows{options}")
    if not quiet:
        if isinstance(content, dict):
            _warn_of_leaks(task, str(data), splits)
        sizes = ", ".join(f"{len(splits[name]):,} {name}" for name in SPLITS)
        sizes += f"; {read - passed:,} rows that the task filters left out" if read > passed else ""
        sizes += f"; {passed - used:,} repeated rows left out" if passed > used else ""
        shown = data_path(data) if source.startswith(BUNDLED_PREFIX) else data
        note(f"data: {'made by the task' if source == GENERATED else shown} ({sizes})")
    digest = hashlib.sha256(json.dumps(splits, sort_keys=True).encode()).hexdigest()
    return Splits(
        splits["train"],
        splits["dev"],
        splits["test"],
        source,
        digest,
        [row for rows in parts.values() for row in rows],
    )


def _read(task: Task, data: str, split_seed: int) -> tuple[list[Row] | dict[str, list[Row]], str]:
    """The rows, and their source as --data takes it from any folder."""
    if data == GENERATED and task.generate is not None:
        return generated_rows(task, split_seed), data
    if data == GENERATED and task.default_data:
        raise UserError(
            f"the task's default_data, {task.default_data[0]}, is not in this folder: pass --data"
        )
    if data == GENERATED:
        raise UserError(f"the task {task.name} has no data of its own: pass --data, or --task")
    if data.startswith(in_memory.PREFIX):
        return read_object(in_memory.value_of(data, "data"), task.columns), data
    if data.startswith(HUB_PREFIX):
        return read_dataset(data, task.columns)
    rows = read_rows(data_path(data), task.columns)
    path = data_path(data).resolve()
    is_bundled = path.parent == BUNDLED_ROOT / "data"
    return rows, f"{BUNDLED_PREFIX}data/{path.name}" if is_bundled else str(path)


def _split(task: Task, rows: list[Row], seed: int) -> dict[str, list[Row]]:
    groups: dict[str, dict[str, Row]] = {}
    for key, row in zip(leak_keys(task, rows), rows, strict=True):
        groups.setdefault(key, {})[json.dumps(row, sort_keys=True)] = row
    keys = sorted(groups, key=lambda key: shuffle_key(seed, key))
    held_out = max(1, round(len(keys) / 10)) if len(keys) >= 3 else 0
    parts = {
        "train": keys[2 * held_out :],
        "dev": keys[held_out : 2 * held_out],
        "test": keys[:held_out],
    }
    return {
        name: [row for key in part for _, row in sorted(groups[key].items())]
        for name, part in parts.items()
    }


def _warn_of_leaks(task: Task, path: str, splits: dict[str, list[Row]]) -> None:
    keys = {name: leak_keys(task, rows) for name, rows in splits.items()}
    for held_out, seen in [("dev", "train"), ("test", "train"), ("test", "dev")]:
        seen_keys = set(keys[seen])
        if count := sum(key in seen_keys for key in keys[held_out]):
            warn(
                f"{path}: {count} of {len(keys[held_out])} {held_out} rows are also in {seen}, so "
                f"{held_out} scores will flatter; a plain list in --data gets a leak-free split"
            )
