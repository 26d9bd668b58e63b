"""The built-in rewards: does a completion give the answer? Each compares text with text."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from trierl.chat.reasoning import split_reasoning
from trierl.core.errors import UserError
from trierl.core.extras import require
from trierl.data.criteria import Criterion
from trierl.rewards.chosen_letter import final_choice
from trierl.rewards.code.code_judge import CodeJudge
from trierl.rewards.code.code_tests import TestColumns
from trierl.rewards.json_schema import SchemaColumn, fits_schema
from trierl.rewards.maths.answers import (
    MAX_ANSWER_CHARACTERS,
    final_number,
    final_parts,
    one_number,
    visible_answer,
)
from trierl.rewards.maths.math_judge import MathJudge
from trierl.rewards.maths.notation import is_prose

NAMES = "exact, number, math, choice, contains, format, json_schema, tests, regex, regex:PATTERN"


class BuiltIn(NamedTuple):
    matches: Callable[[str, str], bool]  # (completion, answer)
    needs_answer: bool = True
    can_judge: Callable[[str], bool] = bool  # this answer of the data's
    may_hang: bool = False  # the others take time in proportion to the text
    close: Callable[[], None] | None = None  # ends the processes that it compares in
    criterion: Criterion | None = None  # `matches` gets this part of the row, and not its answer
    set_time_limit: Callable[[float], None] | None = None  # takes --reward_timeout


def exact(completion: str, answer: str) -> bool:
    """The whole completion, or what it gives after its reasoning or inside <answer> tags."""
    text = unicodedata.normalize("NFC", completion.strip())
    return text == answer or visible_answer(text) == (visible_answer(answer) or None)


def _expected_parts(answer: str) -> list[str]:
    """The data's answer may be a worked solution, bare expressions or a word."""
    word = answer.strip("$ ")
    is_word = word.isalpha() and is_prose(word) and len(word) <= MAX_ANSWER_CHARACTERS
    return [word] if is_word else final_parts(answer, is_reference=True)


def _expected_number(answer: str) -> Fraction | None:
    return one_number(_expected_parts(answer))


def number(completion: str, answer: str) -> bool:
    if (expected := _expected_number(answer)) is None:
        raise ValueError(f"the answer {answer!r:.60} is no plain number; try --reward math")
    return final_number(completion) == expected


def _math() -> BuiltIn:
    judge = MathJudge()

    def matches(completion: str, answer: str) -> bool:
        reply = visible_answer(completion).rstrip(".")
        given = [reply] if reply.isalpha() and is_prose(reply) else final_parts(completion)
        return judge.have_same_parts(_expected_parts(answer), given)

    return BuiltIn(matches, can_judge=_is_expression, close=judge.close)


def _json_schema() -> BuiltIn:
    require("jsonschema", "--reward json_schema")
    # A schema's `pattern` is a regular expression.
    return BuiltIn(fits_schema, needs_answer=False, may_hang=True, criterion=SchemaColumn())


def _tests() -> BuiltIn:
    judge = CodeJudge()
    return BuiltIn(
        judge.passes,
        needs_answer=False,
        close=judge.sandbox.close,
        criterion=TestColumns(),
        set_time_limit=judge.set_time_limit,
    )


def _is_expression(answer: str) -> bool:
    return bool(_expected_parts(answer))


def choice(completion: str, answer: str) -> bool:
    return final_choice(completion) == (final_choice(answer) or "")


def contains(completion: str, answer: str) -> bool:
    """After any reasoning, in any case, and not as a part of a longer word or number."""
    reply = split_reasoning(completion)[1]
    text, wanted = (unicodedata.normalize("NFC", x).casefold() for x in (reply, answer))
    # From U+0E00 on, many scripts put no spaces between words.
    letter = r"[^\W\u0e00-\U0010ffff]"
    before = rf"(?<!{letter})" if re.match(letter, wanted) else ""
    after = rf"(?!{letter})" if re.match(letter, wanted[-1]) else ""
    if wanted[0].isdigit():  # nor after a minus sign, which a hyphen after a word is not
        before += r"(?<!negative )(?<!\d[.,/^])(?:(?<![-\u2212\u2013])(?<!-[$€£])|(?<=\w-))"
    after += r"(?![.,/^]\d)" if wanted[-1].isdigit() else ""
    return bool(re.search(before + re.escape(wanted) + after, text))


def think_and_answer(completion: str, answer: str) -> bool:
    """One <think> block and then one <answer> block, neither empty, and nothing outside them."""
    parts = [part.strip() for part in re.split(r"(</?(?:think|answer)>)", completion)]
    has_tags = parts[1::2] == ["<think>", "</think>", "<answer>", "</answer>"]
    return has_tags and [bool(text) for text in parts[::2]] == [False, True, False, True, False]


def _is_pattern(answer: str) -> bool:
    try:
        return bool(re.compile(answer))
    except (re.error, OverflowError):
        return False


def _regex(spec: str) -> BuiltIn:
    try:
        pattern = re.compile(spec.removeprefix("regex:"), re.DOTALL)
    except (re.error, OverflowError) as error:
        raise UserError(f"--reward {spec}: {error}") from error

    def matches(completion: str, answer: str) -> bool:
        found = list(pattern.finditer(completion))
        return bool(found) and (not pattern.groups or exact(found[-1][1] or "", answer))

    return BuiltIn(matches, needs_answer=pattern.groups > 0, may_hang=True)


BUILT_IN = {
    "exact": BuiltIn(exact),
    "number": BuiltIn(number, can_judge=lambda answer: _expected_number(answer) is not None),
    "choice": BuiltIn(choice, can_judge=lambda answer: final_choice(answer) is not None),
    "contains": BuiltIn(contains),
    "format": BuiltIn(think_and_answer, needs_answer=False),
    "regex": BuiltIn(
        lambda text, answer: bool(re.search(answer, text)), can_judge=_is_pattern, may_hang=True
    ),
}
MADE_WHEN_NAMED = {"math": _math, "json_schema": _json_schema, "tests": _tests}


def built_in(spec: str) -> BuiltIn | None:
    """The reward that a --reward names, if it is built in."""
    if spec.startswith("regex:"):
        return _regex(spec)
    make = MADE_WHEN_NAMED.get(spec)
    return make() if make else BUILT_IN.get(spec)


def suggest_reward(answers: Sequence[str]) -> str:
    """The built-in reward that best fits these answers of the data's."""
    if all(re.fullmatch(r"\(?[A-J]\)?", answer) for answer in answers):
        return "choice"
    is_worked = [bool(re.search(r"####|\\boxed|</answer>", answer)) for answer in answers]
    is_maths = [
        marked or not is_prose(answer) for answer, marked in zip(answers, is_worked, strict=True)
    ]
    if all(is_maths) and all(_expected_number(answer) is not None for answer in answers):
        return "number"
    has_symbols = sum(bool(re.search(r"[\d\\]", answer)) for answer in answers)
    is_mostly_maths = min(sum(is_maths), has_symbols) > 0.8 * len(answers)
    return "math" if is_mostly_maths and all(map(_is_expression, answers)) else "exact"
