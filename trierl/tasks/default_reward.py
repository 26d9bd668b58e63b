"""The reward of the task `custom` when nobody names one: the built-in one that fits its answers."""

import io
import os
from collections.abc import Mapping
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any

from trierl.core.errors import UserError, note
from trierl.core.garbage import rare_full_gc
from trierl.data.file_lists import named_files
from trierl.data.files import Row
from trierl.rewards.built_in import suggest_reward
from trierl.tasks.reading import read_completions, read_unparsed
from trierl.tasks.task import Task

MOST_ANSWERS = 5000  # that are looked at, spread over all the rows


@rare_full_gc()
def default_reward(
    task: Task, options: Mapping[str, Any], data: str | None, completions: str | None
) -> str:
    """`options` are those that the task is about to get. `completions` is read in place of data."""
    assert task.with_options
    reader = task.with_options(**{**options, "tools": []})  # which runs none of the user's files
    source = completions or data
    if source and os.path.exists(source) and Path(source).is_fifo():  # noqa: PTH110
        raise UserError(f"{source} is a pipe, which can be read only once: name a --reward")
    try:
        with redirect_stderr(io.StringIO()):  # warnings come when the rows are read for use
            if completions:
                rows = _spread(read_completions(completions, reader)[0])
            else:
                rows = _some_rows(reader, data)
        answers = [x.strip() for row in rows for x in reader.right_answers(row)]
    except (UserError, ValueError):  # and so do errors
        return "exact"
    name = suggest_reward(answers) if answers else "exact"
    note(f"reward: {name}, chosen to fit the data's answers (--reward names another)")
    return name


def _spread(rows: list[Row]) -> list[Row]:
    return rows[:: len(rows) // MOST_ANSWERS + 1]


def _some_rows(task: Task, data: str | None) -> list[Row]:
    files = named_files(data)
    sources = list(files.values()) if files else [data]
    rows = [row for source in sources for row in read_unparsed(task, source)]
    columns = replace(task.columns, store_images=None)  # reading has stored them
    return [columns.row(str(data), row) for row in _spread(rows)]
