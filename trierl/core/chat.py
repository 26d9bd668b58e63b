"""Prompts that are conversations."""

from collections.abc import Mapping, Sequence
from typing import Any

Message = dict[str, str]  # role and content
ROLES = {"human": "user", "gpt": "assistant"}  # as ShareGPT names them


class Chat(str):
    """A prompt that a policy renders with its tokenizer's chat template.

    As a string it is the plain text that a model with no template reads, and that logs show.
    """

    messages: list[Message]
    uses_template: bool

    def __new__(cls, messages: Sequence[Message], uses_template: bool = True) -> "Chat":
        if sum(message["role"] != "system" for message in messages) == 1:
            text = "\n\n".join(message["content"] for message in messages)
        else:
            text = "".join(f"{m['role']}: {m['content']}\n\n" for m in messages) + "assistant:"
        chat = super().__new__(cls, text)
        chat.messages, chat.uses_template = list(messages), uses_template
        return chat

    def __reduce__(self) -> tuple[Any, ...]:
        return Chat, (self.messages, self.uses_template)


def read_messages(items: Any) -> list[Message]:
    """Messages in OpenAI's or ShareGPT's form. A ValueError says what is wrong with them."""
    if not isinstance(items, list) or not items:
        raise ValueError(f"expected a list of chat messages, found {items!r:.60}")
    messages = []
    for item in items:
        fields = item if isinstance(item, Mapping) else {}
        role, content = (
            fields.get("role", fields.get("from")),
            fields.get("content", fields.get("value")),
        )
        if isinstance(content, list) and all(
            isinstance(x, Mapping) and x.get("type") == "text" for x in content
        ):
            content = "".join(part["text"] for part in content)
        if not isinstance(role, str) or not isinstance(content, str):
            raise ValueError(f"expected a message with a role and text content, found {item!r:.80}")
        messages.append({"role": ROLES.get(role.lower(), role.lower()), "content": content})
    return messages
