"""What a run says of its data: each thing in a row that is left out, or turned into text."""

import re
import struct
from collections import Counter
from collections.abc import Sequence
from typing import Any

from trierl.data.answers import answer_messages
from trierl.data.choices import choices_of, parsed_cell
from trierl.data.columns import Row
from trierl.data.layout import layout_of
from trierl.data.prompts import prompt_columns, system_text
from trierl.data.shapes import Shape
from trierl.data.sources import Source, column_of_answer, find_source, rival_answers
from trierl.data.values import as_text, has, holds_object, is_filled, lookup, name_list

MOST_REMARKS = 10
NO_ZERO = (
    "answers are read as indices of the choices from 0, and none is 0: if they count from 1, "
    "each names the wrong choice, so give letters"
)
IN_BRACKETS = re.compile(r"\(\d+(,\d{3})*(\.\d+)?\)")  # as accountants write one below zero
UNSEEN = re.compile(r"\S[\u00a0\u202f]\S|[\x00\x1b\u200b\ufeff]")


def remarks_on(shape: Shape, rows: Sequence[Row]) -> list[str]:
    """A sentence for each kind of thing, with the number of rows that have it."""
    counts: Counter[str] = Counter()
    for row in rows:
        remarks: set[str] = set()
        source = find_source(shape, row, remarks)
        _on_prompt(shape, row, source, remarks)
        _on_answer(shape, row, source, remarks)
        if remarks:
            counts.update(sorted(remarks))
    said = [f"in {n:,} of {len(rows):,} rows, {text}" for text, n in counts.most_common()]
    if (indices := {_choice_index(shape, row) for row in rows} - {None}) and 0 not in indices:
        said.insert(0, NO_ZERO)
    if len(said) > MOST_REMARKS:
        said[MOST_REMARKS:] = [f"there are {len(said) - MOST_REMARKS:,} rarer things of this kind"]
    return said


def _choice_index(shape: Shape, row: Row) -> int | None:
    """The row's answer, if that is read as the place of a choice, and not as its label or text."""
    if shape.prompt_template or not layout_of(tuple(row)).may_have_choices:
        return None
    source = find_source(shape, row)
    column, choices = column_of_answer(shape, row, source), choices_of(row)
    if source.asked or not choices or column is None:
        return None
    answer = lookup(row, column)
    text = str(answer).strip()
    is_named = isinstance(answer, str) and text in choices
    is_quoted = any(x == answer or str(x).strip() == answer for x in choices.values())
    return int(text) if text.isdecimal() and not (is_named or is_quoted) else None


def _on_prompt(shape: Shape, row: Row, source: Source, remarks: set[str]) -> None:
    own = [message["content"] for message in source.asked if message["role"] == "system"]
    own += [as_text(row["system"])] if "system" in row and is_filled(row, "system") else []
    if own and (used := system_text(shape, row)) and any(x.strip() != used.strip() for x in own):
        winner = "--system_prompt" if shape.system_prompt else "the column system"
        remarks.add(f"{winner} replaces the row's own system message")
    if "tools" in row and is_filled(row, "tools") and not shape.has_tools:
        tools = parsed_cell(row["tools"])
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            remarks.add("the column tools is not a list of JSON schemas, and is not shown")
    if shape.prompt_template or shape.has_environment:  # the user's own code picks the columns
        return
    layout = layout_of(tuple(row))
    others = [*layout.choices, *layout.single_choices]
    if not shape.prompt_column:
        others += [*layout.prompts, *layout.spare_prompts, *layout.context]
    used_columns = (*prompt_columns(shape, row, source), shape.answer_column)
    for column in others:
        if column not in used_columns and _is_left_out(shape, row, column):
            remarks.add(
                f"the column {column} is not in the prompt: if the model needs it, use "
                "--prompt_template"
            )


def _is_left_out(shape: Shape, row: Row, column: str) -> bool:
    if not is_filled(row, column):
        return False
    value, prompt = parsed_cell(lookup(row, column)), shape.prompt(row)
    if column in layout_of(tuple(row)).choices and isinstance(value, dict):
        value = list(choices_of({column: value}).values()) or value
    members = value if isinstance(value, list) else [value]
    text = as_text(str(prompt))
    return any(as_text(x) not in text and str(x) not in text for x in members)


def _on_answer(shape: Shape, row: Row, source: Source, remarks: set[str]) -> None:
    column = column_of_answer(shape, row, source)
    messages = answer_messages(shape, row, column, source, remarks)
    if messages and "tool_calls" in messages[-1] and not shape.has_tools:
        remarks.add(
            "the answer is a tool call: SFT trains it as the chat template writes it, and rewards "
            "get it as JSON between <tool_call> tags"
        )
    if column is None or not has(row, column):
        return
    if source.reply and column != source.column and not shape.has_tools:
        remarks.add(
            f"the answer is the column {column}, and the last assistant message is not used: for "
            f"that, pass --answer_column {source.column}"
        )
    rivals = [x for x in rival_answers(shape, row, [column]) if x != column]
    if rivals and not shape.answer_column:
        remarks.add(f"the answer is {column}, and not {name_list(rivals)}: see --answer_column")
    answer = lookup(row, column)
    if not messages and (oddity := _oddity_of(answer)):
        remarks.add(f"the answer ({column}) {oddity}")
    if shape.compares_numbers and isinstance(answer, str) and IN_BRACKETS.fullmatch(answer):
        remarks.add(f"the answer ({column}) is a number in brackets, which is read as positive")


def _oddity_of(answer: Any) -> str:
    if isinstance(answer, str) and UNSEEN.search(answer):
        return "has a no-break space or an invisible character, which a model will not write"
    if isinstance(answer, float) and len(repr(answer)) > 14 and _is_float32(answer):
        return "has the stray digits of a 32-bit float, as in 0.10000000149: store it as text"
    if holds_object(answer):
        return "is an object, which is read as its JSON text"
    if not isinstance(answer, list) or not answer:
        return ""
    if all(isinstance(x, str) for x in answer):
        return "is a list of texts, of which any one counts as right" if len(answer) > 1 else ""
    is_list = len(answer) > 1 or isinstance(answer[0], list)
    return "is a list, which is read as one answer, in JSON" if is_list else ""


def _is_float32(value: float) -> bool:
    return abs(value) < 2**24 and struct.unpack("f", struct.pack("f", value))[0] == value
