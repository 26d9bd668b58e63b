"""Answers whose meaning shows only beside the file's other answers."""

import re
from collections.abc import Sequence
from typing import Any

from trierl.core.errors import UserError
from trierl.data.choices import GIVE_LETTERS, index_of
from trierl.data.columns import Row
from trierl.data.layout import layout_of
from trierl.data.prompts import listed_choices
from trierl.data.shapes import Shape
from trierl.data.sources import column_of_answer, find_source
from trierl.data.values import lookup

AMOUNT = r"[$€£]?\d+(,\d{3})*(\.\d+)?%?"
ACCOUNTING = re.compile(rf"[$€£]? ?\({AMOUNT}\)|{AMOUNT}-")  # (500) and 500- stand for -500
MATHS = re.compile(r"\\[a-z]|\(.*,.*\)")  # LaTeX, or a point such as (1, 2)


def check_answers(shape: Shape, rows: Sequence[Row]) -> None:
    if shape.reader_version < 3:
        return
    _refuse_choices_from_one(shape, rows)
    if shape.compares_numbers:
        _refuse_accounting_numbers(shape, rows)


def _refuse_choices_from_one(shape: Shape, rows: Sequence[Row]) -> None:
    """If no answer is 0, the numbers may count from 1, and each would name the wrong choice."""
    numbered = []
    for row in rows:
        layout = layout_of(tuple(row))
        if not layout.may_have_choices and not layout.single_choices:
            continue
        choices = listed_choices(shape, row, find_source(shape, row))
        index = index_of(_answer_as_given(shape, row), choices) if choices.by_label else None
        if index == 0:
            return
        if index is not None:
            numbered.append((row, index))
    if numbered:
        row, index = numbered[0]
        raise UserError(
            f"{_name(shape, row)}: the answer {index} could count the choices from 0 or from 1, as "
            f"no row's answer is 0: {GIVE_LETTERS}"
        )


def _refuse_accounting_numbers(shape: Shape, rows: Sequence[Row]) -> None:
    """Among answers in maths notation, brackets make no number negative."""
    found = []
    for row in rows:
        answer = str(_answer_as_given(shape, row)).strip()
        if ACCOUNTING.fullmatch(answer):
            found.append((row, answer))
        elif MATHS.search(answer):
            return
    if found:
        row, answer = found[0]
        number = re.sub(r"[()-]", "", answer)
        raise UserError(
            f"{_name(shape, row)}: the answer {answer!r} could be -{number}, as in accounts, or "
            f"{number}: write the one that you mean"
        )


def _answer_as_given(shape: Shape, row: Row) -> Any:
    source = find_source(shape, row)
    column = column_of_answer(shape, row, source)
    return source.reply if column is None else lookup(row, column)


def _name(shape: Shape, row: Row) -> str:
    return f"the row that asks {shape.question(row)[:80]!r}"
