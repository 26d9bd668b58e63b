"""Train, dev and test rows that share no prompt."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from trierl.core import in_memory
from trierl.core.errors import UserError, note, warn
from trierl.core.paths import BUNDLED_ROOT
from trierl.data.file_lists import as_text
from trierl.data.files import SPLITS, Columns, Row, read_rows
from trierl.data.hub import HUB_PREFIX, read_dataset
from trierl.data.messages import without_filler
from trierl.data.objects import read_object
from trierl.data.remarks import remarks_on
from trierl.data.values import without_untrimmed
from trierl.tasks.checks import check_definition, generated_rows
from trierl.tasks.questions import question_keys, unspaced
from trierl.tasks.sources import naming_source, note_source, tagged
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
    has_own_split: bool = field(default=False, compare=False)  # did the data come split?
    overlapping: int = field(default=0, compare=False)  # rows left out, so that none leaks
    # The questions that the starting model was trained on. None if they cannot be known.
    seen_before: frozenset[bytes] | None = field(default=frozenset(), compare=False)

    def of_source(self, name: str) -> "Splits":
        return self.by_source.get(name, self)

    @property
    def all(self) -> list[Row]:
        return self.train + self.dev + self.test


class Rules(NamedTuple):
    """How rows are divided."""

    is_leak_free: bool = True  # if not, ids tell rows apart, and a split of the user's is unchecked
    normalise: Callable[[str], str] = unspaced


# The first is for new splits. The others are tried only to reproduce the hash of a stored one.
RULES = (Rules(), Rules(is_leak_free=False), Rules(is_leak_free=False, normalise=str))


class Content(NamedTuple):
    """One source's rows, before they are divided."""

    name: str  # as the user gave it
    source: str  # as --data takes it from any folder
    parts: dict[str, list[Row]]  # those that the task keeps, by split, or under "" if not split
    as_read: list[Row]
    eval_source: str | None
    eval_rows: list[Row]


def data_path(data: str | Path) -> Path:
    if str(data).startswith(BUNDLED_PREFIX):
        return BUNDLED_ROOT / str(data).removeprefix(BUNDLED_PREFIX)
    return Path(data).expanduser()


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

    `eval_data` has the dev rows. A question is left out of a split if a later one has it too.
    `known_hash` is that of a model's own split, which is used if these rows can reproduce it.
    """
    contents = {}
    for name, file in task.files_of_sources(data, eval_data).items():
        with naming_source(name):
            contents[name] = _content(task.parts[name], file, split_seed, eval_data)
    splits = _divide_all(task, contents, split_seed, RULES[0])
    if known_hash not in (None, splits.hash):
        others = (_divide_all(task, contents, split_seed, rules) for rules in RULES[1:])
        splits = next((other for other in others if other.hash == known_hash), splits)
    for name, content in contents.items() if not quiet else ():
        note_source(name)
        _describe(task.parts[name], content, splits.of_source(name))
    return splits


def _content(task: Task, data: str | Path | None, seed: int, eval_data: str | None) -> Content:
    check_definition(task)
    defaults = (x for x in task.default_data if str(x).startswith(HUB_PREFIX) or Path(x).is_file())
    data = data or next(defaults, GENERATED)
    name = data if isinstance(data, str) else str(data)
    found, source = _read(task, name, seed)
    parts = found if isinstance(found, dict) else {"": found}
    as_read = [row for rows in parts.values() for row in rows]
    kept = {split: list(filter(task.keeps, rows)) for split, rows in parts.items()}
    if not any(kept.values()):
        options = f", with the options {dict(task.options)}" if task.options else ""
        raise UserError(f"{data}: the task keeps none of its {len(as_read):,} rows{options}")
    if not eval_data:
        return Content(name, source, kept, as_read, None, [])
    dev, eval_source = _read(task, eval_data, seed)
    if isinstance(dev, dict):
        raise UserError(f"--eval_data {eval_source}: expected a list of rows, and not splits")
    return Content(name, source, kept, as_read, eval_source, list(filter(task.keeps, dev)))


def _divide_all(task: Task, contents: dict[str, Content], seed: int, rules: Rules) -> Splits:
    """A mixture's sources are each split as they would be alone, and then take turns."""
    parts = {name: _divide(task.parts[name], own, seed, rules) for name, own in contents.items()}
    if not task.sources:
        return parts[""]
    parts = _without_shared_questions(task, parts, rules)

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
        has_own_split=any(part.has_own_split for part in parts.values()),
        overlapping=sum(part.overlapping for part in parts.values()),
    )


def _divide(task: Task, content: Content, seed: int, rules: Rules) -> Splits:
    has_own_split = "" not in content.parts
    rows = content.parts if has_own_split else _split(task, content.parts[""], seed, rules)
    if content.eval_source:
        spare = [] if has_own_split else rows["dev"]
        rows = {**rows, "train": rows["train"] + spare, "dev": content.eval_rows}
    count = sum(map(len, rows.values()))
    if rules.is_leak_free and (has_own_split or content.eval_source):
        keys = _keys_by_split(task, rows, rules)
        rows = _without_held_out(rows, keys, [keys])
    return Splits(
        rows["train"],
        rows["dev"],
        rows["test"],
        content.source,
        _digest(rows),
        content.as_read,
        content.eval_source,
        has_own_split=has_own_split,
        overlapping=count - sum(map(len, rows.values())),
    )


def _without_shared_questions(
    task: Task, parts: dict[str, Splits], rules: Rules
) -> dict[str, Splits]:
    """Leave out of each source the questions that another holds out."""
    rows = {name: {x: getattr(part, x) for x in SPLITS} for name, part in parts.items()}
    keys = {name: _keys_by_split(task.parts[name], rows[name], rules) for name in parts}
    pruned = {}
    for name, part in parts.items():
        kept = _without_held_out(rows[name], keys[name], [keys[x] for x in parts if x != name])
        left_out = len(part.all) - sum(map(len, kept.values()))
        overlapping = part.overlapping + left_out
        pruned[name] = replace(part, train=kept["train"], dev=kept["dev"], overlapping=overlapping)
    return pruned


def _keys_by_split(task: Task, rows: dict[str, list[Row]], rules: Rules) -> dict[str, list[str]]:
    all_rows = [row for split in SPLITS for row in rows[split]]
    keys = map(unspaced, question_keys(task, all_rows, by_whole_row=not rules.is_leak_free))
    return {split: list(islice(keys, len(rows[split]))) for split in SPLITS}


def _without_held_out(
    rows: dict[str, list[Row]], keys: dict[str, list[str]], holders: list[dict[str, list[str]]]
) -> dict[str, list[Row]]:
    """Train loses what the `holders` have in dev or test, and dev what they have in test."""
    kept = dict(rows)
    for split, later in [("train", ("dev", "test")), ("dev", ("test",))]:
        held_out = {key for holder in holders for name in later for key in holder[name]}
        pairs = zip(rows[split], keys[split], strict=True)
        kept[split] = [row for row, key in pairs if key not in held_out]
    return kept


def _describe(task: Task, content: Content, splits: Splits) -> None:
    passed = sum(map(len, content.parts.values()))
    used = len(splits.all) + splits.overlapping - len(content.eval_rows)
    left_out = {
        "rows that the task filters left out": len(content.as_read) - passed,
        "repeated rows left out": 0 if splits.has_own_split else passed - used,
        "rows left out of train or dev, as their questions are held out too": splits.overlapping,
    }
    facts = [", ".join(f"{len(getattr(splits, name)):,} {name}" for name in SPLITS)]
    facts += [f"{count:,} {what}" for what, count in left_out.items() if count]
    shown = data_path(content.name) if content.source.startswith(BUNDLED_PREFIX) else content.name
    note(
        f"data: {'made by the task' if content.source == GENERATED else shown} ({'; '.join(facts)})"
    )
    _say_how_rows_are_read(task, content.name, splits.all)


def _say_how_rows_are_read(task: Task, data: str, rows: list[Row]) -> None:
    if task.shape and task.shape.is_strict:
        for remark in remarks_on(task.shape, rows):
            warn(f"{data}: {remark}")
    elif task.shape:
        note("data: read with --reader_version 1, which trims text and checks less")


def _digest(splits: dict[str, list[Row]]) -> str:
    plain = {name: list(map(without_untrimmed, rows)) for name, rows in splits.items()}
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()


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


def _split(task: Task, rows: list[Row], seed: int, rules: Rules) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    spellings: dict[str, str] = {}  # a group is shuffled by the least of its keys as written
    questions = question_keys(task, rows, by_whole_row=not rules.is_leak_free)
    for key, row in zip(questions, rows, strict=True):
        name = rules.normalise(key)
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
