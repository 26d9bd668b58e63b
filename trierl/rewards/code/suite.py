"""A row's tests, in the one form that the judge runs."""

import json
from typing import NamedTuple


class Tests(NamedTuple):
    """Python in `source`, or else `pairs`: of `function` if there is one, or of a program."""

    source: str = ""
    uses_pytest: bool = False
    imports: str = ""  # that `source` counts on, and does not make
    pairs: str = ""  # a JSON list of inputs and outputs
    function: str = ""
    may_be_wrapped: bool = False  # APPS puts some functions' outputs in a list
    names: tuple[str, ...] = ()  # that the code defines
    prelude: str = ""  # runs before the code and the tests, and both have its names
    stub: str = ""  # the prompt, where that is code for the model to complete
    request: str = ""  # takes the prompt's place, where that is the prelude
    request_column: str = ""  # where `request` is from
    starter: str = ""  # code that the prompt shows
    example: str = ""  # a test that the prompt may show, as there are others

    @classmethod
    def from_json(cls, text: str) -> "Tests":
        tests = cls(*json.loads(text))
        return tests._replace(names=tuple(tests.names))
