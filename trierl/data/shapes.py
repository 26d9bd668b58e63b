"""Finding the prompt and the answer in a row of the user's own data."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from trierl.chat.messages import (
    Chat,
    Message,
    is_trained,
    plain_content,
    read_messages,
    reply_of,
    split_prefill,
)
from trierl.data.choices import choices_of, letter_of, listed, parsed_cell
from trierl.data.columns import READER_VERSION, Row
from trierl.data.criteria import Criterion
from trierl.data.layout import (
    CHAT_COLUMNS,
    FINAL_ANSWER_COLUMNS,
    PROMPT_COLUMNS,
    SPARE_PROMPT_COLUMNS,
    layout_of,
)
from trierl.data.messages import as_written, is_conversation, read_conversation
from trierl.data.values import (
    MISSING,
    as_text,
    as_whole_text,
    fold,
    has,
    holds_object,
    inner_columns,
    is_filled,
    lookup,
    name_list,
    trimmed,
)
from trierl.data.values import as_in_file as as_in_file
from trierl.data.values import without_untrimmed as without_untrimmed

PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^\W\d][\w .-]*)\}")  # other braces, as in JSON, are text


class Source(NamedTuple):
    """Where a row's prompt comes from."""

    column: str  # empty if a template or an environment makes it
    asked: Sequence[Message] = ()  # for a conversation, the messages to be answered
    later: Sequence[Message] = ()  # and those after them
    reply: str | None = None  # the text of the last of those, if it is the assistant's


@dataclass(frozen=True)
class Shape:
    """Which columns make the prompt and the answer. What is left empty is recognised by name.

    A row that is not understood raises a ValueError. With a `reader_version` of 1, rows are read
    as they were for runs that recorded none: trimmed, with any role, and with objects as JSON.
    """

    prompt_column: str = ""
    answer_column: str = ""
    prompt_template: str = ""
    system_prompt: str = ""
    chat_template: str = "auto"
    needs_answer: bool = False
    has_tools: bool = False  # what follows the last user message is then a demonstration
    has_environment: bool = False  # it may supply the prompt
    check_answer: Callable[[str], None] | None = field(default=None, compare=False)  # or ValueError
    compares_numbers: bool = False  # a reward reads answers as numbers
    trains_all_turns: bool = False  # SFT trains the assistant's earlier turns too
    reader_version: int = READER_VERSION
    criteria: Sequence[Criterion] = field(default=(), compare=False)  # that the rewards read

    @cached_property
    def is_strict(self) -> bool:
        return self.reader_version > 1

    def named_columns(self) -> list[str]:
        """The prompt's columns, where flags name them."""
        return self._template_columns or list(filter(None, [self.prompt_column]))

    def is_header(self, cells: Iterable[str]) -> bool:
        names = {fold(cell) for cell in cells}
        if named := self.named_columns():
            return any(fold(column) in names for column in named)
        return self.has_environment or not names.isdisjoint(PROMPT_COLUMNS + SPARE_PROMPT_COLUMNS)

    def parse(self, row: Row) -> Row:
        """The row with tidy names for the usual columns, once its prompt is found."""
        names = layout_of(tuple(row)).names
        tidy = dict(zip(names, row.values(), strict=True))
        if len(tidy) < len(names):
            raise ValueError(f"two columns are named {Counter(names).most_common(1)[0][0]!r}")
        if not self.is_strict:
            tidy = trimmed(tidy)
        self._messages(tidy)
        return tidy

    def check(self, row: Row) -> Row:
        """`parse`, and for a row that is to be scored or trained on, its answer too."""
        row = self.parse(row)
        for criterion in self.criteria:
            criterion.read(row)
        answers = self.answers(row)
        if not answers and self.answer_column:
            raise ValueError(_not_found(row, "--answer_column", self.answer_column))
        if not answers and self.needs_answer:
            raise ValueError(
                f"no answer is among the columns {_columns_of(row)}: name it with --answer_column"
            )
        if self.check_answer:
            for answer in answers:
                self.check_answer(answer)
        return row

    def describe(self, row: Row) -> dict[str, str | None]:
        """Where this row's prompt and answer come from."""
        source = self.source(row)
        answer = self.column_of_answer(row, source)
        if answer is None and source.reply is not None:
            answer = "the last assistant message"
        return {"prompt": " + ".join(self.prompt_columns(row, source)), "answer": answer}

    # The prompt

    def prompt(self, row: Row) -> Chat:
        return Chat(self._messages(row), uses_template=self.chat_template != "none")

    def prompt_as_read(self, row: Row) -> str | list[Message]:
        """Text or messages. Unless a template has laid them out, they show the row's criteria."""
        prompt = self._request(row)
        for criterion in self.criteria:
            if not self.prompt_template and criterion.is_in(row):
                prompt = _with_criterion(prompt, criterion, row, self.system_text(row))
        return prompt

    def _request(self, row: Row) -> str | list[Message]:
        """Text or messages, with any multiple choices listed."""
        source = self.source(row)
        if source.asked:
            return list(source.asked)
        text = self._prompt_text(self._with_spacing(row), source, self._write)
        if choices := self._choices(row, source):
            return f"{text}\n{listed(choices)}"
        if self.is_strict and not self.prompt_template and not self.has_environment:
            _refuse_unread_choices(row, source.column, text)
        return text

    def question(self, row: Row) -> str:
        """What the row asks, without the template or system prompt that one run puts around it."""
        question = self._bare_request(row)
        for criterion in self.criteria:
            question = criterion.question(row, question)
        return question

    def _bare_request(self, row: Row) -> str:
        if columns := self._template_columns:
            return "\n\n".join(as_text(self._value(row, column)) for column in columns)
        source = self.source(row)
        if not source.asked:
            return self._prompt_text(row, source, as_text)
        asked = split_prefill(source.asked)[0]
        return "\n\n".join(as_text(m["content"]) for m in asked if m["role"] != "system")

    def prompt_columns(self, row: Row, source: Source) -> list[str]:
        """Alpaca's `input` goes with its `instruction`."""
        is_alpaca = not self.prompt_column and source.column == "instruction"
        if is_alpaca and row.get("input") not in (None, ""):
            is_empty = self.is_strict and not has(row, "input")
            if not is_empty and as_text(row["input"]):
                return [source.column, "input"]
        return self._template_columns or [source.column]

    def system_text(self, row: Row) -> str:
        """The system message that takes the place of any in the row's conversation."""
        if self.system_prompt or not row.get("system"):
            return self.system_prompt
        if self.is_strict and isinstance(row["system"], list | dict):
            raise ValueError(f"system is {row['system']!r:.60}, not text: pass --system_prompt")
        return as_text(row["system"]) if has(row, "system") or not self.is_strict else ""

    def _messages(self, row: Row) -> list[Message]:
        read = self.prompt_as_read(row)
        messages = [{"role": "user", "content": read}] if isinstance(read, str) else read
        if system := self.system_text(row):
            others = [message for message in messages if message["role"] != "system"]
            return [{"role": "system", "content": system}, *others]
        return messages

    def _prompt_text(self, row: Row, source: Source, write: Callable[[Any], str]) -> str:
        if self.prompt_template:
            return PLACEHOLDER.sub(
                lambda found: write(self._value(row, found[1])) if found[1] else found[0][0],
                self.prompt_template,
            )
        if self.has_environment and not row.get(source.column, self.prompt_column):
            return ""
        texts = []
        for column in self.prompt_columns(row, source):
            value = self._value(row, column)
            if self.is_strict and isinstance(value, list | dict):
                raise ValueError(_not_a_prompt(column, value))
            texts.append(write(value))
        if not texts[0].strip():
            raise ValueError(f"the prompt ({source.column}) is empty")
        return "\n\n".join(texts)

    def _choices(self, row: Row, source: Source) -> dict[str, Any]:
        """None where a template or a conversation has laid out the prompt itself."""
        if self.prompt_template or source.asked or not layout_of(tuple(row)).may_have_choices:
            return {}
        return choices_of(row)

    def source(self, row: Row, remarks: set[str] | None = None) -> Source:
        """`remarks` gets a sentence for each thing in the row's messages that is not kept."""
        if self.prompt_template or not (column := self._prompt_column(row)):
            return Source("")
        value = parsed_cell(self._value(row, column))
        if isinstance(value, str):
            if column in CHAT_COLUMNS:
                raise ValueError(f"{column} is not a JSON list of messages: {value!r:.60}")
            return Source(column)
        if self.is_strict and isinstance(value, list) and value and is_conversation(value[0]):
            if len(value) > 1:
                raise ValueError(f"{column} has {len(value)} conversations: give each its own row")
            value = value[0]  # as in BFCL
        if column not in CHAT_COLUMNS and not is_conversation(value):
            return Source(column)
        messages = self._read(value, remarks)
        end, reply = len(messages), None
        # As in TRL, a `prompt` that ends with the assistant's words is to be continued.
        is_prefill = column not in CHAT_COLUMNS and (
            not self.needs_answer
            or self.column_of_answer(row, Source(column)) not in (None, column)
        )
        if messages[-1]["role"] == "assistant" and not is_prefill:
            end, last = end - 1, messages[-1]
            reply = self._reply_text(last) or (plain_content(last) if self.has_tools else "")
        questions = [m["content"] for m in messages if m["role"] == "user"]
        if not any(text.strip() or self.has_environment for text in questions):
            raise ValueError(f"{column} has no message from the user")
        while self.has_tools and column in CHAT_COLUMNS and messages[end - 1]["role"] != "user":
            end -= 1
        return Source(column, messages[:end], messages[end:], reply)

    def _prompt_column(self, row: Row) -> str:
        if self.prompt_column:
            return self.prompt_column
        layout = layout_of(tuple(row))
        if len(layout.prompts) == 1 and not self.answer_column and has(row, layout.prompts[0]):
            return layout.prompts[0]
        taken = fold(self.answer_column)
        for candidates in (layout.prompts, layout.spare_prompts):
            found = [x for x in candidates if (x != taken or x in CHAT_COLUMNS) and has(row, x)]
            if "prompt" in found:  # as in TRL, where it is often made from a column that stays
                found = [x for x in found if x in ("prompt", *CHAT_COLUMNS)]
            if found:
                return _only(found, "prompt")
        if self.has_environment:
            return ""
        raise ValueError(
            f"no prompt is among the columns {_columns_of(row)}: name it with --prompt_column or "
            "--prompt_template"
        )

    # The answer

    def answer(self, row: Row) -> str | None:
        return next(iter(self.answers(row)), None)

    def answers(self, row: Row) -> list[str]:
        """Each right answer, as text, whatever it looks like: 007 and NA stay as they are."""
        return self._answers(row, as_text)

    def solutions(self, row: Row) -> list[str]:
        """The answers as SFT trains them, with the whitespace that joins them to the prompt."""
        return self._answers(self._with_spacing(row), self._write)

    def _answers(self, row: Row, write: Callable[[Any], str]) -> list[str]:
        for criterion in () if self.answer_column else self.criteria:
            if (solutions := criterion.solutions(row)) is not None:
                return solutions
        source = self.source(row)
        column = self.column_of_answer(row, source)
        value = (
            source.reply if column is None else lookup(row, column) if has(row, column) else None
        )
        is_verdict = column == "label" or isinstance(value, bool)
        if source.reply and is_verdict and not self.answer_column:
            raise ValueError(_column_or_reply(str(column), source))
        if value is None:
            return []
        messages = self._messages_in(row, column, source, None)
        if messages and self.is_strict and not self.has_tools:
            _check_final_turn(messages[-1])
        if messages and column is not None:
            value = self._reply_text(messages[-1])
        elif not self.is_strict and is_conversation(quoted := parsed_cell(value)):
            value = reply_of(read_messages(quoted)[-1])  # a reply that is itself JSON messages
        elif self.is_strict and self.needs_answer and holds_object(value):
            self._check_object_is_wanted(str(column), value)
        # Several numbers are more likely one answer, such as a sorted list.
        is_any_of = isinstance(value, list) and (
            len(value) == 1 or all(isinstance(x, str) for x in value)
        )
        members = value if is_any_of else [value]
        texts = [text for text in map(write, members) if text.strip()]
        if not texts and self.needs_answer and column:
            raise ValueError(f"the answer ({column}) is empty")
        choices = self._choices(row, source)
        if choices and texts and self.is_strict:
            members = [as_text(x) if isinstance(x, str) else x for x in members]
        return [letter_of(x, choices) for x in members] if choices and texts else texts

    def answer_messages(
        self, row: Row, source: Source, remarks: set[str] | None = None
    ) -> list[Message]:
        """The messages that lead from the prompt to the answer. Empty for an answer of text."""
        return self._messages_in(row, self.column_of_answer(row, source), source, remarks)

    def _messages_in(
        self, row: Row, column: str | None, source: Source, remarks: set[str] | None
    ) -> list[Message]:
        if column is None:
            return list(source.later)
        if not is_conversation(given := parsed_cell(lookup(row, column))):
            return list(source.later) if column == source.column else []
        messages = self._read(given, remarks)
        if column == source.column:
            return list(source.later) or messages[-1:]
        questions = [place for place, x in enumerate(messages, 1) if x["role"] == "user"]
        if not self.is_strict or not questions or messages[0]["role"] == "assistant":
            return messages
        # A whole conversation, as in preference data, has the prompt again before its answer.
        repeated, rest = messages[: questions[-1]], messages[questions[-1] :]
        if remarks is not None and any(
            x["content"].strip() not in self.prompt(row) for x in repeated
        ):
            remarks.add(f"{column} has messages before its answer that are not in the prompt")
        return rest or messages[-1:]

    def demonstration(self, row: Row) -> list[Message]:
        """The messages that follow the prompt: calls, their results, and the answer."""
        source = self.source(row)
        is_apart = self.column_of_answer(row, source) not in (None, source.column)
        given = self.answer_messages(row, source) if is_apart else []
        answers = [{"role": "assistant", "content": answer} for answer in self.solutions(row)[:1]]
        return given or list(source.later) or answers

    def column_of_answer(self, row: Row, source: Source) -> str | None:
        """None if the answer is the last message of the conversation, or there is none."""
        if self.answer_column:
            return self.answer_column
        layout = layout_of(tuple(row))
        found = [x for x in layout.answers if x not in self._taken and has(row, x)]
        may_have_rivals = layout.other_answers and self.is_strict and self.needs_answer
        if may_have_rivals and (rivals := self.rival_answers(row, found)):
            if source.reply and not found:
                raise ValueError(_column_or_reply(rivals[0], source))
            found += rivals if found else [x for x in rivals if fold(x) in FINAL_ANSWER_COLUMNS]
        return _only(found, "answer") if found else None

    def rival_answers(self, row: Row, found: Sequence[str]) -> list[str]:
        """Columns such as final_answer, beside which the usual ones may hold the working."""
        return [
            column
            for column in layout_of(tuple(row)).other_answers
            if ("answer" not in found or fold(column) in FINAL_ANSWER_COLUMNS)
            and fold(column) not in self._taken
            and is_filled(row, column)
            and not isinstance(row[column], bool)
        ]

    def _check_object_is_wanted(self, column: str, value: Any) -> None:
        if self.answer_column:
            return
        inner = inner_columns(column, value)
        fields = f"name a field with --answer_column ({name_list(inner)}), or " if inner else ""
        raise ValueError(
            f"the answer ({column}) is an object, {value!r:.60}: {fields}pass --answer_column "
            f"{column} for its JSON text"
        )

    def _reply_text(self, message: Message) -> str:
        text = reply_of(message)
        has_written_calls = self.is_strict and not self.has_tools
        return as_written({**message, "content": text}) if has_written_calls else text

    # Values

    @cached_property
    def _template_columns(self) -> list[str]:
        return list(dict.fromkeys(filter(None, PLACEHOLDER.findall(self.prompt_template))))

    @cached_property
    def _taken(self) -> set[str]:
        return {fold(column) for column in self.named_columns()}

    @property
    def _write(self) -> Callable[[Any], str]:
        return as_whole_text if self.is_strict else as_text

    def _with_spacing(self, row: Row) -> Row:
        """A table's cells are trimmed, but in plain text a space at the end of one matters."""
        return as_in_file(row) if self.is_strict and self.chat_template == "none" else row

    def _value(self, row: Row, column: str) -> Any:
        if not has(row, column):
            flag = "--prompt_template" if self.prompt_template else "--prompt_column"
            raise ValueError(_not_found(row, flag, column))
        return lookup(row, column)

    def _read(self, items: Any, remarks: set[str] | None) -> list[Message]:
        if self.is_strict:
            return read_conversation(items, set() if remarks is None else remarks)
        return [{k: x for k, x in m.items() if k != "loss"} for m in read_messages(items)]


def _with_criterion(
    prompt: str | list[Message], criterion: Criterion, row: Row, system: str
) -> str | list[Message]:
    """In a conversation, it goes in the user's last message."""
    if isinstance(prompt, str):
        return criterion.ask(row, prompt, system)
    place = max(place for place, message in enumerate(prompt) if message["role"] == "user")
    before, last, after = prompt[:place], prompt[place], prompt[place + 1 :]
    kept = [x["content"] for x in before if not system or x["role"] != "system"]
    content = criterion.ask(row, last["content"], "\n".join([system, *kept]))
    return [*before, {**last, "content": content}, *after]


def _only(found: Sequence[str], what: str) -> str:
    if len(found) > 1:
        raise ValueError(
            f"{' and '.join(found)} could each be the {what}: choose with --{what}_column"
        )
    return found[0]


def _columns_of(row: Row) -> str:
    return name_list(name if has(row, name) else f"{name} (empty)" for name in row)


def _not_found(row: Row, flag: str, column: str) -> str:
    if lookup(row, column) is not MISSING:
        return f"{flag}: {column!r} is empty"
    head = fold(column).partition(".")[0]
    inner = [x for key in row if fold(key) == head for x in inner_columns(key, row[key])]
    return f"{flag}: {column!r} is not among the columns {name_list([*row, *inner])}"


def _not_a_prompt(column: str, value: Any) -> str:
    inner = inner_columns(column, value)
    fields = f"name a field with --prompt_column ({name_list(inner)}), or " if inner else ""
    return (
        f"the prompt ({column}) is neither text nor messages, but {value!r:.60}: {fields}pass "
        f"--prompt_template '{{{column}}}' for its JSON text"
    )


def _column_or_reply(column: str, source: Source) -> str:
    return (
        f"{column} and the last assistant message could each be the answer: choose with "
        f"--answer_column {column} or --answer_column {source.column}"
    )


def _check_final_turn(message: Message) -> None:
    if message["role"] != "assistant":
        raise ValueError(f"the answer ends with a message of the role {message['role']}")
    if not is_trained(message):
        raise ValueError("the last turn is marked as not to be trained, so the row has no answer")


def _refuse_unread_choices(row: Row, prompt_column: str, prompt: str) -> None:
    for column in layout_of(tuple(row)).choices:
        if is_filled(row, column) and as_text(value := lookup(row, column)) not in prompt:
            raise ValueError(
                f"{column} is not a list of choices, but {value!r:.60}: show it with "
                f"--prompt_template '{{{prompt_column}}} {{{column}}}', or leave it out with "
                f"--prompt_template '{{{prompt_column}}}'"
            )
