"""What a built-in reward reads from a row in place of an answer, such as a schema or tests."""

from abc import ABC, abstractmethod

from trierl.data.columns import Row


class Criterion(ABC):
    """A method raises a ValueError for a row that it does not understand."""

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

    def solutions(self, row: Row) -> list[str] | None:
        """The row's reference answers. None leaves them to the usual columns."""
        return None
