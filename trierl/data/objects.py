"""Rows from Python objects: a list, a DataFrame or a `datasets` data set, files, or splits."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trierl.core.errors import UserError, summarize, warn
from trierl.data.files import (
    SPLITS,
    SUFFIXES,
    Columns,
    Row,
    format_suffix,
    plain_data,
    read_rows,
    split_name,
    undecoded_rows,
)
from trierl.data.refusals import check_each, numbered


class GivenRows(NamedTuple):
    """A task's `generate`, where its rows are an object and not a function."""

    data: Any
    columns: Columns

    def __call__(self, split_seed: int) -> list[Row] | dict[str, list[Row]]:
        return read_object(self.data, self.columns)


def read_object(data: Any, columns: Columns) -> list[Row] | dict[str, list[Row]]:
    """The rows, or for a mapping its splits, as a JSON file of them would be read.

    A list of paths stands for the rows of those files, one after another.
    """
    if not isinstance(data, Mapping):
        if not (rows := _rows(data, columns, "row")):
            raise UserError("data: it has no rows")
        return rows
    splits: dict[str, list[Row]] = {name: [] for name in SPLITS}
    for key, value in data.items():
        if (name := split_name(str(key))) in SPLITS:
            splits[name] += _rows([value] if is_path(value) else value, columns, f"{key} row")
        elif _items(value, columns):
            warn(f"data: the list {key!r} is not train, dev or test, and is not used")
    if not any(splits.values()):
        raise UserError("data: expected a list of rows, or rows under train, dev and test")
    return splits


def _rows(data: Any, columns: Columns, label: str) -> list[Row]:
    is_list = isinstance(data, list | tuple)
    if is_list and columns.reader_version > 1 and any(map(is_path, data)):
        return _rows_of_files(data, columns)
    items = _items(data, columns, label)
    items = items if is_list else columns.from_arrow(items)
    return check_each("data", numbered(items, label), columns.row)


def is_path(item: Any) -> bool:
    """A text with spaces in it is more likely a prompt about a file, unless that file exists."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    if "." not in item[-8:] or format_suffix(Path(item)) not in SUFFIXES:
        return False
    try:
        return len(item.split()) == 1 or Path(item).expanduser().is_file()
    except (OSError, RuntimeError):  # too long for a name, or ~ before no user's name
        return False


def _rows_of_files(paths: Iterable[Any], columns: Columns) -> list[Row]:
    if others := [item for item in paths if not is_path(item)]:
        path = next(filter(is_path, paths))
        raise UserError(
            f"data: the list mixes files, such as {str(path)!r:.60}, with rows, such as "
            f"{others[0]!r:.60}: give only files, or each row as a dict"
        )
    rows: list[Row] = []
    for path in paths:
        content = read_rows(Path(path).expanduser(), columns)
        if isinstance(content, dict):
            raise UserError(f"data: {path} has splits of its own, so give it alone")
        rows += content
    return rows


def _is_unformatted_image_dataset(table: Any) -> bool:
    """A format or a transform applies only to rows that are read one by one."""
    if not (hasattr(table, "select") and "Image(" in repr(getattr(table, "features", ""))):
        return False
    return table.format["type"] is None and table.format["columns"] == table.column_names


def _items(table: Any, columns: Columns, label: str = "row") -> list[Any]:
    if hasattr(table, "notna"):  # pandas, which has NaN for a missing cell
        if table.ndim == 2 and not table.columns.is_unique:
            raise UserError(f"data: two columns have one name, among {[*table.columns]!r:.200}")
        table = table.astype(object).where(table.notna(), None)
        table = table.to_dict("records") if table.ndim == 2 else table.tolist()
    elif hasattr(table, "to_dicts"):  # polars
        table = table.to_dicts()
    elif columns.store_images and _is_unformatted_image_dataset(table):
        table = undecoded_rows(table)
    if isinstance(table, str | bytes | Mapping | set) or not isinstance(table, Iterable):
        raise UserError(
            f"data: expected a list of rows, a DataFrame or a data set, found {table!r:.60}"
        )
    try:
        return plain_data(table, "data", columns, label)
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"data: a row is not plain data ({summarize(error)})") from error
