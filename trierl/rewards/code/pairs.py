"""Tests that are inputs and outputs, of a program or of a function: reading them, and comparing."""

import json
import math
import re
from typing import Any

DECIMAL = re.compile(r"[-+]?\d+\.(\d+)")
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
TOLERANCE = 1e-6


def pairs_in(item: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Of one test, or of parallel lists."""
    for name in ("output", "expected_output"):
        if {"input", name} <= item.keys():
            return [(item["input"], item[name])]
    inputs, outputs = item.get("inputs"), item.get("outputs")
    if not isinstance(inputs, list) or not isinstance(outputs, list):
        raise ValueError(
            f"a test needs input and output, or lists of inputs and outputs: {item!r:.60}"
        )
    if len(inputs) != len(outputs):
        raise ValueError(f"the tests have {len(inputs)} inputs and {len(outputs)} outputs")
    return list(zip(inputs, outputs, strict=True))


def as_stream(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "\n".join(value)
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(
            f"a test has {value!r:.60}, which is not a program's text: if it is for a function, "
            "name that in a column entry_point"
        )
    return str(value).replace("\r\n", "\n")


def as_call(function: str, given: Any, wanted: Any) -> tuple[list[Any], Any]:
    """The arguments and the result. LiveCodeBench writes each as a line of JSON."""
    if isinstance(given, list):
        return given, wanted
    try:
        return [json.loads(line) for line in given.strip().split("\n")], json.loads(wanted)
    except (AttributeError, TypeError, ValueError):
        raise ValueError(
            f"an input of {function} is {given!r:.60}, and not a list of arguments"
        ) from None


def is_same_output(output: str, wanted: str) -> bool:
    """Line by line, without the whitespace at each line's end. Decimals need only be close."""
    lines, wanted_lines = (text.rstrip().split("\n") for text in (output, wanted))
    return len(lines) == len(wanted_lines) and all(map(_is_same_line, lines, wanted_lines))


def _is_same_line(line: str, wanted: str) -> bool:
    if line.rstrip() == wanted.rstrip():
        return True
    words, wanted_words = (text.rstrip().split(" ") for text in (line, wanted))
    return len(words) == len(wanted_words) and all(map(_is_same_word, words, wanted_words))


def _is_same_word(word: str, wanted: str) -> bool:
    decimal = DECIMAL.fullmatch(wanted)
    if word == wanted or not decimal or len(word) > 400 or not NUMBER.fullmatch(word):
        return word == wanted
    # A short decimal, such as the price 1234567.50, is exact, and allows no relative error.
    relative = TOLERANCE if len(decimal[1]) >= 6 else 0.0
    return math.isclose(float(word), float(wanted), rel_tol=relative, abs_tol=TOLERANCE)


def is_same_value(value: Any, wanted: Any) -> bool:
    """Both have been read from JSON."""
    if isinstance(wanted, float) and isinstance(value, int | float):
        return math.isclose(value, wanted, rel_tol=1e-9, abs_tol=TOLERANCE)
    if isinstance(wanted, list) and isinstance(value, list):
        return len(value) == len(wanted) and all(map(is_same_value, value, wanted))
    if isinstance(wanted, dict) and isinstance(value, dict):
        has_same_keys = value.keys() == wanted.keys()
        return has_same_keys and all(is_same_value(value[key], wanted[key]) for key in wanted)
    return value == wanted
