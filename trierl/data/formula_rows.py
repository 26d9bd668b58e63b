"""Rows that a spreadsheet's formulas have made, and that are no data: totals and errors."""

import re

from trierl.core.errors import UserError
from trierl.data.columns import Columns, Row

TOTAL = re.compile(r"(?i)(grand |sub-?)?totals?:?|(sum|summe|gesamt|totale|totaal|合计|合計):?")
# Such as #DIV/0!, #NAME? and #N/A, also as Excel translates them, and LibreOffice's Err:502.
ERROR = re.compile(r"#[¡¿]?[^\W\da-z][^\sa-z]{2,12}[!?]|#(N/[ABD]|NV)|Err:5\d\d")


def refuse_formula_row(where: str, item: Row, columns: Columns, is_last: bool) -> None:
    # Without fixed fields, a reward may read any column.
    used = item if columns.is_header else columns.find(item).values()
    for column in used:
        cell = item[column].strip()
        if ERROR.fullmatch(cell):
            raise UserError(
                f"{where}: {column} is {cell}, a formula's error: mend the cell or delete the "
                "row. If that text is meant, save the rows as JSONL"
            )
    cells = [cell.strip() for cell in item.values() if cell.strip()]
    if cells and _is_total(cells, is_last):
        raise UserError(
            f"{where}: the row starts with {cells[0]!r}, and looks like a total: delete it. "
            "If it is a question, save the rows as JSONL"
        )


def _is_total(cells: list[str], is_last: bool) -> bool:
    """A label and then only figures. Above the last row, "sum" may be one word in a word list."""
    label, *figures = cells
    if not TOTAL.fullmatch(label):
        return False
    are_figures = all(re.search(r"\d", cell) and len(cell.split()) <= 2 for cell in figures)
    return are_figures and (is_last or (bool(figures) and not label.islower()))
