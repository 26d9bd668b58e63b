"""The expressions that a text mentions, and which of them it offers together."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from trierl.rewards.maths.notation import (
    SHORT_UNIT,
    TEXT,
    is_calculation,
    is_prose,
    is_working,
    name_of,
    plain_number,
    sides_of,
)

BOX = "\ue000"  # stands in the text for a box
DOUBT = r"(?:or|maybe|perhaps|possibly|alternatively|otherwise|versus|vs)"
COULD_BE = r"\b(?:(?:could|might|may)(?: also| well)?|can also) be"
SECOND_THOUGHT = rf"(?:\n|[.!?]\s)[^\w\n]{{0,9}}(?:{DOUBT}|actually|(?:no,? )?wait)\b"

_DELIMITED = re.compile(
    r"\$\$([^$]+)\$\$|(?<!\\)\$([^$\n]*[^$\n\\])\$|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.S
)
_OPERATOR = r"(?:[-+*/^=<>\u00d7\u00f7\u00b7\u2260\u2264\u2265]|\\[a-zA-Z]+)"
_BREAK = re.compile(r"\n|[.!?](?=[\s*]|$)")
_JOINING_WORDS = {"and", "to", "through", "also", "then", "but"}
_GLUED_WORD = re.compile(
    rf"(?<=\d)(?:-?[^\W\d_]{{3}}|{SHORT_UNIT}|st|nd|rd|th|[ap]m)[^\d\s]*[23]?\W*$"
)
_UNIT = re.compile(rf"(?:[a-z]{{1,2}}\^?\{{?[23]\}}?|{SHORT_UNIT})\W?")  # such as cm^2

Span = tuple[int, int, str]


@dataclass(frozen=True)
class Mention:
    expression: str
    before: str  # the text since the previous mention
    after: str  # and up to the next one
    is_marked: bool = False  # as the answer: by a box, by #### or by "the answer is"
    is_boxed: bool = False
    is_opening_bold: bool = False  # the text's first value, in bold on its first line

    @property
    def starts_sentence(self) -> bool:
        """Has a sentence ended since the previous mention?"""
        return bool(_BREAK.search(self.before))

    @property
    def lead(self) -> str:
        """What is before it in its sentence."""
        return _BREAK.split(self.before)[-1]

    @property
    def tail(self) -> str:
        """What is after it in its sentence."""
        return _BREAK.split(self.after)[0]


def without_boxes(text: str) -> tuple[str, list[str]]:
    """The text with BOX in place of each box, and their contents. Empty if it ends inside one."""
    text = text.replace(BOX, " ")
    kept, boxes = [], []
    start = depth = 0
    for mark in re.finditer(r"(\\(?:boxed|fbox)\s*\{)|\\.|[{}]", text, re.S):
        opens_box = bool(mark[1])
        if not depth:
            if opens_box:
                kept.append(text[start : mark.start()])
                start, depth = mark.end(), 1
        elif opens_box or mark[0] == "{":
            depth += 1
        elif mark[0] == "}":
            depth -= 1
            if not depth:
                content = text[start : mark.start()].strip()
                if content:
                    kept.append(BOX)
                    boxes.append(content)
                start = mark.end()
    if depth:
        return "", []
    return "".join([*kept, text[start:]]), boxes


def mentions_in(text: str, boxes: list[str]) -> list[Mention]:
    """Boxes, expressions between LaTeX's delimiters, and those with a digit in the text.

    An expression is taken whole, so that the 7 of 3/7 or the 10 of 2^10 is never one.
    """
    text = _DELIMITED.sub(_opened, text)
    spans = list(_spans(text))
    ends = [0, *(end for _, end, _ in spans)]
    starts = [*(start for start, _, _ in spans), len(text)]
    gaps = [text[end:start] for end, start in zip(ends, starts, strict=True)]
    found, contents = [], iter(boxes)
    for (*_, expression), before, after in zip(spans, gaps, gaps[1:], strict=False):
        mention = Mention(expression, before, after)
        if expression == BOX:
            mention = replace(mention, expression=next(contents), is_marked=True, is_boxed=True)
        found.append(mention)
    return found


def _opened(span: re.Match) -> str:
    """Delimited text as plain text, if it holds a box or only a unit."""
    content = re.sub(TEXT, r" \1 ", span[span.lastindex or 0])
    follows_number = span.string[: span.start()].rstrip(" ")[-1:].isdigit()
    is_unit = follows_number and re.fullmatch(rf"\s*(?:m|{SHORT_UNIT})\s*(?:\^\S+)?", content)
    if is_unit:
        return " "
    return re.sub(r"\\q?quad|\\[ ,;]", " ", f" {content} ") if BOX in content else span[0]


def _spans(text: str) -> Iterator[Span]:
    start = 0
    for span in _DELIMITED.finditer(text):
        content = span[span.lastindex or 0].strip()
        # The dollars of "$5 and $8" are money.
        is_money = span.lastindex == 2 and text[span.end() :][:1].isdigit()
        if content and not is_money and not is_prose(content):
            yield from _plain_spans(text, start, span.start())
            yield *span.span(), content.rstrip(".,")
            start = span.end()
    yield from _plain_spans(text, start, len(text))


def _plain_spans(text: str, start: int, end: int) -> Iterator[Span]:
    runs: list[list[Span]] = [[]]
    skipped = 0  # words since the last run's end
    # From U+0E00 on, many scripts put no spaces between words.
    words = re.compile(rf"{BOX}|\n|[^\s\u0e00-\u1fff\u2c00-\U0010ffff]+|\S")
    for found in words.finditer(text, start, end):
        word = re.sub(r"^[^\W\d]{2,}[:=]", "", found[0])  # total=5
        left = found.end() - len(word)
        word = _GLUED_WORD.sub("", word)  # 5kg
        span = left, left + len(word), word
        last = runs[-1][-1][2] if runs[-1] else ""
        if word == BOX:
            runs += [[span], []]
        elif re.fullmatch(r"\n|#+|[\u0e00-\u1fff\u2c00-\U0010ffff]", word):
            runs.append([])
        elif is_prose(word) or _UNIT.fullmatch(word):
            skipped += 1 if word[-1].isalpha() else 2
        elif last and _continues(runs[-1], word, skipped):
            runs[-1].append(span)
            skipped = 0
        elif word not in ("-", "*", "+", "="):  # and not the bullet of a list
            runs.append([span])
            skipped = 0
        else:
            runs.append([])
    for run in runs:
        joined = " ".join(word for *_, word in run)
        if joined == BOX or re.search(r"\d", joined):
            expression = _trimmed(joined, after=text[run[-1][1] :][:2])
            cut = joined.index(expression)
            yield run[0][0] + cut, run[-1][1] - (len(joined) - cut - len(expression)), expression


def _continues(run: list[Span], word: str, skipped: int) -> bool:
    before = run[-1][2]
    if skipped:  # the unit of "5 apples + 3 apples"
        return skipped == 1 and before[-1].isdigit() and word in (*"+-*/\u00d7\u00f7", r"\times")
    if before.endswith(":"):  # a label, as in "A: -3"
        return False
    if before.endswith(","):  # within a tuple
        joined = "".join(x for *_, x in run)
        return len(re.findall(r"[(\[{]", joined)) > len(re.findall(r"[)\]}]", joined))
    is_mixed = before.lstrip("-").isdecimal() and bool(re.match(r"\d+/\d", word))
    is_operation = re.search(rf"{_OPERATOR}$", before) or re.match(rf"{_OPERATOR}", word)
    is_bracket = before == "(" or word == ")"
    return is_mixed or is_bracket or bool(is_operation and not before.endswith("."))


def _trimmed(text: str, after: str) -> str:
    """Without the sentence's punctuation, or a bracket that the sentence opened or closed."""
    # "It is 5!" is an exclamation. "It is 5!." and "in 5! ways" have a factorial.
    is_factorial = re.search(r"\d![.,?]$", text) or re.fullmatch(r" [a-z]", after)
    text = text.strip(" \"'`:;,=").rstrip(".?\"'`").removeprefix(r"\approx ")
    if not is_factorial and not re.search(r"![^!]", text):  # as in 6!/2!
        text = text.rstrip("!")
    if not re.search(r"[(\[]", text):
        text = text.rstrip(").")
    return text if re.search(r"[)\]]", text) else text.lstrip("(")


def _words(text: str) -> list[str]:
    words = re.findall(r"(?<!\\)\b[^\W\d_]+", re.sub(r"\(?\b[a-zA-Z]\)", "", text).lower())
    return [word for word in words if word not in _JOINING_WORDS]


def _is_worked_out_by(first: Mention, second: Mention) -> bool:
    """Detects "44 times the weight of the cat, or 44 * 5 = 220", where "or" means "that is"."""
    calculation = sides_of(second.expression)[0]
    if first.is_marked or not is_working(second.expression) or not is_calculation(calculation):
        return False
    is_operand = first.expression.strip("$%") in re.findall(r"\d[\d,.]*", calculation)
    has_words = re.search(r"[a-z],? or $", second.before)
    return is_operand and bool(has_words)


def are_offered_together(first: Mention, second: Mention) -> bool:
    """Are these neighbours alternatives or members of a list, and not steps of the working?"""
    gap = second.before
    is_one_sentence = not second.starts_sentence
    if is_one_sentence and _is_worked_out_by(first, second):
        return False
    doubts = [rf"\b{DOUBT}\b" if is_one_sentence else SECOND_THOUGHT]
    if not is_working(second.expression):  # "half as tall, or 36/2 = 18"
        doubts.append(rf"(?:\b{DOUBT}|{COULD_BE})\W*$")
    if re.search("|".join(doubts), gap, re.I):
        return True
    if is_working(first.expression) or is_working(second.expression):
        return False
    is_bracketed = (gap + second.expression).startswith(" (")
    if is_bracketed and first.expression.startswith("$") and is_calculation(second.expression):
        return False  # "$18 (9 * 2)", which without the $ could be a product
    if "=" in gap:  # as in "3 boxes of pens = 18", where the first is part of the working
        is_number = plain_number(first.expression) is not None
        is_operand = re.search(r"[-+*/\u00d7\u00f7]|\b(?:x|times|of)\b", first.lead + gap)
        if not is_number or is_operand or re.search("/|frac", first.expression):
            return False
    between, lead, tail = _words(gap), _words(first.lead), _words(second.tail)
    if is_one_sentence:  # "41, 42", "41 cats and 42 cats", "it is 41, it is 42"
        return between in (tail[: len(between)], lead, tail + lead)
    names = name_of(first.expression), name_of(second.expression)
    values = [sides_of(x.expression)[-1] for x in (first, second)]
    if (all(names) and names[0] != names[1]) or any(map(is_calculation, values)):
        return False
    if second.is_marked:  # only a value that stands alone just before it is its rival
        is_alone = not names[0] and not re.search(r"[\w,=]", first.lead + first.tail)
        return is_alone and not between
    return between in (tail, tail + lead)
