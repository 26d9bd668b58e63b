"""The reader of the user's own rows, as tasks and rewards use it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from trierl.chat.messages import Chat, Message
from trierl.core.image_store import digests_in
from trierl.data import prompts
from trierl.data.answers import answer_messages, read_answers
from trierl.data.columns import Row
from trierl.data.layout import CHAT_COLUMNS, PROMPT_COLUMNS, SPARE_PROMPT_COLUMNS, layout_of
from trierl.data.left_out import refuse_left_out
from trierl.data.shape_options import ShapeOptions
from trierl.data.sources import column_of_answer, find_source, list_columns, not_found
from trierl.data.values import as_text, fold, trimmed


@dataclass(frozen=True)
class Shape(ShapeOptions):
    """Gives a row's prompt and answers. A row that is not understood raises a ValueError."""

    def is_header(self, cells: Iterable[str]) -> bool:
        """Is this line of a table the one that names its columns?"""
        names = {fold(cell) for cell in cells}
        if self.named_columns():
            return not names.isdisjoint(self.folded_named_columns)
        return self.has_environment or not names.isdisjoint(PROMPT_COLUMNS + SPARE_PROMPT_COLUMNS)

    def parse(self, row: Row) -> Row:
        """The row with tidy names for the usual columns. It must have a prompt."""
        names = layout_of(tuple(row)).names
        tidy = dict(zip(names, row.values(), strict=True))
        if len(tidy) < len(names):
            repeated, _ = Counter(names).most_common(1)[0]
            raise ValueError(f"two columns are named {repeated!r}")
        if not self.is_strict:
            tidy = trimmed(tidy)
        prompts.prompt_messages(self, tidy)
        if self.reader_version >= 3:
            refuse_left_out(self, tidy)
        return tidy

    def check(self, row: Row) -> Row:
        """`parse` for a row that is to be scored or trained on, which also checks its answer."""
        row = self.parse(row)
        for criterion in self.criteria:
            criterion.read(row)
        answers = self.answers(row)
        if not answers and self.answer_column:
            raise ValueError(not_found(row, "--answer_column", self.answer_column))
        if not answers and self.needs_answer:
            raise ValueError(
                f"no answer is among the columns {list_columns(row)}: name it with --answer_column"
            )
        if self.needs_answer and digests_in(answers):
            raise ValueError("the answer is an image, and a model writes only text")
        if self.check_answer:
            for answer in answers:
                self.check_answer(answer)
        return row

    def describe(self, row: Row) -> dict[str, str | None]:
        """Where this row's prompt and answer come from."""
        source = find_source(self, row)
        answer = column_of_answer(self, row, source)
        if answer is None and source.reply is not None:
            answer = "the last assistant message"
        return {"prompt": " + ".join(prompts.shown_columns(self, row, source)), "answer": answer}

    def prompt(self, row: Row) -> Chat:
        return prompts.chat_prompt(self, row)

    def prompt_as_read(self, row: Row) -> str | list[Message]:
        """Text or messages, as the row has them, before any system prompt is added."""
        return prompts.prompt_as_read(self, row)

    def question(self, row: Row) -> str:
        """Equal for rows that a split must keep together."""
        return prompts.question(self, row)

    def answer(self, row: Row) -> str | None:
        return next(iter(self.answers(row)), None)

    def answers(self, row: Row) -> list[str]:
        """Each right answer, as text, whatever it looks like: 007 and NA stay as they are."""
        return read_answers(self, row, as_text)

    def solutions(self, row: Row) -> list[str]:
        """The answers as SFT trains them, with the whitespace that joins them to the prompt."""
        return read_answers(self, self.with_spacing(row), self.write)

    def answer_messages(self, row: Row) -> list[Message]:
        """The messages that lead from the prompt to the answer. Empty for an answer of text."""
        source = find_source(self, row)
        return answer_messages(self, row, column_of_answer(self, row, source), source)

    def trains_prompt_turns(self, row: Row) -> bool:
        """Does SFT train the assistant's turns inside the prompt?

        It does for a chat. As in TRL, a `prompt` with its answer in another column is only read.
        """
        if self.trains_all_turns:
            return True
        source = find_source(self, row)
        return self.reader_version >= 3 and (source.column in CHAT_COLUMNS or bool(source.later))

    def demonstration(self, row: Row) -> list[Message]:
        """The messages that follow the prompt: calls, their results, and the answer."""
        source = find_source(self, row)
        column = column_of_answer(self, row, source)
        has_own_column = column not in (None, source.column)
        given = answer_messages(self, row, column, source) if has_own_column else []
        answers = [{"role": "assistant", "content": answer} for answer in self.solutions(row)[:1]]
        return given or list(source.later) or answers
