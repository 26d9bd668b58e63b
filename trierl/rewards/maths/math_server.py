"""Math-Verify in a process of its own, which a runaway expression can end without harm.

It runs as a plain file, so that it starts without torch. Each line in is a JSON pair of LaTeX
expressions, and each line out says whether they are equal.
"""

import faulthandler
import json
import logging
import os
import re
import sys
from dataclasses import replace
from typing import Any


def are_close(a: Any, b: Any, *_: Any) -> bool:
    """By relative error. Math-Verify rounds to places, which makes all small numbers equal."""
    from sympy import Expr, Float, MatrixBase, Rational

    a, b = a.doit(), b.doit()
    if isinstance(a, MatrixBase) and isinstance(b, MatrixBase):
        return a.shape == b.shape and all(map(are_close, a.flat(), b.flat()))
    if not all(isinstance(x, Expr) and x.is_number and x.is_finite is not False for x in (a, b)):
        return bool(a == b)  # Math-Verify goes on to simplify their difference
    decimals = {x: Rational(str(x)) for x in a.atoms(Float) | b.atoms(Float)}
    a, b = a.xreplace(decimals), b.xreplace(decimals)
    if a.is_Rational and b.is_Rational and (a.is_Integer or not decimals):
        return bool(a == b)
    error, size = abs((a - b).evalf(50)), abs(a.evalf(50))
    return bool(error <= (min(2e-6 * size, 1e-3) if decimals else min(size, 1) * 1e-40))


def is_false_chain(expression: Any) -> bool:
    """Math-Verify reads only the last side of an equation, though another may be a rival."""
    from sympy import And, Eq

    links = expression.args if isinstance(expression, And) else [expression]
    sides = [side for link in links if isinstance(link, Eq) for side in link.args]
    numbers = [side for side in sides if getattr(side, "is_number", False)]
    try:
        return not all(are_close(numbers[0], other) for other in numbers[1:])
    except Exception:  # sympy raises many types for a value that it cannot compute
        return True


def main(seconds: float) -> None:
    from math_verify import LatexExtractionConfig, grader, parse, verify
    from sympy.parsing import sympy_parser

    evaluate = sympy_parser.parse_expr

    def numbers_and_names_only(text: str, *args: Any, **kwargs: Any) -> Any:
        """sympy reads a string by running it as Python. A model's text must never get that far."""
        if not re.fullmatch(r"[-+]?[\d.]+([eE][-+]?\d+)?(/\d+)?|[A-Za-z]+", text):
            raise ValueError("not a number")
        return evaluate(text, *args, **kwargs)

    def read(latex: str) -> Any:
        box = f"\\boxed{{{latex}}}"  # first_match, or it would settle for a piece of the box
        return parse(box, [config], extraction_mode="first_match", parsing_timeout=None)

    def are_equal(expected: str, given: str) -> bool:
        wanted, found = read(expected), read(given)
        # With this option, x > 3 is the interval (3, \infty).
        is_equal = verify(wanted, found, timeout_seconds=None, allow_set_relation_comp=True)
        return is_equal and not any(map(is_false_chain, found))

    # Its units include t, m and s, so it would read 3t as 3.
    config = LatexExtractionConfig()
    config = replace(config, normalization_config=replace(config.normalization_config, units=False))
    grader.sympy_numeric_eq = are_close
    logging.disable()
    are_equal("x^2 + x", "x(x + 1)")  # its imports are not timed
    sympy_parser.parse_expr = numbers_and_names_only
    print("ready", flush=True)
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        for line in sys.stdin:
            # Unlike a signal or a thread, this timer also ends one long integer operation.
            faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            is_equal = are_equal(*json.loads(line))
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(bool(is_equal)), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
