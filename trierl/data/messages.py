"""Conversations as data sets write them, read into the messages that chat templates take."""

import json
from collections.abc import Mapping
from typing import Any

from trierl.chat.image_parts import is_image_part
from trierl.chat.messages import EXTRA_KEYS, TRAINING_MARKS, Message, is_trained, read_messages
from trierl.data.columns import Row

CALL = "call"  # a message that is nothing but calls, which become those of an assistant's turn
# OpenAI's roles, and those of ShareGPT, LLaMA-Factory, ms-swift and Llama.
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), CALL),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "ipython"), "tool"),
}
OBJECT_RESULT = "a tool's result is a list or an object, and is shown as Python prints it"


def is_conversation(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and isinstance(value[0], Mapping)
        and not {"role", "from"}.isdisjoint(value[0])
    )


def read_conversation(items: Any, remarks: set[str]) -> list[Message]:
    """The messages, or a ValueError. `remarks` gets a sentence for each thing that is not kept."""
    if not isinstance(items, list) or not items:
        raise ValueError(f"expected a list of chat messages, found {items!r:.60}")
    messages: list[Message] = []
    for item in items:
        message, is_bare_call = _read_message(item, remarks)
        last: Message = messages[-1] if messages else {"role": None}
        if is_bare_call and last["role"] == "assistant" and is_trained(last) == is_trained(message):
            last["tool_calls"] = [*last.get("tool_calls", []), *message["tool_calls"]]
            _remark_on(message.keys() - {"role", "content", "tool_calls", "loss"}, remarks)
        else:
            messages.append(message)
    return messages


def _read_message(item: Any, remarks: set[str]) -> tuple[Message, bool]:
    """The message, and whether its role was that of a call."""
    fields = _given(item)
    name, content = _take(fields, "role", "from"), _take(fields, "content", "value")
    if not isinstance(name, str):
        raise ValueError(f"expected a message with a role and text content, found {item!r:.80}")
    if (role := ROLES.get(name.strip().lower())) is None:
        raise ValueError(f"the role {name!r:.60} is unknown: use system, user, assistant or tool")
    calls = [*_listed(fields.pop("tool_calls", [])), *_listed(fields.pop("function_call", []))]
    if calls and role not in ("assistant", CALL):
        raise ValueError(f"a message of the role {name!r} has tool calls")
    if role == CALL:
        calls, content = [*calls, *_listed(content or [])], ""
        if not calls:
            raise ValueError(f"a message of the role {name!r} has no call")
    has_parts = _are_parts(content)
    if has_parts:
        content = [x if is_image_part(x) else _text_part(x, remarks) for x in content]
    elif role == "tool" and isinstance(content, list | dict):
        content = str(content)
        remarks.add(OBJECT_RESULT)
    marks = {key: fields.pop(key) for key in TRAINING_MARKS if key in fields}
    for key, value in marks.items():
        if value not in (0, 1):
            raise ValueError(f"a message has the {key} {value!r:.60}: only 0 and 1 are supported")
    extras = {key: fields.pop(key) for key in EXTRA_KEYS if key in fields}
    for key in extras.keys() - {"tool_call_id"}:
        if not isinstance(extras[key], str):
            raise ValueError(f"a message's {key} is {extras[key]!r:.60}, and not text")
    _remark_on({key for key, value in fields.items() if value not in ("", [], {})}, remarks)
    if not isinstance(content, str) and not (has_parts or calls or role == "tool"):
        raise ValueError(f"expected a message with a role and text content, found {item!r:.80}")
    plain = {"role": "assistant" if role == CALL else role, "content": content, **marks, **extras}
    (message,) = read_messages([{**plain, "tool_calls": [_read_call(x, remarks) for x in calls]}])
    return message, role == CALL


def _given(item: Any) -> dict[str, Any]:
    return {k: x for k, x in item.items() if x is not None} if isinstance(item, Mapping) else {}


def _take(fields: dict[str, Any], *spellings: str) -> Any:
    """Remove and return the first of these that is there."""
    return next((fields.pop(key) for key in spellings if key in fields), None)


def _remark_on(keys: Any, remarks: set[str]) -> None:
    remarks.update(f"the key {key!r:.60} in a message is not used" for key in keys)


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(is_image_part(x) or _is_text_part(x) for x in content)


def _is_text_part(part: Any) -> bool:
    fields = _given(part)
    return fields.get("type") == "text" and isinstance(fields.get("text", fields.get("value")), str)


def _text_part(part: Mapping[str, Any], remarks: set[str]) -> dict[str, str]:
    fields = _given(part)
    text = _take(fields, "text", "value")
    _remark_on(fields.keys() - {"type"}, remarks)
    return {"type": "text", "text": text}


def _from_json(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError(f"expected {what} as JSON, found {value!r:.80}") from None


def _listed(calls: Any) -> list[Any]:
    """One call or several, perhaps as JSON text."""
    calls = _from_json(calls or [], "a tool call")
    return calls if isinstance(calls, list) else [calls]


def _read_call(item: Any, remarks: set[str]) -> dict[str, Any]:
    outer = _given(_from_json(item, "a tool call"))
    about: dict[str, Any] = {key: outer.pop(key) for key in ("id", "type") if key in outer}
    inner = _given(outer.pop("function")) if "function" in outer else outer
    name, given = inner.pop("name", None), _take(inner, "arguments", "parameters", "args")
    arguments = _from_json(given or {}, "a call's arguments")
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError(f"expected a call with a name and an object of arguments: {item!r:.80}")
    _remark_on({*outer, *inner} - {"index"}, remarks)
    return {**about, "type": "function", "function": {"name": name, "arguments": arguments}}


def as_written(message: Message) -> str:
    """The text of an assistant's turn and then its calls, in the format of Hermes and Qwen."""
    calls = (json.dumps(x["function"], ensure_ascii=False) for x in message.get("tool_calls", []))
    parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return "\n".join(filter(None, parts))


def without_filler(row: Row) -> Row:
    """Without the nulls in its messages and tool schemas.

    Arrow gives each object in a column every key that any of them has, with null for a value.
    """
    return {
        key: _without_nulls(value) if key == "tools" or _has_messages(value) else value
        for key, value in row.items()
    }


def _has_messages(value: Any) -> bool:
    is_nested = isinstance(value, list) and bool(value) and is_conversation(value[0])
    return is_nested or is_conversation(value)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(x) for key, x in value.items() if x is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
