"""Numbers in a table with semicolons, which is how countries with a decimal comma save one."""

import re
from collections.abc import Sequence

from trierl.core.errors import UserError, warn

WITH_COMMA = re.compile(r"\D{0,4}\d[\d. \u00a0\u202f]*,\d+\D{0,9}")  # perhaps with a sign or a unit
MAY_BE_THOUSANDS = re.compile(r"\D{0,4}[1-9]\d{0,2}\.\d{3}\D{0,9}")
# With a point that can only be a decimal one, or commas that can only be those of thousands.
SURELY_ENGLISH = re.compile(r"\D{0,4}(?:[\d,]*\.\d+|\d{1,3}(?:,\d{3}){2,})\D{0,9}")
THOUSANDS = re.compile(r"\D{0,4}[1-9]\d{0,2},\d{3}\D{0,9}")


def check_decimal_marks(answers: Sequence[tuple[str, str]]) -> None:
    """Refuse answers such as 13,125, unless others show that the commas are those of thousands.

    Each answer comes after its place in the file.
    """
    unsure = [(where, text) for where, text in answers if MAY_BE_THOUSANDS.fullmatch(text)]
    is_english = any(
        SURELY_ENGLISH.fullmatch(text) and not MAY_BE_THOUSANDS.fullmatch(text)
        for _, text in answers
    )
    if is_english:
        return
    for where, text in answers:
        if WITH_COMMA.fullmatch(text):
            decimal = text.replace(".", "").replace(",", ".")
            other = text.replace(",", "" if THOUSANDS.fullmatch(text) else ", ")
            raise UserError(
                f"{where}: in a table with semicolons, the answer {text!r:.60} could be "
                f"{decimal:.60} or {other:.60}: write the one that you mean, or compare answers as "
                "text with --reward exact"
            )
    for where, text in unsure[:1]:
        warn(f"{where}: the point in {text!r} is read as a decimal point, and not as thousands")
