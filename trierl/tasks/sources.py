"""Naming a mixture's sources in rows, messages, metrics and limits.

A task that is not mixed counts as its own only source, whose name is empty.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from trierl.core.errors import UserError, note
from trierl.data.files import Row


def prefix_of(name: str) -> str:
    """What starts a message about this source."""
    return f"source {name}: " if name else ""


def note_source(name: str) -> None:
    """A heading for the lines that follow."""
    if name:
        note(f"source {name}")


@contextmanager
def naming_source(name: str) -> Iterator[None]:
    """A user's error in the block says which source it is about."""
    try:
        yield
    except UserError as error:
        if not str(error).startswith(prefix_of(name)):
            error.args = (prefix_of(name) + str(error),)
        raise


def tagged(name: str, rows: Iterable[Row]) -> list[Row]:
    """A source's rows as the mixture's. They stay whole, as they may have a `source` column."""
    return [{"source": name, "row": row} for row in rows]


def metric_of_source(metric: str, name: str) -> str:
    return f"{metric}/source/{name}"


class SourceLimits(int):
    """A number of tokens for each source, such as its completion limit. It acts as the largest."""

    by_source: dict[str, int]

    def __new__(cls, by_source: Mapping[str, int]) -> "SourceLimits":
        limits = super().__new__(cls, max(by_source.values()))
        limits.by_source = {name: int(limit) for name, limit in by_source.items()}
        return limits

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)  # a saved file must open with `weights_only`


def limit_of(limit: Any, name: str) -> Any:
    """A source's part of `SourceLimits`. A plain number, or None, holds for every source."""
    return limit.by_source[name] if isinstance(limit, SourceLimits) else limit
