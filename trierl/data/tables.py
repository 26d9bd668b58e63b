"""CSV and TSV, as spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from trierl.core.errors import MissingColumn, UserError
from trierl.data import limits
from trierl.data.columns import Columns, Row
from trierl.data.decimals import refuse_decimal_commas, refuse_thousands_points
from trierl.data.formula_rows import refuse_formula_row
from trierl.data.refusals import Place, check_each
from trierl.data.values import name_list

MAX_CELL_CHARACTERS = limits.ROW_CHARACTERS  # the csv module's own is below a long prompt


def read_table(
    path: Path, text: str, columns: Columns, delimiters: str, is_workbook: bool
) -> list[Row]:
    """Rows below the first line that names the columns, which also settles the delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    found = [x for x in (_find_header(path, text, mark, columns) for mark in delimiters) if x]
    if not found:
        raise MissingColumn(_no_header(path, text, columns, delimiters))
    # A cell further down may happen to hold a column's name, so the earliest match wins.
    _, header_line, delimiter, header = min(found, key=lambda x: (x[0], -len(x[3])))
    header = [name.strip() for name in header]
    records = _records_below(path, text, delimiter, header_line, header)
    # With no fixed fields, any column may be the user's, so none may be lost or left to chance.
    is_strict = columns.is_header is not None
    twice = [name for name, count in Counter(header).items() if name and count > 1]
    if is_strict and twice:
        raise UserError(f"{path}, line {header_line}: two columns are named {twice[0]!r}")
    may_be_unquoted = delimiter == "\t" and '""' not in text  # as a CSV writer escapes quotes

    def check(where: str, cells: list[str]) -> Row:
        if may_be_unquoted and _are_merged_rows(cells):
            raise UserError(
                f"{where}: a cell opens a quote that takes in the rows below it; remove the "
                "quote, or save the table as CSV"
            )
        item = _by_column(where, cells, header, delimiter, is_strict)
        if columns.reader_version >= 3:
            refuse_formula_row(where, item, columns, is_last=cells is records[-1][1])
        return columns.row(where, item)

    rows = check_each(path, records, check)
    answers_of = columns.numeric_answers
    if answers_of and (delimiter == ";" or is_workbook):
        answers = [(place, answers_of(row)) for (place, _), row in zip(records, rows, strict=True)]
        refuse_decimal_commas(path, answers)
        # A workbook's numbers were written as text by `read_workbook`, with decimal points.
        if not is_workbook and columns.reader_version >= 3:
            refuse_thousands_points(path, answers)
    return rows


def _records_below(
    path: Path, text: str, delimiter: str, header_line: int, header: list[str]
) -> list[tuple[Place, list[str]]]:
    """Each row's place in the file, and its cells."""
    records = []
    for line, cells in _records(path, text, delimiter, strict=True):
        stripped = [cell.strip() for cell in cells]
        repeats_header = len(header) > 1 and stripped == header  # files were joined
        if line > header_line and any(stripped) and not repeats_header:
            records.append((Place("line", line), cells))
    return records


def _by_column(
    where: str, cells: list[str], header: list[str], delimiter: str, is_strict: bool
) -> Row:
    if any(cell.strip() for cell in cells[len(header) :]):
        raise UserError(
            f"{where}: more cells than the header's {len(header)}; a cell with {delimiter!r} in "
            "it needs quotes"
        )
    if is_strict and any(header[len(cells) :]):
        named = max(place for place, name in enumerate(header, 1) if name)
        raise UserError(f"{where}: {len(cells)} cells, and the header has {named}")
    pairs = zip(header, cells, strict=False)
    return {name: cell for name, cell in pairs if name or not is_strict}


def _are_merged_rows(cells: list[str]) -> bool:
    """TSV is often written with no quoting. Is each line of this record a whole row by itself?"""
    lines = "\t".join(cells).split("\n")
    return len(cells) > 1 < len(lines) and all(x.count("\t") == len(cells) - 1 for x in lines)


def _find_header(
    path: Path, text: str, delimiter: str, columns: Columns
) -> tuple[int, int, str, list[str]] | None:
    """The first line that names the columns, and then the header's line, delimiter and cells."""
    records = (record for record in _records(path, text, delimiter, strict=False) if any(record[1]))
    for line, cells in islice(records, limits.LINES_ABOVE_HEADER + 1):
        if columns.are_among(cells):
            next_line, below = next(records, (0, []))
            is_title = sum(map(bool, cells)) == 1 < sum(map(bool, below))  # such as "Question"
            if is_title and columns.are_among(below):
                return line, next_line, delimiter, below
            return line, line, delimiter, cells
    return None


def _records(
    path: Path, text: str, delimiter: str, strict: bool
) -> Iterator[tuple[int, list[str]]]:
    """Each record, with the line that it starts on."""
    lines = (found[0] for found in re.finditer(r".*\n|.+", text))  # StringIO would copy the text
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: not valid CSV ({error})") from error


def _no_header(path: Path, text: str, columns: Columns, delimiters: str) -> str:
    first = text.strip().partition("\n")[0]
    if columns.is_header is None:
        wanted = ", ".join([*columns.fields, *columns.verbatim])
        return (
            f"{path}: no header line names the columns {wanted} (the file starts {first!r:.100}): "
            "rename its columns, or add a header"
        )
    # The header is most likely the first of the fullest lines, below any title.
    top = [x for mark in delimiters for x in islice(_records(path, text, mark, strict=False), 10)]
    _, header = max(top, key=lambda record: (sum(map(bool, record[1])), -record[0]))
    missing = f"{columns.named[0]!r} is not" if columns.named else "no prompt is"
    return (
        f"{path}: {missing} among the columns {name_list(x.strip() for x in header if x)}: name "
        "one with --prompt_column or --prompt_template, or add a header"
    )
