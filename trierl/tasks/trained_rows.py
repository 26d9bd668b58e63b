"""Which questions a model was trained on, so that none of them is scored as held out.

A saved model records a short hash of each. Failing that, its runs' splits are rebuilt.
"""

import base64
import hashlib
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trierl.core.errors import UserError
from trierl.core.garbage import rare_full_gc
from trierl.core.run_folder import Origin
from trierl.data.columns import READER_VERSION
from trierl.data.file_lists import named_files
from trierl.data.files import Row
from trierl.tasks.mixture import over_files
from trierl.tasks.questions import images_by_row, question_forms, question_keys, unspaced, whole_row
from trierl.tasks.splits import Splits, load_splits
from trierl.tasks.task import Task

HASH_BYTES = 6  # of unseen rows, under one in ten million is taken for one of a million seen

Seen = frozenset[bytes]


def seen_by(task: Task, origin: Origin, splits: Splits) -> Seen | None:
    """The questions that the model was trained on. None if they cannot be known."""
    if origin.trained_questions is not None:
        packed = base64.b64decode(origin.trained_questions)
        return frozenset(packed[i : i + HASH_BYTES] for i in range(0, len(packed), HASH_BYTES))
    seen: set[bytes] = set()
    for recipe in origin.split_recipes:
        is_at_hand = recipe["data_hash"] == splits.hash
        keys = _train_keys(task, splits) if is_at_hand else _trained_keys(task, recipe)
        if keys is None:
            return None
        seen.update(map(_hash, keys))
    return frozenset(seen)


@rare_full_gc()
def record_of_training(task: Task, splits: Splits) -> str | None:
    """`Origin.trained_questions`, for a model that goes on to be trained on these splits."""
    if splits.seen_before is None:
        return None
    hashes = splits.seen_before.union(map(_hash, _train_keys(task, splits)))
    return base64.b64encode(b"".join(sorted(hashes))).decode()


def unseen_rows(task: Task, rows: list[Row], seen: Seen) -> list[Row]:
    if not seen:
        return rows
    pairs = zip(rows, question_forms(task, rows), strict=True)
    return [row for row, forms in pairs if seen.isdisjoint(map(_hash, forms))]


def _hash(key: str) -> bytes:
    return hashlib.sha256(unspaced(key).encode(errors="replace")).digest()[:HASH_BYTES]


def _train_keys(task: Task, splits: Splits) -> list[str]:
    """Their questions and images, and the rows, which another task may put in other words."""
    all_questions = question_keys(task, splits.all)
    questions = all_questions[: len(splits.train)]
    by_row = images_by_row(task, splits.all, all_questions)
    images = set[str]().union(*by_row[: len(splits.train)])
    rows = [row for own in task.split(splits.train).values() for row in own]
    return [*questions, *images, *map(whole_row, rows)]


def _trained_keys(task: Task, recipe: dict[str, Any]) -> list[str] | None:
    """The questions that a run was trained on, if the task, or a source of it, gives its hash."""
    sources = list(task.parts.values())
    if named_files(recipe["data"]):
        sources = [task] + [over_files(x, recipe["data"]) for x in sources[:1] if not x.env]
    found = (_rebuilt_keys(source, recipe) for source in sources)
    return next((keys for keys in found if keys is not None), None)


def _rebuilt_keys(task: Task, recipe: dict[str, Any]) -> list[str] | None:
    """A recipe does not name its reader, so each version is tried against its hash."""
    how = {"eval_data": recipe.get("eval_data"), "known_hash": recipe["data_hash"]}
    readers = [task]
    shape = task.shape
    if shape:
        others = sorted(set(range(1, READER_VERSION + 1)) - {shape.reader_version})
        readers += [replace(task, shape=replace(shape, reader_version=x)) for x in others]
    for reader in readers:
        # Its file may be gone, or have rows that this task does not take.
        with suppress(UserError, ValueError):
            seed = recipe["split_seed"] or 0
            trained = load_splits(reader, recipe["data"], seed, quiet=True, **how)
            if trained.hash == recipe["data_hash"]:
                return _train_keys(task, trained)
    return None
