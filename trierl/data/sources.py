"""Choosing the column that holds a row's prompt, and the one that holds its answer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from trierl.chat.image_parts import with_slots_filled
from trierl.chat.messages import Message, plain_content, read_messages, reply_of
from trierl.data.choices import parsed_cell
from trierl.data.columns import Row
from trierl.data.layout import CHAT_COLUMNS, FINAL_ANSWER_COLUMNS, layout_of
from trierl.data.messages import as_written, is_conversation, read_conversation
from trierl.data.shape_options import PLACEHOLDER, ShapeOptions
from trierl.data.values import MISSING, fold, has, inner_columns, is_filled, lookup, name_list


class Source(NamedTuple):
    """Where a row's prompt comes from."""

    column: str  # empty if a template or an environment makes the prompt
    asked: Sequence[Message] = ()  # for a conversation, the messages to be answered
    later: Sequence[Message] = ()  # the messages after those
    reply: str | None = None  # the text of the last message, if it is the assistant's answer


def find_source(shape: ShapeOptions, row: Row, remarks: set[str] | None = None) -> Source:
    """`remarks` gets a sentence for each thing in the row's messages that is not kept."""
    column = _lone_conversation(shape, row) if shape.prompt_template else _prompt_column(shape, row)
    if not column:
        return Source("")
    value = parsed_cell(prompt_value(shape, row, column))
    if isinstance(value, str):
        if column in CHAT_COLUMNS:
            raise ValueError(f"{column} is not a JSON list of messages: {value!r:.60}")
        return Source(column)
    if shape.is_strict and isinstance(value, list) and value and is_conversation(value[0]):
        if len(value) > 1:
            raise ValueError(f"{column} has {len(value)} conversations: give each its own row")
        value = value[0]  # as in BFCL
    if column not in CHAT_COLUMNS and not is_conversation(value):
        return Source(column)
    return _split_conversation(shape, row, column, messages_of(shape, row, value, remarks))


def _lone_conversation(shape: ShapeOptions, row: Row) -> str:
    """The column of a template such as '{messages}', which asks for that conversation alone."""
    placeholder = PLACEHOLDER.fullmatch(shape.prompt_template)
    if shape.reader_version < 3 or not placeholder or not placeholder[1]:
        return ""
    column = placeholder[1]
    if not is_conversation(parsed_cell(lookup(row, column))):
        return ""
    return fold(column) if fold(column) in CHAT_COLUMNS else column


def _split_conversation(
    shape: ShapeOptions, row: Row, column: str, messages: list[Message]
) -> Source:
    end = len(messages)
    reply = None
    # As in TRL, a `prompt` that ends with the assistant's words is to be continued.
    is_prefill = column not in CHAT_COLUMNS and (
        not shape.needs_answer or column_of_answer(shape, row, Source(column)) not in (None, column)
    )
    last = messages[-1]
    if last["role"] == "assistant" and not is_prefill:
        end -= 1
        reply = reply_text(shape, last)
        if not reply and shape.has_tools:
            reply = plain_content(last)
    questions = [message["content"] for message in messages if message["role"] == "user"]
    may_be_empty = shape.has_environment or shape.image_marks(row)
    if not any(text.strip() or may_be_empty for text in questions):
        raise ValueError(f"{column} has no message from the user")
    if shape.has_tools and column in CHAT_COLUMNS:
        while messages[end - 1]["role"] != "user":
            end -= 1
    return Source(column, messages[:end], messages[end:], reply)


def _prompt_column(shape: ShapeOptions, row: Row) -> str:
    if shape.prompt_column:
        return shape.prompt_column
    layout = layout_of(tuple(row))
    if len(layout.prompts) == 1 and not shape.answer_column and has(row, layout.prompts[0]):
        return layout.prompts[0]
    answer = fold(shape.answer_column)
    for candidates in (layout.prompts, layout.spare_prompts):
        # A conversation can hold both the prompt and the answer.
        free = [column for column in candidates if column != answer or column in CHAT_COLUMNS]
        found = [column for column in free if has(row, column)]
        if "prompt" in found:  # TRL's data often keeps the column that `prompt` was made from
            found = [column for column in found if column in ("prompt", *CHAT_COLUMNS)]
        if found:
            return _only(found, "prompt")
    if shape.has_environment:
        return ""
    raise ValueError(
        f"no prompt is among the columns {list_columns(row)}: name it with --prompt_column or "
        "--prompt_template"
    )


def column_of_answer(shape: ShapeOptions, row: Row, source: Source) -> str | None:
    """None if the answer is the last message of the conversation, or there is none."""
    if shape.answer_column:
        return shape.answer_column
    layout = layout_of(tuple(row))
    found = [x for x in layout.answers if x not in shape.folded_named_columns and has(row, x)]
    if len(found) > 1 and any(x.solutions(row) is not None for x in shape.criteria):
        return found[0]  # the criterion has chosen the reference, so these are no rivals
    if layout.other_answers and shape.is_strict and shape.needs_answer:
        rivals = rival_answers(shape, row, found)
        if found:
            found += rivals
        elif rivals and source.reply:
            raise ValueError(column_or_reply(rivals[0], source))
        else:
            found = [column for column in rivals if fold(column) in FINAL_ANSWER_COLUMNS]
    return _only(found, "answer") if found else None


def rival_answers(shape: ShapeOptions, row: Row, found: Sequence[str]) -> list[str]:
    """Columns such as final_answer. Beside one, the usual column may hold a worked solution."""
    return [
        column
        for column in layout_of(tuple(row)).other_answers
        if ("answer" not in found or fold(column) in FINAL_ANSWER_COLUMNS)
        and fold(column) not in shape.folded_named_columns
        and is_filled(row, column)
        and not isinstance(row[column], bool)
    ]


def prompt_value(shape: ShapeOptions, row: Row, column: str) -> Any:
    """The value of a column that the prompt needs."""
    if not has(row, column):
        flag = "--prompt_template" if shape.prompt_template else "--prompt_column"
        raise ValueError(not_found(row, flag, column))
    return lookup(row, column)


def messages_of(
    shape: ShapeOptions, row: Row, items: Any, remarks: set[str] | None
) -> list[Message]:
    items = with_slots_filled(items, shape.image_marks(row))
    if shape.is_strict:
        return read_conversation(items, set() if remarks is None else remarks)
    messages = read_messages(items)
    for message in messages:
        message.pop("loss", None)
    return messages


def reply_text(shape: ShapeOptions, message: Message) -> str:
    """An assistant's turn as one text: its reasoning, its content and, without tools, its calls."""
    text = reply_of(message)
    if shape.is_strict and not shape.has_tools:
        return as_written({**message, "content": text})
    return text


def _only(found: Sequence[str], what: str) -> str:
    if len(found) > 1:
        raise ValueError(
            f"{' and '.join(found)} could each be the {what}: choose with --{what}_column"
        )
    return found[0]


# Parts of error messages


def list_columns(row: Row) -> str:
    return name_list(name if has(row, name) else f"{name} (empty)" for name in row)


def not_found(row: Row, flag: str, column: str) -> str:
    if lookup(row, column) is not MISSING:
        return f"{flag}: {column!r} is empty"
    head = fold(column).partition(".")[0]
    inner = [x for key in row if fold(key) == head for x in inner_columns(key, row[key])]
    return f"{flag}: {column!r} is not among the columns {name_list([*row, *inner])}"


def column_or_reply(column: str, source: Source) -> str:
    return (
        f"{column} and the last assistant message could each be the answer: choose with "
        f"--answer_column {column} or --answer_column {source.column}"
    )
