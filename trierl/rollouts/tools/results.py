"""From what a tool or `reset` returns to the text that the model reads, with marks for images."""

from typing import Any

from trierl.core.errors import UserError
from trierl.core.image_store import is_pil_image
from trierl.core.images import MARK
from trierl.core.secrets import masked_output
from trierl.rollouts.marks import join_parts

FORMS = 'a PIL image, or a list with parts such as {"type": "image", "image": PIL_IMAGE}'


class UnusableResult(UserError):
    """The tool's author is to blame. So unlike what a tool raises, it ends the run."""


def result_text(value: Any) -> str:
    """As in TRL, a list may be of content blocks. Records that only have a `type` are not."""
    is_sequence = isinstance(value, list | tuple)
    items = value if is_sequence else [value]
    has_image = any(is_pil_image(item) or _is_block(item, "image") for item in items)
    are_text_blocks = isinstance(value, list) and value and all(map(_is_text_block, value))
    parts = list(map(_part_of, items)) if has_image or are_text_blocks else [_text_of(value)]
    return masked_output(join_parts(parts))


def _part_of(item: Any) -> Any:
    """A string, or an image."""
    if _is_block(item, "image"):
        image = item["image"]
        if not (is_pil_image(image) or isinstance(image, bytes)):
            raise UnusableResult(
                f"returned {masked_output(repr(image)):.60} as an image, and no path or address "
                f"is opened: return {FORMS}"
            )
        return image
    if _is_text_block(item):
        return str(item["text"])
    return item if is_pil_image(item) else _text_of(item)


def _text_of(value: Any) -> str:
    records = value if isinstance(value, list | tuple) else [value]
    fields = (field for record in records if isinstance(record, dict) for field in record.values())
    if any(map(is_pil_image, fields)):
        raise UnusableResult(
            f"returned an image inside a dict, where it is not seen: return {FORMS}"
        )
    return str(value)


def _is_block(item: Any, kind: str) -> bool:
    return isinstance(item, dict) and item.get("type") == kind and item.get(kind) is not None


def _is_text_block(item: Any) -> bool:
    if not _is_block(item, "text"):
        return False
    return all(value is None for key, value in item.items() if key not in ("type", "text"))


def cut_result(text: str, most: int) -> str:
    """The first `most` characters, and a note. Images do not count, and all of them are kept."""
    length = len(MARK.sub("", text))
    if length <= most:
        return text
    end = most
    for mark in MARK.finditer(text):
        if mark.start() <= end:
            end += len(mark[0])
    later_images = "".join(mark[0] for mark in MARK.finditer(text, end))
    return f"{text[:end]}\n[cut off after {most} of {length} characters]{later_images}"
