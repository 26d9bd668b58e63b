"""Recognising images, video and audio in a row."""

import re
from typing import Any

from trierl.core.image_store import is_mark
from trierl.data.choices import parsed_cell
from trierl.data.values import fold


def name_pattern(nouns: str) -> re.Pattern[str]:
    """For the names of columns that hold such things."""
    endings = r"\d+|paths?|urls?|files?|bytes|base64|b64"
    return re.compile(rf"((input|decoded|question)_)?({nouns})s?([_ ]?({endings}))?")


NAME = name_pattern("image|img|picture|photo|video|audio")
FILE = re.compile(
    r"(?i)\.(png|jpe?g|gif|webp|bmp|tiff?|heic|avif|mp4|mov|mkv|webm|avi|wav|mp3|flac|ogg|m4a|opus)"
    r"(\?\S*)?\Z"
)
# A data URL, PNG or JPEG in base64, and how Python prints a PIL image or a media file's bytes.
CONTENT = re.compile(
    r"data:(image|video|audio)/|iVBORw0KGgo|/9j/4|<PIL\."
    r"|b['\"](\\x89PNG|\\xff\\xd8|GIF8|RIFF|ID3|OggS|fLaC)"
)
SOUND_OR_VIDEO = re.compile(
    r"(?i:\.(mp4|mov|mkv|webm|avi|wav|mp3|flac|ogg|m4a|opus))(\?\S*)?\Z"
    r"|\Adata:(video|audio)/|\Ab['\"](RIFF|ID3|OggS|fLaC)"
)
LONGEST_PATH = 2048


def is_media(column: str, value: Any) -> bool:
    """Is it certain? Either the file's content is there, or a path under a name like `images`."""
    item = _first_item(value)
    if isinstance(item, dict):  # as `datasets` stores them
        return {"bytes", "path"} <= item.keys() or "sampling_rate" in item or _is_named(column)
    if not isinstance(item, str):
        return False
    return bool(CONTENT.match(item)) or is_mark(item) or (_is_named(column) and is_path(item))


def may_be_media(column: str, value: Any) -> bool:
    """One sign is enough: `image` may be a container's name, and a.png a plain file name."""
    item = _first_item(value)
    if isinstance(item, str) and item.strip() and (_is_named(column) or is_path(item)):
        return True
    return is_media(column, value) or (isinstance(item, list) and _is_named(column))


def is_sound_or_video(column: str, value: Any) -> bool:
    """For a value that `may_be_media`."""
    item = _first_item(value)
    if "video" in fold(column) or "audio" in fold(column):
        return True
    if isinstance(item, dict):
        return "sampling_rate" in item or is_sound_or_video(
            column, item.get("bytes") or item.get("path")
        )
    return isinstance(item, str) and bool(SOUND_OR_VIDEO.search(item[:LONGEST_PATH]))


def _first_item(value: Any) -> Any:
    if isinstance(value, str) and len(value) <= LONGEST_PATH and FILE.search(value[:-2]):
        value = parsed_cell(value)  # a list of paths in a table's cell
    if isinstance(value, list):
        return value[0] if value else None
    return None if value in ("[]", {}) else value


def _is_named(column: str) -> bool:
    return bool(NAME.fullmatch(fold(column)))


def is_path(text: str) -> bool:
    if len(text) > LONGEST_PATH or not FILE.search(text):
        return False
    first, *others = text.split()
    return len(others) < 3 or "/" in first or "\\" in first  # and not a sentence about a file
