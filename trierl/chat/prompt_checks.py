"""Checking what a model reads against the messages that it was rendered from."""

import re
from collections.abc import Sequence
from typing import Any

from trierl.chat.messages import Message, reply_of
from trierl.chat.templates import TAG, Outline, Template, left_out
from trierl.core.image_store import stored_marks


def text_left_out(
    template: Template, messages: Sequence[Message], tools: Sequence[Any] | None, rendered: str
) -> str:
    """Names a message, call or tool that `rendered` lacks. Empty if it has them all.

    A short text may be there by chance, so the template is also probed with marks in its place.
    """
    lost = list(left_out(template, tuple(map(Outline.of, messages)), bool(tools)) or ())
    for index, message in enumerate(messages):
        if message["role"] != "assistant" and not _holds_all(rendered, message["content"]):
            lost.append(("text", index))
    if not all(_holds_words(rendered, _name_of(tool)) for tool in tools or ()):
        lost.append(("tools", 0))
    if not lost:
        return ""
    part, index = lost[0]
    role = messages[index]["role"]
    text = messages[index]["content"]
    return {
        "tools": "its tools",
        "call": f"a tool call of message {index + 1}",
        "text": f"the {role} message {text[:60]!r}",
    }[part]


def shows_whole_turns(messages: Sequence[Message], rendered: str) -> bool:
    """Is all that the assistant wrote still there? Many templates drop its earlier reasoning."""
    turns = (message for message in messages if message["role"] == "assistant")
    return all(_holds_words(rendered, reply_of(turn)) for turn in turns)


def _name_of(tool: Any) -> str:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    return str(function.get("name", "")) if isinstance(function, dict) else ""


def _holds_all(rendered: str, text: str) -> bool:
    has_images = all(found[0] in rendered for found in stored_marks(text))
    return has_images and _holds_words(rendered, text)


def _holds_words(rendered: str, text: str) -> bool:
    """Are the text's words all there, in order?

    Templates trim and escape text, and act on tags and on switches such as /no_think.
    """
    if text.strip() in rendered:
        return True
    place = 0
    for word in re.findall(r"[A-Za-z0-9]+", re.sub(rf"{TAG.pattern}|/\w+", " ", text)):
        place = rendered.find(word, place)
        if place < 0:
            return False
        place += len(word)
    return True
