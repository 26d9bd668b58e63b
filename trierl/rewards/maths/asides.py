"""Numbers that come after an unmarked answer and only explain it, or have nothing to do with it."""

import re
from fractions import Fraction

from trierl.rewards.maths.givens import CONCLUDES, given_numbers, is_circumstance, numbers_in
from trierl.rewards.maths.mentions import DOUBT, Mention
from trierl.rewards.maths.notation import is_calculation, plain_number, sides_of

_CLOSING_REMARK = re.compile(
    r"\W*(?:(?:please |just )?(?:let me know|feel free)|(?:would|do) you (?:like|want|need)"
    r"|(?:i )?hope (?:this|that|it)"
    r"|if you(?:'d| would)? (?:like|want|need|have)\b.*\b(?:let me know|ask|i can)"
    r"|note\b.*\b(?:if|assum\w+))\b",
    re.I,
)
_OPENS_REASON = re.compile(r"(?<!\band)(?<!\bbut)(?<!\bthen) (?:by \w+ing|because|since)\b", re.I)
# After these, a reason has ended and the sentence goes on to its result.
_ENDS_REASON = re.compile(
    r"[,:;]|\b(?:gets?|gives?|giving|total|which|and [a-z]+)\b|^ by\b.*\b(?:is|are|was|equals)\b",
    re.I,
)
_REVISES = re.compile(
    rf"=|\b(?:{DOUBT}|actually|wait|no|rather|instead|mean|about|approx\w*|round\w*)\b", re.I
)
_TUPLE_OR_VARIABLE = re.compile(r",\D|\b[a-z]\b|\d[a-z]")
_OPENS_EXPLANATION = re.compile(r"\b(?:here(?:.s| is) (?:why|how)|explanation|breakdown)\b", re.I)

Groups = list[list[Mention]]


def without_asides(groups: Groups, question: str) -> Groups:
    """The groups up to the last that is no aside."""
    groups = list(groups)
    while len(groups) > 1:
        kept = _without_aside(groups, question)
        if len(kept) == len(groups):
            break
        groups = kept
    return groups


def _without_aside(groups: Groups, question: str) -> Groups:
    sentence_start = len(groups) - 1
    while sentence_start and not groups[sentence_start][0].starts_sentence:
        sentence_start -= 1
    sentence = _text_of(groups[sentence_start:])
    if sentence_start and _CLOSING_REMARK.match(sentence) and not _has_result(sentence):
        return groups[:sentence_start]
    for start in range(len(groups) - 1, sentence_start, -1):
        if _explains(groups[start:], groups[start - 1][-1], question):
            return groups[:start]
    earlier = [mention for group in groups[:-1] for mention in group]
    if all(is_circumstance(x, earlier, question) for x in groups[-1]):
        return groups[:-1]
    return groups


def _text_of(groups: Groups) -> str:
    first, *others = (mention for group in groups for mention in group)
    rest = "".join(x.before + x.expression for x in others)
    return first.lead + first.expression + rest + groups[-1][-1].tail


def _has_result(text: str) -> bool:
    return bool(re.search(rf"=|\b{CONCLUDES}\b", text, re.I))


def _explains(groups: Groups, answer: Mention, question: str) -> bool:
    """Detects "(9 eggs at $2)" and "by selling 9 eggs" at the end of the answer's sentence."""
    first, last = groups[0][0], groups[-1][-1]
    opens_bracket = "(" in first.lead + first.expression[:1]
    before_reason = _OPENS_REASON.split(first.lead)[0]
    if not opens_bracket and before_reason == first.lead:
        return False
    text = _text_of(groups)
    value = _value_of(answer)
    # A value that the rest goes on to use is a step of the working.
    if value in numbers_in(text) or _has_result(text) or _REVISES.search(text):
        return False
    # Asked how many eggs bring in $18, "She makes $18 by selling 9" answers 9.
    is_given = value in given_numbers(question)
    if not opens_bracket:
        return not is_given and not _ENDS_REASON.search(text.removeprefix(before_reason))
    closes_bracket = ")" in last.expression[-1:] + last.tail
    if not closes_bracket or text.count(")") > 1:
        return False
    if is_calculation(first.expression) and not _TUPLE_OR_VARIABLE.search(first.expression):
        return True
    # Brackets may belong to the answer, as in "The 2 lines meet at (3, 4)".
    return not is_given and not first.expression.startswith("(")


def _value_of(mention: Mention) -> Fraction | None:
    return plain_number(sides_of(mention.expression)[-1])


def is_headline(mention: Mention, question: str) -> bool:
    """Does the reply open with this value in bold, as the answer that it goes on to explain?"""
    if not mention.is_opening_bold or "\n" not in mention.after or "=" in mention.expression:
        return False
    has_words = re.search(r"\w", mention.before + mention.tail)
    if has_words and _value_of(mention) in given_numbers(question):
        return False
    is_alone = not mention.before.strip("# ") and re.fullmatch(r"(?: \w+){0,2} *", mention.tail)
    return bool(is_alone or _OPENS_EXPLANATION.search(mention.after))


def only_repeats_question(group: list[Mention], question: str) -> bool:
    """Detects "Each sells for $2", where the question gives that price."""
    text = _text_of([group])
    is_concluded = _has_result(text) or _REVISES.search(text)
    is_given = _value_of(group[0]) in given_numbers(question)
    return len(group) == 1 and is_given and not is_concluded
