"""Numbers in tables that may come from a country with a decimal comma.

There, spreadsheets save CSV with semicolons, and a workbook may hold numbers as typed text.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from trierl.core.errors import UserError
from trierl.data.refusals import Place, check_each

Answers = Sequence[tuple[Place, list[str]]]  # each row's, after its place in the file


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
        for _, texts in answers
        for text in texts
    )


def refuse_decimal_commas(path: Path, answers: Answers) -> None:
    """Refuse an answer such as 13,125, unless others show what its comma means."""

    def cause(text: str) -> str:
        decimal = text.replace(".", "").replace(",", ".")
        other = text.replace(",", "" if COMMA_AND_THREE.fullmatch(text) else ", ")
        return (
            f"the answer {text!r:.60} could be {decimal:.60} or {other:.60}: write the one that "
            "you mean, or compare answers as text with --reward exact"
        )

    _refuse(path, answers, WITH_COMMA, cause)


def refuse_thousands_points(path: Path, answers: Answers) -> None:
    """Refuse an answer such as 1.500, unless others show that its point is a decimal one."""

    def cause(text: str) -> str:
        return (
            f"between semicolons, the answer {text!r} could be {text.replace('.', '')} or a "
            "decimal: remove points that mark thousands, or else save the table with commas "
            "between its cells"
        )

    _refuse(path, answers, POINT_AND_THREE, cause)


def _refuse(path: Path, answers: Answers, unclear: re.Pattern, cause: Callable[[str], str]) -> None:
    def check(where: str, texts: list[str]) -> None:
        for text in texts:
            if unclear.fullmatch(text):
                raise UserError(f"{where}: {cause(text)}")

    if not _has_decimal_points(answers):
        check_each(path, answers, check)
