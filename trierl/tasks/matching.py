"""The built-in rewards: does a completion give the answer? Each compares text with text."""

import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction

from trierl.core.errors import UserError

Matcher = Callable[[str, str], bool]  # (completion, answer)

# A minus after a digit or letter is a subtraction or a hyphen. A comma joins only groups of three.
NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212])?[$€£]?"
    r"(?P<size>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:/(?P<over>[1-9]\d*))?",
    re.ASCII,
)
MAX_DIGITS = 200


def final_number(text: str) -> Fraction | None:
    """The first number after the last ####, as in GSM8K, or else the last number."""
    _, marked, ending = text.rpartition("####")
    found = (marked and NUMBER.search(ending)) or [None, *NUMBER.finditer(text)][-1]
    if not found or len(found[0]) > MAX_DIGITS:
        return None
    size = Fraction(found["size"].replace(",", "")) / int(found["over"] or 1)
    return -size if found["sign"] else size


def exact(completion: str, answer: str) -> bool:
    return unicodedata.normalize("NFC", completion.strip()) == answer


def number(completion: str, answer: str) -> bool:
    if (expected := final_number(answer)) is None:
        raise ValueError(f"the answer {answer!r:.60} has no number; choose another --reward")
    return final_number(completion) == expected


def contains(completion: str, answer: str) -> bool:
    """In any case, and not as a part of a longer word or number."""
    text, wanted = (unicodedata.normalize("NFC", x).casefold() for x in (completion, answer))
    # From U+0E00 on, many scripts put no spaces between words.
    letter = r"[^\W\u0e00-\U0010ffff]"
    before = rf"(?<!{letter})" if re.match(letter, wanted) else ""
    after = rf"(?!{letter})" if re.match(letter, wanted[-1]) else ""
    before += r"(?<!\d[.,])" if wanted[0].isdigit() else ""
    after += r"(?![.,]\d)" if wanted[-1].isdigit() else ""
    return bool(re.search(before + re.escape(wanted) + after, text))


def answer_as_regex(completion: str, answer: str) -> bool:
    return bool(re.search(answer, completion))


def built_in(spec: str) -> tuple[Matcher, bool] | None:
    """The matcher that a --reward names, if it is built in, and whether it needs an answer."""
    plain = {"exact": exact, "number": number, "contains": contains, "regex": answer_as_regex}
    if spec in plain:
        return plain[spec], True
    if not spec.startswith("regex:"):
        return None
    try:
        pattern = re.compile(spec.removeprefix("regex:"), re.DOTALL)
    except (re.error, OverflowError) as error:
        raise UserError(f"--reward {spec}: {error}") from error

    def regex(completion: str, answer: str) -> bool:
        matches = list(pattern.finditer(completion))
        return bool(matches) and (not pattern.groups or exact(matches[-1][1] or "", answer))

    return regex, pattern.groups > 0
