"""What a built-in reward reads from a row in place of an answer, such as a schema or tests."""

from abc import ABC, abstractmethod

from trierl.data.columns import Row
from trierl.data.layout import ANSWER_COLUMNS
from trierl.data.values import as_in_file, fold, has, lookup, name_list


class Criterion(ABC):
    """A method raises a ValueError for a row that it does not understand."""

    columns: tuple[str, ...]  # where it is found with no flag

    def at(self, column: str) -> "Criterion":
        """Read from this column, which may be a dotted path. Empty leaves it to `columns`."""
        return _InColumn(self, column) if column else self

    @abstractmethod
    def read(self, row: Row) -> str:
        """The row's criterion, as the reward takes it."""

    @abstractmethod
    def is_in(self, row: Row) -> bool:
        """A row that is only asked, and not scored, may lack it."""

    @abstractmethod
    def ask(self, row: Row, request: str, context: str) -> str:
        """The request, with what a model must know to meet it. `context` is any other messages."""

    def question(self, row: Row, request: str) -> str:
        """Equal for rows that a split must keep together."""
        return request

    def request_column(self, row: Row, request: str) -> str:
        """The column whose text `ask` shows in place of the request. Empty if there is none."""
        return ""

    def solutions(self, row: Row) -> list[str] | None:
        """The row's reference answers. None leaves them to the usual columns."""
        return None


class _InColumn(Criterion):
    """--reward_column. The criterion sees that column under its usual name, and no rival to it."""

    def __init__(self, criterion: Criterion, column: str) -> None:
        self._criterion = criterion
        self.columns = (column,)

    def _moved(self, row: Row) -> Row:
        (column,) = self.columns
        if not self.is_in(row):
            raise ValueError(
                f"--reward_column: {column!r} is empty, or not among the columns {name_list(row)}"
            )
        row = as_in_file(row)
        usual = self._criterion.columns
        others = {key: value for key, value in row.items() if fold(key) not in usual}
        return {**others, usual[0]: lookup(row, column)}

    def is_in(self, row: Row) -> bool:
        return has(row, self.columns[0])

    def read(self, row: Row) -> str:
        return self._criterion.read(self._moved(row))

    def ask(self, row: Row, request: str, context: str) -> str:
        return self._criterion.ask(self._moved(row), request, context)

    def question(self, row: Row, request: str) -> str:
        return self._criterion.question(self._moved(row), request) if self.is_in(row) else request

    def request_column(self, row: Row, request: str) -> str:
        return self._criterion.request_column(self._moved(row), request)

    def solutions(self, row: Row) -> list[str] | None:
        """The named column is no answer, even if it is called ground_truth."""
        solutions = self._criterion.solutions(self._moved(row)) if self.is_in(row) else None
        is_like_answer = fold(self.columns[0]) in ANSWER_COLUMNS
        return [] if solutions is None and is_like_answer else solutions
