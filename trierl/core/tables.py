"""Plain tables for a terminal. What a model or a data set wrote stays text."""

from collections.abc import Sequence
from io import StringIO

from rich.console import Console, RenderableType
from rich.table import Table

UNLIMITED = 100_000  # columns of the terminal, so that no figure is wrapped or cropped


def printable(text: str) -> str:
    """The text, with line breaks, terminal escapes and direction marks spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def render(content: RenderableType, width: int = UNLIMITED) -> str:
    """As plain text: no markup is read and no colour is written, whatever the environment says."""
    console = Console(
        file=StringIO(),
        width=width,
        height=UNLIMITED,  # without a height, rich ignores the width on a dumb terminal
        markup=False,
        emoji=False,
        highlight=False,
        color_system=None,
        force_jupyter=False,
        legacy_windows=False,
    )
    with console.capture() as captured:
        console.print(content)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def header_of(rows: Sequence[dict[str, str]]) -> list[str]:
    """The keys of the fullest row. Other rows may lack some."""
    fullest = max(rows, key=len)
    return list(fullest)


def format_cells(rows: Sequence[dict[str, str]]) -> str:
    """Aligned columns, under the rows' keys."""
    header = header_of(rows)
    table = Table(*map(printable, header), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(printable(row.get(column, "")) for column in header))
    return render(table)
