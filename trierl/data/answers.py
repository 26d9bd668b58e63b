"""Reading a row's right answers, as text or as the messages that follow its prompt."""

import ast
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from trierl.chat.messages import Message, is_trained, read_messages, reply_of
from trierl.data.choices import letter_of, parsed_cell
from trierl.data.columns import Row
from trierl.data.layout import CHAT_COLUMNS, REPLY_COLUMNS
from trierl.data.messages import is_conversation
from trierl.data.prompts import chat_prompt, listed_choices
from trierl.data.shape_options import ShapeOptions
from trierl.data.sources import (
    Source,
    column_of_answer,
    column_or_reply,
    find_source,
    messages_of,
    reply_text,
)
from trierl.data.values import as_text, has, holds_object, inner_columns, lookup, name_list


def read_answers(shape: ShapeOptions, row: Row, write: Callable[[Any], str]) -> list[str]:
    """Each right answer. `write` turns a value into text."""
    if not shape.answer_column:
        for criterion in shape.criteria:
            solutions = criterion.solutions(row)
            if solutions is not None:
                return solutions
    source = find_source(shape, row)
    column = column_of_answer(shape, row, source)
    value = _raw_answer(shape, row, column, source)
    if value is None:
        return []
    value = _unwrapped(shape, row, column, source, value)
    members = _alternatives(shape, column, value)
    texts = [text for text in map(write, members) if text.strip()]
    if not texts and shape.needs_answer and column:
        raise ValueError(f"the answer ({column}) is empty")
    choices = listed_choices(shape, row, source)
    if not choices.by_label or not texts:
        return texts
    if shape.is_strict:
        members = [as_text(x) if isinstance(x, str) else x for x in members]
    return [letter_of(member, choices) for member in members]


def _alternatives(shape: ShapeOptions, column: str | None, value: Any) -> list[Any]:
    """The values of which any one is a right answer."""
    if shape.list_answer == "all":
        return [value]
    if shape.list_answer == "any":
        items = parsed_cell(value)
        return items if isinstance(items, list) else [value]
    if column and shape.reader_version >= 3 and shape.needs_answer and _is_ambiguous(column, value):
        raise ValueError(
            f"the answer ({column}) is a list, {value!r:.60}: pass --answer_column {column}:any if "
            f"any one item is right, or {column}:all if the whole list is the answer"
        )
    if not isinstance(value, list):
        return [value]
    # Several numbers are more likely one answer, such as a sorted list.
    is_any_of = len(value) == 1 or all(isinstance(x, str) for x in value)
    return value if is_any_of else [value]


def _is_ambiguous(column: str, value: Any) -> bool:
    """Is it a list that could be one answer, or several?"""
    if isinstance(value, list):
        is_one_text = all(isinstance(x, str) and x == value[0] for x in value)
        return len(value) > 1 and not is_one_text and not holds_object(value)
    # A table holds a list as text. But a reply, or [1, 2] as text, is an answer as it stands.
    if column in (*REPLY_COLUMNS, *CHAT_COLUMNS):
        return False
    items = parsed_cell(value)
    return isinstance(items, list) and bool(items) and all(isinstance(x, str) for x in items)


def _raw_answer(shape: ShapeOptions, row: Row, column: str | None, source: Source) -> Any:
    """The answer as the row has it, or None."""
    if column is None:
        return source.reply
    value = lookup(row, column) if has(row, column) else None
    # Beside a reply, a label may be a verdict on that reply, as in KTO's data.
    may_be_verdict = column == "label" or isinstance(value, bool)
    if source.reply and may_be_verdict and not shape.answer_column:
        raise ValueError(column_or_reply(column, source))
    return value


def _unwrapped(
    shape: ShapeOptions, row: Row, column: str | None, source: Source, value: Any
) -> Any:
    """For an answer that is given as messages, the text of the last."""
    messages = answer_messages(shape, row, column, source)
    if messages and shape.is_strict and not shape.has_tools:
        _check_final_turn(messages[-1])
    if messages and column is not None:
        return reply_text(shape, messages[-1])
    if not shape.is_strict:
        quoted = parsed_cell(value)  # a reply may itself be messages, as JSON
        return reply_of(read_messages(quoted)[-1]) if is_conversation(quoted) else value
    if shape.needs_answer and not shape.answer_column:
        if holds_object(value):
            raise ValueError(_object_as_answer(str(column), value))
        is_reply = column is None or column in REPLY_COLUMNS or shape.criteria
        if shape.reader_version >= 3 and not is_reply and _is_written_object(value):
            raise ValueError(
                f"{column} is an object written as text, {value!r:.60}, which may be a checker's "
                "settings and no answer: give a --reward FILE.py:FUNCTION that reads it, or pass "
                f"--answer_column {column} if the model is to write that text"
            )
    return value


def _is_written_object(value: Any) -> bool:
    """Is it an object or a list of them, in JSON or as Python prints it? Nothing is executed."""
    text = value[0] if isinstance(value, list) and value else value
    if not isinstance(text, str) or not text.lstrip().startswith(("{", "[{")):
        return False
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            parsed = read(text.strip())
            return bool(parsed) and holds_object(parsed)  # {} may be the empty set
    return False


def answer_messages(
    shape: ShapeOptions,
    row: Row,
    column: str | None,
    source: Source,
    remarks: set[str] | None = None,
) -> list[Message]:
    """The messages that lead from the prompt to the answer. Empty for an answer of text."""
    if column is None:
        return list(source.later)
    given = parsed_cell(lookup(row, column))
    if not is_conversation(given):
        return list(source.later) if column == source.column else []
    messages = messages_of(shape, row, given, remarks)
    if column == source.column:
        return list(source.later) or messages[-1:]
    questions = [place for place, x in enumerate(messages, 1) if x["role"] == "user"]
    if not shape.is_strict or not questions or messages[0]["role"] == "assistant":
        return messages
    # A whole conversation, as in preference data, has the prompt again before its answer.
    repeated = messages[: questions[-1]]
    rest = messages[questions[-1] :]
    if remarks is not None:
        prompt = chat_prompt(shape, row)
        if any(message["content"].strip() not in prompt for message in repeated):
            remarks.add(f"{column} has messages before its answer that are not in the prompt")
    return rest or messages[-1:]


def _object_as_answer(column: str, value: Any) -> str:
    inner = inner_columns(column, value)
    fields = f"name a field with --answer_column ({name_list(inner)}), or " if inner else ""
    return (
        f"the answer ({column}) is an object, {value!r:.60}: {fields}pass --answer_column "
        f"{column} for its JSON text"
    )


def _check_final_turn(message: Message) -> None:
    if message["role"] != "assistant":
        raise ValueError(f"the answer ends with a message of the role {message['role']}")
    if not is_trained(message):
        raise ValueError("the last turn is marked as not to be trained, so the row has no answer")
