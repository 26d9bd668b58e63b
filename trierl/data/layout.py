"""Which of a row's columns could be its prompt, its answer and its choices, by their names."""

import re
from functools import lru_cache
from typing import NamedTuple

from trierl.data.values import fold

CHAT_COLUMNS = ("messages", "conversations")
PROMPT_COLUMNS = ("prompt", "question", "instruction", "problem", "query", *CHAT_COLUMNS)
SPARE_PROMPT_COLUMNS = ("input", "text")  # the prompt only when none of the above is there
ANSWER_COLUMNS = (
    *("answer", "output", "completion", "response", "target", "solution", "label", "ground_truth"),
    "reward_model.ground_truth",  # verl
)
FINAL_ANSWER_COLUMNS = ("final_answer", "expected_answer")
CHOICE_COLUMNS = ("choices", "options")
REPLY_COLUMNS = ("output", "completion", "response")  # these hold what a model is to write
ONE_CHOICE = re.compile(r"(option|choice|ending)[_ ]?(\d+|[a-j])")  # as in WinoGrande
PASSAGE_COLUMNS = ("context", "passage", "article", "document", "paragraph", "story", "body")
# Text that a question usually needs. Of these, only a passage has a known place in the prompt.
CONTEXT = re.compile(
    r"(\w+_)?(context|passage|article|document|paragraph)s?(_?\d+|_text)?"
    r"|story|body|premise|hypothesis|table|history|functions?|system_prompt"
    r"|sol\d|op([a-d]|\d)"  # choices in PIQA and MedMCQA, but elsewhere operands
)
KNOWN_COLUMNS = {*PROMPT_COLUMNS, *SPARE_PROMPT_COLUMNS, *ANSWER_COLUMNS, "system"}


class Layout(NamedTuple):
    """A column is listed whether or not a row has a value in it."""

    names: tuple[str, ...]  # every column, trimmed, and in lower case if it is a known one
    prompts: tuple[str, ...]
    spare_prompts: tuple[str, ...]
    answers: tuple[str, ...]
    other_answers: tuple[str, ...]  # named like final_answer
    choices: tuple[str, ...]
    may_have_choices: bool  # in those columns, or in columns A, B, C
    passages: tuple[str, ...]
    context: tuple[str, ...]  # the passages, and other text that a question usually needs
    single_choices: tuple[str, ...]  # named like option1


@lru_cache(maxsize=1024)
def layout_of(columns: tuple[str, ...]) -> Layout:
    """Cached, as a file has many rows and few sets of columns."""
    folded = [fold(column) for column in columns]

    def present(candidates: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(x for x in candidates if x in folded or x.partition(".")[0] in folded)

    pairs = list(zip(columns, folded, strict=True))
    like_answers = [x for x, name in pairs if name.endswith(("answer", "answers"))]
    return Layout(
        names=tuple(name if name in KNOWN_COLUMNS else x.strip() for x, name in pairs),
        prompts=present(PROMPT_COLUMNS),
        spare_prompts=present(SPARE_PROMPT_COLUMNS),
        answers=present(ANSWER_COLUMNS),
        other_answers=tuple(x for x in like_answers if fold(x) != "answer"),
        choices=present(CHOICE_COLUMNS),
        may_have_choices=bool(present(CHOICE_COLUMNS)) or {"A", "B", "C"} <= set(columns),
        passages=tuple(x.strip() for x, name in pairs if name in PASSAGE_COLUMNS),
        context=tuple(x.strip() for x, name in pairs if CONTEXT.fullmatch(name)),
        single_choices=tuple(x for x, name in pairs if ONE_CHOICE.fullmatch(name)),
    )
