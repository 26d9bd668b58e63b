"""Whether two mathematical expressions are equal, by Math-Verify, within a time limit."""

import re
import threading
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import cycle
from pathlib import Path

from trierl.calls.pool import ProcessPool, Stopped, Worker, script_worker
from trierl.core.errors import UserError, warn
from trierl.core.extras import require
from trierl.rewards.maths.answers import MAX_ANSWER_CHARACTERS
from trierl.rewards.maths.notation import (
    is_working,
    name_of,
    numeric_result,
    plain_number,
    sides_of,
    without_unit,
)

TIME_LIMIT = 5.0  # seconds for one comparison
PATIENCE = 1.0  # seconds that comparisons wait before another server is started
REMEMBERED = 2**14  # comparisons
_EXPONENT = r"(?<=\d)e([-+]?\d+)$"
_APPROXIMATION = re.compile(r"(?P<exact>.*\S)\s*\\approx\s*(?P<decimal>-?\d{1,20}(?:\.\d{1,20})?)")
_SPACING = r"\\(?:left|right|[ ,;!]|(?:text|textbf|mathrm|mbox)(?=\s*\{))|[\s{}$]"
# Math-Verify reads "40 2" as 40 + 2.
_SIDE_BY_SIDE = re.compile(r"(?<![\w^.{])\{?[\d.]+(?:[\s~{}]|\\[ ,;:!]|\\q?quad)+\d(?!\d*/)")


class MathJudge:
    """Any thread may ask it. Its pool of servers starts at the first comparison that needs one."""

    def __init__(self) -> None:
        require("math_verify", "--reward math")
        self._pool = ProcessPool(_start_server, PATIENCE)
        self._comparisons: dict[tuple[str, str], _Comparison] = {}
        self._lock = threading.Lock()
        self.time_outs = 0

    def close(self) -> None:
        """End its servers. A later comparison starts new ones."""
        pool, self._pool = self._pool, ProcessPool(_start_server, PATIENCE)
        pool.close()

    def have_same_parts(self, expected: list[str], given: list[str]) -> bool:
        """Is every expected part given, and nothing else?"""
        if not expected or not given:
            return False
        if len(expected) != len(given) and any(map(_is_tuple, (expected, given))):
            if all(self.are_equal(x, y) for x in expected for y in given):  # one, said twice
                return True
            return self.are_equal(", ".join(expected), ", ".join(given))
        if len({*map(name_of, expected)}) > 1 and not all(map(name_of, given)):
            # Only their order says which value is x and which is y.
            return len(expected) == len(given) and all(map(self.are_equal, expected, given))
        return all(any(self.are_equal(x, y) for x in expected) for y in given) and all(
            any(self.are_equal(x, y) for y in given) for x in expected
        )

    def have_same_order(self, expected: list[str], given: list[str]) -> bool:
        """Is the expected list given in its order, once or several times?"""
        if _is_tuple(given):
            return self.are_equal(", ".join(expected), given[0])
        if not given or len(given) % len(expected):
            return False
        return all(map(self.are_equal, cycle(expected), given))

    def are_equal(self, expected: str, given: str) -> bool:
        if not given or len(given) > MAX_ANSWER_CHARACTERS:
            return False
        if expected == given:
            return True
        approximation = _APPROXIMATION.fullmatch(without_unit(given))
        is_exact = plain_number(sides_of(expected)[-1]) is None or re.search("/|frac", expected)
        if approximation and is_exact and self.are_equal(expected, approximation["exact"]):
            return self._is_near(approximation["exact"], approximation["decimal"])
        names = name_of(expected), name_of(given)
        is_sum = is_working(expected) and not re.search(r"(?<![\\a-z])[a-z]", expected, re.I)
        is_value = is_sum or names[0] or len(sides_of(expected)) == 1
        result = numeric_result(expected) if is_value else None
        if result:
            if all(names) and names[0] != names[1]:
                return False
            if plain_number(sides_of(given)[-1]) is not None:  # its working need not be LaTeX
                if not all(self._are_equal_values(result, x) for x in _exact_values(given)):
                    return False
                expected, given = result, numeric_result(given) or ""
        return bool(given) and self._are_equal_values(expected, given)

    def _is_near(self, exact: str, decimal: str) -> bool:
        """Within its last place or 1%, since 3.14 often stands in for pi."""
        last_place = Fraction(1, 10 ** len(decimal.partition(".")[2]))
        tolerance = max(last_place, abs(Fraction(decimal)) / 100)
        error = rf"\left|({sides_of(exact)[-1]}) - ({decimal})\right|"
        return self._compare("0", rf"\lfloor {error} \cdot {1 / tolerance} \rfloor")

    def _are_equal_values(self, expected: str, given: str) -> bool:
        wanted, found = plain_number(expected), plain_number(given)
        if wanted is not None and found is not None:
            tolerance = 2e-6 * abs(wanted)
            is_rounded = wanted.denominator > 1 and abs(found - wanted) < tolerance < 1e-3
            shares = [
                x / 100 if "%" in text else x for x, text in [(wanted, expected), (found, given)]
            ]
            return wanted == found or is_rounded or shares[0] == shares[1]
        bare = [re.sub(_SPACING, "", text) for text in (expected, given)]
        # Math-Verify would read a time as a division and a word as a product, and drop a base.
        if re.fullmatch(r"\d+:\d\d[a-zA-Z.]*|[a-zA-Z]{3,}|\w+\d_\d+|\d_\d+", bare[0]):
            return bare[1].casefold() in (bare[0].casefold(), bare[0].partition("_")[0])
        if re.fullmatch(r"\d+_\d+", bare[1]):
            return False
        if _SIDE_BY_SIDE.search(re.sub(r"\\[dt]?(?:frac|binom)\s*(?:\{\d+\}|\d)", "", given)):
            return False
        expected, given = (
            re.sub(_EXPONENT, r" \\times 10^{\1}", without_unit(x)) for x in (expected, given)
        )
        if plain_number(sides_of(given)[-1]) is None:  # then nothing was rounded
            given = given.replace(r"\approx", "=")
        return self._compare(expected, given)

    def _compare(self, expected: str, given: str) -> bool:
        """Each pair is asked once: a group's samples often agree, and a time-out is slow."""
        with self._lock:
            if len(self._comparisons) >= REMEMBERED:
                self._comparisons.clear()
            comparison = self._comparisons.setdefault((expected, given), _Comparison())
        with comparison.lock:
            if comparison.is_equal is None:
                comparison.is_equal = self._ask(expected, given)
            return comparison.is_equal

    def _ask(self, expected: str, given: str) -> bool:
        try:
            return self._pool.ask([expected, given])
        except Stopped:  # a server ends itself at the time limit
            if not self.time_outs:
                slow = f"{given!r:.60} took over {TIME_LIMIT:g} s"
                warn(f"--reward math: {slow}; such answers are wrong")
            self.time_outs += 1
            return False


@dataclass
class _Comparison:
    lock: threading.Lock = field(default_factory=threading.Lock)
    is_equal: bool | None = None


def _start_server() -> Worker:
    """A new interpreter, and not a fork: it works on every system, and stays warm for the run."""
    worker, greeting = script_worker(Path(__file__).with_name("math_server.py"), str(TIME_LIMIT))
    if greeting != "ready":
        worker.end()
        raise UserError("--reward math: Math-Verify failed to start; see above")
    return worker


def _exact_values(equation: str) -> list[str]:
    """The roots, powers and factorials that it says are equal to a whole number."""
    *earlier, last = sides_of(equation)
    if r"\approx" in equation or not last.isdecimal():
        return []
    return [x for x in earlier if re.fullmatch(r"\d*\\(?:pi|sqrt\{\d+\})|\d+(?:!|\^\{?\d+\}?)", x)]


def _is_tuple(parts: list[str]) -> bool:
    return len(parts) == 1 and bool(re.fullmatch(r"(?:\\left)?\(.*,.*\)", parts[0]))
