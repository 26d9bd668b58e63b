"""From an image as it was saved to upright 8-bit RGB. Importing this needs Pillow."""

import io
from collections.abc import Callable
from typing import Any

from PIL import ExifTags, Image, ImageOps

MOST_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
DRAWN_FORMATS = ("EPS", "WMF")  # these are programs, which other software would have to run
SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations that swap width and height


def opened(content: bytes) -> Image.Image:
    """With only its header read."""
    Image.init()
    formats = [name for name in FORMATS if name in Image.OPEN]
    try:
        return Image.open(io.BytesIO(content), formats=formats)
    except Image.UnidentifiedImageError:
        raise ValueError(f"it is broken, or is none of {', '.join(formats)}") from None


def upright_rgb(image: Image.Image) -> Image.Image:
    """A new image with no metadata. Anything transparent is put on white."""
    _check(image)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _in_eight_bits(image)
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode == "La" else "RGBA").convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    image.info = {}
    return image


def checked_jpeg_size(image: Image.Image) -> tuple[int, int]:
    """The size of `upright_rgb`. The file is decoded at an eighth of it, which finds any damage."""
    _check(image)
    width, height = image.size
    is_sideways = image.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS
    image.draft(None, (1, 1))
    upright_rgb(image)
    return (height, width) if is_sideways else (width, height)


def _check(image: Image.Image) -> None:
    if image.format in DRAWN_FORMATS:
        raise ValueError(f"it is {image.format}: save it as PNG")
    if not 0 < image.width * image.height <= MOST_PIXELS:
        raise ValueError(
            f"it has {image.width:,} x {image.height:,} pixels, and an image may have from 1 to "
            f"{MOST_PIXELS:,}"
        )


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """`convert` would clip. Modes I and F have no fixed range, so theirs is the least that fits."""
    levels = image.convert("I").convert("F") if image.mode != "F" else image
    extrema: Any = levels.getextrema()
    lowest, highest = extrema
    ranges = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    if not 0 <= lowest <= highest <= ranges[-1]:
        raise ValueError(f"its values go from {lowest:g} to {highest:g}: save it in 8 or 16 bits")
    white = next(top for top in ranges if highest <= top)
    grey = levels.point(lambda level: level * (255 / white) + 0.5).convert("L")
    grey.info = {}
    return grey


class LazyImage(Image.Image):
    """An RGB image that is decoded when its pixels are first used, as one from `Image.open` is."""

    def __init__(self, size: tuple[int, int], decode: Callable[[], Image.Image]) -> None:
        super().__init__()
        self._mode = "RGB"
        self._size = size
        self._decode = decode

    def load(self) -> Any:
        if self._im is None:
            self.im = self._decode().im
        return super().load()

    def __reduce__(self) -> tuple[Any, ...]:
        return Image.frombytes, (self.mode, self.size, self.tobytes())
