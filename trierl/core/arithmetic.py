"""Number puzzles in exact arithmetic: reading and checking steps, and finding them.

A trace is steps such as "8 / 3 = 8/3", with commas between. Nothing here evaluates text as code.
"""

import operator
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

Number = int | Fraction
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": Fraction}
MAX_STEP_CHARACTERS = 200  # spacing aside
_NUMBER = re.compile(r"(\()?(?P<top>-?[0-9]+)(?:/(?P<bottom>0*[1-9][0-9]*))?(?(1)\))")


class Step(NamedTuple):
    left: Number
    sign: str
    right: Number
    result: Number

    def is_true(self) -> bool:
        if self.sign == "/" and self.right == 0:
            return False
        return OPERATIONS[self.sign](self.left, self.right) == self.result

    def __str__(self) -> str:
        left, right = (x if x.denominator == 1 else f"({x})" for x in (self.left, self.right))
        return f"{left} {self.sign} {right} = {self.result}"


def _read_number(text: str) -> Number | None:
    if not (match := _NUMBER.fullmatch(text)):
        return None
    top, bottom = int(match["top"]), match["bottom"]
    return top if bottom is None else Fraction(top, int(bottom))


def read_step(text: str) -> list[Step]:
    """Each way to read "a sign b = c", true ones first. A malformed step has none.

    Spacing means nothing, so "8/1/3 = 24" may divide 8 by 1/3, or 8/1 by 3.
    """
    words = text.split()
    joined = "".join(words)
    splits_a_number = re.search("[0-9] [0-9]", " ".join(words))
    if splits_a_number or len(joined) > MAX_STEP_CHARACTERS:
        return []
    expression, _, written_result = joined.partition("=")
    result = _read_number(written_result)
    readings = []
    for at, sign in enumerate(expression):
        if sign in OPERATIONS and result is not None:
            left, right = _read_number(expression[:at]), _read_number(expression[at + 1 :])
            if left is not None and right is not None:
                readings.append(Step(left, sign, right, result))
    return sorted(readings, key=lambda step: not step.is_true())


def reaches(numbers: Sequence[Number], target: Number, trace: str) -> bool:
    """Is every step true, on numbers that are still available, with only the target left?"""
    steps = trace.split(",")
    if len(steps) != len(numbers) - 1:
        return False
    states = [Counter(numbers)]  # what is available, under each reading of the steps so far
    for text in steps:
        readings = [(Counter([s.left, s.right]), s.result) for s in read_step(text) if s.is_true()]
        states = [
            available - used + Counter([result])
            for available in states
            for used, result in readings
            if used <= available
        ]
    return Counter([target]) in states


def solve(numbers: Sequence[int], target: int, *, fractions: bool = True) -> list[str]:
    """Every trace in whole numbers, or if there is none, every trace with fractions.

    No step is negative, and sums and products have their larger number first.
    """
    ordered = tuple(sorted(numbers))
    whole = _traces(ordered, target, False)
    return list(whole or (_traces(ordered, target, True) if fractions else ()))


def _moves(large: Number, small: Number, fractions: bool) -> Iterator[tuple]:
    yield large, "+", small, large + small
    yield large, "-", small, large - small
    yield large, "*", small, large * small
    for top, bottom in ((large, small), (small, large)):
        if bottom and top % bottom == 0:
            yield top, "/", bottom, top // bottom
        elif bottom and fractions:
            yield top, "/", bottom, Fraction(top, bottom)


@lru_cache(maxsize=2**18)
def _traces(numbers: tuple[Number, ...], target: int, fractions: bool) -> tuple[str, ...]:
    """`numbers` is sorted, so that hands share the work on what is left of them."""
    found = set()
    for i, j in combinations(range(len(numbers)), 2):
        rest = numbers[:i] + numbers[i + 1 : j] + numbers[j + 1 :]
        for move in _moves(numbers[j], numbers[i], fractions):
            if rest:
                for ending in _traces(tuple(sorted((*rest, move[3]))), target, fractions):
                    found.add(f"{Step(*move)}, {ending}")
            elif move[3] == target:
                found.add(str(Step(*move)))
    return tuple(sorted(found))
