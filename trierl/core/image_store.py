"""The images behind the marks. They are decoded only when they are needed."""

import hashlib
from typing import TYPE_CHECKING, Any

from trierl.core.images import DIGEST_LENGTH, mark_of

if TYPE_CHECKING:
    from PIL.Image import Image

_images: dict[str, "Image"] = {}


def add_image(image: Any) -> str:
    """Store the image, and return its mark."""
    image = image.convert("RGB")
    digest = hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:DIGEST_LENGTH]
    _images[digest] = image
    return mark_of(digest)


def is_stored(digest: str) -> bool:
    """A mark whose image is not is plain text."""
    return digest in _images


def load_image(digest: str) -> "Image":
    """Upright, and in 8-bit RGB."""
    return _images[digest]


def image_size(digest: str) -> tuple[int, int]:
    """The width and height of `load_image`, without decoding it."""
    return _images[digest].size
