"""What a question gives, and so what an answer only repeats: its numbers and its expressions."""

import re
from fractions import Fraction
from functools import lru_cache

from trierl.rewards.maths.mentions import Mention, mentions_in, without_boxes
from trierl.rewards.maths.notation import (
    as_latex,
    is_calculation,
    is_working,
    plain_number,
    sides_of,
    without_unit,
)

QUESTION_CHARACTERS = 4000  # only this much of a question's end is read

_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = r"\d{1,3}(?:,\d{3}){1,9}(?!\d)(?:\.\d{1,50})?|\d{0,50}\.\d{1,50}|\d{1,50}"
_PREPOSITION = re.compile(
    r"\b(?:in|for|after|over|per|every|within|during|on|from|to|until|at|with|than|among|across|of)"
    r"(?: (?:the|all|an?|his|her|their|those|these|first|next|last|whole|entire))* $",
    re.I,
)
_DURATION_BEFORE = re.compile(r"\b(?:in|for|after|over|per|every|within|during)(?: the)? $", re.I)
_DURATION_AFTER = re.compile(r"[ -](?:second|minute|hour|day|night|week|month|year)s?\b", re.I)
CONCLUDES = r"(?:so|thus|therefore|hence|leaving|leaves|means)"
_LEADS_TO_RESULT = re.compile(rf"\b{CONCLUDES}\b|\b(?:is|are) $", re.I)
# These ask for the same value in another form.
_ASKS_FOR_FORM = re.compile(
    r"\b(?:expand|factori[sz]e|factor(?! of)|simplify|rationali[sz]e|lowest terms|simplest form"
    r"|reduce (?:the fraction|\W*(?:\d|d?frac)))",
    re.I,
)
_ASKS_TO_CONVERT = re.compile(r"\b(?:as|to|into) an? (?:\w+ )?(?:fraction|decimal|percent)", re.I)


def numbers_in(text: str) -> set[Fraction]:
    words = set(re.findall(r"[a-z]+", text.lower()))
    spelled = {Fraction(n) for n, word in enumerate(_NUMBER_WORDS.split()) if word in words}
    return spelled | {_value(digits) for digits in re.findall(_DIGITS, text)}


def given_numbers(question: str) -> set[Fraction]:
    return numbers_in(question[-QUESTION_CHARACTERS:])


def _value(digits: str) -> Fraction:
    return Fraction(digits.replace(",", ""))


def is_circumstance(mention: Mention, earlier: list[Mention], question: str) -> bool:
    """Detects the 3 of "She makes $18 in 3 days", which follows the answer in its sentence.

    `earlier` has all the mentions before it.
    """
    if mention.is_marked or mention.starts_sentence or mention.lead.rstrip().endswith("="):
        return False
    value = plain_number(mention.expression)
    if value is None:  # such as a time of day
        return mention.expression in question and bool(_PREPOSITION.search(mention.lead))
    given = given_numbers(question)
    is_given = value in given
    if _DURATION_BEFORE.search(mention.lead) and _DURATION_AFTER.match(mention.tail):
        # Asked how long she takes to make $18, the same sentence answers 3.
        return is_given or plain_number(earlier[-1].expression) not in given
    if _LEADS_TO_RESULT.search(mention.lead):
        return False
    if _follows_result(earlier):
        return is_given or value == 1 or any(value in numbers_in(x.expression) for x in earlier)
    noun = re.match(r" \w+", mention.tail)
    is_quoted = bool(noun and f"{mention.expression}{noun[0]}" in question)
    return is_given and (is_quoted or bool(_PREPOSITION.search(mention.lead)))


def _follows_result(earlier: list[Mention]) -> bool:
    """Has the last sentence of these mentions worked something out?"""
    for mention in reversed(earlier):
        if is_working(mention.expression) or mention.lead.rstrip().endswith("="):
            return True
        if mention.starts_sentence:
            break
    return False


def is_unfinished(expected: str, given: str, question: str) -> bool:
    """Is it the question's own expression, or a sum still to be done? Its value may be right."""
    wanted, found = (without_unit(sides_of(x)[-1]) for x in (expected, given))
    if _unspaced(expected) == _unspaced(given):
        return False
    question = question[-QUESTION_CHARACTERS:]
    wanted_value, value = plain_number(wanted), plain_number(found)
    is_equation = len(sides_of(expected)) > 1 and wanted_value is None
    if is_equation and len(sides_of(given)) > 1 and _unspaced(given) in _unspaced(question):
        return True
    if _operands(wanted) == _operands(found):
        return False
    asked = _expressions(question)
    is_repeated = _operands(found) in asked
    asks_for_form = bool(_ASKS_FOR_FORM.search(question))
    if value is None:
        is_sum = wanted_value is not None and is_calculation(found)
        is_copied = _unspaced(found) in _unspaced(question)
        return is_sum or is_repeated or is_copied or asks_for_form
    if re.search("/|frac", found):
        if value.denominator == 1:  # 84/2
            return True
        if str(value.denominator) not in _operands(found):  # 6/8
            return is_repeated or asks_for_form
    return is_repeated and (len(asked) == 1 or bool(_ASKS_TO_CONVERT.search(question)))


def _operands(expression: str) -> tuple[str, ...]:
    """Its numbers, variables and functions in sorted order: the same for 6 * 7 and 7 x 6."""
    text = re.sub(r"\\[!,;]|\{,\}", "", expression)
    text = re.sub(r"\\(?:[dt]?frac|times|cdot|div|left|right|text\w*|math\w+)", " ", text)
    tokens = re.findall(rf"({_DIGITS})|(\\[a-zA-Z]+|[a-zA-Z!])", text)
    return tuple(sorted(str(_value(digits)) if digits else name for digits, name in tokens))


@lru_cache(maxsize=1024)
def _expressions(question: str) -> frozenset[tuple[str, ...]]:
    """The operands of each expression in the question."""
    text, boxes = without_boxes(question)
    mentions = mentions_in(as_latex(text), boxes)
    return frozenset(_operands(side) for x in mentions for side in sides_of(x.expression))


def _unspaced(text: str) -> str:
    return re.sub(r"\\left|\\right|[\s{}$]", "", text)
