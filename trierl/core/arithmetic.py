"""Number puzzles in exact arithmetic: reading and checking answers, and finding them.

A trace is steps such as "8 / 3 = 8/3", with commas between. Nothing here evaluates text as code.
"""

import operator
import re
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import combinations
from random import Random
from string import digits
from typing import NamedTuple

Number = int | Fraction
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": Fraction}
MAX_STEP_CHARACTERS = 200  # spacing aside
MAX_EXPRESSION_CHARACTERS = 1000  # likewise
MOST_FOR_ALL_TRACES, MOST_FOR_ONE_TRACE = 4, 6  # each further number costs about 60 times more
_NEGATE = "negate"
_BINDING = {"(": 0, "+": 1, "-": 1, "*": 2, "/": 2, _NEGATE: 3}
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


def whole_numbers(cell: object, expected: str, counts: Container[int]) -> list[int]:
    """Read a list, or text such as "4 8 9" or "[4, 8, 9]", of a length among `counts`."""
    words = re.findall(r"""[^][\s,;()'"]+""", str(cell))
    if len(words) not in counts or not all(re.fullmatch(r"[0-9]{1,9}(\.0+)?", x) for x in words):
        raise ValueError(f"expected {expected}, found {cell!r:.60}")
    return [int(float(word)) for word in words]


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


def expression_reaches(numbers: Sequence[int], target: int, expression: str) -> bool:
    """Does text such as "8 / (3 - 8 / 3)" use each number once, and equal the target?"""
    if len("".join(expression.split())) > MAX_EXPRESSION_CHARACTERS:
        return False
    symbols = re.findall(r"[0-9]+|\S", expression)
    used = Counter(int(symbol) for symbol in symbols if symbol[0] in digits)
    try:
        return used == Counter(numbers) and _evaluate(symbols) == target
    except (ValueError, ZeroDivisionError):
        return False


def evaluate(expression: str) -> Number:
    """The value of whole numbers under + - * / and brackets. Other text is a ValueError."""
    if len(expression) > MAX_EXPRESSION_CHARACTERS:
        raise ValueError("the expression is too long")
    return _evaluate(re.findall(r"[0-9]+|\S", expression))


def _evaluate(symbols: list[str]) -> Number:
    """Dijkstra's shunting yard, which needs no recursion. Malformed text is a ValueError."""
    values: list[Number] = []
    waiting: list[str] = []  # signs and open brackets

    def apply_signs(weakest: int) -> None:
        while waiting and _BINDING[waiting[-1]] >= weakest:
            sign, right = waiting.pop(), values.pop()
            values.append(-right if sign == _NEGATE else OPERATIONS[sign](values.pop(), right))

    wants_number = True
    for symbol in symbols:
        if wants_number and symbol in "(-":
            waiting.append(symbol if symbol == "(" else _NEGATE)
        elif wants_number and symbol[0] in digits:
            values.append(int(symbol))
            wants_number = False
        elif not wants_number and symbol in OPERATIONS:
            apply_signs(_BINDING[symbol])
            waiting.append(symbol)
            wants_number = True
        elif not wants_number and symbol == ")" and "(" in waiting:
            apply_signs(1)
            waiting.pop()
        else:
            raise ValueError(f"unexpected {symbol!r}")
    if wants_number or "(" in waiting:
        raise ValueError("the expression is unfinished")
    apply_signs(1)
    return values[0]


def expression_of(numbers: Sequence[int], trace: str) -> str:
    """A trace from the solver as one expression, with brackets around each earlier step."""
    available: list[tuple[Number, str]] = [(number, str(number)) for number in numbers]

    def take(number: Number) -> str:
        return available.pop([value for value, _ in available].index(number))[1]

    for text in filter(None, trace.split(",")):
        left, sign, right, _, result = text.split()
        operands = [take(Fraction(word.strip("()"))) for word in (left, right)]
        available.append((Fraction(result), f"({operands[0]} {sign} {operands[1]})"))
    return available[0][1][1:-1] if trace else available[0][1]


def random_target(numbers: Sequence[int], rng: Random) -> int:
    """Where random steps in whole numbers lead, once they have used every number."""
    left = list(numbers)
    while len(left) > 1:
        rng.shuffle(left)
        small, large = sorted((left.pop(), left.pop()))
        left.append(rng.choice(list(_moves(large, small, False)))[3])
    return left[0]


def some_traces(numbers: Sequence[int], target: int) -> list[str]:
    """`solve` for up to four numbers, one trace for five or six, and none for more."""
    if len(numbers) <= MOST_FOR_ALL_TRACES:
        return solve(numbers, target)
    if len(numbers) > MOST_FOR_ONE_TRACE:
        return []
    ordered = tuple(sorted(numbers))
    found = _first_trace(ordered, target, False) or _first_trace(ordered, target, True)
    return [found] if found else []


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


def _next_states(
    numbers: tuple[Number, ...], fractions: bool
) -> Iterator[tuple[tuple, tuple[Number, ...]]]:
    """Each move, and what it leaves. Numbers are sorted, so that hands share the later work."""
    for i, j in combinations(range(len(numbers)), 2):
        rest = numbers[:i] + numbers[i + 1 : j] + numbers[j + 1 :]
        for move in _moves(numbers[j], numbers[i], fractions):
            yield move, tuple(sorted((*rest, move[3])))


@lru_cache(maxsize=2**18)
def _traces(numbers: tuple[Number, ...], target: int, fractions: bool) -> tuple[str, ...]:
    found: set[str] = set()
    for move, left in _next_states(numbers, fractions):
        if len(left) > 1:
            found.update(f"{Step(*move)}, {end}" for end in _traces(left, target, fractions))
        elif move[3] == target:
            found.add(str(Step(*move)))
    return tuple(sorted(found))


@lru_cache(maxsize=2**16)
def _first_trace(numbers: tuple[Number, ...], target: int, fractions: bool) -> str | None:
    if len(numbers) <= 3:
        return next(iter(_traces(numbers, target, fractions)), None)
    for move, left in _next_states(numbers, fractions):
        if ending := _first_trace(left, target, fractions):
            return f"{Step(*move)}, {ending}"
    return None
