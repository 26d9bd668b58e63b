"""Train, dev and test rows that share no prompt."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from trierl.core.errors import UserError, note, warn
from trierl.core.paths import BUNDLED_ROOT
from trierl.data.files import SPLITS, Row, read_rows
from trierl.data.tasks import Task

BUNDLED_PREFIX = "bundled:"  # recorded in place of a path, so a run opens in any clone


@dataclass(frozen=True)
class Splits:
    train: list[Row]
    dev: list[Row]
    test: list[Row]
    source: str  # the file, as --data takes it from any folder
    hash: str  # of the rows in each split, however the file was saved

    @property
    def all(self) -> list[Row]:
        return self.train + self.dev + self.test


def data_path(data: str | Path) -> Path:
    if str(data).startswith(BUNDLED_PREFIX):
        return BUNDLED_ROOT / str(data).removeprefix(BUNDLED_PREFIX)
    return Path(data).expanduser()


def leak_keys(task: Task, rows: list[Row]) -> list[str]:
    """Rows with the same key are the same question, and must stay on one side of a split."""
    return [prompt.casefold() for prompt in task.prompts(rows)]


def load_splits(
    task: Task, data: str | Path | None = None, split_seed: int = 0, *, quiet: bool = False
) -> Splits:
    """Read `data`, or the task's default file. A file that is not already split goes 80/10/10."""
    data = data or next((path for path in task.default_data if Path(path).is_file()), None)
    if data is None:
        raise UserError(f"the task {task.name} has no data of its own: pass --data")
    path = data_path(data)
    content = read_rows(path, task.fields)
    splits = content if isinstance(content, dict) else _split(task, content, split_seed)
    if not quiet:
        sizes = ", ".join(f"{len(splits[name]):,} {name}" for name in SPLITS)
        if isinstance(content, dict):
            _warn_of_leaks(task, path, splits)
        elif repeats := len(content) - sum(map(len, splits.values())):
            sizes += f"; {repeats:,} repeated rows left out"
        note(f"data: {path} ({sizes})")

    path = path.resolve()
    is_bundled = path.parent == BUNDLED_ROOT / "data"
    source = f"{BUNDLED_PREFIX}data/{path.name}" if is_bundled else str(path)
    digest = hashlib.sha256(json.dumps(splits, sort_keys=True).encode()).hexdigest()
    return Splits(splits["train"], splits["dev"], splits["test"], source, digest)


def _split(task: Task, rows: list[Row], seed: int) -> dict[str, list[Row]]:
    groups: dict[str, dict[str, Row]] = {}
    for key, row in zip(leak_keys(task, rows), rows, strict=True):
        groups.setdefault(key, {})[json.dumps(row, sort_keys=True)] = row

    # Ordered by hash, so the file's order is irrelevant and a new row moves few others.
    def rank(key: str) -> bytes:
        return hashlib.sha256(f"{seed}:{key}".encode(errors="replace")).digest()

    keys = sorted(groups, key=rank)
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


def _warn_of_leaks(task: Task, path: Path, splits: dict[str, list[Row]]) -> None:
    keys = {name: leak_keys(task, rows) for name, rows in splits.items()}
    for held_out, seen in [("dev", "train"), ("test", "train"), ("test", "dev")]:
        seen_keys = set(keys[seen])
        if count := sum(key in seen_keys for key in keys[held_out]):
            warn(
                f"{path}: {count} of {len(keys[held_out])} {held_out} rows are also in {seen}, so "
                f"{held_out} scores will flatter; a plain list in --data gets a leak-free split"
            )
