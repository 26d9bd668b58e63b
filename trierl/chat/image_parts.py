"""Images in messages: as parts of a content list, and as slots that a row's images fill."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trierl.core.image_store import (
    DATA_URL,
    SLOT,
    ImageError,
    add_image,
    is_mark,
    is_pil_image,
    source_of,
    stored_marks,
    with_pil_images,
)

PART_TYPES = ("image", "image_url", "input_image")
CONTENT_KEYS = ("content", "value")  # OpenAI's and ShareGPT's


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in PART_TYPES


def image_in(part: Mapping[str, Any]) -> Any:
    """None for TRL's {"type": "image"}, which stands for the row's next image."""
    given = source_of(part)
    return given if given is not None else part.get("base64") or part.get("value") or None


def mark_of_part(part: Mapping[str, Any], opens_files: bool) -> str:
    image = image_in(part)
    if image is None:
        raise ImageError("a message has an image part, and there is no image for it")
    is_data_url = isinstance(image, str) and DATA_URL.match(image)
    if not (opens_files or is_data_url or is_mark(image) or is_pil_image(image)):
        raise ImageError(
            f"the image {image!r:.60} is not a base64 data: URL, and no file or address is opened"
        )
    return add_image(image)


def with_slots_filled(items: Any, marks: Sequence[str]) -> Any:
    """Messages as they were given, with these images in their slots, if they have any.

    The slots are the empty image parts or, with no image part at all, each <image> in the text.
    """
    if not marks or not isinstance(items, list):
        return items
    asked = [item for item in items if _may_have_images(item)]
    pieces = [piece for item in asked for key in CONTENT_KEYS for piece in _pieces(item.get(key))]
    empty_parts = sum(map(_is_empty_part, pieces))
    written = sum(_text_in(piece).count(SLOT) for piece in pieces)
    slots = empty_parts if any(map(is_image_part, pieces)) else written
    if not slots:
        return items
    if slots != len(marks):
        kind = "image part" if empty_parts else f"{SLOT} mark"
        images = _count(len(marks), "image")
        raise ImageError(f"the prompt has {_count(slots, kind)}, and the row has {images}")
    rest = iter(marks)

    def fill(content: Any) -> Any:
        if isinstance(content, list):
            return list(map(fill, content))
        if empty_parts:
            return {"type": "image", "image": next(rest)} if _is_empty_part(content) else content
        if isinstance(content, str):
            return _with_marks(content, rest)
        if SLOT in _text_in(content):
            return {"type": "text", "text": _with_marks(_text_in(content), rest)}
        return content

    return [
        {key: fill(x) if key in CONTENT_KEYS else x for key, x in item.items()}
        if _may_have_images(item)
        else item
        for item in items
    ]


def as_parts(text: str) -> list[dict[str, Any]]:
    """A message's content as TRL has it, with a PIL image for each mark."""
    parts: list[dict[str, Any]] = []
    start = 0
    for mark in stored_marks(text):
        parts.append({"type": "text", "text": text[start : mark.start()]})
        parts.append({"type": "image", "image": with_pil_images(mark[0])})
        start = mark.end()
    parts.append({"type": "text", "text": text[start:]})
    return [part for part in parts if part.get("text") != ""] or parts


def _may_have_images(item: Any) -> bool:
    role = item.get("role") or item.get("from") if isinstance(item, Mapping) else None
    return isinstance(role, str) and role.strip().lower() not in ("assistant", "gpt")


def _pieces(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _is_empty_part(piece: Any) -> bool:
    return is_image_part(piece) and image_in(piece) is None


def _text_in(piece: Any) -> str:
    if isinstance(piece, Mapping) and piece.get("type") == "text":
        piece = piece.get("text") or piece.get("value")
    return piece if isinstance(piece, str) else ""


def _with_marks(text: str, marks: Iterator[str]) -> str:
    first, *others = text.split(SLOT)
    return first + "".join(next(marks) + other for other in others)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
