"""Finding the prompt and the answer in a row of the user's own data."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from trierl.core.chat import Chat, Message, plain_content, read_messages, reply_of, split_prefill
from trierl.data.choices import choices_of, letter_of, listed, parsed_cell
from trierl.data.files import Row

PROMPT_COLUMNS = (
    "prompt",
    "question",
    "instruction",
    "problem",
    "query",
    "messages",
    "conversations",
)
SPARE_PROMPT_COLUMNS = ("input", "text")  # the prompt only when none of the above is there
ANSWER_COLUMNS = (
    *("answer", "output", "completion", "response", "target", "solution", "label", "ground_truth"),
    "reward_model.ground_truth",  # verl
)
PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^\W\d][\w .-]*)\}")  # other braces, as in JSON, are text
MISSING = object()
CHAT_COLUMNS = ("messages", "conversations")
UNTRIMMED = "_untrimmed"  # a row's texts as the file has them, where they differ, for TRL's rewards


def as_in_file(row: Row) -> Row:
    """The row with its texts untrimmed, as TRL would pass it."""
    return {**without_untrimmed(row), **row.get(UNTRIMMED, {})}


def _fold(name: str) -> str:
    return name.strip().lower()


def without_untrimmed(row: Row) -> Row:
    is_marked = isinstance(row, dict) and UNTRIMMED in row
    return {key: value for key, value in row.items() if key != UNTRIMMED} if is_marked else row


def _lookup(row: Mapping[str, Any], column: str) -> Any:
    """The value of a column in any case, where "a.b" may also mean the field b inside a."""
    if column in row:
        return row[column]
    for key, value in row.items():
        if _fold(key) == _fold(column):
            return value
        if isinstance(value, Mapping) and _fold(column).startswith(_fold(key) + "."):
            return _lookup(value, column.partition(".")[2])
    return MISSING


def _has(row: Row, column: str) -> bool:
    value = _lookup(row, column)
    is_nan = isinstance(value, float) and math.isnan(value)  # how pandas writes an empty cell
    return value is not MISSING and value is not None and not is_nan


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip())
    if isinstance(value, float) and 0 < abs(value) < 1e-4:  # 0.00002, and not 2e-05
        return format(Decimal(repr(value)), "f")
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e15
    return json.dumps(int(value) if is_whole else value, ensure_ascii=False)


def _only(row: Row, candidates: Iterable[str], what: str) -> str | None:
    found = [column for column in candidates if _has(row, column)]
    if len(found) > 1:
        raise ValueError(
            f"{' and '.join(found)} could each be the {what}: choose with --{what}_column"
        )
    return next(iter(found), None)


@dataclass(frozen=True)
class Shape:
    """Which columns make the prompt and the answer. What is left empty is recognised by name."""

    prompt_column: str = ""
    answer_column: str = ""
    prompt_template: str = ""
    system_prompt: str = ""
    chat_template: str = "auto"
    needs_answer: bool = False
    has_tools: bool = False  # what follows the last user message is then a demonstration
    has_environment: bool = False  # it may supply the prompt
    check_answer: Callable[[str], None] | None = field(default=None, compare=False)  # or ValueError

    def named_columns(self) -> list[str]:
        """The prompt's columns, where flags name them."""
        return self._template_columns() or list(filter(None, [self.prompt_column]))

    def is_header(self, cells: Iterable[str]) -> bool:
        names = {_fold(cell) for cell in cells}
        if named := self.named_columns():
            return any(_fold(column) in names for column in named)
        return self.has_environment or not names.isdisjoint(PROMPT_COLUMNS + SPARE_PROMPT_COLUMNS)

    def parse(self, row: Row) -> Row:
        """The row with tidy names for the usual columns, once its prompt and answer are found."""
        known = {*PROMPT_COLUMNS, *SPARE_PROMPT_COLUMNS, *ANSWER_COLUMNS, "system"}
        tidy: Row = {}
        untrimmed = {}
        for key, value in row.items():
            if (name := _fold(key) if _fold(key) in known else key.strip()) in tidy:
                raise ValueError(f"two columns are named {name!r}")
            tidy[name] = _as_text(value) if isinstance(value, str) else value
            if isinstance(value, str) and value != tidy[name]:
                untrimmed[name] = value
        tidy |= {UNTRIMMED: untrimmed} if untrimmed else {}
        self.prompt(tidy)
        return tidy

    def check(self, row: Row) -> Row:
        """`parse`, and for a row that is to be scored or trained on, its answer too."""
        row = self.parse(row)
        if self.answer(row) is None and (self.needs_answer or self.answer_column):
            raise ValueError(
                f"no answer is among the columns {list(row)}: name it with --answer_column"
            )
        for answer in self.answers(row) if self.check_answer else ():
            assert self.check_answer
            self.check_answer(answer)
        return row

    def describe(self, row: Row) -> dict[str, str | None]:
        """Where this row's prompt and answer come from."""
        prompt = self._template_columns() or [self._prompt_column(row), *self._extra_input(row)]
        answer = self._answer_column(row)
        if answer is None and self._conversation(row)[1] is not None:
            answer = "the last assistant message"
        return {"prompt": " + ".join(prompt), "answer": answer}

    def prompt_as_read(self, row: Row) -> str | list[Message]:
        """Text or messages, with any multiple choices listed."""
        read, choices = self._bare_prompt(row), self._choices(row)
        return f"{read}\n{listed(choices)}" if choices and isinstance(read, str) else read

    def _choices(self, row: Row) -> dict[str, Any]:
        """None where a template or a conversation has laid out the prompt itself."""
        return {} if self.prompt_template or self._conversation(row)[0] else choices_of(row)

    def _bare_prompt(self, row: Row) -> str | list[Message]:
        if self.prompt_template:
            return PLACEHOLDER.sub(
                lambda found: _as_text(self._value(row, found[1])) if found[1] else found[0][0],
                self.prompt_template,
            )
        if messages := self._conversation(row)[0]:
            return messages
        if self.has_environment and not row.get(self._prompt_column(row), self.prompt_column):
            return ""
        columns = [self._prompt_column(row), *self._extra_input(row)]
        if not _as_text(self._value(row, columns[0])):
            raise ValueError(f"the prompt ({columns[0]}) is empty")
        return "\n\n".join(_as_text(self._value(row, column)) for column in columns)

    def question(self, row: Row) -> str:
        """What the row asks, without the template or system prompt that one run puts around it."""
        if columns := self._template_columns():
            return "\n\n".join(_as_text(self._value(row, column)) for column in columns)
        if isinstance(read := self._bare_prompt(row), str):
            return read
        asked = split_prefill(read)[0]
        return "\n\n".join(_as_text(m["content"]) for m in asked if m["role"] != "system")

    def prompt(self, row: Row) -> Chat:
        read = self.prompt_as_read(row)
        messages = [{"role": "user", "content": read}] if isinstance(read, str) else read
        if system := self.system_prompt or (row.get("system") and _as_text(row["system"])):
            others = [message for message in messages if message["role"] != "system"]
            messages = [{"role": "system", "content": system}, *others]
        return Chat(messages, uses_template=self.chat_template != "none")

    def answer(self, row: Row) -> str | None:
        return next(iter(self.answers(row)), None)

    def answers(self, row: Row) -> list[str]:
        """Each right answer, as text, whatever it looks like: 007 and NA stay as they are."""
        column, last = self._answer_column(row), self._conversation(row)[1]
        value = last if column is None else _lookup(row, column) if _has(row, column) else None
        if last and not self.answer_column and (column == "label" or isinstance(value, bool)):
            raise ValueError(
                f"{column} and the last assistant message could each be the answer: choose with "
                f"--answer_column {column} or --answer_column {self._prompt_column(row)}"
            )
        if value is None:
            return []
        if _is_conversation(parsed := parsed_cell(value)):
            value = reply_of(read_messages(parsed)[-1])
        # Several numbers are more likely one answer, such as a sorted list.
        is_any_of = isinstance(value, list) and (
            len(value) == 1 or all(isinstance(x, str) for x in value)
        )
        members = value if is_any_of else [value]
        texts = [text for text in map(_as_text, members) if text]
        if not texts and self.needs_answer and column:
            raise ValueError(f"the answer ({column}) is empty")
        choices = self._choices(row)
        return [letter_of(x, choices) for x in members] if choices and texts else texts

    def demonstration(self, row: Row) -> list[Message]:
        """The messages that follow the prompt: calls, their results, and the answer."""
        column, asked = self._answer_column(row), self._conversation(row)[0]
        is_apart = column not in (None, self._prompt_column(row))
        if is_apart and _is_conversation(given := parsed_cell(_lookup(row, str(column)))):
            return read_messages(given)
        whole = read_messages(parsed_cell(_lookup(row, self._prompt_column(row)))) if asked else []
        answers = [{"role": "assistant", "content": answer} for answer in self.answers(row)[:1]]
        return whole[len(asked) :] or answers

    def _template_columns(self) -> list[str]:
        return list(dict.fromkeys(filter(None, PLACEHOLDER.findall(self.prompt_template))))

    def _value(self, row: Row, column: str) -> Any:
        if not _has(row, column):
            raise ValueError(
                f"{column!r} is not among the columns {[k for k in row if _has(row, k)]}"
            )
        return _lookup(row, column)

    def _prompt_column(self, row: Row) -> str:
        for candidates in (PROMPT_COLUMNS, SPARE_PROMPT_COLUMNS):
            taken = _fold(self.answer_column)
            others = [column for column in candidates if column != taken or column in CHAT_COLUMNS]
            if column := self.prompt_column or _only(row, others, "prompt"):
                return column
        if self.has_environment:
            return ""
        raise ValueError(
            f"no prompt is among the columns {list(row)}: name it with --prompt_column or "
            "--prompt_template"
        )

    def _extra_input(self, row: Row) -> list[str]:
        """Alpaca's `input` goes with its `instruction`."""
        is_alpaca = not self.prompt_column and self._prompt_column(row) == "instruction"
        return ["input"] if is_alpaca and row.get("input") not in (None, "") else []

    def _answer_column(self, row: Row) -> str | None:
        taken = {_fold(column) for column in self.named_columns()}
        return self.answer_column or _only(
            row, (c for c in ANSWER_COLUMNS if c not in taken), "answer"
        )

    def _conversation(self, row: Row) -> tuple[list[Message], str | None]:
        """For a row of chat messages, those to be answered, and the answer if they end with it."""
        if self.prompt_template or not (column := self._prompt_column(row)):
            return [], None
        value = self._value(row, column)
        if column in CHAT_COLUMNS and isinstance(value := parsed_cell(value), str):
            raise ValueError(f"{column} is not a JSON list of messages: {value!r:.60}")
        if column not in CHAT_COLUMNS and not _is_conversation(value := parsed_cell(value)):
            return [], None
        messages, answer = read_messages(value), None
        # As in TRL, a `prompt` that ends with the assistant's words is to be continued.
        is_prefill = column not in CHAT_COLUMNS and (
            not self.needs_answer or self._answer_column(row) not in (None, column)
        )
        if messages[-1]["role"] == "assistant" and not is_prefill:
            last = messages.pop()
            answer = reply_of(last) or (plain_content(last) if self.has_tools else "")
        asked = [m["content"] for m in messages if m["role"] == "user"]
        if not any(text.strip() or self.has_environment for text in asked):
            raise ValueError(f"{column} has no message from the user")
        while self.has_tools and column in CHAT_COLUMNS and messages[-1]["role"] != "user":
            messages.pop()
        return messages, answer


def _is_conversation(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and isinstance(value[0], Mapping)
        and not {"role", "from"}.isdisjoint(value[0])
    )
