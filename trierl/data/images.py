"""Finding the images in a row, and putting marks in their place. Rows never hold pixels."""

import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from trierl.chat.image_parts import CONTENT_KEYS, image_in, is_image_part
from trierl.core.errors import UserError
from trierl.core.image_store import (
    ADDRESS,
    SIGNATURE,
    SLOT,
    ImageError,
    add_image,
    is_encoded,
    is_file,
    is_mark,
    is_pil_image,
    source_of,
)
from trierl.data.choices import parsed_cell
from trierl.data.columns import Row
from trierl.data.image_folder import ImageFolder
from trierl.data.media import is_path, name_pattern
from trierl.data.messages import is_conversation
from trierl.data.refusals import check_each, numbered
from trierl.data.values import UNTRIMMED, fold, is_filled

NAME = name_pattern("image|img|picture|photo")
FILE = re.compile(r"(?i)\.(png|jpe?g|jfif|gif|webp|bmp|tiff?|p[bgp]m|heic|avif|eps|svg)\s*\Z")
PATHS = "Paths start from the data file's folder, the one above it, or the working folder."
NO_COLUMN = "none"
CONTENT, PATH, AT_ADDRESS = range(3)  # how an image is given, from best to worst


class ImageObjects:
    """Stores the PIL images and image bytes in rows. An object that rows share is read once."""

    def __init__(self) -> None:
        self._marks: dict[int, tuple[weakref.ref, str]] = {}

    def mark_for(self, value: Any) -> str | None:
        """None if it is not an image."""
        if isinstance(value, bytes | bytearray):
            return add_image(value) if SIGNATURE.match(value) else None
        if not is_pil_image(value):
            return None
        known = self._marks.get(id(value))
        if not known or known[0]() is not value:  # an id is used again once its object is gone
            known = self._marks[id(value)] = weakref.ref(value), add_image(value)
        return known[1]

    def replaced(self, value: Any) -> Any:
        """The value itself if it holds no image, or else a copy with marks."""
        if isinstance(value, str | int | float):
            return value
        if isinstance(value, dict):
            items = {key: self.replaced(item) for key, item in value.items()}
            return value if all(items[key] is value[key] for key in value) else items
        if isinstance(value, list | tuple):
            members = list(map(self.replaced, value))
            return value if all(x is y for x, y in zip(members, value, strict=True)) else members
        return self.mark_for(value) or value


class ImageColumns(NamedTuple):
    """Which columns of a row hold its images."""

    chosen: tuple[str, ...] = ()  # by --image_column. If empty, they are recognised by name
    in_template: frozenset[str] = frozenset()  # folded
    answer: str = ""  # the answer's column, folded
    # The user's own code reads the row, so a name that leads to no file may be meant as text.
    needs_file: bool = False
    keeps_paths: bool = False  # an agent or an environment may open them itself

    def marks_in(self, row: Row) -> list[str]:
        """The row's images, once `stored` has read it."""
        if not self.chosen and not _named_like_images(tuple(row)):  # text rows come here often
            return []
        columns = [name for name in self._candidates(row) if _are_marks(row[name])]
        named = [name for name in columns if fold(name) in self.in_template]
        if not self.chosen and "images" in columns and "image" in columns:  # as in TRL
            columns.remove("image")
        marks: list[str] = []
        for name in named or columns:
            own = _listed(row[name])
            is_copy = not self.chosen and not name[-1].isdigit() and set(own) <= set(marks)
            marks += [] if is_copy else own
        return marks

    def stored(self, row: Row, folder: ImageFolder) -> Row:
        """The row with a mark for each image."""
        changes: Row = {}
        for name, value in row.items():
            is_cell = isinstance(value, str) and value.startswith("[{") and "image" in value
            if is_cell or isinstance(value, list):
                messages = parsed_cell(value)
                if is_conversation(messages) and any(map(_has_image_part, messages)):
                    changes[name] = [_with_stored_parts(x, folder) for x in messages]
            elif isinstance(value, dict) and is_mark(value.get("bytes")):
                changes[name] = value["bytes"]
        for name in self._best_columns(row, folder):
            try:
                changes[name] = _stored_cell(row[name], folder)
            except ImageError as error:
                advice = "" if self.needs_file else self._advice(row[name])
                raise ImageError(f"in the column {name}, {error}{advice}") from error
            if self._keeps_path(name) and self._form(row[name], folder) == PATH:
                as_given = changes.get(UNTRIMMED) or row.get(UNTRIMMED) or {}
                changes[UNTRIMMED] = {**as_given, name: _whole_paths(row[name], folder)}
        return {**row, **changes} if changes else row

    def refuse_missing(
        self, source: str, rows: Sequence[Row], prompt: Callable[[Row], str]
    ) -> None:
        """What may be plain text by itself is a missing image, if other rows have images.

        That is a name that leads to no file, or <image> in the `prompt` of a row with no image.
        """
        objects = [row for row in rows if isinstance(row, dict)]
        columns = {x for row in objects for x in self._candidates(row) if _are_marks(row[x])}

        def check(where: str, row: Any) -> None:
            if not isinstance(row, dict) or self.marks_in(row):
                return
            for name in sorted(columns & row.keys()):
                if is_filled(row, name) and any(map(source_of, _listed(row[name]))):
                    raise UserError(
                        f"{where}: the column {name} has images in other rows, and "
                        f"{row[name]!r:.100} is no image file"
                    )
            if SLOT in prompt(row):
                raise UserError(f"{where}: the prompt has an {SLOT} mark, and the row has no image")

        if columns:
            check_each(source, numbered(rows, "row"), check)

    def are_in(self, row: Row) -> bool:
        """For a row that was read as text."""
        return bool(self._best_columns(row, ImageFolder()))

    def _keeps_path(self, column: str) -> bool:
        """For `as_in_file`. TRL gives rewards a column such as image_path as the text it is."""
        return self.keeps_paths or not (self.needs_file or column in ("image", "images"))

    def _candidates(self, row: Row) -> Sequence[str]:
        if self.chosen:
            return [name for wanted in self.chosen for name in row if fold(name) == fold(wanted)]
        return [name for name in _named_like_images(tuple(row)) if fold(name) != self.answer]

    def _best_columns(self, row: Row, folder: ImageFolder) -> list[str]:
        """Beside an image itself, a path or an address only says where it came from."""
        forms = {name: self._form(row[name], folder) for name in self._candidates(row)}
        given = {name: form for name, form in forms.items() if form is not None}
        best = min(given.values(), default=CONTENT)
        return [name for name in given if self.chosen or given[name] == best or name[-1].isdigit()]

    def _form(self, cell: Any, folder: ImageFolder) -> int | None:
        """None if the cell is empty, or is text, such as the name of a container's image."""
        items = _listed(parsed_cell(cell))
        source = source_of(items[0]) if items else None
        if not isinstance(source, str):
            return CONTENT if self.chosen and source is not None else None
        if is_mark(source) or is_encoded(source) or _is_printed_bytes(source):
            return CONTENT
        if ADDRESS.match(source):
            is_web = source.lower().startswith("http") or FILE.search(source) or self.chosen
            return AT_ADDRESS if is_web and not self.needs_file else None
        if self.needs_file or not source.strip():
            is_there = FILE.search(source) and is_file(folder.path(source))
            return PATH if is_there else None
        if self.chosen or isinstance(items[0], dict):
            return PATH
        if not FILE.search(source):
            return None
        return PATH if is_path(source.strip()) or is_file(folder.path(source)) else None

    def _advice(self, cell: Any) -> str:
        is_text = isinstance(_listed(cell)[0], str)
        return f". {PATHS} For the text alone, pass --image_column none" if is_text else ""


@lru_cache(maxsize=1024)
def _named_like_images(columns: tuple[str, ...]) -> list[str]:
    """With image_2 before image_10, in whatever order the row has them."""
    names = [name for name in columns if isinstance(name, str) and NAME.fullmatch(fold(name))]
    return sorted(names, key=lambda name: (len(name), name))


def _listed(cell: Any) -> list[Any]:
    """Without the blanks that fill up a list of fixed length."""
    items = cell if isinstance(cell, list) else [cell]
    return [item for item in items if item is not None and item != ""]


def _are_marks(cell: Any) -> bool:
    items = _listed(cell)
    return bool(items) and all(map(is_mark, items))


def _stored_cell(cell: Any, folder: ImageFolder) -> str | list[str]:
    cell = parsed_cell(cell)
    if isinstance(cell, list):
        return [_add(item, folder) for item in _listed(cell)]
    return _add(cell, folder)


def _add(image: Any, folder: ImageFolder) -> str:
    source = source_of(image)
    if _is_printed_bytes(source):
        raise ImageError(f"the bytes {source:.30}... are no image that can be read")
    return add_image(image, folder.of(image))


def _is_printed_bytes(source: Any) -> bool:
    """Bytes that start as no image does have become text, when the row was made plain."""
    return isinstance(source, str) and source.startswith(("b'", 'b"'))


def _whole_paths(cell: Any, folder: ImageFolder) -> str | list[str]:
    cell = parsed_cell(cell)
    paths = [str(folder.path(item)) for item in _listed(cell)]
    return paths if isinstance(cell, list) else paths[0]


def _has_image_part(message: Any) -> bool:
    contents = (message.get(key) for key in CONTENT_KEYS) if isinstance(message, Mapping) else ()
    return any(isinstance(x, list) and any(map(is_image_part, x)) for x in contents)


def _with_stored_parts(message: Any, folder: ImageFolder) -> Any:
    def stored(part: Any) -> Any:
        image = image_in(part) if is_image_part(part) else None
        return (
            part
            if image is None
            else {"type": "image", "image": add_image(image, folder.of(image))}
        )

    if not _has_image_part(message):
        return message
    return {
        key: list(map(stored, value)) if key in CONTENT_KEYS and isinstance(value, list) else value
        for key, value in message.items()
    }
