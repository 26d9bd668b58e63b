"""Excel workbooks, whose first sheet is read as a table."""

import csv
import io
from pathlib import Path
from typing import Any

from trierl.core.errors import UserError, summarize, warn
from trierl.core.extras import require
from trierl.data import limits


def read_workbook(path: Path) -> str:
    """The first sheet, as CSV."""
    require("openpyxl", str(path))
    from openpyxl import load_workbook

    content, text = limits.read_bounded(path, limits.FILE_BYTES), io.StringIO()
    try:
        sheet, *others = load_workbook(io.BytesIO(content), data_only=True).worksheets
    except Exception as error:  # zip and XML each raise their own types
        raise UserError(f"{path}: cannot read the workbook ({summarize(error)})") from error
    if unread := [other.title for other in others if any(map(any, other.values))]:
        warn(f"{path}: only the first sheet is read, and not {', '.join(unread):.200}")
    _warn_of_formats(path, sheet)
    csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL).writerows(sheet.values)
    return text.getvalue()


def _warn_of_formats(path: Path, sheet: Any) -> None:
    """The first cell of each kind that Excel shows as something other than its value."""
    firsts: dict[str, Any] = {}
    for cell in (cell for row in sheet.iter_rows() for cell in row if cell.value is not None):
        if cell.is_date:
            firsts.setdefault("a date or a time", cell)
        elif cell.data_type == "n" and "%" in cell.number_format:
            firsts.setdefault("a percentage", cell)
    for kind, cell in firsts.items():
        warn(f"{path}: cell {cell.coordinate} is {kind}, and is read as {str(cell.value)!r}")
