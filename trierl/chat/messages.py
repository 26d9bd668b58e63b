"""Prompts that are conversations."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from trierl.chat.image_parts import is_image_part, mark_of_part
from trierl.chat.reasoning import END_THINK, THINK
from trierl.core.image_store import add_image, is_pil_image

Message = dict[str, Any]  # role and content, and perhaps tool calls or reasoning
ROLES = {"human": "user", "gpt": "assistant"}  # as ShareGPT names them
EXTRA_KEYS = ("tool_calls", "tool_call_id", "name", "reasoning_content", "thinking")
# Options of a `Chat` that are for the renderer, and are not passed to the chat template.
AS_STORED = "as_stored"  # reader version 1: no tools are added, and dropped text is only a warning
NEW_TURN = "new_turn"  # a last assistant message is finished, as in OpenAI's API, and not continued
# The index of the first message that is data. From there on, control tokens are read as text.
FIRST_FROM_DATA = "first_from_data"
OWN_OPTIONS = ("date", AS_STORED, NEW_TURN, FIRST_FROM_DATA)
NOT_VARIABLES = ("chat_template", "tools", *OWN_OPTIONS)
TRAINING_MARKS = ("loss", "weight")  # false or 0 on a turn that SFT reads, and does not train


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
            text = "".join(f"{m['role']}: {plain_content(m)}\n\n" for m in asked) + "assistant:"
            text += f" {prefill}" if prefill else ""
        chat = super().__new__(cls, text)
        chat.messages = list(messages)
        chat.uses_template = uses_template
        chat.options = dict(options or {})
        return chat

    def __reduce__(self) -> tuple[Any, ...]:
        return Chat, (self.messages, self.uses_template, self.options)


def split_prefill(messages: Sequence[Message]) -> tuple[list[Message], str]:
    """The messages to answer, and the start of the answer if the last one gives it."""
    if len(messages) > 1 and messages[-1]["role"] == "assistant":
        return list(messages[:-1]), messages[-1]["content"]
    return list(messages), ""


def is_trained(message: Mapping[str, Any]) -> bool:
    return all(message.get(mark) != 0 for mark in TRAINING_MARKS)


def plain_content(message: Message) -> str:
    calls = message.get("tool_calls")
    return message["content"] + (json.dumps(calls, ensure_ascii=False) if calls else "")


def reply_of(message: Message) -> str:
    """The message's content. Reasoning from a field of its own goes first, in <think> tags."""
    reasoning = message.get("reasoning_content") or message.get("thinking")
    lead = f"{THINK}\n{reasoning}\n{END_THINK}\n\n" if reasoning else ""
    return lead + message["content"]


def read_messages(items: Any, opens_files: bool = False) -> list[Message]:
    """Messages in OpenAI's or ShareGPT's form. A ValueError says what is wrong with them.

    An image part becomes a mark in the text. Set `opens_files` only for the user's own messages.
    """
    if not isinstance(items, list) or not items:
        raise ValueError(f"expected a list of chat messages, found {items!r:.60}")
    return [_read_message(item, opens_files) for item in items]


def _read_message(item: Any, opens_files: bool) -> Message:
    fields = item if isinstance(item, Mapping) else {}
    role = fields.get("role", fields.get("from"))
    content = fields.get("content", fields.get("value"))
    extras = {key: fields[key] for key in EXTRA_KEYS if fields.get(key)}
    if isinstance(content, list) and all(map(_is_part, content)):
        if str(role).lower() in ("assistant", "gpt") and any(map(is_image_part, content)):
            raise ValueError("an assistant's message has an image, and a model writes only text")
        texts = [_text_of_part(part, opens_files) for part in content]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else None
    if role == "tool" and isinstance(content, int | float | list | dict):  # a result, as returned
        content = str(content)
    if "tool_calls" in extras:
        content = content or ""
        extras["tool_calls"] = list(map(_read_call, extras["tool_calls"]))
    if not isinstance(role, str) or not isinstance(content, str):
        raise ValueError(f"expected a message with a role and text content, found {item!r:.80}")
    role = ROLES.get(role.lower(), role.lower())
    if role == "assistant" and not is_trained(fields):
        extras["loss"] = False
    return {"role": role, "content": content, **extras}


def _is_part(part: Any) -> bool:
    return is_image_part(part) or (isinstance(part, Mapping) and part.get("type") == "text")


def _text_of_part(part: Mapping[str, Any], opens_files: bool) -> Any:
    if is_image_part(part):
        return mark_of_part(part, opens_files)
    return part.get("text") or part.get("value", part.get("text"))


def _read_call(call: Any) -> Any:
    """OpenAI's logs have the arguments as JSON text, and templates want an object."""
    if isinstance(call, Mapping) and "function" not in call and "name" in call:
        call = {"type": "function", "function": call}
    with suppress(TypeError, KeyError, ValueError):
        arguments = json.loads(call["function"]["arguments"])
        return {**call, "function": {**call["function"], "arguments": arguments}}
    return call


def call_id(number: int) -> str:
    return f"call{number:05d}"  # Mistral's template takes nine letters and digits, and no other


def tool_turn(name: str, arguments: Mapping[str, Any], result: Any) -> list[Message]:
    """Two messages of a demonstration: the assistant's call, and the tool's result."""
    if is_pil_image(result):
        result = add_image(result)
    elif isinstance(result, list) and any(map(is_image_part, result)):
        result = _read_message({"role": "tool", "content": result}, opens_files=True)["content"]
    function = {"name": name, "arguments": dict(arguments)}
    call = {"id": call_id(0), "type": "function", "function": function}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": name, "tool_call_id": call["id"], "content": str(result)},
    ]


def transcript(messages: Sequence[Message]) -> list[str]:
    """For people to read: an entry for each thought, text, call and result."""
    entries = []
    for message in messages:
        reasoning = message.get("reasoning_content") or message.get("thinking")
        if reasoning:
            entries.append(f"reasoning: {reasoning}")
        calls = [call["function"] for call in message.get("tool_calls", [])]
        if message["content"] or not calls:
            entries.append(f"{message['role']}: {message['content']}")
        for call in calls:
            entries.append(
                f"call: {call['name']} {json.dumps(call['arguments'], ensure_ascii=False)}"
            )
    return entries
