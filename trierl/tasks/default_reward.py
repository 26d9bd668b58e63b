"""The reward of the task `custom` when nobody names one: the built-in one that fits its answers."""

import io
import os
from collections.abc import Mapping
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any

from trierl.core.errors import UserError, note
from trierl.data.file_lists import named_files
from trierl.data.files import Row, read_rows
from trierl.rewards.built_in import suggest_reward
from trierl.tasks.reading import data_path
from trierl.tasks.splits import load_splits
from trierl.tasks.task import Task

MOST_ANSWERS = 5000  # that are looked at, spread over all the rows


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
            rows = _scored_rows(reader, completions) if completions else _data_rows(reader, data)
        stride = len(rows) // MOST_ANSWERS + 1
        answers = [x.strip() for row in rows[::stride] for x in reader.right_answers(row)]
    except (UserError, ValueError):  # and so do errors
        return "exact"
    name = suggest_reward(answers) if answers else "exact"
    note(f"reward: {name}, chosen to fit the data's answers (--reward names another)")
    return name


def _data_rows(task: Task, data: str | None) -> list[Row]:
    files = named_files(data)
    sources = list(files.values()) if files else [data]
    return [row for source in sources for row in load_splits(task, source, quiet=True).as_read]


def _scored_rows(task: Task, path: str) -> list[Row]:
    """The rows of a file of completions, without the completions, which would pass for answers."""
    columns = task.columns

    def parse(row: Row) -> Row:
        fields = {key: value for key, value in row.items() if key != "completion"}
        return columns.parse(fields) if columns.parse else fields

    rows = read_rows(data_path(path), replace(columns, parse=parse))
    return rows if isinstance(rows, list) else []
