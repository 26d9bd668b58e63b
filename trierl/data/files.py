"""Reading rows from data files."""

import csv
import io
import json
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trierl.core.errors import UserError, summarize, warn

Row = dict[str, Any]
SPLITS = ("train", "dev", "test")
SPLIT_ALIASES = {"val": "dev", "valid": "dev", "validation": "dev"}


@dataclass(frozen=True)
class Columns:
    """What a row must hold, wherever it is read from."""

    fields: Sequence[str]  # trimmed and not empty
    verbatim: Sequence[str] = ()  # text, untouched
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)  # other names of a field
    parse: Callable[[Row], Row] | None = None  # its ValueError says what is wrong with the row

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

    def are_among(self, keys: Iterable[str]) -> bool:
        return len(self.find(keys)) == len(self.fields) + len(self.verbatim)

    def row(self, where: str, item: Any) -> Row:
        """`item` as a row. `where` names it in an error."""
        is_bare_value = isinstance(item, str) or (self.parse and isinstance(item, list))
        if is_bare_value and len(self.fields) == 1:
            item = {self.fields[0]: item}
        if not isinstance(item, dict):
            expected = ", ".join(self.fields)
            raise UserError(f"{where}: expected a row with {expected}, found {item!r:.60}")
        names = {key: name for name, key in self.find(item).items()}
        row: Row = {names.get(key, key): value for key, value in item.items()}
        for name in self.verbatim:
            if not isinstance(row.get(name), str):
                raise UserError(f"{where}: {name!r} is missing or is not text")
        for name in self.fields:
            value = row.get(name)
            if isinstance(value, str):
                row[name] = value = unicodedata.normalize("NFC", value.strip().strip("\ufeff"))
            if value is None or value == "":
                raise UserError(f"{where}: {name!r} is missing or empty")
        try:
            return self.parse(row) if self.parse else row
        except Exception as error:
            cause = error if isinstance(error, ValueError) else summarize(error)
            raise UserError(f"{where}: {cause}") from error


def read_rows(
    path: Path, fields: Sequence[str] | Columns, verbatim: Sequence[str] = ()
) -> list[Row] | dict[str, list[Row]]:
    """The file's rows, or for a JSON object of lists its splits."""
    columns = fields if isinstance(fields, Columns) else Columns(fields, verbatim)
    text = _read_text(path)
    kind = _file_kind(path, text)
    if kind == "table":
        items = _table_items(path, text, columns)
    elif kind == "jsonl":
        items = ((at, _parse_json(f"{path}, {at}", line)) for at, line in _lines(text))
    elif kind == "json":
        content = _parse_json(str(path), text)
        if isinstance(content, dict):
            lists = [value for value in content.values() if isinstance(value, list)]
            has_splits = any(_split_name(key) in SPLITS for key in content)
            if not has_splits and content.keys() >= {*columns.fields}:  # JSONL of one line
                content = [content]
            elif not has_splits and len(lists) == 1:
                content = lists[0]
            else:
                return _given_splits(path, content, columns)
        items = _list_items(path, content, "row")
    else:
        items = _lines(text)
    rows = [columns.row(f"{path}, {at}", item) for at, item in items]
    if not rows:
        raise UserError(f"{path}: the file has no rows")
    return rows


def _read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: cannot read the data file ({error.strerror})") from error
    try:
        text = content.decode(json.detect_encoding(content))  # UTF-8, -16 or -32, BOM or not
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace").replace("\ufffd", "\0")
        if "\0" not in text:
            warn(f"{path} is not UTF-8, so it was read as Windows-1252")
    if "\0" in text:
        raise UserError(f"{path}: not a text file; save it as UTF-8 text, CSV, JSON or JSONL")
    if not text.strip():
        raise UserError(f"{path}: the file is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _lines(text: str) -> Iterator[tuple[str, Any]]:
    # Not splitlines(), which also breaks at separators that JSON strings may hold.
    return ((f"line {n}", line) for n, line in enumerate(text.split("\n"), 1) if line.strip())


def _file_kind(path: Path, text: str) -> str:
    """JSON and JSONL are often saved under each other's suffix, or as .txt."""
    suffix, start = path.suffix.lower(), "".join(text.lstrip()[:200].split())
    if suffix in (".csv", ".tsv"):
        return "table"
    if suffix in (".jsonl", ".ndjson") and not start.startswith("["):
        return "jsonl"
    if suffix not in (".json", ".jsonl", ".ndjson") and not start.startswith(('{"', '["', '[{"')):
        return "lines"
    first, _, rest = text.strip().partition("\n")
    is_line_per_row = start[0] + first.rstrip()[-1] + rest.lstrip()[:1] in ("{}{", "[][")
    return "jsonl" if is_line_per_row else "json"


def _parse_json(where: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where}: not valid JSON ({error})") from error


def _list_items(path: Path, content: Any, label: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(content, list):
        raise UserError(f"{path}: expected a list of {label}s, found {type(content).__name__}")
    return ((f"{label} {number}", item) for number, item in enumerate(content, 1))


def _split_name(key: str) -> str:
    return SPLIT_ALIASES.get(key.lower(), key.lower())


def _given_splits(path: Path, content: Row, columns: Columns) -> dict[str, list[Row]]:
    splits: dict[str, list[Row]] = {name: [] for name in SPLITS}
    for key, value in content.items():
        if (name := _split_name(key)) in SPLITS:
            items = _list_items(path, value, f"{key} row")
            splits[name] += [columns.row(f"{path}, {at}", item) for at, item in items]
        elif isinstance(value, list):
            warn(f"{path}: the list {key!r} is not train, dev or test, and is not used")
    if not any(splits.values()):
        raise UserError(f"{path}: expected a list of rows, or rows under train, dev and test")
    return splits


def _table_items(path: Path, text: str, columns: Columns) -> Iterator[tuple[str, Any]]:
    """Rows below the first line that names every field, which also settles the delimiter."""
    for delimiter in "\t" if path.suffix.lower() == ".tsv" else ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            header = next(filter(columns.are_among, reader), None)
            if header is None:
                continue
            reader = csv.reader(io.StringIO(text), reader.dialect, strict=True)
            cells_by_line = [(reader.line_num, cells) for cells in reader]
        except csv.Error as error:
            raise UserError(f"{path}, line {reader.line_num}: not valid CSV ({error})") from error
        start = [cells for _, cells in cells_by_line].index(header) + 1
        for line, cells in cells_by_line[start:]:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(f"{path}, line {line}: more cells than the header's {len(header)}")
            if any(cell.strip() for cell in cells):
                yield f"line {line}", dict(zip(map(str.strip, header), cells, strict=False))
        return
    wanted = ", ".join([*columns.fields, *columns.verbatim])
    raise UserError(f"{path}: no header line names the columns {wanted}; add one")
