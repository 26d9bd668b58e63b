"""Rows from Python objects: a list, a DataFrame or a `datasets` data set, or splits of them."""

from collections.abc import Iterable, Mapping
from typing import Any

from trierl.core.errors import UserError, summarize
from trierl.data.files import Columns, Row, given_splits, plain_rows


def read_object(data: Any, columns: Columns) -> list[Row] | dict[str, list[Row]]:
    """The rows, or for a mapping its splits, as a JSON file of them would be read."""
    if isinstance(data, Mapping):
        return given_splits("data", {str(name): _items(x) for name, x in data.items()}, columns)
    rows = [columns.row(f"data, row {number}", x) for number, x in enumerate(_items(data), 1)]
    if not rows:
        raise UserError("data: it has no rows")
    return rows


def _items(table: Any) -> list[Any]:
    if hasattr(table, "notna"):  # pandas, which has NaN for a missing cell
        if table.ndim == 2 and not table.columns.is_unique:
            raise UserError(f"data: two columns have one name, among {[*table.columns]!r:.200}")
        table = table.astype(object).where(table.notna(), None)
        table = table.to_dict("records") if table.ndim == 2 else table.tolist()
    elif hasattr(table, "to_dicts"):  # polars
        table = table.to_dicts()
    if isinstance(table, str | bytes | Mapping | set) or not isinstance(table, Iterable):
        raise UserError(
            f"data: expected a list of rows, a DataFrame or a data set, found {table!r:.60}"
        )
    try:
        return plain_rows(list(table))
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"data: a row is not plain data ({summarize(error)})") from error
