"""Prompts that are conversations."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

Message = dict[str, Any]  # role and content, and perhaps tool calls or reasoning
ROLES = {"human": "user", "gpt": "assistant"}  # as ShareGPT names them
EXTRA_KEYS = ("tool_calls", "tool_call_id", "name", "reasoning_content", "thinking")


class Chat(str):
    """A prompt that a `Renderer` puts in a chat template. A last assistant message is continued.

    As a string it is the plain text that a model with no template reads, and that logs show.
    """

    messages: list[Message]
    uses_template: bool
    options: dict[str, Any]  # for the template: its variables, `tools`, `chat_template` and `date`

    def __new__(
        cls,
        messages: Sequence[Message],
        uses_template: bool = True,
        options: Mapping[str, Any] | None = None,
    ) -> "Chat":
        asked, prefill = split_prefill(messages)
        if sum(message["role"] != "system" for message in asked) == 1:
            text = "\n\n".join(message["content"] for message in messages)
        else:
            text = "".join(f"{m['role']}: {_plain_content(m)}\n\n" for m in asked) + "assistant:"
            text += f" {prefill}" if prefill else ""
        chat = super().__new__(cls, text)
        chat.messages, chat.uses_template = list(messages), uses_template
        chat.options = dict(options or {})
        return chat

    def __reduce__(self) -> tuple[Any, ...]:
        return Chat, (self.messages, self.uses_template, self.options)


def split_prefill(messages: Sequence[Message]) -> tuple[list[Message], str]:
    """The messages to answer, and the start of the answer if the last one gives it."""
    if len(messages) > 1 and messages[-1]["role"] == "assistant":
        return list(messages[:-1]), messages[-1]["content"]
    return list(messages), ""


def _plain_content(message: Message) -> str:
    calls = message.get("tool_calls")
    return message["content"] + (json.dumps(calls, ensure_ascii=False) if calls else "")


def read_messages(items: Any) -> list[Message]:
    """Messages in OpenAI's or ShareGPT's form. A ValueError says what is wrong with them."""
    if not isinstance(items, list) or not items:
        raise ValueError(f"expected a list of chat messages, found {items!r:.60}")
    return [_read_message(item) for item in items]


def _read_message(item: Any) -> Message:
    fields = item if isinstance(item, Mapping) else {}
    role, content = (
        fields.get("role", fields.get("from")),
        fields.get("content", fields.get("value")),
    )
    extras = {key: fields[key] for key in EXTRA_KEYS if fields.get(key)}
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and part.get("type") == "text" for part in content
    ):
        texts = [part.get("text") or part.get("value", part.get("text")) for part in content]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else None
    if "tool_calls" in extras:
        content, extras["tool_calls"] = content or "", list(map(_read_call, extras["tool_calls"]))
    if not isinstance(role, str) or not isinstance(content, str):
        raise ValueError(f"expected a message with a role and text content, found {item!r:.80}")
    return {"role": ROLES.get(role.lower(), role.lower()), "content": content, **extras}


def _read_call(call: Any) -> Any:
    """OpenAI's logs have the arguments as JSON text, and templates want an object."""
    with suppress(TypeError, KeyError, ValueError):
        arguments = json.loads(call["function"]["arguments"])
        return {**call, "function": {**call["function"], "arguments": arguments}}
    return call
