"""Python objects in the place of a flag's text: rows, a reward or a task."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from trierl.core.errors import UserError

PREFIX = "python:"


class InMemory(str):
    """It reads as python:NAME, which is all that a run can record of its `value`."""

    value: Any

    def __new__(cls, name: str, value: Any) -> "InMemory":
        text = super().__new__(cls, PREFIX + name)
        text.value = _reusable(value)
        return text

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)  # a copy is for a record, and the value may not be copyable


def _reusable(value: Any) -> Any:
    """Rows may be read twice, and an iterator of them could be read only once."""
    if isinstance(value, dict):  # of splits
        return {name: _reusable(rows) for name, rows in value.items()}
    # Not a list: the reader takes a list as written, and cleans other rows of Arrow's nulls.
    return deque(value) if isinstance(value, Iterator) else value


def value_of(text: str, flag: str) -> Any:
    """The object behind python:NAME. One that was only recorded has to be given again."""
    if not isinstance(text, InMemory):
        raise UserError(
            f"the run's {flag} was a Python object ({text}), which cannot be found again: give it "
            f"as {flag}=... to trierl.train or trierl.evaluate, or name a file with --{flag}"
        )
    return text.value
