"""Building a row's prompt from its columns."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from trierl.chat.image_parts import with_slots_filled
from trierl.chat.messages import FIRST_FROM_DATA, Chat, Message, split_prefill
from trierl.core.image_store import is_mark
from trierl.core.images import marks_missing
from trierl.data.choices import Choices, choices_in_columns, choices_of, listed
from trierl.data.columns import Row
from trierl.data.criteria import Criterion
from trierl.data.layout import layout_of
from trierl.data.shape_options import PLACEHOLDER, ShapeOptions
from trierl.data.sources import Source, find_source, prompt_value
from trierl.data.values import as_text, fold, has, inner_columns, is_filled, lookup, name_list


def chat_prompt(shape: ShapeOptions, row: Row) -> Chat:
    options = {}
    if shape.reader_version >= 3:
        options[FIRST_FROM_DATA] = 1 if shape.system_prompt else 0
    return Chat(prompt_messages(shape, row), shape.chat_template != "none", options)


def prompt_messages(shape: ShapeOptions, row: Row) -> list[Message]:
    """The whole prompt, with its system message."""
    read = prompt_as_read(shape, row)
    messages = [{"role": "user", "content": read}] if isinstance(read, str) else read
    system = system_text(shape, row)
    if not system:
        return messages
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": system}, *others]


def prompt_as_read(shape: ShapeOptions, row: Row) -> str | list[Message]:
    """Text or messages. Without a --prompt_template, the row's tests or schema are added."""
    prompt = _request(shape, row)
    for criterion in shape.criteria:
        if not shape.prompt_template and criterion.is_in(row):
            prompt = _with_criterion(prompt, criterion, row, system_text(shape, row))
    return prompt


def question(shape: ShapeOptions, row: Row) -> str:
    """What the row asks, without the template or system prompt that one run puts around it."""
    text = _bare_request(shape, row)
    for criterion in shape.criteria:
        text = criterion.question(row, text)
    return marks_missing(shape.image_marks(row), text) + text


def shown_columns(shape: ShapeOptions, row: Row, source: Source) -> list[str]:
    """`prompt_columns`, unless the row's tests put another column in their place."""
    request = _request(shape, row)
    if isinstance(request, str) and not shape.prompt_template:
        for criterion in shape.criteria:
            column = criterion.request_column(row, request) if criterion.is_in(row) else ""
            if column:
                return [column]
    return prompt_columns(shape, row, source)


def prompt_columns(shape: ShapeOptions, row: Row, source: Source) -> list[str]:
    """The columns that make the prompt, in order. Alpaca's `input` follows its `instruction`."""
    if shape.template_columns:
        return shape.template_columns
    columns = [*_passages(shape, row, source), source.column]
    is_alpaca = not shape.prompt_column and source.column == "instruction"
    if is_alpaca and row.get("input") not in (None, ""):
        is_empty = shape.is_strict and not has(row, "input")
        if not is_empty and as_text(row["input"]):
            columns.append("input")
    return columns


def _passages(shape: ShapeOptions, row: Row, source: Source) -> list[str]:
    """Columns such as `context` that go before a bare question. A `prompt` is already whole."""
    is_whole = source.asked or shape.prompt_column or source.column == "prompt"
    if shape.reader_version < 3 or is_whole or shape.has_environment:
        return []
    found = []
    for column in layout_of(tuple(row)).passages:
        text = lookup(row, column)
        if not isinstance(text, str) or fold(column) == fold(shape.answer_column):
            continue
        if is_filled(row, column) and as_text(text) not in as_text(lookup(row, source.column)):
            found.append(column)
    return found


def system_text(shape: ShapeOptions, row: Row) -> str:
    """The system message that takes the place of any in the row's conversation."""
    if shape.system_prompt or not row.get("system"):
        return shape.system_prompt
    if shape.is_strict and isinstance(row["system"], list | dict):
        raise ValueError(f"system is {row['system']!r:.60}, not text: pass --system_prompt")
    if shape.is_strict and not has(row, "system"):
        return ""
    return as_text(row["system"])


def listed_choices(shape: ShapeOptions, row: Row, source: Source) -> Choices:
    """The choices to list under the question. A template or a conversation lists its own."""
    if shape.prompt_template or source.asked:
        return Choices({})
    layout = layout_of(tuple(row))
    if layout.may_have_choices:
        return Choices(choices_of(row))
    if layout.single_choices and shape.reader_version >= 3 and not shape.has_environment:
        return choices_in_columns(row)
    return Choices({})


def _request(shape: ShapeOptions, row: Row) -> str | list[Message]:
    """Text or messages, with the row's images, and with any multiple choices listed."""
    source = find_source(shape, row)
    marks = shape.image_marks(row)
    if source.asked:
        return _with_images(list(source.asked), source.later, marks)
    text = _text_with_choices(shape, row, source)
    if not marks:
        return text
    filled = with_slots_filled([{"role": "user", "content": text}], marks)
    return _with_images(filled, (), marks)[0]["content"]


def _with_images(asked: list[Message], later: Sequence[Message], marks: list[str]) -> list[Message]:
    """As in TRL, images that have no place go before the text of the user's first message."""
    if not marks:
        return asked
    written = "".join(message["content"] for message in (*asked, *later))
    lead = marks_missing(marks, written)
    first = next(place for place, message in enumerate(asked) if message["role"] == "user")
    message = {**asked[first], "content": lead + asked[first]["content"]}
    return [*asked[:first], message, *asked[first + 1 :]]


def _text_with_choices(shape: ShapeOptions, row: Row, source: Source) -> str:
    text = _prompt_text(shape, shape.with_spacing(row), source, shape.write)
    choices = listed_choices(shape, row, source).by_label
    if choices:
        return f"{text}\n{listed(choices)}"
    if shape.is_strict and not shape.prompt_template and not shape.has_environment:
        _refuse_unread_choices(row, source.column, text)
    return text


def _bare_request(shape: ShapeOptions, row: Row) -> str:
    source = find_source(shape, row)
    if shape.template_columns and not source.asked:
        values = [prompt_value(shape, row, column) for column in shape.template_columns]
        return "\n\n".join(map(as_text, values))
    if not source.asked:
        return _prompt_text(shape, row, source, as_text)
    asked, _ = split_prefill(source.asked)
    return "\n\n".join(as_text(m["content"]) for m in asked if m["role"] != "system")


def _prompt_text(shape: ShapeOptions, row: Row, source: Source, write: Callable[[Any], str]) -> str:
    def fill(placeholder: re.Match) -> str:
        column = placeholder[1]
        if not column:  # a doubled brace stands for one
            return placeholder[0][0]
        value = prompt_value(shape, row, column)
        is_images = isinstance(value, list) and value and all(map(is_mark, value))
        return "".join(value) if is_images else write(value)

    if shape.prompt_template:
        return PLACEHOLDER.sub(fill, shape.prompt_template)
    if shape.has_environment and not row.get(source.column, shape.prompt_column):
        return ""
    texts = []
    for column in prompt_columns(shape, row, source):
        value = prompt_value(shape, row, column)
        if shape.is_strict and isinstance(value, list | dict):
            raise ValueError(_not_a_prompt(column, value))
        text = write(value)
        if column == source.column and not text.strip():
            raise ValueError(f"the prompt ({column}) is empty")
        texts.append(text)
    return "\n\n".join(texts)


def _with_criterion(
    prompt: str | list[Message], criterion: Criterion, row: Row, system: str
) -> str | list[Message]:
    """In a conversation, the criterion goes in the user's last message."""
    if isinstance(prompt, str):
        return criterion.ask(row, prompt, system)
    place = max(place for place, message in enumerate(prompt) if message["role"] == "user")
    before = prompt[:place]
    kept = [x["content"] for x in before if not system or x["role"] != "system"]
    content = criterion.ask(row, prompt[place]["content"], "\n".join([system, *kept]))
    return [*before, {**prompt[place], "content": content}, *prompt[place + 1 :]]


def _not_a_prompt(column: str, value: Any) -> str:
    inner = inner_columns(column, value)
    fields = f"name a field with --prompt_column ({name_list(inner)}), or " if inner else ""
    return (
        f"the prompt ({column}) is neither text nor messages, but {value!r:.60}: {fields}pass "
        f"--prompt_template '{{{column}}}' for its JSON text"
    )


def _refuse_unread_choices(row: Row, prompt_column: str, prompt: str) -> None:
    for column in layout_of(tuple(row)).choices:
        value = lookup(row, column)
        if is_filled(row, column) and as_text(value) not in prompt:
            raise ValueError(
                f"{column} is not a list of choices, but {value!r:.60}: show it with "
                f"--prompt_template '{{{prompt_column}}} {{{column}}}', or leave it out with "
                f"--prompt_template '{{{prompt_column}}}'"
            )
