"""Reading rows from data files."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from trierl.core.errors import UserError, summarize, warn
from trierl.core.extras import require
from trierl.data import limits
from trierl.data.columns import Columns as Columns
from trierl.data.columns import Row as Row
from trierl.data.tables import table_items

SPLITS = ("train", "dev", "test")
NON_LATIN_CODE_PAGES = [f"cp{n}" for n in (1251, 1253, 1255, 1256, 874, 932, 936, 949, 950)]
SPLIT_ALIASES = {"val": "dev", "valid": "dev", "validation": "dev"}


def read_rows(
    path: Path, fields: Sequence[str] | Columns, verbatim: Sequence[str] = ()
) -> list[Row] | dict[str, list[Row]]:
    """The file's rows, or for a JSON object of lists its splits."""
    columns = fields if isinstance(fields, Columns) else Columns(fields, verbatim)
    is_parquet = path.suffix.lower() == ".parquet"
    text = "" if is_parquet else read_text(path)
    kind = "parquet" if is_parquet else _file_kind(path, text)
    if kind == "parquet":
        items = _list_items(path, _read_parquet(path), "row")
    elif kind == "table" or (kind == "lines" and _has_tabbed_header(text, columns)):
        items = table_items(path, text, columns)
    elif kind == "jsonl":
        items = ((at, _parse_json(f"{path}, {at}", line)) for at, line in _lines(text))
    elif kind == "json":
        content = _parse_json(str(path), text)
        if isinstance(content, dict):
            lists = [value for value in content.values() if isinstance(value, list)]
            has_splits = any(_split_name(key) in SPLITS for key in content)
            is_row = content.keys() >= {*columns.fields} and columns.are_among(
                [*content, *columns.verbatim]
            )
            if not has_splits and is_row:  # JSONL of one line
                content = [content]
            elif not has_splits and len(lists) == 1:
                content = lists[0]
            else:
                return given_splits(path, content, columns)
        items = _list_items(path, content, "row")
    else:
        items = _lines(text)
    rows = [columns.row(f"{path}, {at}", item) for at, item in items]
    if not rows:
        raise UserError(f"{path}: the file has no rows")
    return rows


def read_text(
    path: Path, formats: str = "text, CSV, JSON or JSONL", limit: int = limits.FILE_BYTES
) -> str:
    content = limits.read_bounded(path, limit)
    try:
        text = content.decode(json.detect_encoding(content))  # UTF-8, -16 or -32, BOM or not
    except UnicodeDecodeError:
        page = _code_page(content)
        text = content.decode(page, errors="replace").replace("\ufffd", "\0")
        if "\0" not in text:
            warn(f"{path} is not UTF-8, so it was read as Windows-{page.removeprefix('cp')}")
    if "\0" in text:
        raise UserError(f"{path}: not a text file; save it as UTF-8 {formats}")
    if not text.strip():
        raise UserError(f"{path}: the file is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _code_page(content: bytes) -> str:
    """Western, unless the bytes past ASCII come in whole words, as those of other scripts do."""
    runs = re.findall(rb"[\x80-\xff]+", content)
    if sum(len(run) for run in runs if len(run) > 2) < sum(map(len, runs)) / 2:
        return "cp1252"
    guess = from_bytes(content, cp_isolation=NON_LATIN_CODE_PAGES).best()
    return guess.encoding if guess else "cp1252"


def _read_parquet(path: Path) -> list[Row]:
    require("pyarrow", str(path))
    from pyarrow import ArrowException, parquet

    try:
        about = parquet.read_metadata(path)
        unpacked = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
        limits.check_file_size(path, unpacked, limits.FILE_BYTES)
        return plain_rows(parquet.read_table(path).to_pylist())
    except (ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(f"{path}: cannot read the data file ({summarize(error)})") from error


def plain_rows(rows: list[Row]) -> list[Row]:
    """Through JSON, as rows are hashed and logged: arrays become lists, and dates text."""
    return json.loads(json.dumps(rows, default=lambda x: getattr(x, "tolist", x.__str__)()))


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


def _has_tabbed_header(text: str, columns: Columns) -> bool:
    """Excel saves tab-separated tables as .txt."""
    cells = text.lstrip().partition("\n")[0].split("\t")
    return len(cells) > 1 and columns.is_header is not None and columns.are_among(cells)


def _parse_json(where: str, text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise UserError(f"{where}: {limits.TOO_DEEP}") from None
    except ValueError as error:
        raise UserError(f"{where}: not valid JSON ({error})") from error


def _list_items(path: Path | str, content: Any, label: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(content, list):
        raise UserError(f"{path}: expected a list of {label}s, found {type(content).__name__}")
    return ((f"{label} {number}", item) for number, item in enumerate(content, 1))


def _split_name(key: str) -> str:
    return SPLIT_ALIASES.get(key.lower(), key.lower())


def given_splits(path: Path | str, content: Row, columns: Columns) -> dict[str, list[Row]]:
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
