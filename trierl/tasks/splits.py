"""Train, dev and test rows that share no prompt and no image."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from trierl.core.errors import UserError, note, warn
from trierl.core.garbage import rare_full_gc
from trierl.core.image_store import digests_in
from trierl.data.columns import READER_VERSION
from trierl.data.file_lists import as_text
from trierl.data.files import SPLITS, Row
from trierl.data.remarks import remarks_on
from trierl.data.values import without_untrimmed
from trierl.tasks.questions import images_by_row, question_keys, unspaced, whole_row
from trierl.tasks.reading import (
    BUNDLED_PREFIX,
    GENERATED,
    Content,
    Contents,
    data_path,
    read_sources,
)
from trierl.tasks.sources import note_source, tagged
from trierl.tasks.task import Task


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
    images: list[str] = field(default_factory=list, compare=False)  # the digests in its questions
    # The questions that the starting model was trained on. None if they cannot be known.
    seen_before: frozenset[bytes] | None = field(default=frozenset(), compare=False)

    def of_source(self, name: str) -> "Splits":
        return self.by_source.get(name, self)

    @property
    def all(self) -> list[Row]:
        return self.train + self.dev + self.test


Keys = dict[str, list[set[str]]]  # by split, each row's: rows that share one must stay together


class Rules(NamedTuple):
    """How rows are divided."""

    is_leak_free: bool = True  # if not, ids tell rows apart, and a split of the user's is unchecked
    normalise: Callable[[str], str] = unspaced


# The first is for new splits. The others are tried only to reproduce the hash of a stored one.
RULES = (Rules(), Rules(is_leak_free=False), Rules(is_leak_free=False, normalise=str))


def shuffle_key(seed: int, key: object) -> bytes:
    """Sorting by this shuffles: the old order is irrelevant, and a new item moves few others."""
    return hashlib.sha256(f"{seed}:{key}".encode(errors="replace")).digest()


@rare_full_gc()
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
    read = partial(read_sources, task, data, split_seed, eval_data)
    try:
        contents = read(READER_VERSION)
        splits = _divide_all(task, contents, split_seed, RULES[0])
    except UserError:
        stored = _stored_split(task, read, split_seed, known_hash, today=None)
        if not stored:
            raise
        contents, splits = stored
    has_generated = any(content.source == GENERATED for content in contents.values())
    if known_hash not in (None, splits.hash) and has_generated and task.earlier_rows:
        earlier = replace(task, generate=task.earlier_rows, earlier_rows=None)
        found = load_splits(
            earlier, data, split_seed, quiet=True, eval_data=eval_data, known_hash=known_hash
        )
        splits = found if found.hash == known_hash else splits
    if known_hash not in (None, splits.hash):
        stored = _stored_split(task, read, split_seed, known_hash, today=contents)
        contents, splits = stored or (contents, splits)
    for name, content in contents.items() if not quiet else ():
        note_source(name)
        _describe(task.parts[name], content, splits.of_source(name))
    return splits


def _stored_split(
    task: Task,
    read: Callable[[int], Contents],
    seed: int,
    known_hash: str | None,
    today: Contents | None,
) -> tuple[Contents, Splits] | None:
    """The split with this hash, if other rules give it. `today` is what the latest reader gives.

    A task with fixed fields records no version of the reader, so the one before is tried too.
    """
    if known_hash is None:
        return None
    readings = [today] if today else []
    if not all(source.shape for source in task.parts.values()):
        with suppress(UserError):
            earlier = read(2)
            readings += [earlier] if earlier != today else []
    for contents in readings:
        for rules in RULES[1:]:
            splits = _divide_all(task, contents, seed, rules)
            if splits.hash == known_hash:
                return contents, splits
    return None


def _divide_all(task: Task, contents: Contents, seed: int, rules: Rules) -> Splits:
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
    images = sorted({digest for part in parts.values() for digest in part.images})
    return Splits(
        in_turns("train"),
        in_turns("dev"),
        in_turns("test"),
        as_text({name: part.source for name, part in parts.items()}),
        _digest({**each, "order": [{"names": list(parts)}]}, images),
        in_turns("as_read"),
        by_source=parts,
        has_own_split=any(part.has_own_split for part in parts.values()),
        overlapping=sum(part.overlapping for part in parts.values()),
        images=images,
    )


def _divide(task: Task, content: Content, seed: int, rules: Rules) -> Splits:
    has_own_split = "" not in content.parts
    rows = content.parts
    questions: list[str] = []
    if not has_own_split:
        questions = question_keys(task, rows[""], by_whole_row=not rules.is_leak_free)
        joined = _joined(questions, images_by_row(task, rows[""], questions))
        rows = _split(rows[""], joined, seed, rules)
    if content.eval_source:
        spare = [] if has_own_split else rows["dev"]
        rows = {**rows, "train": rows["train"] + spare, "dev": content.eval_rows}
    count = sum(map(len, rows.values()))
    if rules.is_leak_free and (has_own_split or content.eval_source):
        keys = _keys_by_split(task, rows, rules)
        questions = [key for split in keys.values() for own in split for key in own]
        rows = _without_held_out(rows, keys, [keys])
    images = sorted(set(digests_in([questions, rows] if task.question else questions)))
    return Splits(
        rows["train"],
        rows["dev"],
        rows["test"],
        content.source,
        _digest(rows, images),
        content.as_read,
        content.eval_source,
        has_own_split=has_own_split,
        overlapping=count - sum(map(len, rows.values())),
        images=images,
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


def _keys_by_split(task: Task, rows: dict[str, list[Row]], rules: Rules) -> Keys:
    all_rows = [row for split in SPLITS for row in rows[split]]
    questions = question_keys(task, all_rows, by_whole_row=not rules.is_leak_free)
    pairs = zip(questions, images_by_row(task, all_rows, questions), strict=True)
    keys = [{unspaced(question), *images} for question, images in pairs]
    if rules.is_leak_free:  # another source may put the same row in other words
        for own, row in zip(keys, all_rows, strict=True):
            own.add(whole_row(row))
    rest = iter(keys)
    return {split: list(islice(rest, len(rows[split]))) for split in SPLITS}


def _without_held_out(
    rows: dict[str, list[Row]], keys: Keys, holders: list[Keys]
) -> dict[str, list[Row]]:
    """Train loses what the `holders` have in dev or test, and dev what they have in test."""
    kept = dict(rows)
    for split, later in [("train", ("dev", "test")), ("dev", ("test",))]:
        held_out = set[str]().union(*(x for own in holders for name in later for x in own[name]))
        pairs = zip(rows[split], keys[split], strict=True)
        kept[split] = [row for row, own in pairs if held_out.isdisjoint(own)]
    return kept


def _describe(task: Task, content: Content, splits: Splits) -> None:
    passed = sum(map(len, content.parts.values()))
    used = len(splits.all) + splits.overlapping - len(content.eval_rows)
    shared = "questions or images" if splits.images else "questions"
    left_out = {
        "rows that the task filters left out": len(content.as_read) - passed,
        "repeated rows left out": 0 if splits.has_own_split else passed - used,
        f"rows left out of train or dev, as their {shared} are held out too": splits.overlapping,
    }
    facts = [", ".join(f"{len(getattr(splits, name)):,} {name}" for name in SPLITS)]
    facts += [f"{len(splits.images):,} images"] if splits.images else []
    facts += [f"{count:,} {what}" for what, count in left_out.items() if count]
    shown = data_path(content.name) if content.source.startswith(BUNDLED_PREFIX) else content.name
    note(
        f"data: {'made by the task' if content.source == GENERATED else shown} ({'; '.join(facts)})"
    )
    is_lopsided = not splits.test or len(splits.train) < len(splits.all) / 2
    if splits.images and is_lopsided and not splits.has_own_split and len(splits.all) >= 20:
        warn(
            f"{shown}: many rows share an image, and must stay on one side, so the split is uneven"
        )
    _say_how_rows_are_read(task, content.name, splits.all)


def _say_how_rows_are_read(task: Task, data: str, rows: list[Row]) -> None:
    if task.shape and task.shape.is_strict:
        for remark in remarks_on(task.shape, rows):
            warn(f"{data}: {remark}")
    elif task.shape:
        note("data: read with --reader_version 1, which trims text and checks less")


def _digest(splits: dict[str, list[Row]], images: list[str]) -> str:
    plain: dict[str, list] = {x: list(map(without_untrimmed, rows)) for x, rows in splits.items()}
    if images:  # a task's `prompt` may draw or open some that its rows do not hold
        plain["images"] = images
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()


def _split(rows: list[Row], questions: list[str], seed: int, rules: Rules) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    spellings: dict[str, str] = {}  # a group is shuffled by the least of its keys as written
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


def _joined(questions: list[str], images: list[set[str]]) -> list[str]:
    """Rows that share a question or an image, directly or through others, get their least mark."""
    parents: dict[str, str] = {}

    def root(key: str) -> str:
        while parents.setdefault(key, key) != key:
            parents[key] = parents[parents[key]]  # so that paths stay short
            key = parents[key]
        return key

    for question, marks in zip(questions, images, strict=True):
        if marks:
            parents.setdefault(unspaced(question), root(min(marks)))
            roots = set(map(root, [unspaced(question), *marks]))
            parents.update(dict.fromkeys(roots, min(roots)))
    if not parents:
        return questions
    return [root(unspaced(x)) if unspaced(x) in parents else x for x in questions]


def _distinct(rows: list[Row]) -> list[Row]:
    """Each row once, in an order that does not depend on the file's."""
    if len(rows) == 1:
        return rows
    by_text = {json.dumps(without_untrimmed(row), sort_keys=True): row for row in rows}
    return [by_text[text] for text in sorted(by_text)]
