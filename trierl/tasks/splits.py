"""Train, dev and test rows that share no prompt."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from pathlib import Path

from trierl.core import in_memory
from trierl.core.errors import UserError, note, warn
from trierl.core.paths import BUNDLED_ROOT
from trierl.data.file_lists import as_text, named_files
from trierl.data.files import SPLITS, Columns, Row, read_rows
from trierl.data.hub import HUB_PREFIX, read_dataset
from trierl.data.messages import without_filler
from trierl.data.objects import read_object
from trierl.data.remarks import remarks_on
from trierl.data.values import without_untrimmed
from trierl.rewards.scores import call
from trierl.tasks.checks import check_definition, generated_rows
from trierl.tasks.mixture import Mixture
from trierl.tasks.sources import naming_source, tagged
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
    as_read: list[Row] = field(default_factory=list, compare=False)  # all, in the file's order
    eval_source: str | None = None  # as --eval_data takes it
    by_source: "dict[str, Splits]" = field(default_factory=dict, compare=False)  # of a mixture

    def of_source(self, name: str) -> "Splits":
        return self.by_source.get(name, self)

    @property
    def all(self) -> list[Row]:
        return self.train + self.dev + self.test


def data_path(data: str | Path) -> Path:
    if str(data).startswith(BUNDLED_PREFIX):
        return BUNDLED_ROOT / str(data).removeprefix(BUNDLED_PREFIX)
    return Path(data).expanduser()


def leak_keys(task: Task, rows: list[Row]) -> list[str]:
    """Rows with the same key are the same question, and must stay on one side of a split."""
    return task.map_rows(rows, lambda name, own, _: _questions(task.parts[name], own))


def _questions(task: Task, rows: list[Row]) -> list[str]:
    if task.question:
        return [str(call(task.question, row)) for row in rows]
    if task.shape:
        return [task.shape.question(row).casefold() for row in rows]
    return [min(task.prompts(task.variants_of(row))).casefold() for row in rows]


def shuffle_key(seed: int, key: object) -> bytes:
    """Sorting by this shuffles: the old order is irrelevant, and a new item moves few others."""
    return hashlib.sha256(f"{seed}:{key}".encode(errors="replace")).digest()


def load_splits(
    task: Task,
    data: str | Path | None = None,
    split_seed: int = 0,
    *,
    quiet: bool = False,
    eval_data: str | None = None,
    known_hash: str | None = None,
) -> Splits:
    """Read `data`, or the task's own rows. Those that are not already split go 80/10/10.

    `eval_data` has the dev rows. Questions that differ only in spacing stay in one split, unless
    only splitting them apart reproduces `known_hash`, the hash of a model's own split.
    """
    if isinstance(task, Mixture):
        return _load_sources(task, data, split_seed, quiet, eval_data)
    if named_files(data):
        raise UserError("--data has several files, and this script takes one: see docs/mixtures.md")
    check_definition(task)
    defaults = (x for x in task.default_data if str(x).startswith(HUB_PREFIX) or Path(x).is_file())
    data = data or next(defaults, GENERATED)
    content, source = _read(task, data if isinstance(data, str) else str(data), split_seed)
    parts = content if isinstance(content, dict) else {"": content}
    kept = {name: list(filter(task.keeps, rows)) for name, rows in parts.items()}
    splits = kept if isinstance(content, dict) else _split(task, kept[""], split_seed, unspaced)
    if known_hash not in (None, _digest(splits)) and not isinstance(content, dict):
        by_exact_text = _split(task, kept[""], split_seed, str)
        if _digest(by_exact_text) == known_hash:
            splits = by_exact_text
    read, passed, used = (sum(map(len, stage.values())) for stage in (parts, kept, splits))
    if not passed:
        options = f", with the options {dict(task.options)}" if task.options else ""
        raise UserError(f"{data}: the task keeps none of its {read:,} rows{options}")
    if eval_data:
        dev, eval_data = _read(task, eval_data, split_seed)
        if isinstance(dev, dict):
            raise UserError(f"--eval_data {eval_data}: expected a list of rows, and not splits")
        spare = [] if isinstance(content, dict) else splits["dev"]
        splits = {**splits, "train": splits["train"] + spare, "dev": [*filter(task.keeps, dev)]}
    if not quiet:
        if isinstance(content, dict) or eval_data:
            _warn_of_leaks(task, str(data), eval_data, splits)
        sizes = ", ".join(f"{len(splits[name]):,} {name}" for name in SPLITS)
        sizes += f"; {read - passed:,} rows that the task filters left out" if read > passed else ""
        sizes += f"; {passed - used:,} repeated rows left out" if passed > used else ""
        shown = data_path(data) if source.startswith(BUNDLED_PREFIX) else data
        note(f"data: {'made by the task' if source == GENERATED else shown} ({sizes})")
        _say_how_rows_are_read(task, str(data), [row for part in splits.values() for row in part])
    return Splits(
        splits["train"],
        splits["dev"],
        splits["test"],
        source,
        _digest(splits),
        [row for rows in parts.values() for row in rows],
        eval_data,
    )


def _load_sources(
    task: Mixture, data: str | Path | None, split_seed: int, quiet: bool, eval_data: str | None
) -> Splits:
    """Each source is split as it would be alone. The sources then take turns in each split."""
    if eval_data:
        raise UserError(
            "--eval_data is for one source: in a mixture, give a source a JSON file with its own "
            "train, dev and test rows"
        )
    files, parts = named_files(data) or task.files, {}
    if data and not (named_files(data) and files.keys() <= task.sources.keys()):
        raise UserError(
            f"--data {data}: the task is a mixture, and its sources ({', '.join(task.sources)}) "
            "have their own rows"
        )
    for name, source in task.sources.items():
        if not quiet:
            note(f"source {name}")
        with naming_source(name):
            parts[name] = load_splits(source, files.get(name), split_seed, quiet=quiet)
    parts = _without_shared_questions(task, parts, quiet)

    def in_turns(split: str) -> list[Row]:
        """So that the first rows, as --eval_limit takes them, are from every source."""
        rows = (tagged(name, getattr(part, split)) for name, part in parts.items())
        return [row for row in chain.from_iterable(zip_longest(*rows)) if row]

    each = {f"{name}/{x}": getattr(part, x) for name, part in parts.items() for x in SPLITS}
    return Splits(
        in_turns("train"),
        in_turns("dev"),
        in_turns("test"),
        as_text({name: part.source for name, part in parts.items()}),
        _digest({**each, "order": [{"names": list(parts)}]}),
        in_turns("as_read"),
        by_source=parts,
    )


def _without_shared_questions(
    task: Task, parts: dict[str, Splits], quiet: bool
) -> dict[str, Splits]:
    """Leave out of train and dev each question that another source holds out in a later split."""
    keys = {
        (name, split): [*map(unspaced, leak_keys(task.sources[name], getattr(part, split)))]
        for name, part in parts.items()
        for split in SPLITS
    }
    parts = dict(parts)
    for name in parts:
        for split, later in [("train", ("dev", "test")), ("dev", ("test",))]:
            held_out = {
                x for other in parts if other != name for s in later for x in keys[other, s]
            }
            rows = getattr(parts[name], split)
            kept = [
                row for row, x in zip(rows, keys[name, split], strict=True) if x not in held_out
            ]
            parts[name] = replace(parts[name], **{split: kept})  # type: ignore[arg-type]
            if len(kept) < len(rows) and not quiet:
                note(
                    f"source {name}: {len(rows) - len(kept):,} {split} rows left out, as another "
                    f"source has their questions in {' or '.join(later)}"
                )
    return parts


def _say_how_rows_are_read(task: Task, data: str, rows: list[Row]) -> None:
    if task.shape and task.shape.is_strict:
        for remark in remarks_on(task.shape, rows):
            warn(f"{data}: {remark}")
    elif task.shape:
        note("data: read with --reader_version 1, which trims text and checks less")


def _digest(splits: dict[str, list[Row]]) -> str:
    plain = {name: list(map(without_untrimmed, rows)) for name, rows in splits.items()}
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()


def unspaced(key: str) -> str:
    return " ".join(key.split())


def _columns(task: Task) -> Columns:
    """What the readers need to know of the task."""
    if not (shape := task.shape):
        return task.columns
    columns = replace(
        task.columns, named=shape.named_columns(), reader_version=shape.reader_version
    )
    if not shape.is_strict:
        return columns
    answers = shape.answers if shape.compares_numbers else None
    return replace(columns, unfill=without_filler, numeric_answers=answers)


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
    columns = _columns(task)
    if data.startswith(in_memory.PREFIX):
        return read_object(in_memory.value_of(data, data.partition(":")[2]), columns), data
    if data.startswith(HUB_PREFIX):
        return read_dataset(data, columns)
    rows = read_rows(data_path(data), columns)
    path = data_path(data).resolve()
    is_bundled = path.parent == BUNDLED_ROOT / "data"
    return rows, f"{BUNDLED_PREFIX}data/{path.name}" if is_bundled else str(path)


def _split(
    task: Task, rows: list[Row], seed: int, normalise: Callable[[str], str]
) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    spellings: dict[str, str] = {}  # a group is shuffled by the least of its keys as written
    for key, row in zip(leak_keys(task, rows), rows, strict=True):
        name = normalise(key)
        groups.setdefault(name, []).append(row)
        spellings[name] = min(key, spellings.get(name, key))
    keys = sorted(groups, key=lambda name: shuffle_key(seed, spellings[name]))
    held_out = max(1, round(len(keys) / 10)) if len(keys) >= 3 else 0
    parts = {
        "train": keys[2 * held_out :],
        "dev": keys[held_out : 2 * held_out],
        "test": keys[:held_out],
    }
    return {
        name: [row for key in part for row in _distinct(groups[key])]
        for name, part in parts.items()
    }


def _distinct(rows: list[Row]) -> list[Row]:
    """Each row once, in an order that does not depend on the file's."""
    if len(rows) == 1:
        return rows
    by_text = {json.dumps(without_untrimmed(row), sort_keys=True): row for row in rows}
    return [by_text[text] for text in sorted(by_text)]


def _warn_of_leaks(
    task: Task, path: str, eval_data: str | None, splits: dict[str, list[Row]]
) -> None:
    keys = {name: [*map(unspaced, leak_keys(task, rows))] for name, rows in splits.items()}
    for held_out, seen in [("dev", "train"), ("test", "train"), ("test", "dev")]:
        seen_keys = set(keys[seen])
        if count := sum(key in seen_keys for key in keys[held_out]):
            advice = "a plain list in --data gets a leak-free split"
            if eval_data and "dev" in (held_out, seen):
                advice = f"remove them from there or from --eval_data {eval_data}"
            warn(
                f"{path}: {count} of {len(keys[held_out])} {held_out} rows are also in {seen}, so "
                f"{held_out} scores will flatter; {advice}"
            )
