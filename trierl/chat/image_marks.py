"""Images' marks, on their way through a chat template and the tokenizer, and back."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from trierl.chat.control_tokens import BREAK, map_texts
from trierl.chat.image_parts import as_parts, is_image_part
from trierl.chat.images import ImageProcessor
from trierl.chat.messages import Message
from trierl.core.errors import UserError
from trierl.core.image_store import stored_marks
from trierl.core.images import DIGEST_LENGTH, digest_of, mark_of, token_of
from trierl.core.trie import Tokens

# A template may supply the closing bracket, as Qwen3.5's does after an argument's name.
MARK_START = re.compile(rf"<(?=image:[0-9a-f]{{{DIGEST_LENGTH}}})")
# Stands for the model's image token where a text spells it, while the template writes real ones.
SPELLED = "<spelled image token>"


def without_images(text: str) -> str:
    """The text with its marks broken up, so that they stay text whatever is stored later."""
    return MARK_START.sub(f"<{BREAK}", text)


def only_given_images(messages: list[Message]) -> list[Message]:
    """The messages, with any mark in the assistant's own words made text."""
    return [map_texts(x, without_images) if x["role"] == "assistant" else x for x in messages]


def _split(text: str) -> tuple[list[str], list[str]]:
    """The texts around the images, of which there is one more, and the images' digests."""
    marks = stored_marks(text)
    starts = [0, *(found.end() for found in marks)]
    ends = [*(found.start() for found in marks), len(text)]
    texts = [text[start:end] for start, end in zip(starts, ends, strict=True)]
    return texts, [found[1] for found in marks]


def _with_parts(message: Message) -> Message:
    """A template needs only the places of the images."""
    if not stored_marks(message["content"]):
        return message
    parts = [{"type": "image"} if is_image_part(x) else x for x in as_parts(message["content"])]
    return {**message, "content": parts}


def place_images(
    apply: Callable[..., str],
    messages: list[Message],
    options: dict[str, Any],
    as_text: str,
    image_token: str,
) -> str:
    """The rendered conversation, with each mark where the template puts that image.

    `as_text` is what `apply` makes of the messages as they are. A template may refuse or drop an
    image part, often in a tool's result. The mark then goes through it as text, and is still seen.
    """
    marks = [found[0] for found in stored_marks(as_text)]  # a template may reorder messages

    def hide(text: str) -> str:
        return text.replace(image_token, SPELLED)

    messages = map_texts(messages, hide)
    options = map_texts(options, hide) | {"chat_template": options["chat_template"]}
    slot = re.compile(f"{re.escape(image_token)}|{'|'.join(marks)}")
    for roles in ({message["role"] for message in messages}, {"user"}):
        parted = [_with_parts(x) if x["role"] in roles else x for x in messages]
        texts = []
        with suppress(UserError):
            texts = slot.split(apply(parted, **options))
        if len(texts) == len(marks) + 1:
            whole = "".join(text + mark for text, mark in zip(texts, [*marks, ""], strict=True))
            return whole.replace(SPELLED, image_token)
    return as_text


def expand_marks(processor: ImageProcessor, text: str) -> tuple[str, list[int]]:
    """The text that the processor would tokenize, and the id for each placeholder in it.

    A placeholder that the text itself spells keeps its id.
    """
    texts, digests = _split(text)
    start, end = processor.frame
    expanded, ids = "", []
    for index, between in enumerate(texts):
        expanded += between
        ids += [processor.placeholder_id] * between.count(processor.placeholder)
        if index < len(digests):
            layout = processor.layout(digests[index])
            expanded += "" if between.endswith(start) else start
            expanded += layout.text
            expanded += "" if texts[index + 1].startswith(end) else end
            ids += [token_of(digests[index])] * layout.tokens
    return expanded, ids


def with_image_ids(processor: ImageProcessor, tokens: Tokens, ids: list[int]) -> Tokens:
    """The tokens of an expanded text, with the ids that `expand_marks` gave for it."""
    placeholder = processor.placeholder_id
    places = [place for place, token in enumerate(tokens) if token == placeholder]
    replaced = list(tokens)
    for place, token in zip(places, ids, strict=True):
        replaced[place] = token
    return tuple(replaced)


def decode_images(
    processor: ImageProcessor, tokens: Sequence[int], decode: Callable[[Sequence[int]], str]
) -> str:
    """The text, with one mark for each image and the tokens that the processor put around it."""
    text = ""
    for is_image, run in groupby(tokens, key=lambda token: token < 0):
        if is_image:
            text += "".join(mark_of(digest_of(token)) for token in run)
        else:  # after a token, as some tokenizers drop the space that starts a text
            text += decode([processor.placeholder_id, *run]).removeprefix(processor.placeholder)
    for digest in {digest_of(token) for token in tokens if token < 0}:
        mark = mark_of(digest)
        whole = processor.layout(digest).text.replace(processor.placeholder, mark)
        text = re.sub(f"{re.escape(whole)}|(?:{mark})+", mark, text)  # or a slice's part of it
    return text
