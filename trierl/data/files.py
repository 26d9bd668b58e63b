"""Reading rows from data files."""

import csv
import io
import json
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trierl.core.errors import UserError, warn

Row = dict[str, Any]
SPLITS = ("train", "dev", "test")
SPLIT_ALIASES = {"val": "dev", "valid": "dev", "validation": "dev"}


def read_rows(
    path: Path, fields: Sequence[str], verbatim: Sequence[str] = ()
) -> list[Row] | dict[str, list[Row]]:
    """The file's rows, or for a JSON object of lists its splits.

    Every row has all of `fields`, trimmed and not empty, and all of `verbatim`, as text untouched.
    """
    text = _read_text(path)
    kind = _file_kind(path, text)
    if kind == "table":
        items = _table_items(path, text, [*fields, *verbatim])
    elif kind == "jsonl":
        items = ((at, _parse_json(f"{path}, {at}", line)) for at, line in _lines(text))
    elif kind == "json":
        content = _parse_json(str(path), text)
        if isinstance(content, dict):
            lists = [value for value in content.values() if isinstance(value, list)]
            has_splits = any(_split_name(key) in SPLITS for key in content)
            if not has_splits and content.keys() >= {*fields}:  # JSONL of one line
                content = [content]
            elif not has_splits and len(lists) == 1:
                content = lists[0]
            else:
                return _given_splits(path, content, fields)
        items = _list_items(path, content, "row")
    else:
        items = _lines(text)
    rows = [_as_row(f"{path}, {at}", item, fields, verbatim) for at, item in items]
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
    if suffix in (".jsonl", ".ndjson"):
        return "json" if start.startswith("[") else "jsonl"
    if suffix != ".json" and not start.startswith(('{"', '["', '[{"')):
        return "lines"
    first, _, rest = text.strip().partition("\n")
    is_line_per_row = start[0] == "{" and first.rstrip()[-1] == "}" and rest.lstrip()[:1] == "{"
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


def _given_splits(path: Path, content: Row, fields: Sequence[str]) -> dict[str, list[Row]]:
    splits: dict[str, list[Row]] = {name: [] for name in SPLITS}
    for key, value in content.items():
        if (name := _split_name(key)) in SPLITS:
            items = _list_items(path, value, f"{key} row")
            splits[name] += [_as_row(f"{path}, {at}", item, fields) for at, item in items]
        elif isinstance(value, list):
            warn(f"{path}: the list {key!r} is not train, dev or test, and is not used")
    if not any(splits.values()):
        raise UserError(f"{path}: expected a list of rows, or rows under train, dev and test")
    return splits


def _table_items(path: Path, text: str, fields: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Rows below the first line that names every field, which also settles the delimiter."""
    wanted = {field.lower() for field in fields}
    for delimiter in "\t" if path.suffix.lower() == ".tsv" else ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            header = next((r for r in reader if wanted <= {c.strip().lower() for c in r}), None)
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
    raise UserError(f"{path}: no header line names the columns {', '.join(fields)}; add one")


def _as_row(where: str, item: Any, fields: Sequence[str], verbatim: Sequence[str] = ()) -> Row:
    if isinstance(item, str) and len(fields) == 1:
        item = {fields[0]: item}
    if not isinstance(item, dict):
        raise UserError(f"{where}: expected a row with {', '.join(fields)}, found {item!r:.60}")
    spelling = {field.lower(): field for field in (*fields, *verbatim) if field not in item}
    row: Row = {spelling.get(key.strip().lower()) or key: value for key, value in item.items()}
    for field in verbatim:
        if not isinstance(row.get(field), str):
            raise UserError(f"{where}: {field!r} is missing or is not text")
    for field in fields:
        value = row.get(field)
        if isinstance(value, str):
            row[field] = value = unicodedata.normalize("NFC", value.strip().strip("\ufeff"))
        if value is None or value == "":
            raise UserError(f"{where}: {field!r} is missing or empty")
    return row
