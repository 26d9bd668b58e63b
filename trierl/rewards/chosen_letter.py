"""Finding the letter that a completion chooses."""

import re

from trierl.rewards.maths.answers import ANNOUNCEMENT, last_words, visible_answer
from trierl.rewards.maths.mentions import BOX, COULD_BE, DOUBT, SECOND_THOUGHT, without_boxes
from trierl.rewards.maths.notation import TEXT

# "A" and "I" may be words.
_LETTER = rf"\b(?![AI] (?!{DOUBT}\b|and\b|is\b|to\b|as\b)[a-z]|I')([A-Z])\b"
_RULED_OUT = re.compile(
    r"\b[nN]ot \(?[A-Z]\b\)?(?:,? n?or \(?[A-Z]\b\)?)*|\b[A-Z]\)? is (?:wrong|incorrect|not)\b"
)


def final_choice(text: str) -> str | None:
    """The one letter that it chooses. None if it names several, and so hedges."""
    text, boxes = without_boxes(visible_answer(text))
    boxes = [re.sub(TEXT, r"\1", box) for box in boxes]
    text = _RULED_OUT.sub("", last_words(text))
    first_mark = re.search(rf"{BOX}|{ANNOUNCEMENT}", text, re.I)
    contents = iter(boxes[len(boxes) - text.count(BOX) :])
    text = re.sub(BOX, lambda _: f"({next(contents)})", text)
    announced = [_before_reasons(x) for x in re.split(ANNOUNCEMENT, text, flags=re.I)[1:]]
    # An announcement with no letter, such as "the answer is below", says nothing.
    said = [*boxes, *(x for x in announced if re.search(r"\b[B-HJ-Z]\b", x) or _letter(x))]
    confirmed = re.findall(r"\b([A-Z])[).*]* is (?:also )?(?:the )?(?:correct|right)\b", text)
    if not said and not announced:
        said = confirmed or [text]
    letters = set(map(_letter, said))
    letter = letters.pop() if len(letters) == 1 else None
    if not letter:
        return None
    # Before the sentence with the first mark, it may weigh the choices.
    start = max(text.rfind(x, 0, first_mark.start()) for x in (". ", "\n")) if first_mark else 0
    return None if _has_rival(text[max(start, 0) :], letter) else letter


def _before_reasons(text: str) -> str:
    text = text.lstrip(":* \t\n")
    if re.search(r"\b(wait|actually)\b", text, re.I):  # it may change its mind
        return f"one of {text}"
    return re.split(r"\n[ \t]*\w{2}|\b(?:because|since|as(?! well| is))\b", text)[0]


def _letter(text: str) -> str | None:
    text = text.strip().lstrip("*$([ ")
    if re.fullmatch(r"[a-zA-Z]\W*", text):
        return text[0].upper()
    if re.match(r"[A-Z][.):\]]", text):  # the choice's own words may follow
        others = re.findall(r"(?:^|\s|\()([A-Z])[.):](?=\s*\S)|\b(?:or|and) \(?([A-Z])\b", text)
        return text[0] if {"".join(x) for x in others} <= {text[0]} else None
    letters = set(re.findall(_LETTER, text))
    return letters.pop() if len(letters) == 1 else None


def _has_rival(text: str, letter: str) -> bool:
    """Is another letter listed beside this one, or offered in its place?"""
    glue = rf"(?:[^\w]|\b(?i:{DOUBT}|and|to|as well as|option)\b){{1,12}}"
    other = rf"(?!{letter}){_LETTER}"
    doubt = rf"(?i:{SECOND_THOUGHT}|{COULD_BE})\b"
    instead = rf"{doubt}[^.\n]{{0,40}}{other}"
    is_listed = rf"\b{letter}{glue}{other}(?![).:]* \w+ )|{other}{glue}{letter}\b"
    return bool(re.search(f"{is_listed}|{instead}", text))
