"""Multiple-choice rows: their choices under letters, and the letter of the answer."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from trierl.data.columns import Row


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


def listed(choices: Mapping[str, Any]) -> str:
    lines = (f"{x}. {text}" for x, text in zip(ascii_uppercase, choices.values(), strict=False))
    return "\n".join([*lines, "Answer with the letter of the right choice."])


def letter_of(answer: Any, choices: Mapping[str, Any]) -> str:
    """`answer` is a label, the text of a choice, or an index from 0."""
    text, labels = str(answer).strip(), list(choices)
    if text.upper() in labels and not isinstance(answer, int):
        return ascii_uppercase[labels.index(text.upper())]
    places = {int(text)} & {*range(len(labels))} if text.isdecimal() else set()
    # A number in JSON is an index, unless the choices are numbers too. In a table it may be either.
    places |= {i for i, x in enumerate(choices.values()) if x == answer or str(x).strip() == answer}
    if len(places) != 1:
        problem = (
            "could be an index or a choice" if places else "is no letter, choice or index from 0"
        )
        raise ValueError(f"the answer {answer!r:.60} {problem}: give the letter of the choice")
    return ascii_uppercase[places.pop()]
