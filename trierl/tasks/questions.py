"""Which rows ask the same question, and so must stay on one side of a split."""

import json
import re
from typing import Any

from trierl.core.image_store import digests_in
from trierl.core.images import mark_of, marks_missing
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
    """Each key that a row could have, whatever it was split with, its images, and the row."""

    def forms_of(name: str, own_rows: list[Row], _: list[int]) -> list[tuple[str, ...]]:
        source = task.parts[name]
        pairs = ((row, _forms(source, row)) for row in own_rows)
        return [(*own, *images_in(source, row, own[0]), whole_row(row)) for row, own in pairs]

    return task.map_rows(rows, forms_of)


def images_in(task: Task, row: Row, question: str) -> set[str]:
    """The marks of a row's images. `task` is not a mixture."""
    has_all_shown = task.shape and not task.question  # other columns may be masks, often alike
    return set(map(mark_of, digests_in(question if has_all_shown else [question, row])))


def images_by_row(task: Task, rows: list[Row], questions: list[str]) -> list[set[str]]:
    """No image may be on two sides of a split. `questions` are the rows' `question_keys`.

    An image that every row of a source has, such as an example's, is exempt, or none could be made.
    """

    def of_source(name: str, own_rows: list[Row], places: list[int]) -> list[set[str]]:
        pairs = zip(own_rows, places, strict=True)
        marks = [images_in(task.parts[name], row, questions[place]) for row, place in pairs]
        common = set.intersection(*marks) if len(marks) > 1 else set()
        return [own - common for own in marks]

    return task.map_rows(rows, of_source)


def unspaced(key: str) -> str:
    return " ".join(key.split())


def _forms(task: Task, row: Row) -> tuple[str, ...]:
    """One key, or for a row that is read whole: its prompt, the row without ids, and all of it.

    An environment may have one prompt for many states, and rows that differ only in an id.
    """
    if task.question is whole_row and isinstance(row, dict):
        named = {name: x for name, x in row.items() if not _is_id(name)}
        without_ids = whole_row(named)
        prompt = _prompt_of(task, row)
        return _with_images(prompt or without_ids, row), without_ids, whole_row(row)
    if task.question:
        return (str(call(task.question, row)),)
    if task.shape:
        return (task.shape.question(row).casefold(),)
    return (_with_images(min(task.prompts(task.variants_of(row))).casefold(), row),)


def _with_images(prompt: str, row: Row) -> str:
    """The same words about other images are another question, even if a tool shows them."""
    marks = map(mark_of, digests_in(row))
    return marks_missing(marks, prompt) + prompt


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
