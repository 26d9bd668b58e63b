"""Finding the final answer in a completion or in the data, and reading it as a number.

Everything that a text offers as its answer is read, so that a hedge never passes for one answer.
"""

import re
from dataclasses import replace
from fractions import Fraction

from trierl.chat.reasoning import split_reasoning
from trierl.rewards.maths.mentions import (
    BOX,
    DOUBT,
    SECOND_THOUGHT,
    Mention,
    are_offered_together,
    mentions_in,
)
from trierl.rewards.maths.notation import (
    as_latex,
    is_prose,
    is_working,
    numeric_result,
    parts_of,
    plain_number,
    sides_of,
)

MAX_ANSWER_CHARACTERS = 1000  # of all its parts
TAIL_CHARACTERS = 4000  # boxes count anywhere, but only this much of the end is read

ANNOUNCEMENT = r"\banswers?(?:\s+(?:is|are|(?:[wc]ould|will|must|should|might) be)\b|\W{0,2}\s*:)"
_ANNOUNCED = re.compile(
    rf"{ANNOUNCEMENT}(?:\W|\b(?:about|approximately|exactly|either|probably|also|between|just"
    rf"|simply|therefore|thus|indeed|equal to|{DOUBT})\b)*$",
    re.I,
)
# "#### 2. Add them" is a Markdown heading, and "#### 2" is GSM8K's mark.
_HEADING = re.compile(rf"####[ \t*]*\d+(?!{SECOND_THOUGHT}|\. it\b)[.):](?=[ \t]+[^\W\d])", re.I)
_DENIED = re.compile(
    r"(?:\bnot|n't|\bneither|\bnor|\bnever|\bcannot)(?: be| equal(?: to)?)?[ $]*$", re.I
)
# With these words beside it, the answer is not the value that is written.
_CHANGED_BEFORE = re.compile(
    r"\b(?:(?:half|third|quarter|root|square|cube|factorial|negative|opposite) of|twice|negative"
    r"|minus|log|ln|sin|cos|tan)[ $]*$|(?:[<>\u2260\u2264\u2265]|\\[lgn]eq?)\s*$",
    re.I,
)
_BOUND = re.compile(
    r"\b(?:(?:more|less|fewer|greater|larger|smaller|other) than|at (?:least|most)|up to"
    r"|(?:is|be) (?:over|under|above|below))[ $]*$",
    re.I,
)
_FOLLOWS_A_RIVAL = re.compile(r"(?:\bor|\\pm)\W*$", re.I)  # as in "forty or 42"
_CHANGED_AFTER = re.compile(
    r"\s*(?:[-+*] *[a-z](?! *\w)|\^(?!\{?\\circ)|\\(?:pm|pi|sqrt)\b)"
    r"|\s*is (?:wrong|incorrect|not (?:the answer|right|correct))"
    r"|\s*(?:squared|cubed|factorial|hundred|halves|thirds|tenths|hundredths"
    r"|and (?:a|one) (?:half|third|quarter))\b|\W*(?:\w+\W+)?or\b(?! not)",
    re.I,
)
# What makes "84 = 42" a step of the working, as in "half of 84 = 42" or "day 3 = 42".
_LABELS = re.compile(r"\b(?:of|for|by|in|on|from|than|times|twice|day|week|month|year) $", re.I)


def visible_answer(text: str) -> str:
    """What follows any reasoning, or of that the content of its <answer> tags."""
    reply = split_reasoning(text)[1]
    *closed, rest = reply.split("</answer>")
    if not closed:
        return reply.strip()
    if re.search(rf"^\W*{DOUBT}\b|<answer>", rest, re.I) or re.search(
        r"\bor\s{0,9}<answer>", closed[0]
    ):
        return ""
    contents = dict.fromkeys(block.rpartition("<answer>")[2].strip() for block in closed)
    return " or ".join(filter(None, contents))


def without_boxes(text: str) -> tuple[str, list[str]]:
    """The text with BOX in place of each box, and their contents. Empty if it ends inside one."""
    text, kept, boxes = text.replace(BOX, " "), [], []
    start = depth = 0
    for mark in re.finditer(r"(\\(?:boxed|fbox)\s*\{)|\\.|[{}]", text, re.S):
        if depth:
            if not (depth := depth + {"{": 1, "}": -1}.get("{" if mark[1] else mark[0], 0)):
                if content := text[start : mark.start()].strip():
                    kept.append(BOX)
                    boxes.append(content)
                start = mark.end()
        elif mark[1]:
            kept.append(text[start : mark.start()])
            start, depth = mark.end(), 1
    return ("", []) if depth else ("".join([*kept, text[start:]]), boxes)


def last_words(text: str) -> str:
    """The end of a long text, from the start of a word."""
    return text if len(text) <= TAIL_CHARACTERS else re.sub(r"^\S*", "", text[-TAIL_CHARACTERS:])


def _without_numbering(text: str) -> str:
    """Without the numbers of steps, of headings and of a list that counts from 1."""
    text = re.sub(r"(?i)\bstep \d+\b", "step", _HEADING.sub("", text))
    lines, following = [], 1
    for line in text.split("\n"):
        found = re.match(r"[ \t#*]*\(?(\d{1,2})[.)](?=\s+\S|\s*$)", line)
        if found and int(found[1]) in (1, following) and (following > 1 or line[found.end() :]):
            line, following = line[found.end() :], int(found[1]) + 1
        lines.append(line)
    return "\n".join(lines)


def _is_bare(text: str) -> bool:
    """Is it mathematics alone, with no words or delimiters around it?"""
    has_markup = re.search(rf"\n|[.?]\s|####|{BOX}|(?<!\\)\$.*\$|\\[(\[]", text)
    are_sums = text.count("=") > 1 and ", " in text and not re.search("[a-z]", text)
    return bool(text) and not has_markup and not are_sums and not is_prose(text)


def _delimited(found: re.Match) -> str:
    """Delimiters make a mention of an announced answer that has no digit, or has spaces."""
    is_symbolic = _is_bare(found[2]) and re.search(r"[a-zA-Z]", found[2]) and "$" not in found[2]
    return rf"{found[1]}\({found[2]}\)" if is_symbolic else found[0]


def _mentions(text: str, boxes: list[str]) -> list[Mention]:
    text = re.sub(r"<<[^<>]*>>", "", text)  # GSM8K's calls of a calculator
    text = _without_numbering(as_latex(text).replace("**", "")).strip()
    if _is_bare(text):
        return [Mention(text.strip("\"'`:;,= ").rstrip(".?\"'`"), "", "")]
    text = re.sub(rf"(?im)({ANNOUNCEMENT}[ :]*)(.+?)(?=\.?$)", _delimited, text)
    found, is_announced = [], False
    for mention in mentions_in(text, boxes):
        expression, before = mention.expression, mention.before[-200:]
        first, *others = sides_of(expression)
        if others and _LABELS.search(before) and plain_number(first) is not None:
            expression = expression.partition("=")[2].strip() or expression
            mention = replace(mention, before=mention.before + first + " = ")
        if announced := _ANNOUNCED.search(before):  # "Answer:" may head the working
            is_announced = ":" not in announced[0] or not (
                is_working(expression) or ("\n" in announced[0] and len(mention.tail.split()) > 1)
            )
        else:
            is_announced = is_announced and mention.lead == mention.before
        if mention.tail.rstrip().endswith("="):  # "The answer is 2 dozen = 24"
            is_marked = mention.is_marked
        else:
            has_hashes = bool(re.search(r"####[^\w\n]*$", before))
            is_marked, is_announced = mention.is_marked or is_announced or has_hashes, False
        found.append(replace(mention, expression=expression, is_marked=is_marked))
    return found


def _offered(mentions: list[Mention], is_reference: bool) -> list[Mention]:
    """Those that are marked, or else the last, with all that are offered together with them."""
    mentions = [x for x in mentions if not _DENIED.search(x.lead)]
    groups: list[list[Mention]] = []
    for mention in mentions:
        if groups and are_offered_together(groups[-1][-1], mention):
            groups[-1].append(mention)
        else:
            groups.append([mention])
    groups = [group for group in groups if any(x.is_marked for x in group)] or groups[-1:]
    if any(_is_changed(group, is_reference) for group in groups):
        return []
    return [mention for group in groups for mention in group]


def _is_changed(group: list[Mention], is_reference: bool) -> bool:
    """Do the words or signs around these values make the answer something else?"""
    first, last = group[0], group[-1]
    if _CHANGED_AFTER.match(last.tail):
        return True
    if not is_working(first.expression) and _FOLLOWS_A_RIVAL.search(first.lead):
        return True
    if last.is_marked and not _ANNOUNCED.search(last.before[-200:]):  # a box outranks words
        return bool(re.search(r"(?:[-^_]|\\sqrt\{|\\frac\{)$", last.lead))
    # A solution that ends "at least 5" is no hedge: it answers a question about a minimum.
    is_bound = not is_reference and _BOUND.search(last.lead)
    return not is_working(last.expression) and bool(is_bound or _CHANGED_BEFORE.search(last.lead))


def final_parts(text: str, *, is_reference: bool = False) -> list[str]:
    """Each expression that the text gives as its final answer. Empty if that is not understood.

    A reference of one sentence with no mark is all answer, and no working.
    """
    text, boxes = without_boxes(visible_answer(text))
    if sum(map(len, boxes)) > TAIL_CHARACTERS:
        return []
    text, boxes = last_words(text), [re.sub(r"(?<!right)\.$", "", as_latex(box)) for box in boxes]
    unread = len(boxes) - text.count(BOX)
    mentions = _mentions(text, boxes[unread:])
    is_all_answer = is_reference and not any(
        x.is_marked or is_working(x.expression) or x.lead != x.before for x in mentions
    )
    offered = mentions if is_all_answer else _offered(mentions, is_reference)
    if unread and not any(x.is_marked for x in mentions):
        offered = []
    elif not offered:
        return []
    expressions = [*boxes[:unread], *(x.expression for x in offered)]
    parts = [*dict.fromkeys(part for x in expressions for part in parts_of(x))]
    return parts if sum(map(len, parts)) <= MAX_ANSWER_CHARACTERS else []


def one_number(parts: list[str]) -> Fraction | None:
    """The plain number that every part is, or ends its equation with."""
    values = {plain_number(numeric_result(part) or "") for part in parts}
    return values.pop() if len(values) == 1 else None


def final_number(text: str) -> Fraction | None:
    """The final answer, or the last side of its equation, if that is one plain number."""
    return one_number(final_parts(text))
