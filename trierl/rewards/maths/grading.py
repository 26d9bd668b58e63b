"""The rewards `number` and `math`: is a completion's final answer the data's?"""

import re
from fractions import Fraction

from trierl.chat.reasoning import split_reasoning
from trierl.rewards.attempt import Attempt, without_echo
from trierl.rewards.maths.answers import (
    MAX_ANSWER_CHARACTERS,
    Answer,
    final_answer,
    one_number,
    visible_answer,
)
from trierl.rewards.maths.givens import is_unfinished
from trierl.rewards.maths.math_judge import MathJudge
from trierl.rewards.maths.notation import is_prose, name_of
from trierl.rewards.maths.units import asked_unit

_ASKS_FOR_ORDER = re.compile(
    r"\b(?:sort|arrange|rank|ascending|descending|respectively|(?<!any )order(?! to\b)"
    r"|(?:least|smallest|lowest|greatest|largest|highest) to)",
    re.I,
)
_ASKS_FOR_SET = re.compile(
    r"\b(?:solve|solutions|roots|zeroe?s|values|factors|divisors|eigenvalues|all|set|which"
    r"|any order)\b",
    re.I,
)
_WRITTEN_AS_SET = re.compile(r"\b(?:and|or)\b|\\(?:pm|lor|vee|\{)|\u00b1|\+/-")
_PLAIN_DECIMAL = re.compile(r"-?(?:0|[1-9][0-9]{0,14})(?:\.[0-9]{1,15})?")


def reference(answer: str, question: str = "") -> Answer:
    """The data's answer, which may be a worked solution, bare expressions or a word."""
    word = answer.strip("$ ")
    if _is_word(word):
        return Answer([word])
    return final_answer(answer, question, is_reference=True)


def reference_number(answer: str, question: str = "") -> Fraction | None:
    if not question and _PLAIN_DECIMAL.fullmatch(answer):  # every row of a file is checked
        return Fraction(answer)
    return one_number(reference(answer, question).parts)


def is_same_number(attempt: Attempt, answer: str) -> bool:
    expected = reference(answer, attempt.question)
    value = one_number(expected.parts)
    if value is None and reference_number(answer) is None:
        raise ValueError(f"the answer {answer!r:.60} is no plain number; try --reward math")
    given = _given(attempt)
    if value is None or one_number(given.parts) != value:
        return False
    return _is_as_asked(expected, given, attempt.question)


def is_same_maths(judge: MathJudge, attempt: Attempt, answer: str) -> bool:
    expected = reference(answer, attempt.question)
    given = _given(attempt)
    if not _is_as_asked(expected, given, attempt.question):
        return False
    if _is_ordered(expected, answer, attempt.question):
        return judge.have_same_order(expected.parts, given.parts)
    return judge.have_same_parts(expected.distinct_parts, given.distinct_parts)


def _is_word(text: str) -> bool:
    return text.isalpha() and is_prose(text) and len(text) <= MAX_ANSWER_CHARACTERS


def _given(attempt: Attempt) -> Answer:
    reply = without_echo(visible_answer(attempt.text), attempt.question)
    word = reply.strip().rstrip(".")
    if _is_word(word):
        return Answer([word])
    is_closed = "</answer>" in split_reasoning(attempt.text)[1]  # so the cut came after it
    return final_answer(reply, attempt.question, is_cut_off=attempt.is_cut_off and not is_closed)


def _is_as_asked(expected: Answer, given: Answer, question: str) -> bool:
    """Is it worked out, and in the right unit if it has one?"""
    if expected.units and not given.units <= expected.units:
        return False
    asked = None if expected.units else asked_unit(question)
    if asked and any(x.quantity == asked.quantity and x.name != asked.name for x in given.units):
        return False
    if len(expected.distinct_parts) != 1:
        return True
    # It may be said twice, as in "1/2, or 0.5".
    return not all(is_unfinished(expected.parts[0], x, question) for x in given.distinct_parts)


def _is_ordered(expected: Answer, answer: str, question: str) -> bool:
    """A list keeps its order, unless the question or the answer shows that it is a set."""
    if len(expected.distinct_parts) < 2 or any(map(name_of, expected.parts)):
        return False
    if _ASKS_FOR_ORDER.search(question):
        return True
    return not _ASKS_FOR_SET.search(question) and not _WRITTEN_AS_SET.search(answer)
