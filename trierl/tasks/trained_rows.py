"""Which rows a model was trained on, found by rebuilding the splits that its runs recorded."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trierl.core.errors import UserError
from trierl.data.columns import READER_VERSION
from trierl.data.file_lists import named_files
from trierl.data.files import Row
from trierl.tasks.mixture import over_files
from trierl.tasks.splits import leak_keys, load_splits, unspaced
from trierl.tasks.task import Task


def count_trained_on(task: Task, rows: list[Row], recipes: Sequence[dict[str, Any]]) -> int | None:
    """How many of the rows were in these runs' training splits. None if one cannot be rebuilt."""
    seen: set[str] = set()
    for recipe in recipes:
        keys = _trained_keys(task, recipe)
        if keys is None:
            return None
        seen.update(map(unspaced, keys))
    return sum(unspaced(key) in seen for key in leak_keys(task, rows))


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
    if shape := task.shape:
        others = sorted(set(range(1, READER_VERSION + 1)) - {shape.reader_version})
        readers += [replace(task, shape=replace(shape, reader_version=x)) for x in others]
    for reader in readers:
        # Its file may be gone, or have rows that this task does not take.
        with suppress(UserError, ValueError):
            seed = recipe["split_seed"] or 0
            trained = load_splits(reader, recipe["data"], seed, quiet=True, **how)
            if trained.hash == recipe["data_hash"]:
                return leak_keys(task, trained.train)
    return None
