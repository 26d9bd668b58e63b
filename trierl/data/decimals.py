"""Numbers in tables that may come from a country with a decimal comma.

There, spreadsheets save CSV with semicolons, and a workbook may hold numbers as typed text.
"""

import re
from collections.abc import Sequence

from trierl.core.errors import UserError

Answers = Sequence[tuple[str, str]]  # each after its place in the file


def _number(digits: str) -> re.Pattern:
    return re.compile(rf"[^\d(\[{{]{{0,4}}(?:{digits})\D{{0,9}}")  # perhaps with a sign or a unit


WITH_COMMA = _number(r"\d[\d. \u00a0\u202f]*,\d+")
WITH_POINT = _number(r"[\d,]*\.\d+")
COMMA_AND_THREE = _number(r"[1-9]\d{0,2},\d{3}")
POINT_AND_THREE = _number(r"[1-9]\d{0,2}\.\d{3}")
MILLIONS = _number(r"\d{1,3}(?:,\d{3}){2,}")


def _has_decimal_points(answers: Answers) -> bool:
    """Can some answer only have been written with a decimal point, or commas for thousands?"""
    return any(
        MILLIONS.fullmatch(text)
        or (WITH_POINT.fullmatch(text) and not POINT_AND_THREE.fullmatch(text))
        for _, text in answers
    )


def refuse_decimal_commas(answers: Answers) -> None:
    """Refuse an answer such as 13,125, unless others show what its comma means."""
    found = [(where, text) for where, text in answers if WITH_COMMA.fullmatch(text)]
    if found and not _has_decimal_points(answers):
        where, text = found[0]
        decimal = text.replace(".", "").replace(",", ".")
        other = text.replace(",", "" if COMMA_AND_THREE.fullmatch(text) else ", ")
        raise UserError(
            f"{where}: the answer {text!r:.60} could be {decimal:.60} or {other:.60}: write the "
            "one that you mean, or compare answers as text with --reward exact"
        )


def refuse_thousands_points(answers: Answers) -> None:
    """Refuse an answer such as 1.500, unless others show that its point is a decimal one."""
    found = [(where, text) for where, text in answers if POINT_AND_THREE.fullmatch(text)]
    if found and not _has_decimal_points(answers):
        where, text = found[0]
        raise UserError(
            f"{where}: between semicolons, the answer {text!r} could be {text.replace('.', '')} or "
            "a decimal: remove points that mark thousands, or else save the table with commas "
            "between its cells"
        )
