"""Images' marks in the text of an episode. Only a real image may leave one there."""

from collections.abc import Iterable, Sequence
from typing import Any

from trierl.chat.control_tokens import BREAK
from trierl.chat.messages import Message
from trierl.core.images import MARK


def digests_in(texts: Iterable[str]) -> list[str]:
    """In order, and each once."""
    return list(dict.fromkeys(digest for text in texts for digest in MARK.findall(text)))


def shown_to_model(messages: Sequence[Message]) -> list[str]:
    """The texts that may hold images. A mark that the model has written is only text."""
    return [str(x.get("content")) for x in messages if x.get("role") != "assistant"]


def break_marks(value: Any) -> Any:
    """A text or a whole message, with a zero-width space in each mark so that it stays text."""
    if isinstance(value, dict):
        return {break_marks(key): break_marks(item) for key, item in value.items()}
    if isinstance(value, list):
        return [break_marks(item) for item in value]
    return MARK.sub(rf"<{BREAK}image:\1>", value) if isinstance(value, str) else value
