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
from typing import Any


def main(seconds: float) -> None:
    from math_verify import LatexExtractionConfig, parse, verify
    from sympy.parsing import sympy_parser

    evaluate = sympy_parser.parse_expr

    def numbers_and_names_only(text: str, *args: Any, **kwargs: Any) -> Any:
        """sympy reads a string by running it as Python. A model's text must never get that far."""
        if not re.fullmatch(r"[-+]?[\d.]+([eE][-+]?\d+)?(/\d+)?|[A-Za-z]+", text):
            raise ValueError("not a number")
        return evaluate(text, *args, **kwargs)

    def read(latex: str) -> Any:
        return parse(f"\\boxed{{{latex}}}", [LatexExtractionConfig()], parsing_timeout=None)

    logging.disable()
    verify(read("x^2 + x"), read("x(x + 1)"), timeout_seconds=None)  # its imports are not timed
    sympy_parser.parse_expr = numbers_and_names_only
    print("ready", flush=True)
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        for line in sys.stdin:
            # Unlike a signal or a thread, this timer also ends one long integer operation.
            faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            is_equal = verify(*map(read, json.loads(line)), timeout_seconds=None)
            faulthandler.cancel_dump_traceback_later()
            print(int(is_equal), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
