"""Multiple-choice rows: their choices under letters, and the letter of the answer."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from string import ascii_uppercase
from typing import Any, NamedTuple

from trierl.data.columns import Row
from trierl.data.layout import ONE_CHOICE, layout_of
from trierl.data.values import fold, is_filled

GIVE_LETTERS = "give the letter of the choice, or lay the choices out with --prompt_template"


class Choices(NamedTuple):
    by_label: dict[str, Any]
    first_number: int | None = None  # where the columns are numbered, as option1 and option2 are


def parsed_cell(value: Any) -> Any:
    """A list that a table holds as text, in JSON or as Python prints it. Nothing is executed."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return read(value)
    return value


def choices_of(row: Row) -> dict[str, Any]:
    """The choices by the data's own labels: a list as in MMLU, ARC's pair of lists, or columns."""
    named = {key.lower(): value for key, value in row.items()}
    found = parsed_cell(named.get("choices", named.get("options")))
    if isinstance(found, Mapping) and {"text", "label"} <= found.keys():
        return dict(zip(map(str, found["label"]), found["text"], strict=True))
    if found is None and {"A", "B", "C"} <= row.keys():
        found = {x: row[x] for x in ascii_uppercase[:10] if row.get(x) not in (None, "")}
    if isinstance(found, Mapping) and "".join(found) == ascii_uppercase[: len(found)]:
        return dict(found)
    if not isinstance(found, list) or any(isinstance(x, dict | list) for x in found):
        return {}
    if len(found) > len(ascii_uppercase):
        raise ValueError(f"there are {len(found)} choices, and only 26 letters")
    return dict(zip(ascii_uppercase, found, strict=False))


def choices_in_columns(row: Row) -> Choices:
    """From columns such as option1 and option2, or choice_a and choice_b, if none is skipped."""
    columns = [x for x in layout_of(tuple(row)).single_choices if is_filled(row, x)]
    by_suffix = {ONE_CHOICE.sub(r"\2", fold(column)): row[column] for column in columns}
    count = len(columns)
    if not 2 <= count <= len(ascii_uppercase):
        return Choices({})
    if any(isinstance(value, dict | list) for value in by_suffix.values()):
        return Choices({})
    numberings = {
        None: list(ascii_uppercase[:count].lower()),
        0: [str(number) for number in range(count)],
        1: [str(number + 1) for number in range(count)],
    }
    for first_number, suffixes in numberings.items():
        if by_suffix.keys() == set(suffixes):
            texts = [by_suffix[suffix] for suffix in suffixes]
            return Choices(dict(zip(ascii_uppercase, texts, strict=False)), first_number)
    return Choices({})


def listed(choices: Mapping[str, Any]) -> str:
    lines = (f"{x}. {text}" for x, text in zip(ascii_uppercase, choices.values(), strict=False))
    return "\n".join([*lines, "Answer with the letter of the right choice."])


def letter_of(answer: Any, choices: Choices) -> str:
    """`answer` is a label, the text of a choice, or its number."""
    text = str(answer).strip()
    labels = list(choices.by_label)
    if text.upper() in labels and not isinstance(answer, int):
        return ascii_uppercase[labels.index(text.upper())]
    first = choices.first_number or 0
    places = {int(text) - first} & {*range(len(labels))} if text.isdecimal() else set()
    # A number in JSON is an index, unless the choices are numbers too. In a table it may be either.
    places |= _places_of_text(answer, choices)
    if len(places) == 1:
        return ascii_uppercase[places.pop()]
    if places:
        problem = "could be an index or a choice"
    else:
        problem = f"is no letter, choice or index from {first}"
    raise ValueError(f"the answer {answer!r:.60} {problem}: {GIVE_LETTERS}")


def index_of(answer: Any, choices: Choices) -> int | None:
    """The answer, if it is a choice's number and the row does not say where those start."""
    if isinstance(answer, list) and len(answer) == 1:
        answer = answer[0]
    text = str(answer).strip()
    is_label = isinstance(answer, str) and text in choices.by_label
    if is_label or choices.first_number is not None or _places_of_text(answer, choices):
        return None
    return int(text) if text.isdecimal() else None


def _places_of_text(answer: Any, choices: Choices) -> set[int]:
    texts = choices.by_label.values()
    return {place for place, x in enumerate(texts) if x == answer or str(x).strip() == answer}
