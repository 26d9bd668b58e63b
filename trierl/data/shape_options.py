"""The flags and rewards that decide how a row of the user's own data is read."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from trierl.data.columns import READER_VERSION, Row
from trierl.data.criteria import Criterion
from trierl.data.images import NO_COLUMN, ImageColumns
from trierl.data.values import as_in_file, as_text, as_whole_text, fold

PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^\W\d][\w .-]*)\}")  # other braces, as in JSON, are text


@dataclass(frozen=True)
class ShapeOptions:
    """A column that is not named here is recognised by its name."""

    prompt_column: str = ""
    answer_column: str = ""
    list_answer: str = ""  # of an answer that is a list, "any" item is right, or only "all" of it
    reward_column: str = ""  # of the criteria
    image_column: str = ""  # one, several with commas between them, or "none"
    prompt_template: str = ""
    system_prompt: str = ""
    chat_template: str = "auto"
    needs_answer: bool = False
    has_tools: bool = False  # the messages after the last user message are then a demonstration
    has_environment: bool = False  # it may supply the prompt
    # Raises a ValueError for an answer that a reward cannot use.
    check_answer: Callable[[str], None] | None = field(default=None, compare=False)
    compares_numbers: bool = False  # a reward reads answers as numbers
    trains_all_turns: bool = False  # SFT also trains the assistant's turns inside a `prompt`
    reader_version: int = READER_VERSION
    criteria: Sequence[Criterion] = field(default=(), compare=False)  # such as tests or a schema

    @cached_property
    def is_strict(self) -> bool:
        """Reader version 1 is not: it trims texts, takes any role, and writes objects as JSON."""
        return self.reader_version > 1

    @cached_property
    def template_columns(self) -> list[str]:
        """The columns that --prompt_template names, in order and each once."""
        names = [name for name in PLACEHOLDER.findall(self.prompt_template) if name]
        return list(dict.fromkeys(names))

    def named_columns(self) -> list[str]:
        """The prompt's columns, if flags name them."""
        if self.template_columns:
            return self.template_columns
        return [self.prompt_column] if self.prompt_column else []

    @cached_property
    def folded_named_columns(self) -> set[str]:
        return {fold(column) for column in self.named_columns()}

    @cached_property
    def images(self) -> ImageColumns | None:
        """None if the model is given only the text."""
        if self.reader_version < 3 or self.image_column == NO_COLUMN:
            return None
        return ImageColumns(
            chosen=tuple(name for name in self.image_column.split(",") if name),
            in_template=frozenset(map(fold, self.template_columns)),
            answer=fold(self.answer_column),
            needs_file=self.has_environment and not self.image_column,
            keeps_paths=self.has_environment,
        )

    def image_marks(self, row: Row) -> list[str]:
        return self.images.marks_in(row) if self.images else []

    def write(self, value: Any) -> str:
        """A value as the model reads it, or is trained to write it."""
        return as_whole_text(value) if self.is_strict else as_text(value)

    def with_spacing(self, row: Row) -> Row:
        """Undo the trimming of a table's cells if there is no chat template to separate them."""
        return as_in_file(row) if self.is_strict and self.chat_template == "none" else row
