"""The built-in rewards: does a completion give the answer? Each compares text with text."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from trierl.chat.reasoning import open_block, split_reasoning
from trierl.core.errors import UserError
from trierl.core.extras import require
from trierl.data.criteria import Criterion
from trierl.rewards.attempt import Attempt
from trierl.rewards.chosen_letter import final_choice
from trierl.rewards.code.code_judge import CodeJudge
from trierl.rewards.code.code_tests import TestColumns
from trierl.rewards.contains import contains
from trierl.rewards.json_schema import SchemaColumn, fits_schema
from trierl.rewards.maths.answers import visible_answer
from trierl.rewards.maths.grading import is_same_maths, is_same_number, reference, reference_number
from trierl.rewards.maths.math_judge import MathJudge
from trierl.rewards.maths.notation import is_prose

NAMES = "exact, number, math, choice, contains, format, json_schema, tests, regex, regex:PATTERN"
# Digits that name something, and have no value to compare: 007, 2024-01-05, 555-1234, 1.2.3, 4 1 2.
_LABEL = re.compile(r"0\d+|\d+(?:[-/.:]\d+){2,}|\d+-\d+|\d+(?: \d+)+")


class BuiltIn(NamedTuple):
    matches: Callable[[Attempt, str], bool]  # the second argument is one of the row's answers
    needs_answer: bool = True
    can_judge: Callable[[str], bool] = bool  # is this answer in the data one that it can compare?
    reads_question: bool = False
    reads_answers: bool = False  # where a row has them, though it needs none
    may_hang: bool = False  # the others take time in proportion to the text
    close: Callable[[], None] | None = None  # ends the processes that it compares in
    criterion: Criterion | None = None  # `matches` gets this part of the row, and not its answer
    set_time_limit: Callable[[float], None] | None = None  # takes --reward_timeout


def is_exactly(completion: str, answer: str) -> bool:
    """The whole completion, or what it gives after its reasoning or inside <answer> tags."""
    text = unicodedata.normalize("NFC", completion.strip())
    return text == answer or visible_answer(text) == (visible_answer(answer) or None)


def _math() -> BuiltIn:
    judge = MathJudge()
    return BuiltIn(
        partial(is_same_maths, judge),
        can_judge=_is_expression,
        reads_question=True,
        close=judge.close,
    )


def _json_schema() -> BuiltIn:
    require("jsonschema_rs", "--reward json_schema")
    return BuiltIn(fits_schema, needs_answer=False, reads_answers=True, criterion=SchemaColumn())


def _tests() -> BuiltIn:
    judge = CodeJudge()
    return BuiltIn(
        lambda attempt, tests: judge.passes(attempt.text, tests),
        needs_answer=False,
        close=judge.sandbox.close,
        criterion=TestColumns(),
        set_time_limit=judge.set_time_limit,
    )


def _is_expression(answer: str) -> bool:
    return bool(reference(answer).parts)


def _is_number(answer: str) -> bool:
    return reference_number(answer) is not None


def choice(attempt: Attempt, answer: str) -> bool:
    return final_choice(attempt.text) == (final_choice(answer) or "")


def think_and_answer(attempt: Attempt, answer: str) -> bool:
    """One <think> block and then one <answer> block, neither empty, and nothing outside them."""
    parts = [part.strip() for part in re.split(r"(</?(?:think|answer)>)", attempt.text)]
    has_tags = parts[1::2] == ["<think>", "</think>", "<answer>", "</answer>"]
    return has_tags and [bool(text) for text in parts[::2]] == [False, True, False, True, False]


def _is_pattern(answer: str) -> bool:
    try:
        return bool(re.compile(answer))
    except (re.error, OverflowError):
        return False


def _regex_matches(pattern: re.Pattern[str], completion: str) -> list[re.Match[str]]:
    """In the reply after any reasoning, unless the pattern itself names the reasoning's markers."""
    if open_block(completion):
        return []
    names_markers = re.search(r"(?i)think\\?[>\]]|channel\\?[|>]", pattern.pattern)
    return list(pattern.finditer(completion if names_markers else split_reasoning(completion)[1]))


def matches_answer(attempt: Attempt, answer: str) -> bool:
    return bool(_regex_matches(re.compile(answer), attempt.text))


def _regex(spec: str) -> BuiltIn:
    try:
        pattern = re.compile(spec.removeprefix("regex:"), re.DOTALL)
    except (re.error, OverflowError) as error:
        raise UserError(f"--reward {spec}: {error}") from error

    def matches(attempt: Attempt, answer: str) -> bool:
        found = _regex_matches(pattern, attempt.text)
        return bool(found) and (not pattern.groups or is_exactly(found[-1][1] or "", answer))

    return BuiltIn(matches, needs_answer=pattern.groups > 0, may_hang=True)


BUILT_IN = {
    "exact": BuiltIn(lambda attempt, answer: is_exactly(attempt.text, answer)),
    "number": BuiltIn(is_same_number, can_judge=_is_number, reads_question=True),
    "choice": BuiltIn(choice, can_judge=lambda answer: final_choice(answer) is not None),
    "contains": BuiltIn(contains, reads_question=True),
    "format": BuiltIn(think_and_answer, needs_answer=False),
    "regex": BuiltIn(matches_answer, can_judge=_is_pattern, may_hang=True),
}
MADE_WHEN_NAMED = {"math": _math, "json_schema": _json_schema, "tests": _tests}


def built_in(spec: str) -> BuiltIn | None:
    """The reward that a --reward names, if it is built in."""
    if spec.startswith("regex:"):
        return _regex(spec)
    make = MADE_WHEN_NAMED.get(spec)
    return make() if make else BUILT_IN.get(spec)


def suggest_reward(answers: Sequence[str]) -> str:
    """The built-in reward that best fits these answers from the data."""
    if all(re.fullmatch(r"\(?[A-J]\)?", answer) for answer in answers):
        return "choice"
    if any(map(_LABEL.fullmatch, answers)):
        return "exact"
    maths = [x for x in answers if re.search(r"####|\\boxed|</answer>", x) or not is_prose(x)]
    if len(maths) == len(answers) and all(map(_is_number, answers)):
        return "number"
    with_symbols = [x for x in answers if re.search(r"[\d\\]", x)]
    is_mostly_maths = min(len(maths), len(with_symbols)) > 0.8 * len(answers)
    has_notation = any(re.search(r"[-+*/^=<>(,\\]", x) for x in answers)  # unlike B12 or e4
    if is_mostly_maths and has_notation and all(map(_is_expression, answers)):
        return "math"
    return "exact"
