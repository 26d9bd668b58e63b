"""The values in a row: finding one by its column, and writing it as text."""

import json
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from typing import Any

from trierl.data.columns import Row

MISSING = object()
UNTRIMMED = "_untrimmed"  # in a row: its texts and paths as they were given, where they differ


def fold(name: str) -> str:
    return name.strip().lower()


def lookup(row: Mapping[str, Any], column: str) -> Any:
    """The value of a column in any case, where "a.b" may also mean the field b inside a."""
    if column in row:
        return row[column]
    wanted = fold(column)
    for key, value in row.items():
        if fold(key) == wanted:
            return value
        if isinstance(value, Mapping) and wanted.startswith(fold(key) + "."):
            return lookup(value, column.partition(".")[2])
    return MISSING


def has(row: Row, column: str) -> bool:
    value = row[column] if column in row else lookup(row, column)
    return value is not MISSING and value is not None and value == value  # NaN is an empty cell


def is_filled(row: Row, column: str) -> bool:
    """Does the column hold more than blank text, or an empty list or object?"""
    value = lookup(row, column)
    if isinstance(value, str):
        return value.strip() not in ("", "[]")
    return has(row, column) and value not in ([], {})


def as_text(value: Any) -> str:
    """Trimmed text. Anything else is written as JSON."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip())
    if isinstance(value, float) and 0 < abs(value) < 1e-4:  # 0.00002, and not 2e-05
        return format(Decimal(repr(value)), "f")
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e15
    return json.dumps(int(value) if is_whole else value, ensure_ascii=False)


def as_whole_text(value: Any) -> str:
    """`as_text`, with the whitespace at its ends."""
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else as_text(value)


def holds_object(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(map(holds_object, value)))


def inner_columns(column: str, value: Any) -> list[str]:
    """The dotted names of the fields inside an object, as the flags take them."""
    if not isinstance(value, dict):
        return []
    inner = ((f"{column}.{key}", x) for key, x in value.items())
    return [found for name, x in inner for found in inner_columns(name, x) or [name]]


def name_list(names: Iterable[str]) -> str:
    """Column names for a message."""
    text = ", ".join(name for name in names if name != UNTRIMMED)
    return text if len(text) <= 500 else f"{text[:500]}..."


def trimmed(row: Row, but: Collection[str] = ()) -> Row:
    """The row with its texts trimmed. `as_in_file` undoes it."""
    tidy = {k: as_text(x) for k, x in row.items() if isinstance(x, str) and k not in but}
    changed = {key: row[key] for key, text in tidy.items() if text != row[key]}
    return {**row, **tidy, UNTRIMMED: {**row.get(UNTRIMMED, {}), **changed}} if changed else row


def as_in_file(row: Row) -> Row:
    """The row with its texts untrimmed, as TRL would pass it."""
    return {**without_untrimmed(row), **row.get(UNTRIMMED, {})}


def without_untrimmed(row: Row) -> Row:
    is_marked = isinstance(row, dict) and UNTRIMMED in row
    return {key: value for key, value in row.items() if key != UNTRIMMED} if is_marked else row
