"""The images behind the marks. They lie on disk, and are decoded only when they are needed.

The run's scratch folder has two files, which only grow: an index with a line for each image, and
the bytes of the images that have no file of their own. Nothing here reads from a network.
"""

import base64
import hashlib
import io
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from trierl.core import scratch
from trierl.core.errors import UserError, summarize
from trierl.core.extras import require
from trierl.core.images import DIGEST_LENGTH, MARK, mark_of
from trierl.core.secrets import masked

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_FILE_BYTES = 2**29
ADDRESS = re.compile(r"(?i)(?!file:)[a-z][a-z0-9+.-]+://")
DATA_URL = re.compile(r"(?i)data:[^,]{0,100};base64,")
# How PNG, JPEG, GIF, WebP, TIFF, BMP and AVIF start, and how the first five do in base64.
SIGNATURE = re.compile(
    rb"(?s)\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP|II\*\0|MM\0\*|BM.{4}\0{4}|.{4}ftypavi"
)
BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|R0lGOD|UklGR.{6}XRUJQ|SUkqA|TU0AK)[\w+/\s]{20}[^.]*\Z")
SOURCE_KEYS = ("bytes", "image", "path", "url", "image_url")  # of a dict, the first that is set
SLOT = "<image>"  # an image's place in a text, as verl, LLaVA and LLaMA-Factory write it


class ImageError(UserError, ValueError):
    """The image cannot be used."""


class Entry(NamedTuple):
    width: int
    height: int
    path: str = ""  # of the user's file, if the bytes are there
    file_hash: str = ""
    start: int = 0  # otherwise, their place in the store
    length: int = 0


_entries: dict[str, Entry] = {}  # by digest
_index_read = 0  # bytes of the index that are in `_entries`
_digests: dict[str, str] = {}  # by the hash of a file's bytes, so that each is checked once


def add_image(image: Any, folder: str | os.PathLike = "") -> str:
    """Store an image, and return its mark: a short text that stands for it in a row or a prompt.

    It is a PIL image, a file's bytes, base64, a `data:` URL, a path from `folder`, a dict such as
    {"bytes": ..., "path": ...}, or a mark. A file is not copied, and must stay as it is.
    """
    source = source_of(image)
    if is_mark(source):
        return source
    if is_pil_image(source):
        return mark_of(_add_pixels(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return mark_of(_add_file(bytes(source)))
    if isinstance(source, str) and is_encoded(source):
        return mark_of(_add_file(_decoded(source)))
    if not isinstance(source, str | os.PathLike):
        raise ImageError(f"expected an image, its bytes or its path, found {image!r:.60}")
    path = path_of(source, folder)
    return mark_of(_add_file(_read_file(path), str(path)))


def open_image(image: Any) -> "Image":
    """The PIL image behind a mark, such as `row["image"]`: upright, and in 8-bit RGB.

    It also takes whatever else `add_image` does.
    """
    return load_image(digests_in(add_image(image))[0])


def is_stored(digest: str) -> bool:
    """A mark whose image is not is plain text."""
    if digest not in _entries:
        _read_index()
    return digest in _entries


def load_image(digest: str) -> "Image":
    """Upright, and in 8-bit RGB. Each call gives a new image."""
    return _pixels().upright_rgb(_pixels().opened(image_bytes(digest)))


def image_size(digest: str) -> tuple[int, int]:
    """The width and height of `load_image`, without decoding it."""
    entry = _entry(digest)
    return entry.width, entry.height


def image_file(digest: str) -> Path | None:
    """The user's file that the image is in, if it came from one."""
    path = _entry(digest).path
    return Path(path) if path else None


def image_bytes(digest: str) -> bytes:
    """The image as a file. On any machine, `add_image` gives these bytes the same digest."""
    _read_index()
    entry = _entry(digest)
    if not entry.path:
        return scratch.read("images", entry.start, entry.length)
    content = _read_file(Path(entry.path))
    if _hash(content) != entry.file_hash:
        raise ImageError(f"the image {entry.path} has changed since it was read: restore it")
    return content


# Marks in text and in rows


def is_mark(value: Any) -> bool:
    found = MARK.fullmatch(value) if isinstance(value, str) else None
    return found is not None and is_stored(found[1])


def stored_marks(text: str) -> list[re.Match[str]]:
    """The marks that stand for images. Any other is plain text."""
    return [found for found in MARK.finditer(text) if is_stored(found[1])]


def digests_in(value: Any) -> list[str]:
    """Of the stored images that a text, or anything in a row, has marks of. In order."""
    if isinstance(value, str):
        return list(filter(is_stored, MARK.findall(value))) if "<image:" in value else []
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [digest for item in items for digest in digests_in(item)]
    return []


def without_marks(text: str, replacement: str = "") -> str:
    return MARK.sub(lambda mark: replacement if is_stored(mark[1]) else mark[0], text)


def with_pil_images(value: Any) -> Any:
    """A row as other libraries' code expects it. No image is decoded until its pixels are used."""
    if is_mark(value):
        (digest,) = digests_in(value)
        return _pixels().LazyImage(image_size(digest), partial(load_image, digest))
    if isinstance(value, dict):
        return {key: with_pil_images(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_pil_images, value))
    return without_marks(value, SLOT) if isinstance(value, str) and digests_in(value) else value


# The forms that an image is given in


def source_of(image: Any) -> Any:
    """What is inside a `datasets` cell or a message's part. None if that is empty."""
    while isinstance(image, Mapping):
        image = next((image[key] for key in SOURCE_KEYS if image.get(key) is not None), None)
    return image


def is_pil_image(value: Any) -> bool:
    module = sys.modules.get("PIL.Image")  # if it is not imported, nothing is one
    return module is not None and isinstance(value, module.Image)


def is_encoded(text: str) -> bool:
    return bool(DATA_URL.match(text) or BASE64.match(text))


def path_of(source: str | os.PathLike, folder: str | os.PathLike) -> Path:
    name = os.fspath(source).strip()
    if ADDRESS.match(name):
        raise ImageError(
            f"the image {masked(name)!r:.100} is at an address, and nothing is fetched: download "
            "it, and give its path"
        )
    path = Path(name.removeprefix("file://").replace("\\", "/"))  # it may be from Windows
    return Path(folder, path.expanduser() if path.parts[:1] == ("~",) else path).absolute()


def is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises if the name is too long)


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text.rpartition(",")[2] + "==")  # as padding is often left out
    except ValueError as error:
        raise ImageError(f"the image {text!r:.40} is not valid base64") from error


def _read_file(path: Path) -> bytes:
    if not is_file(path):
        raise ImageError(f"the image {path!s:.300} is missing")
    if path.stat().st_size > MOST_FILE_BYTES:
        raise ImageError(f"the image {path} is larger than {MOST_FILE_BYTES >> 20} MB")
    with _naming(f"the image {path}"):
        return path.read_bytes()


# Entries


def _add_pixels(image: "Image") -> str:
    pixels = _pixels()
    with _naming(f"the image {getattr(image, 'filename', '')}".strip()):
        image = pixels.upright_rgb(image)
    digest = _digest_of_pixels(image)
    if _is_needed(digest, Entry(*image.size)):
        file = io.BytesIO()
        image.save(file, "PNG", compress_level=1)
        _write(digest, Entry(*image.size), file.getvalue())
    return digest


def _add_file(content: bytes, path: str = "") -> str:
    file_hash = _hash(content)
    digest = _digests.get(file_hash)
    if digest:
        size = image_size(digest)
    else:
        digest, size = _examine(content, file_hash, f"the image {path}".strip())
    entry = Entry(*size, path, file_hash if path else "")
    if _is_needed(digest, entry):
        _write(digest, entry, b"" if path else content)
    _digests[file_hash] = digest
    return digest


def _examine(content: bytes, file_hash: str, name: str) -> tuple[str, tuple[int, int]]:
    """The digest and size of a file's image. All of it is decoded, so that damage is found now.

    The digest is of the pixels, however they were saved. A JPEG's is of its bytes, as its pixels
    may depend on the decoder's version.
    """
    pixels = _pixels()
    with _naming(name):
        image = pixels.opened(content)
        if image.format in ("JPEG", "MPO"):
            return file_hash[:DIGEST_LENGTH], pixels.checked_jpeg_size(image)
        image = pixels.upright_rgb(image)
    return _digest_of_pixels(image), image.size


def _digest_of_pixels(image: "Image") -> str:
    return _hash(repr(image.size).encode() + image.tobytes())[:DIGEST_LENGTH]


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _is_needed(digest: str, entry: Entry) -> bool:
    """Bytes in the store are safe. Of two paths, the newer is more likely to be still there."""
    _read_index()
    stored = _entries.get(digest)
    return stored is None or (bool(stored.path) and stored != entry)


def _write(digest: str, entry: Entry, content: bytes) -> None:
    if content:
        entry = entry._replace(start=scratch.append("images", content), length=len(content))
    scratch.append("index", json.dumps([digest, *entry]).encode() + b"\n")


def _read_index() -> None:
    """Take in what any process has added. A later line replaces an earlier one."""
    global _index_read
    start = _index_read
    added = scratch.read("index", start)
    added = added[: added.rfind(b"\n") + 1]  # the last line may still be on its way
    for line in added.splitlines():
        digest, *entry = json.loads(line)
        _entries[digest] = Entry(*entry)
    _index_read = start + len(added)


def _entry(digest: str) -> Entry:
    if not is_stored(digest):
        raise ImageError(f"the image {mark_of(digest)} has not been read in this run")
    return _entries[digest]


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Pillow's decoders raise many types
        cause = str(error) if type(error) in (ValueError, OSError) else summarize(error)
        raise ImageError(f"{name} cannot be read: {cause}") from error


@cache
def _pixels() -> ModuleType:
    require("PIL", "reading an image")
    from trierl.core import pixels

    return pixels
