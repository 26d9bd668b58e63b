"""Which rows ask the same question, and so must stay on one side of a split."""

import json
import re
from typing import Any

from trierl.core.image_store import digests_in
from trierl.core.images import mark_of
from trierl.data.files import Row
from trierl.data.layout import PROMPT_COLUMNS, SPARE_PROMPT_COLUMNS
from trierl.data.values import UNTRIMMED, fold
from trierl.rewards.scores import call
from trierl.tasks.task import Task

ID_COLUMN = re.compile(r"(.*[_ -])?(id|idx|index|uid|uuid)|qid")
# Rows of an agent or an environment go by the first of `_forms` that has this many values.
LEAST_QUESTIONS = (10, 3, 0)


def whole_row(row: Row) -> str:
    """The `question` of a task whose agent or environment may read any column."""
    return json.dumps(row, sort_keys=True)


def question_keys(task: Task, rows: list[Row], by_whole_row: bool = False) -> list[str]:
    """Equal for rows with one question. Give it all the rows that are to be compared at once."""

    def keys_of(name: str, own_rows: list[Row], _: list[int]) -> list[str]:
        forms = [_forms(task.parts[name], row) for row in own_rows]
        columns = list(zip(*forms, strict=True))
        if len(columns) < len(LEAST_QUESTIONS) or by_whole_row:
            return [own[-1] for own in forms]
        candidates = zip(columns, LEAST_QUESTIONS, strict=True)
        return next(list(keys) for keys, least in candidates if len(set(keys)) >= least)

    return task.map_rows(rows, keys_of)


def question_forms(task: Task, rows: list[Row]) -> list[tuple[str, ...]]:
    """Each key that a row could have, whatever it was split with, and the row itself."""

    def forms_of(name: str, own_rows: list[Row], _: list[int]) -> list[tuple[str, ...]]:
        return [(*_forms(task.parts[name], row), whole_row(row)) for row in own_rows]

    return task.map_rows(rows, forms_of)


def images_of(keys: list[str]) -> list[set[str]]:
    """The marks in each of `question_keys`. No image may be on two sides of a split.

    An image that every row has, such as an example's, is left out: it tells none from another.
    """
    marks = [set(map(mark_of, digests_in(key))) for key in keys]
    common = set.intersection(*marks) if len(marks) > 1 else set()
    return [own - common for own in marks]


def unspaced(key: str) -> str:
    return " ".join(key.split())


def _forms(task: Task, row: Row) -> tuple[str, ...]:
    """The keys of `_text_forms`, each with the marks of the row's images."""
    forms = _text_forms(task, row)
    if task.shape and not task.question:  # its question has those that the model is shown
        return forms
    marks = list(map(mark_of, digests_in(row)))
    return tuple("".join(x for x in marks if x not in form) + form for form in forms)


def _text_forms(task: Task, row: Row) -> tuple[str, ...]:
    """One key, or for a row that is read whole: its prompt, the row without ids, and all of it.

    An environment may have one prompt for many states, and rows that differ only in an id.
    """
    if task.question is whole_row and isinstance(row, dict):
        named = {name: x for name, x in row.items() if not _is_id(name)}
        without_ids = whole_row(named)
        prompt = _prompt_of(task, row)
        return prompt or without_ids, without_ids, whole_row(row)
    if task.question:
        return (str(call(task.question, row)),)
    if task.shape:
        return (task.shape.question(row).casefold(),)
    return (min(task.prompts(task.variants_of(row))).casefold(),)


def _is_id(column: str) -> bool:
    return column == UNTRIMMED or bool(ID_COLUMN.fullmatch(fold(column)))


def _prompt_of(task: Task, row: Row) -> str:
    """Empty if the row has no column that looks like one."""
    values: dict[str, Any] = {fold(name): value for name, value in row.items()}
    named = [fold(task.shape.prompt_column)] if task.shape else []
    for name in (*named, *PROMPT_COLUMNS, *SPARE_PROMPT_COLUMNS):
        value = values.get(name)
        if isinstance(value, list):  # a conversation, whose replies are no part of its question
            asked = [x for x in value if not isinstance(x, dict) or x.get("role") != "assistant"]
            value = json.dumps(asked, sort_keys=True)
        if value and isinstance(value, str):
            return value.casefold()
    return ""
