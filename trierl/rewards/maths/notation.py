"""Reading one mathematical expression: its notation, its parts, its unit and its value."""

import re
from fractions import Fraction

MAX_DIGITS = 200

TEXT = r"\\(?:text|textbf|textrm|mathrm|mathbf|mbox)\s*\{([^{}]*)\}"
SHORT_UNIT = r"(?:[ckm]m|[km]g|m[lL]|ft|in|yd|mi|oz|lbs?|hrs?|sq|[kKMGT][bB])"
_SPACE = r"(?:\s|~|\\[ ,;:]|\\q?quad)"
_WORD = re.compile(r"[^\W\d_]{3}|(?<!\S)(?:is|or|so|to|of|in|it|be|at|by|we|on|as|if)(?!\S)", re.I)
# A letter that touches its number is a variable, as in 3m.
_UNIT = re.compile(
    rf"(?<=[\d}})a-z])(?:{_SPACE}*{TEXT}|{_SPACE}+(?:[a-zA-Z]{{3,}}|[mg])"
    rf"|(?<![a-z]){_SPACE}*{SHORT_UNIT})(?:/[a-z]+)?(?:\^\{{?\d\}}?|[\u00b2\u00b3])?\s*$"
)
_NOT_A_UNIT = re.compile(
    r"\d|illion|thousand|hundred|^\W*[ei]\W*$"
    r"|\b(?:or|and|not|more|less|least|most|squared|cubed|factorial|half|halves|thirds|tenths)\b"
)
_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)"
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?)\s*(?:(?:(?P<whole>\d+)\s+)?(?P<top>-?{_DECIMAL})\s*/\s*(?P<bottom>{_DECIMAL})"
    rf"|(?P<size>{_DECIMAL})(?:(?:[eE]|\s*\*\s*10\^)(?P<power>[-+]?\d{{1,3}}))?)",
    re.ASCII,
)
_BETWEEN_NUMBERS = r"(?<=[\d%)]) +(?:{}) +(?=\(?\\?\$?\.?\d)"
_PLAIN_NOTATION = [
    (r"[\u2212\u2013]", "-"),
    (r"\u00b1|\+/-|(?i:\bplus or minus\b|\bgive or take\b)", r" \\pm "),
    (r"(?<=[\w)])\u00b2", "^2"),
    (r"(?<=[\w)])\u00b3", "^3"),
    (r"\u2248", r" \\approx "),
    (_BETWEEN_NUMBERS.format("plus"), " + "),
    (_BETWEEN_NUMBERS.format("minus"), " - "),
    (_BETWEEN_NUMBERS.format("x|times|multiplied by"), r" \\times "),
    (r"(\d [a-z]{2,}) x (?=\$?\d)", r"\1 \\times "),
    (_BETWEEN_NUMBERS.format("divided by"), " / "),
    (r"(?i)(?:\\text\{ *)?\b(?:negative|minus)\b[ }*]{1,4}(?=\\?\$?\d)", "-"),
    (r"(?<=[\w)])\*\*(-?\d+|\([^()]*\))(?!\S{0,80}\*\*(?![\d(-]))", r"^{\1}"),  # not **bold**
    (r"(?<![\\a-zA-Z])pi(?![a-zA-Z])|\u03c0", r"\\pi{}"),
    (r"(?:(?<![\\a-zA-Z])sqrt|\u221a)(?:\(([^()]*)\)|(\d+|[a-z]\b))", r"\\sqrt{\1\2}"),
    (r"\\pi\{\}(?![a-zA-Z])", r"\\pi"),
    (r"(?<=\d)/(?!sin|cos|tan|log|exp)(?=[a-z]{3})", " "),  # the rate of $84/week
    (r"(?<![\d.,])(\d{1,3})[ \u00a0\u202f](\d{3})[ \u00a0\u202f](\d{3})(?![\d/])", r"\1\2\3"),
    (r"(?<![\d.,])(\d{1,3})[ \u00a0\u202f](\d{3})(?![\d/])", r"\1\2"),
    *(
        (rf"(?<=\d)\s*(?:\\text\{{\s*{word}\}}|{word}\b)", rf"e{power}")
        for word, power in [("thousand", 3), ("million", 6), ("billion", 9), ("trillion", 12)]
    ),
]
_PUNCTUATION = re.compile(
    r"(?P<thousands>(?<![\d.])\d{1,3}(?:(?:,|,\\!|\{,\})\d{3})+(?!\d))"
    r"|(?P<separator>[,;]|\\text\s*\{[\s,]*(?:or|and)\s*\}|\b(?:or|and)\b|\\(?:lor|vee)\b)"
    r"|(?P<equals>(?<![<>!])=|\\approx)"
    r"|(?P<opening>\\?[(\[{]|\\langle|\\begin)|(?P<closing>\\?[)\]}]|\\rangle|\\end)|\\."
)


def is_prose(text: str) -> bool:
    """Does it have a word, outside LaTeX's commands?"""
    maths = re.sub(rf"{TEXT}|\\(?:begin|end)\{{\w+\*?\}}|\\[a-zA-Z]+", " ", text)
    return bool(_WORD.search(maths))


def as_latex(text: str) -> str:
    """With what people write in plain text, such as 2**10, pi/2 or 5 million, in LaTeX."""
    for pattern, latex in _PLAIN_NOTATION:
        text = re.sub(pattern, latex, text)
    return text


def _split(expression: str, kind: str) -> list[str]:
    """At this kind of punctuation, outside brackets."""
    pieces, start, depth = [], 0, 0
    for mark in _PUNCTUATION.finditer(expression):
        depth += (mark.lastgroup == "opening") - (mark.lastgroup == "closing")
        if mark.lastgroup == kind and not depth:
            pieces.append(expression[start : mark.start()])
            start = mark.end()
    pieces.append(expression[start:])
    trimmed = (re.sub(rf"^{_SPACE}+|(?<!\\){_SPACE}{{1,9}}$", "", piece) for piece in pieces)
    return [piece for piece in trimmed if piece]


def parts_of(expression: str) -> list[str]:
    """The members of a list or a set, and both values of a ±. A tuple is one part."""
    members = re.fullmatch(r"(?:\\left)?\\\{((?:(?!\\[{}]).)*?)(?:\\right)?\\\}", expression)
    if members and re.fullmatch(r"[^|:]+", members[1]):  # and not a rule, as in {x | x > 0}
        expression = members[1]
    parts = []
    for part in _split(expression, "separator"):
        before, *after = re.split(r"\\pm(?![a-z])", part)
        has_two_values = len(after) == 1 and "=" not in after[0]
        parts += [f"{before}{sign}{after[0]}" for sign in "+-"] if has_two_values else [part]
    return parts


def sides_of(expression: str) -> list[str]:
    """The sides of an equation, or of a chain of them."""
    return _split(expression, "equals") or [""]


def name_of(expression: str) -> str:
    """The x of x = 3. Empty if it gives no variable a value."""
    first, *others = sides_of(expression)
    is_name = others and re.fullmatch(r"\\?[a-zA-Z]+(?:_\{?\w+\}?)?", first)
    return re.sub("[{}]", "", first) if is_name else ""


def is_calculation(expression: str) -> bool:
    """Does it add, subtract, multiply, divide or compare? A fraction is a value."""
    return bool(
        re.search(r"[\w)}%]\s*[-+<>]|[*\u00d7\u00f7\u00b7]|\\(?:times|cdot|div)", expression)
    )


def is_working(expression: str) -> bool:
    """Is it an equation that says more than x = 3?"""
    sides = sides_of(expression)
    return len(sides) > 1 and (
        len(sides) > 2 or not name_of(expression) or is_calculation(sides[1])
    )


def without_unit(expression: str) -> str:
    """Text after a value is its unit, unless it changes the value."""
    for _ in range(3):  # as in "square feet each"
        unit = _UNIT.search(expression)
        if not unit or _NOT_A_UNIT.search(re.sub(r"\^.*|\\text|\\math..", "", unit[0])):
            break
        if re.search(r"\d|\\pi", expression[: unit.start()]):
            expression = expression[: unit.start()]
    return expression


def plain_number(expression: str) -> Fraction | None:
    """The value of an integer, decimal, fraction or power of ten, with any unit. Else None."""
    text = re.sub(TEXT, r"\1", without_unit(expression)).replace("{,}", ",")
    text = re.sub(r"\\[,;](?!\d{3}(?!\d))", " ", text)
    text = re.sub(r"\\[!,;]|\\?[$\u20ac\u00a3%\u00b0]|\^\{?\\circ\}?", "", text)
    part = r"\s*(?:\{([^{}]*)\}|(\d))"
    text = re.sub(rf"\\[dt]?frac{part}{part}", lambda x: f" {x[1] or x[2]}/{x[3] or x[4]}", text)
    text = re.sub(r"(?:\\times|\\cdot|[x\u00d7])\s*10\^\{?([-+]?\d+)\}?", r"*10^\1", text)
    text = re.sub(r"^\((.*)\)$", r"\1", text.strip())
    found = _NUMBER.fullmatch(text) if len(text) <= MAX_DIGITS else None
    if not found:
        return None
    top, bottom = (
        Fraction(digits.replace(",", ""))
        for digits in (found["top"] or found["size"], found["bottom"] or "1")
    )
    if not bottom:
        return None
    size = (int(found["whole"] or 0) + top / bottom) * Fraction(10) ** int(found["power"] or 0)
    return -size if found["sign"] == "-" else size


def numeric_result(expression: str) -> str | None:
    """The last side of an equation, if it is a plain number and no other side contradicts it.

    A calculation is working, which is not graded. Another number is a second answer.
    """
    *earlier, last = sides_of(expression)
    result = plain_number(last)
    if result is None:
        return None
    name = name_of(expression)
    if name and any(side.endswith(name) for side in earlier[1:]):  # x = 41 x = 42
        return None
    if any(re.search(r"\d +\(?[a-z]\) ", side) for side in earlier):  # (a) x = 41 (b) x = 42
        return None
    decimals = re.search(r"(?<=\.)\d+", last)
    places = len(decimals[0]) if decimals else 0
    for side in earlier:
        is_division = bool(re.search("/|frac", side)) and not re.search("/|frac", last)
        value = plain_number(side)
        if is_division or value is None:
            continue
        if ("%" in side) != ("%" in last) and value != result:
            value *= Fraction(1, 100) if "%" in side else 100
        is_rounded = r"\approx" in expression and abs(value - result) < Fraction(1, 10**places)
        if value != result and not is_rounded:
            return None
    return last
