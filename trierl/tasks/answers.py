"""Finding the final answer in a completion, and reading it as a number or a choice."""

import re
from fractions import Fraction

from trierl.core.reasoning import split_reasoning

MAX_DIGITS = 200
MAX_ANSWER_CHARACTERS = 1000
TAIL_CHARACTERS = 4000  # of a completion with no marked answer, only the end is searched

_TEXT = r"\\(?:text|textbf|textrm|mathrm|mathbf|mbox)\s*\{([^{}]*)\}"
_DELIMITED = re.compile(
    r"\$\$([^$]+)\$\$|(?<!\\)\$([^$\n]*[^$\n\\])\$|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.S
)
_ANNOUNCED = re.compile(r"\banswer(?:\s+is\b|\W{0,2}\s*:)[\s:*]*", re.I)
# As in GSM8K. "#### 2. Add them" and "#### Step 2" are Markdown headings.
_HASHES = re.compile(r"####(?![ \t*]*(?:\d+[.):][ \t]+[^\W\d]|[^\W\d]{2}))([^\n#]*\d[^\n#]*)")
_RULED_OUT = re.compile(r"\bnot \(?[A-Z]\b\)?|\b[A-Z]\)? is (?:wrong|incorrect|not)\b")
_WORD = re.compile(r"[^\W\d_]{3}|(?<!\S)(?:is|or|so|to|of|in|it|be|at|by|we|on|as|if)(?!\S)", re.I)
_OPERATOR = r"(?:[-+*/^=<>\u00d7\u00f7\u00b7\u00b1]|\\[a-zA-Z]+)"
_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)"
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?)\s*(?:(?:(?P<whole>\d+)\s+)?(?P<top>-?{_DECIMAL})\s*/\s*(?P<bottom>{_DECIMAL})"
    rf"|(?P<size>{_DECIMAL})(?:(?:[eE]|\s*\*\s*10\^)(?P<power>[-+]?\d{{1,3}}))?)",
    re.ASCII,
)
_PLAIN_NOTATION = [
    (r"[\u2212\u2013]", "-"),
    (r"(?<=[\w)])\*\*(-?\d+|\([^()]*\))(?!\S*\*\*(?![\d(-]))", r"^{\1}"),  # and not **bold**
    (r"(?<![\\a-zA-Z])pi(?![a-zA-Z])|\u03c0", r"\\pi{}"),
    (r"(?:(?<![\\a-zA-Z])sqrt|\u221a)(?:\(([^()]*)\)|(\d+|[a-z]\b))", r"\\sqrt{\1\2}"),
    (r"\\pi\{\}(?![a-zA-Z])", r"\\pi"),
    (r"(?<![\d.,])(\d{1,3})[ \u00a0\u202f](\d{3})[ \u00a0\u202f](\d{3})(?![\d/])", r"\1\2\3"),
    (r"(?<![\d.,])(\d{1,3})[ \u00a0\u202f](\d{3})(?![\d/])", r"\1\2"),
    *(
        (rf"(?<=\d)\s*(?:\\text\{{\s*{word}\}}|{word}\b)", rf"e{power}")
        for word, power in [("thousand", 3), ("million", 6), ("billion", 9)]
    ),
]


def visible_answer(text: str) -> str:
    """What follows any reasoning, or of that the content of the last <answer> tags."""
    reply = split_reasoning(text)[1]
    before, is_closed, _ = reply.rpartition("</answer>")
    return (before.rpartition("<answer>")[2] if is_closed else reply).strip()


def last_boxed(text: str) -> str | None:
    """The content of the last \\boxed{}. It is empty if the text ends inside it."""
    if not (found := [*re.finditer(r"\\(?:boxed|fbox)\s*\{", text)]):
        return None
    start, depth = found[-1].end(), 1
    for brace in re.finditer(r"\\.|[{}]", text[start:], re.S):
        if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
            return text[start : start + brace.start()].strip()
    return ""


def is_prose(text: str) -> bool:
    """Does it have a word, outside LaTeX's commands?"""
    maths = re.sub(rf"{_TEXT}|\\(?:begin|end)\{{\w+\*?\}}|\\[a-zA-Z]+", " ", text)
    return bool(_WORD.search(maths))


def as_latex(text: str) -> str:
    """With what people write in plain text, such as 2**10, pi/2 or 5 million, in LaTeX."""
    for pattern, latex in _PLAIN_NOTATION:
        text = re.sub(pattern, latex, text)
    return text


def final_expression(text: str) -> str:
    """A box, a #### line, what "the answer is", or else the last expression. Empty if none.

    An expression is taken whole, so that the 7 of 3/7 or the 10 of 2^10 is never an answer.
    """
    text = as_latex(visible_answer(text))
    if (boxed := last_boxed(text)) is not None:
        return boxed[: MAX_ANSWER_CHARACTERS + 1]
    text = re.sub(r"\bnot \S*\d\S*", "", text[-TAIL_CHARACTERS:])
    if marked := _HASHES.findall(text):
        return _expressions(marked[-1].replace("!", ""))[0]
    if len(parts := _ANNOUNCED.split(text)) > 1 and (found := _expressions(parts[-1])):
        return found[0]
    return (_expressions(text) or [""])[-1]


def _expressions(text: str) -> list[str]:
    """Those between LaTeX's delimiters, and those with a digit in the text around them."""
    text, found, start = text.strip().replace("**", ""), [], 0
    if text and "\n" not in text and not is_prose(text) and not _DELIMITED.search(text):
        return [_trimmed(text)]
    for span in _DELIMITED.finditer(text):
        # The dollars of "$5 and $8" are money.
        if not (is_prose(content := span[span.lastindex or 0]) or text[span.end() :][:1].isdigit()):
            found += [*_plain_expressions(text[start : span.start()]), content.strip()]
            start = span.end()
    return found + _plain_expressions(text[start:])


def _plain_expressions(text: str) -> list[str]:
    runs: list[list[str]] = [[]]
    for word in re.findall(r"\S+|\n", re.sub(r"[^\x00-\u0dff\u2000-\u2bff]", "\n", text)):
        word = re.sub(r"^[^\W\d]{2,}[:=]|(?<=\d)-?[^\W\d_]{2,}\S*$", "", word)  # total=5, 5kg
        if word == "\n" or is_prose(word) or re.fullmatch(r"[a-z]{1,2}\^?\{?[23]\}?\W?", word):
            runs.append([])  # the last is a unit, such as cm^2
        elif runs[-1] and _continues(runs[-1][-1], word):
            runs[-1].append(word)
        elif word not in ("-", "*", "+") or runs[-1]:  # and not the bullet of a list
            runs.append([word])
    return [_trimmed(joined) for run in runs if re.search(r"\d", joined := " ".join(run))]


def _continues(before: str, word: str) -> bool:
    is_list = before.endswith(",") and bool(re.search(r"\d", before) and re.search(r"\d", word))
    is_mixed = before.lstrip("-").isdecimal() and bool(re.match(r"\d+/\d", word))
    is_operation = re.search(rf"{_OPERATOR}$", before) or re.match(rf"{_OPERATOR}", word)
    return is_list or is_mixed or bool(is_operation and not before.endswith("."))


def _trimmed(text: str) -> str:
    """Without the sentence's punctuation, or a bracket that the sentence opened or closed."""
    text = text.strip(" \"'`:;,=").rstrip(".?\"'`")
    if not re.search(r"[(\[]", text):
        text = text.rstrip(").")
    return text if re.search(r"[)\]]", text) else text.lstrip("(")


def plain_number(expression: str) -> Fraction | None:
    """The value of an integer, decimal, fraction or power of ten, with any unit. Else None."""
    text = re.sub(rf"(?<=[\d}}])(?:\s|\\[ ,;])*{_TEXT}(?:\^\{{?\d\}}?)?\s*$", _unit, expression)
    text = re.sub(_TEXT, r"\1", text).replace("{,}", ",")
    text = re.sub(r"\\[!,;]|\\?[$\u20ac\u00a3%\u00b0]|\^\{?\\circ\}?", "", text)
    part = r"\s*(?:\{([^{}]*)\}|(\d))"
    text = re.sub(rf"\\[dt]?frac{part}{part}", lambda x: f" {x[1] or x[2]}/{x[3] or x[4]}", text)
    text = re.sub(r"\s*(?:\\times|\\cdot|[x\u00d7])\s*10\^\{?([-+]?\d+)\}?", r"*10^\1", text)
    text = re.sub(r"^\((.*)\)$|(?<=\d)(?:\s*(?:[ckm]?m|k?g|ft|oz|lb)|!)$", r"\1", text.strip())
    if len(text) > MAX_DIGITS or not (found := _NUMBER.fullmatch(text)):
        return None
    top, bottom = (
        Fraction(digits.replace(",", ""))
        for digits in (found["top"] or found["size"], found["bottom"] or "1")
    )
    if not bottom:
        return None
    size = (int(found["whole"] or 0) + top / bottom) * Fraction(10) ** int(found["power"] or 0)
    return -size if found["sign"] == "-" else size


def _unit(found: re.Match) -> str:
    """Text after a number is its unit, unless it changes the number."""
    return found[0] if re.search(r"\d|illion|thousand|hundred|\bor\b", found[1]) else ""


def final_number(text: str) -> Fraction | None:
    """The final answer, or the last side of its equation, if that is a plain number."""
    expression = final_expression(text)
    if len(sides := re.split(r"(?<![<>!])=|\\approx", expression)) > 1 and ", " in expression:
        return None  # such as x = 1, y = 2
    return plain_number(sides[-1]) if len(sides) > 1 else plain_number(expression)


def final_choice(text: str) -> str | None:
    """The one letter that it chooses. None if it names several, and so hedges."""
    text = _RULED_OUT.sub("", visible_answer(text))
    boxed, announced = last_boxed(text), _ANNOUNCED.split(text)
    if boxed is not None:
        text = re.sub(_TEXT, r"\1", boxed)
    elif len(announced) > 1:
        text = announced[-1]
        if not re.search(r"\b(wait|actually)\b", text, re.I):  # it may change its mind
            text = re.split(r"\n\s*\w{2}|\b(?:because|since|as)\b", text)[0]
        else:
            text = f"one of {text}"
    elif confirmed := re.findall(r"\b([A-Z])[).*]* is (?:the )?(?:correct|right)\b", text):
        text = " or ".join(confirmed)
    text = text.strip().lstrip("*$([ ")
    if re.fullmatch(r"[a-zA-Z]\W*", text):
        return text[0].upper()
    if re.match(r"[A-Z][.):\]]", text):  # the choice's own words may follow
        others = re.findall(r"(?:^|\s|\()([A-Z])[.):](?=\s*\S)|\b(?:or|and) \(?([A-Z])\b", text)
        return text[0] if {"".join(x) for x in others} <= {text[0]} else None
    # "A" and "I" may be words.
    letters = set(re.findall(r"\b(?![AI] (?!or\b|and\b|is\b)[a-z]|I')([A-Z])\b", text))
    return letters.pop() if len(letters) == 1 else None
