"""What a task asks of each row of its data."""

import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trierl.core.errors import MissingColumn, UserError, summarize
from trierl.data import limits
from trierl.data.image_folder import ImageFolder

Row = dict[str, Any]
# It goes up when a correction would change or refuse the rows or tokens of a stored run.
# 2: whitespace is kept, roles are checked, and an object is no prompt or answer.
# 3: passages and images are shown, ambiguous rows are refused, and SFT trains all a chat's turns.
READER_VERSION = 3


@dataclass(frozen=True)
class Columns:
    """What a row must hold, wherever it is read from."""

    fields: Sequence[str]  # trimmed and not empty
    verbatim: Sequence[str] = ()  # text, untouched
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)  # other names of a field
    parse: Callable[[Row], Row] | None = None  # its ValueError says what is wrong with the row
    is_header: Callable[[list[str]], bool] | None = None  # for rows whose fields are not fixed
    named: Sequence[str] = ()  # of such rows, the prompt's columns that flags have named
    # For rows from Arrow (Parquet, data frames and data sets), before `parse`.
    unfill: Callable[[Row], Row] | None = None
    numeric_answers: Callable[[Row], list[str]] | None = None  # those that are read as numbers
    reader_version: int = READER_VERSION
    # Puts marks in the place of a row's images, given `folder`. If None, they are read as text.
    store_images: Callable[[Row, ImageFolder], Row] | None = None
    folder: ImageFolder = field(default_factory=ImageFolder)

    def find(self, keys: Iterable[str]) -> dict[str, str]:
        """The key that stands for each column that is there, in any case or under an alias."""
        keys = list(keys)
        folded = {key.strip().lower(): key for key in keys}
        found = {}
        for name in (*self.fields, *self.verbatim):
            spellings = [spelling.lower() for spelling in (name, *self.aliases.get(name, ()))]
            if matches := [folded[spelling] for spelling in spellings if spelling in folded]:
                found[name] = name if name in keys else matches[0]
        return found

    def are_among(self, keys: list[str]) -> bool:
        if self.is_header and not self.is_header(keys):
            return False
        return len(self.find(keys)) == len(self.fields) + len(self.verbatim)

    def _with_field_names(self, item: Row) -> Row:
        item = {**self._nested_fields(item), **item}
        names = {key: name for name, key in self.find(item).items()}
        return {names.get(key) or key: value for key, value in item.items()}

    def _nested_fields(self, item: Row) -> Row:
        """Fields that the item has only under an alias such as `metadata.numbers`."""
        nested = {}
        for name, aliases in self.aliases.items():
            for alias in (alias for alias in aliases if "." in alias):
                value: Any = item
                for key in alias.split("."):
                    value = value.get(key) if isinstance(value, dict) else None
                if value is not None and name not in self.find(item):
                    nested[name] = value
        return nested

    def from_arrow(self, items: list[Any]) -> list[Any]:
        return [self.unfill(x) if self.unfill and isinstance(x, dict) else x for x in items]

    def row(self, where: str, item: Any) -> Row:
        """`item` as a row. `where` names it in an error."""
        if self.store_images and isinstance(item, dict):  # first, as base64 makes a row long
            try:
                item = self.store_images(item, self.folder)
            except ValueError as error:
                raise UserError(f"{where}: {error}") from error
        limits.check_row(where, item)
        is_bare_value = isinstance(item, str) or (self.parse and isinstance(item, list))
        if is_bare_value and len(self.fields) == 1:
            item = {self.fields[0]: item}
        elif isinstance(item, str) and self.is_header:
            item = {"prompt": item}
        if not isinstance(item, dict):
            expected = ", ".join(self.fields) or "a prompt"
            raise UserError(f"{where}: expected a row with {expected}, found {item!r:.60}")
        row = self._with_field_names(item) if self.fields or self.verbatim else dict(item)
        for name in self.verbatim:
            if not isinstance(row.get(name), str):
                raise UserError(f"{where}: {name!r} is missing or is not text")
        for name in self.fields:
            value = row.get(name)
            if isinstance(value, str):
                row[name] = value = unicodedata.normalize("NFC", value.strip().strip("\ufeff"))
            if value is None or value == "" or value != value:  # NaN is an empty cell
                error_type = UserError if name in row else MissingColumn
                raise error_type(f"{where}: {name!r} is missing or empty")
        try:
            return self.parse(row) if self.parse else row
        except Exception as error:
            cause = error if isinstance(error, ValueError) else summarize(error)
            raise UserError(f"{where}: {cause}") from error
