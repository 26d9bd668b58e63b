"""Checking a source's rows, so that one error names all that are refused."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

from trierl.core.errors import UserError

MOST_REFUSED = 1000  # the check stops there, so that a huge file of bad rows fails quickly
MOST_LISTED = 50

Checked = TypeVar("Checked")


class Place(NamedTuple):
    """Where a row is in its source."""

    unit: str  # such as "line" or "train row"
    number: int


Items = Iterable[tuple[Place, Any]]


def numbered(items: Iterable[Any], unit: str) -> Iterator[tuple[Place, Any]]:
    return ((Place(unit, number), item) for number, item in enumerate(items, 1))


def check_each(source: object, items: Items, check: Callable[[str, Any], Checked]) -> list[Checked]:
    """The results of `check(where, item)`, which refuses an item by raising a UserError."""
    rows: list[Checked] = []
    refused: list[Place] = []
    first_error = None
    is_whole = True
    for place, item in items:
        if len(refused) == MOST_REFUSED:
            is_whole = False
            break
        try:
            rows.append(check(f"{source}, {place.unit} {place.number}", item))
        except UserError as error:
            first_error = first_error or error
            refused.append(place)
    if first_error is None:
        return rows
    message = " ".join(str(first_error).splitlines())
    if len(refused) > 1:
        message = f"{message.removesuffix('.')}. {_tally(refused, len(rows), is_whole)}"
    raise type(first_error)(message) from first_error


def _tally(refused: list[Place], accepted: int, is_whole: bool) -> str:
    checked = f"the {'' if is_whole else 'first '}{len(refused) + accepted:,} rows"
    if not accepted:
        return f"All of {checked} are refused"
    others = refused[1:]
    listed = list_places(others[:MOST_LISTED])
    if len(others) > MOST_LISTED:
        listed += f" and {len(others) - MOST_LISTED:,} more"
    return f"{len(refused):,} of {checked} are refused, for this or other causes: also {listed}"


def list_places(places: Iterable[Place]) -> str:
    """Such as "train rows 2, 5, test row 1"."""
    parts = []
    for unit, group in groupby(places, key=lambda place: place.unit):
        numbers = [str(place.number) for place in group]
        plural = "s" if len(numbers) > 1 else ""
        parts.append(f"{unit}{plural} {', '.join(numbers)}")
    return ", ".join(parts)
