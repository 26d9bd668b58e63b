"""Building a row's prompt from its columns."""

import re
from collections.abc import Callable
from typing import Any

from trierl.chat.messages import Chat, Message, split_prefill
from trierl.data.choices import choices_of, listed
from trierl.data.columns import Row
from trierl.data.criteria import Criterion
from trierl.data.layout import layout_of
from trierl.data.shape_options import PLACEHOLDER, ShapeOptions
from trierl.data.sources import Source, find_source, prompt_value
from trierl.data.values import as_text, has, inner_columns, is_filled, lookup, name_list


def chat_prompt(shape: ShapeOptions, row: Row) -> Chat:
    return Chat(prompt_messages(shape, row), uses_template=shape.chat_template != "none")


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
    return text


def prompt_columns(shape: ShapeOptions, row: Row, source: Source) -> list[str]:
    """The columns that make the prompt. Alpaca's `input` goes with its `instruction`."""
    is_alpaca = not shape.prompt_column and source.column == "instruction"
    if is_alpaca and row.get("input") not in (None, ""):
        is_empty = shape.is_strict and not has(row, "input")
        if not is_empty and as_text(row["input"]):
            return [source.column, "input"]
    return shape.template_columns or [source.column]


def system_text(shape: ShapeOptions, row: Row) -> str:
    """The system message that takes the place of any in the row's conversation."""
    if shape.system_prompt or not row.get("system"):
        return shape.system_prompt
    if shape.is_strict and isinstance(row["system"], list | dict):
        raise ValueError(f"system is {row['system']!r:.60}, not text: pass --system_prompt")
    if shape.is_strict and not has(row, "system"):
        return ""
    return as_text(row["system"])


def listed_choices(shape: ShapeOptions, row: Row, source: Source) -> dict[str, Any]:
    """The choices to list under the question. A template or a conversation lists its own."""
    if shape.prompt_template or source.asked or not layout_of(tuple(row)).may_have_choices:
        return {}
    return choices_of(row)


def _request(shape: ShapeOptions, row: Row) -> str | list[Message]:
    """Text or messages, with any multiple choices listed."""
    source = find_source(shape, row)
    if source.asked:
        return list(source.asked)
    text = _prompt_text(shape, shape.with_spacing(row), source, shape.write)
    choices = listed_choices(shape, row, source)
    if choices:
        return f"{text}\n{listed(choices)}"
    if shape.is_strict and not shape.prompt_template and not shape.has_environment:
        _refuse_unread_choices(row, source.column, text)
    return text


def _bare_request(shape: ShapeOptions, row: Row) -> str:
    if shape.template_columns:
        values = [prompt_value(shape, row, column) for column in shape.template_columns]
        return "\n\n".join(map(as_text, values))
    source = find_source(shape, row)
    if not source.asked:
        return _prompt_text(shape, row, source, as_text)
    asked, _ = split_prefill(source.asked)
    return "\n\n".join(as_text(m["content"]) for m in asked if m["role"] != "system")


def _prompt_text(shape: ShapeOptions, row: Row, source: Source, write: Callable[[Any], str]) -> str:
    def fill(placeholder: re.Match) -> str:
        column = placeholder[1]
        if not column:  # a doubled brace stands for one
            return placeholder[0][0]
        return write(prompt_value(shape, row, column))

    if shape.prompt_template:
        return PLACEHOLDER.sub(fill, shape.prompt_template)
    if shape.has_environment and not row.get(source.column, shape.prompt_column):
        return ""
    texts = []
    for column in prompt_columns(shape, row, source):
        value = prompt_value(shape, row, column)
        if shape.is_strict and isinstance(value, list | dict):
            raise ValueError(_not_a_prompt(column, value))
        texts.append(write(value))
    if not texts[0].strip():
        raise ValueError(f"the prompt ({source.column}) is empty")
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
