"""Reading rows from data files."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import date, time
from decimal import Decimal
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import chardet

from trierl.core.errors import UserError, summarize, warn
from trierl.core.extras import require
from trierl.core.image_store import ImageError
from trierl.data import limits
from trierl.data.columns import READER_VERSION
from trierl.data.columns import Columns as Columns
from trierl.data.columns import Row as Row
from trierl.data.image_folder import ImageFolder
from trierl.data.images import ImageObjects
from trierl.data.refusals import Items, Place, check_each, numbered
from trierl.data.tables import read_table
from trierl.data.values import trimmed
from trierl.data.workbooks import read_workbook

SPLITS = ("train", "dev", "test")
# Unicode, and the code pages in which Windows saves text.
LATIN_PAGES = ("cp1252", "cp1250", "cp1254")  # not Baltic, which would make every ë a doubt
NOT_ASCII_WORD = re.compile(r"[A-Za-z]{0,30}[^\x00-\x7f][^\s,;\"]{0,30}")
ENCODINGS = [
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *(f"cp{page}" for page in (1252, 1250, 1251, 1253, 1254, 1255, 1256, 1257, 874, 932, 949)),
    *("ascii", "gb18030", "big5hkscs"),
]
SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".xlsm")
BATCH_ROWS = 64  # read at a time from Arrow, so that few images are in memory at once
SPLIT_ALIASES = {"val": "dev", "valid": "dev", "validation": "dev"}


def read_rows(
    path: Path, fields: Sequence[str] | Columns, verbatim: Sequence[str] = ()
) -> list[Row] | dict[str, list[Row]]:
    """The file's rows, or for a JSON object of lists its splits."""
    columns = fields if isinstance(fields, Columns) else Columns(fields, verbatim)
    content = _read_content(path, replace(columns, folder=ImageFolder(path.parent)))
    if not content:
        raise UserError(f"{path}: the file has no rows")
    return content


def format_suffix(path: Path) -> str:
    """In lower case, and under any compression: .jsonl for a.JSONL.gz."""
    is_compressed = path.suffix.lower() in limits.COMPRESSIONS
    return (Path(path.stem) if is_compressed else path).suffix.lower()


def _read_content(path: Path, columns: Columns) -> list[Row] | dict[str, list[Row]]:
    suffix = format_suffix(path)
    if suffix == ".parquet":
        items = columns.from_arrow(_read_parquet(path, columns))
        return check_each(path, numbered(items, "row"), columns.row)
    is_workbook = suffix in (".xlsx", ".xlsm")
    version = columns.reader_version
    text = read_workbook(path) if is_workbook else read_text(path, reader_version=version)
    kind = _file_kind(suffix, text)
    if kind == "json":
        return _read_json(path, text, columns)
    if kind == "jsonl":
        return check_each(path, _lines(text), partial(_json_row, columns))
    if kind == "table" or _has_tabbed_header(text, columns):
        delimiters = "\t" if suffix == ".tsv" else ",;\t|"
        rows = read_table(path, text, columns, delimiters, is_workbook)
    else:
        rows = check_each(path, _lines(text), columns.row)
    # In typed text, a space at the end of a cell is seldom meant. Fixed fields are trimmed anyway.
    return [trimmed(row, but=columns.verbatim) for row in rows] if columns.is_header else rows


def _json_row(columns: Columns, where: str, line: str) -> Row:
    return columns.row(where, _parse_json(where, line))


def _read_json(path: Path, text: str, columns: Columns) -> list[Row] | dict[str, list[Row]]:
    content = _parse_json(str(path), text)
    if isinstance(content, dict) and (table := _pandas_rows(content)):
        content = table
    if isinstance(content, dict):
        lists = [value for value in content.values() if isinstance(value, list)]
        has_splits = any(split_name(key) in SPLITS for key in content)
        is_row = content.keys() >= {*columns.fields} and columns.are_among(
            [*content, *columns.verbatim]
        )
        if not has_splits and is_row:  # JSONL of one line
            content = [content]
        elif not has_splits and len(lists) == 1:
            content = lists[0]
        else:
            return given_splits(path, content, columns)
    return check_each(path, _list_items(path, content, "row"), columns.row)


def read_text(
    path: Path,
    formats: str = "text, CSV, JSON or JSONL",
    limit: int = limits.FILE_BYTES,
    reader_version: int = READER_VERSION,
) -> str:
    content = limits.read_bounded(path, limit)
    encoding = _encoding(content) if reader_version >= 3 else _encoding_before_version_3(content)
    if encoding is None:
        raise UserError(
            f"{path}: not a text file, or it has many control characters, such as a terminal's "
            f"colour codes; save it as UTF-8 {formats}, with those removed or escaped"
        )
    not_text = UserError(f"{path}: not a text file; save it as UTF-8 {formats}")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        raise not_text from error
    if "\0" in text:
        raise not_text
    if not text.isascii() and not encoding.lower().startswith("utf"):
        foreign_words = NOT_ASCII_WORD.findall(text)
        if reader_version >= 3:
            _refuse_a_blind_guess(path, content, text, encoding, foreign_words)
        word = foreign_words[0]
        warn(f"{path} is not UTF-8, so it was read as {encoding} (which gives {word!r:.60})")
    if not text.strip():
        raise UserError(f"{path}: the file is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _refuse_a_blind_guess(
    path: Path, content: bytes, text: str, encoding: str, foreign_words: list[str]
) -> None:
    """A few accented words in English text do not say which code page they are in."""
    if len(foreign_words) >= max(3, len(text.split()) / 20):
        return
    rivals = (content.decode(page, errors="replace") for page in LATIN_PAGES)
    if len(text) == len(content) and any(rival != text for rival in rivals):
        raise UserError(
            f"{path} is not UTF-8, and has too few words outside ASCII to tell its code page (as "
            f"{encoding}, one is {foreign_words[0]!r:.60}): save it as UTF-8"
        )


def _encoding(content: bytes, among: Sequence[str] = ENCODINGS) -> str | None:
    return chardet.detect(content, max_bytes=len(content) + 1, include_encodings=among)["encoding"]


def _encoding_before_version_3(content: bytes) -> str:
    """Stored runs keep their text, even where it was misread."""
    if content.isascii() and b"\0" not in content:
        return "ascii"
    known = [name for name in ENCODINGS if name not in ("cp1250", "cp1254", "cp1257")]
    return _encoding(content, known) or "utf-8"


def _read_parquet(path: Path, columns: Columns) -> list[Row]:
    require("pyarrow", str(path))
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            limits.check_file_size(path, _bytes_kept(file.metadata, columns), limits.FILE_BYTES)
            rows = (row for batch in file.iter_batches(BATCH_ROWS) for row in batch.to_pylist())
            return plain_data(rows, str(path), columns)
    except (ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(f"{path}: cannot read the data file ({summarize(error)})") from error


def _bytes_kept(about: Any, columns: Columns) -> int:
    """The unpacked size of a Parquet file, without the images' bytes, which go to disk."""
    groups = [about.row_group(index) for index in range(about.num_row_groups)]
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    return sum(
        chunk.total_uncompressed_size
        for chunk in chunks
        if not (columns.store_images and chunk.path_in_schema.endswith(".bytes"))
    )


def plain_rows(rows: list[Row]) -> list[Row]:
    """Through JSON, as rows are hashed and logged: arrays become lists, and other objects text."""
    return json.loads(json.dumps(rows, default=_plain))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def plain_data(items: Iterable[Any], source: str, columns: Columns, unit: str = "row") -> list[Any]:
    """`plain_rows` for a user's data. Images become marks, and objects that become text are named.

    It takes one row at a time, and keeps no image.
    """
    examples: dict[str, str] = {}
    images = ImageObjects()

    def plain(value: Any) -> Any:
        mark = images.mark_for(value) if columns.store_images else None
        if mark:
            return mark
        if not (hasattr(value, "tolist") or isinstance(value, date | time | Decimal | PurePath)):
            examples.setdefault(type(value).__name__, str(value))
        return _plain(value)

    encoder = json.JSONEncoder(default=plain)

    def encode(where: str, item: Any) -> str:
        try:
            return encoder.encode(item)
        except ImageError as error:
            raise UserError(f"{where}: {error}") from error

    texts = check_each(source, numbered(items, unit), encode)
    for kind, text in examples.items():
        warn(f"{source}: values of the type {kind} are read as text, such as {text!r:.80}")
    return json.loads(f"[{','.join(texts)}]")


def undecoded_rows(dataset: Any) -> Iterator[Row]:
    """Those of a `datasets` data set, with each image as the bytes or path that it stores."""
    step = BATCH_ROWS if "Image(" in repr(dataset.features) else max(1, len(dataset))
    for start in range(0, len(dataset), step):
        yield from dataset.select(range(start, min(start + step, len(dataset)))).to_list()


def _lines(text: str) -> Items:
    # Not splitlines(), which also breaks at separators that JSON strings may hold.
    return ((place, line) for place, line in numbered(text.split("\n"), "line") if line.strip())


def _file_kind(suffix: str, text: str) -> str:
    """JSON and JSONL are often saved under each other's suffix, or as .txt."""
    start = "".join(text.lstrip()[:200].split())
    if suffix in (".csv", ".tsv", ".xlsx", ".xlsm"):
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


def _pandas_rows(content: Row) -> list[Row]:
    """The rows of `DataFrame.to_json()`, which has an object for each column, by row number."""
    cells = list(content.values())
    if not all(isinstance(x, dict) and x.keys() == cells[0].keys() for x in cells):
        return []
    if all(key.isdecimal() for key in content):  # orient="index"
        return cells
    numbers = cells[0] if all(key.lstrip("-").isdecimal() for key in cells[0]) else ()
    return [{name: column[number] for name, column in content.items()} for number in numbers]


def _list_items(path: Path | str, content: Any, label: str) -> Items:
    if not isinstance(content, list):
        raise UserError(f"{path}: expected a list of {label}s, found {type(content).__name__}")
    return numbered(content, label)


def split_name(key: str) -> str:
    return SPLIT_ALIASES.get(key.lower(), key.lower())


def given_splits(path: Path | str, content: Row, columns: Columns) -> dict[str, list[Row]]:
    items: list[tuple[Place, Any]] = []
    names: list[str] = []  # each item's split
    for key, value in content.items():
        name = split_name(key)
        if name in SPLITS:
            items += _list_items(path, value, f"{key} row")
            names += [name] * len(value)
        elif isinstance(value, list):
            warn(f"{path}: the list {key!r} is not train, dev or test, and is not used")
    if not items:
        raise UserError(f"{path}: expected a list of rows, or rows under train, dev and test")
    splits: dict[str, list[Row]] = {name: [] for name in SPLITS}
    for name, row in zip(names, check_each(path, items, columns.row), strict=True):
        splits[name].append(row)
    return splits
