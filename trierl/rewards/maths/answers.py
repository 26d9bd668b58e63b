"""Finding the final answer in a completion or in the data, and reading it as a number.

Everything that a text offers as its answer is read, so that a hedge never passes for one answer.
"""

import re
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from trierl.chat.reasoning import split_reasoning
from trierl.rewards.maths.asides import is_headline, only_repeats_question, without_asides
from trierl.rewards.maths.mentions import (
    BOX,
    DOUBT,
    SECOND_THOUGHT,
    Mention,
    are_offered_together,
    mentions_in,
    without_boxes,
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
from trierl.rewards.maths.units import Unit, unit_of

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
_ASKS_FOR_BOUND = re.compile(r"\b(?:minimum|maximum|least|most|fewest|smallest|largest)\b", re.I)
_INCLUSIVE_BOUND = re.compile(r"\b(?:at (?:least|most)|up to)[ $]*$", re.I)
_FOLLOWS_A_RIVAL = re.compile(r"(?:\bor|\\pm)\W*$", re.I)  # as in "forty or 42"
_CHANGED_AFTER = re.compile(
    r"\s*(?:[-+*] *[a-z](?! *\w)|\^(?!\{?\\circ)|\\(?:pm|pi|sqrt)\b)"
    r"|\s*is (?:wrong|incorrect|not (?:the answer|right|correct))"
    r"|\s*(?:squared|cubed|factorial|hundred|halves|thirds|tenths|hundredths"
    r"|and (?:a|one) (?:half|third|quarter))\b|\W*(?:\w+\W+)?or\b(?! not)",
    re.I,
)
# What makes "84 = 42" a step of the working, as in "half of 84 = 42" or "day 3 = 42".
_LABELS = re.compile(
    r"(?:\b(?:of|for|by|in|on|from|than|times|twice|day|week|month|year|sin|cos|tan|log|ln)"
    r"|[a-z] [-+*/]) $",
    re.I,
)
# An exact value, its unit and its decimal, as in "9\pi square units (about 28.27)".
_APPROXIMATION = re.compile(
    r"(\\pi|\\sqrt\{\d+\}|/\d+|\d\}\{\d+\})((?:\$|\\\))?(?: [a-z]+){0,2})"
    r" \((?:about|approximately|roughly| *\\approx) +(\d+\.\d+)\)"
)


class Answer(NamedTuple):
    """A final answer. It has no parts if the text was not understood."""

    parts: list[str]  # its expressions, in order
    units: frozenset[Unit] = frozenset()

    @property
    def distinct_parts(self) -> list[str]:
        return list(dict.fromkeys(self.parts))


def visible_answer(text: str) -> str:
    """The reply after any reasoning. If that has <answer> tags, only their content."""
    reply = split_reasoning(text)[1]
    *closed, rest = reply.split("</answer>")
    if not closed:
        return reply.strip()
    has_rival_after = re.search(rf"^\W*{DOUBT}\b|<answer>", rest, re.I)
    has_rival_before = re.search(r"\bor\s{0,9}<answer>", closed[0])
    if has_rival_after or has_rival_before:
        return ""
    contents = dict.fromkeys(block.rpartition("<answer>")[2].strip() for block in closed)
    return " or ".join(filter(None, contents))


def last_words(text: str) -> str:
    """The end of a long text, from the start of a word."""
    return text if len(text) <= TAIL_CHARACTERS else re.sub(r"^\S*", "", text[-TAIL_CHARACTERS:])


def _without_numbering(text: str) -> str:
    """Without the numbers of steps, headings, labels (horse #12) and a list that counts from 1."""
    text = re.sub(r"(?<=[a-z] )#\d+\b", "", text)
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
    """Put an announced symbolic answer, such as "y = x + z", in delimiters, to be read whole."""
    is_symbolic = _is_bare(found[2]) and re.search(r"[a-zA-Z]", found[2]) and "$" not in found[2]
    return rf"{found[1]}\({found[2]}\)" if is_symbolic else found[0]


def _mentions(text: str, boxes: list[str]) -> list[Mention]:
    text = re.sub(r"<<[^<>]*>>", "", text)  # GSM8K's calls of a calculator
    text = as_latex(text)
    bold = re.match(r"[^\n*]*\*\*([^\n*]+)\*\*", text)
    text = _without_numbering(text.replace("**", "")).strip()
    text = _APPROXIMATION.sub(r"\1 \\approx \3\2", text)
    if _is_bare(text):
        expression = text.strip("\"'`:;,= ").rstrip(".?\"'`")
        if is_working(expression) and expression.count("!") == 1:  # "2 + 4 = 6!"
            expression = expression.removesuffix("!")
        return [Mention(expression, "", "")]
    text = re.sub(rf"(?im)({ANNOUNCEMENT}[ :]*)(.+?)(?=\.?$)", _delimited, text)
    found, is_announced = [], False
    for mention in mentions_in(text, boxes):
        expression, before = mention.expression, mention.before[-200:]
        first, *others = sides_of(expression)
        if others and _LABELS.search(before) and plain_number(first) is not None:
            expression = expression.partition("=")[2].strip() or expression
            mention = replace(mention, before=mention.before + first + " = ")
        announced = _ANNOUNCED.search(before)
        if announced:  # "Answer:" may be only a heading over the working
            starts_prose = "\n" in announced[0] and len(mention.tail.split()) > 1
            is_heading = ":" in announced[0] and (is_working(expression) or starts_prose)
            is_announced = not is_heading
        else:
            is_announced = is_announced and not mention.starts_sentence
        if mention.tail.rstrip().endswith("="):  # "The answer is 2 dozen = 24"
            is_marked = mention.is_marked
        else:
            has_hashes = bool(re.search(r"####[^\w\n]*$", before))
            is_marked = mention.is_marked or is_announced or has_hashes
            is_announced = False
        found.append(replace(mention, expression=expression, is_marked=is_marked))
    if found and bold and found[0].expression in bold[1]:
        found[0] = replace(found[0], is_opening_bold=True)
    return found


def _groups(mentions: list[Mention]) -> list[list[Mention]]:
    """Runs of mentions that are offered together, without the values that the text denies."""
    groups: list[list[Mention]] = []
    for mention in mentions:
        if _DENIED.search(mention.lead):
            continue
        if groups and are_offered_together(groups[-1][-1], mention):
            groups[-1].append(mention)
        else:
            groups.append([mention])
    return groups


def _is_announced(mention: Mention) -> bool:
    return bool(_ANNOUNCED.search(mention.before[-200:]))


def _is_final_box(mention: Mention) -> bool:
    is_called_final = re.search(r"(?i)\bfinal answer\b", mention.before[-200:])
    return mention.is_boxed and bool(is_called_final)


def _without_steps(marked: list[list[Mention]]) -> list[list[Mention]]:
    """Without the boxes around steps of the working, which a later final answer outranks."""
    last = marked[-1][0]

    def is_step(group: list[Mention]) -> bool:
        box = group[0]
        if len(group) > 1 or not box.is_boxed or _is_announced(box) or _is_final_box(box):
            return False
        is_result = box.lead.rstrip().endswith("=") or is_working(box.expression)
        return _is_final_box(last) or (is_result and _is_announced(last))

    return [*(group for group in marked[:-1] if not is_step(group)), marked[-1]]


def _is_changed(group: list[Mention], question: str, is_reference: bool) -> bool:
    """Do the words or signs around these values make the answer something else?"""
    first, last = group[0], group[-1]
    if _CHANGED_AFTER.match(last.tail):
        return True
    if not is_working(first.expression) and _FOLLOWS_A_RIVAL.search(first.lead):
        return True
    if last.is_marked and not _is_announced(last):  # a box outranks words
        return bool(re.search(r"(?:[-^_]|\\sqrt\{|\\frac\{)$", last.lead))
    if is_working(last.expression):
        return False
    # "At least 5" is no hedge in a solution, or where the question asks for a minimum.
    is_asked_for = _ASKS_FOR_BOUND.search(question) and _INCLUSIVE_BOUND.search(last.lead)
    is_bound = not is_reference and not is_asked_for and _BOUND.search(last.lead)
    return bool(is_bound or _CHANGED_BEFORE.search(last.lead))


def _offered(
    mentions: list[Mention], question: str, is_reference: bool, is_cut_off: bool
) -> list[Mention]:
    """The marked mentions, or else the last one, with all that are offered together with them."""
    groups = _groups(mentions)
    marked = [group for group in groups if any(x.is_marked for x in group)]
    if marked:
        groups = _without_steps(marked)
    elif is_cut_off:  # its last number is only where the working had got to
        return []
    elif groups and not is_reference and is_headline(groups[0][0], question):
        # If the explanation ends on a value of its own, that must be the same one.
        groups = without_asides(groups, question)
        is_repeat = only_repeats_question(groups[-1], question)
        groups = groups[:1] if is_repeat or len(groups) == 1 else [groups[0], groups[-1]]
    else:
        groups = without_asides(groups, question)
        has_working = any(is_working(x.expression) or x.starts_sentence for x in mentions)
        if is_reference and not has_working:  # one sentence, as in "14 cats and 30 dogs"
            return [mention for group in groups for mention in group]
        groups = groups[-1:]
    if any(_is_changed(group, question, is_reference) for group in groups):
        return []
    return [mention for group in groups for mention in group]


def final_answer(
    text: str, question: str = "", *, is_reference: bool = False, is_cut_off: bool = False
) -> Answer:
    """What a completion gives as its final answer. `is_reference` is for the data's own answer."""
    text, boxes = without_boxes(visible_answer(text))
    if sum(map(len, boxes)) > TAIL_CHARACTERS:
        return Answer([])
    text = last_words(text)
    boxes = [re.sub(r"(?<!right)\.$", "", as_latex(box)) for box in boxes]
    early = len(boxes) - text.count(BOX)  # how many boxes are before the part that is read
    early_boxes = boxes[:early]
    mentions = _mentions(text, boxes[early:])

    if early_boxes and not any(x.is_marked for x in mentions):
        offered = []
    else:
        offered = _offered(mentions, question, is_reference, is_cut_off)
        if not offered:
            return Answer([])
        last = offered[-1]
        if is_cut_off and not last.is_boxed and last is mentions[-1] and not last.after:
            return Answer([])  # "The answer is 42" might have gone on to 420
        if any(map(_is_final_box, offered)):
            early_boxes = []

    offered = [*(Mention(box, "", "") for box in early_boxes), *offered]
    parts = [part for x in offered for part in parts_of(x.expression)]
    if sum(map(len, set(parts))) > MAX_ANSWER_CHARACTERS:
        return Answer([])
    units = (unit_of(sides_of(x.expression)[-1], x.tail) for x in offered)
    return Answer(parts, frozenset(filter(None, units)))


def final_parts(text: str, *, is_reference: bool = False) -> list[str]:
    """Each expression that the text gives as its final answer. Empty if that is not understood."""
    return final_answer(text, is_reference=is_reference).parts


def one_number(parts: list[str]) -> Fraction | None:
    """The plain number that every part is, or ends its equation with."""
    values = {plain_number(numeric_result(part) or "") for part in set(parts)}
    return values.pop() if len(values) == 1 else None


def final_number(text: str, question: str = "") -> Fraction | None:
    """The final answer, or the last side of its equation, if that is one plain number.

    With the question, the numbers that it gives are told apart from the answer.
    """
    return one_number(final_answer(text, question).parts)
