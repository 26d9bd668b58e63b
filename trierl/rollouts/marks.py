"""Images' marks in the text of an episode. Only a real image may leave one there."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from trierl.chat.control_tokens import map_texts
from trierl.chat.image_marks import without_images
from trierl.chat.messages import Message
from trierl.chat.renderer import Renderer
from trierl.core.errors import UserError
from trierl.core.image_store import add_image
from trierl.core.images import MARK


def marked_digests(texts: Iterable[str]) -> list[str]:
    """In order, and each once. They need not be stored, as the text may be from a log."""
    return list(dict.fromkeys(digest for text in texts for digest in MARK.findall(text)))


def shown_to_model(messages: Sequence[Message]) -> list[str]:
    """The texts that may hold images. A mark that the model has written is only text."""
    return [str(x.get("content")) for x in messages if x.get("role") != "assistant"]


def with_only_real_marks(message: Message) -> Message:
    """Only the content of another role than the assistant's keeps its marks.

    The model may have chosen any other field, such as the name in a tool's result.
    """
    kept = {} if message["role"] == "assistant" else {"content": message["content"]}
    return map_texts(message, without_images) | kept


def join_parts(parts: Sequence[Any]) -> str:
    """Texts and images as one text. A string stays text, even if several spell a mark together."""
    pieces = []
    for is_text, adjacent in groupby(parts, key=lambda part: isinstance(part, str)):
        own = list(adjacent)
        pieces += [without_images("".join(own))] if is_text else list(map(add_image, own))
    return "".join(pieces)


def image_problem(renderer: Renderer, text: str) -> str | None:
    """Why the model's processor refuses one of the text's images, if it does."""
    processor = renderer.image_processor
    digests = marked_digests([text])
    if not (processor and digests):
        return None
    _ = processor.image_token  # loads the processor; if that fails, no image is to blame
    try:
        for digest in digests:
            processor.layout(digest)
    except UserError as error:
        return str(error)
    return None
