"""Finding a row's tests for generated Python, in the columns that public data sets have."""

import ast
import base64
import json
import pickletools
import re
import zlib
from contextlib import suppress
from functools import lru_cache
from typing import Any

from trierl.data.choices import parsed_cell
from trierl.data.columns import Row
from trierl.data.criteria import Criterion
from trierl.data.values import as_in_file, is_filled, lookup, name_list
from trierl.rewards.code.pairs import as_call, as_stream, pairs_in
from trierl.rewards.code.python_tests import REQUEST_COLUMNS, read_python_tests
from trierl.rewards.code.suite import Tests
from trierl.rewards.code.syntax import NOT_PYTHON, defined_in

TEST_COLUMNS = (
    *("test_list", "test", "tests", "test_cases", "test_code", "input_output"),
    *("public_tests", "private_tests", "generated_tests"),  # CodeContests
    *("public_test_cases", "private_test_cases"),  # LiveCodeBench
    "verification_info",  # open-r1
)
VERL_COLUMN = "reward_model.ground_truth"  # it holds the tests where no other column does
SETUP_COLUMNS = ("test_imports", "test_setup_code")
OTHER_COLUMNS = (
    *("inputs", "outputs", "entry_point", "starter_code", "metadata", "prompt"),
    *("canonical_solution", "code", "solution", *REQUEST_COLUMNS),
)
# What the graders of APPS and LiveCodeBench give a solution, as starter code counts on it.
GRADERS_PRELUDE = """
from bisect import *
from collections import *
from functools import *
from heapq import *
from itertools import *
from math import *
from typing import *
from builtins import pow
from collections import Counter, OrderedDict
import bisect, collections, functools, heapq, itertools, math, operator, re, string, sys
sys.setrecursionlimit(50_000)
"""


class TestColumns(Criterion):
    __test__ = False  # for pytest, which collects by name
    columns = (*TEST_COLUMNS, VERL_COLUMN, "inputs")

    def is_in(self, row: Row) -> bool:
        return any(_is_given(row, column) for column in self.columns)

    def read(self, row: Row) -> str:
        return json.dumps(self._tests(row))

    def question(self, row: Row, request: str) -> str:
        is_replaced = self.is_in(row) and self.request_column(row, request)
        return self._tests(row).request if is_replaced else request

    def request_column(self, row: Row, request: str) -> str:
        tests = self._tests(row)
        return tests.request_column if tests.prelude.strip() == request.strip() else ""

    def ask(self, row: Row, request: str, context: str) -> str:
        tests = self._tests(row)
        if tests.stub and tests.stub.strip() == request.strip():
            return f"Complete this Python code.\n\n```python\n{request.strip()}\n```"
        parts = [self.question(row, request)]
        shown = context + parts[0]
        if tests.names:
            names = " and ".join(f"`{name}`" for name in tests.names)
            parts.append(f"Write Python code that defines {names}.")
            if tests.example and tests.example not in shown:
                parts[-1] += f" It must pass tests such as:\n```python\n{tests.example}\n```"
        else:
            parts.append("Write a Python program that reads standard input and prints the answer.")
            pairs = json.loads(tests.pairs)
            if len(pairs) > 1 and pairs[0][0].strip() not in shown:
                given, wanted = (text.rstrip() for text in pairs[0])
                parts.append(f"For the input\n```\n{given}\n```\nit prints\n```\n{wanted}\n```")
        if tests.starter and tests.starter not in shown:
            parts.append(f"Start from this code:\n```python\n{tests.starter}\n```")
        return "\n\n".join(parts)

    def solutions(self, row: Row) -> list[str] | None:
        row = as_in_file(row)
        if _is_given(row, "canonical_solution"):
            code = self._tests(row).stub + lookup(row, "canonical_solution")
        elif _is_given(row, "code"):
            code = lookup(row, "code")
        elif "response" in row and defined_in(lookup(row, "completion")):
            code = lookup(row, "completion")  # LeetCodeDataset's `response` is a model's
        else:  # these are a test's, and `solution` is found as usual
            return [] if _is_given(row, "output") or _is_given(row, VERL_COLUMN) else None
        return ["```python\n" + code.replace("\r\n", "\n").strip() + "\n```"]

    def _tests(self, row: Row) -> Tests:
        if not self.is_in(row):
            raise ValueError(
                "--reward tests needs a column such as tests, test_list or test, or inputs and "
                f"outputs, and the row has {name_list(row)}: name it with --reward_column"
            )
        row = as_in_file(row)
        known = (*TEST_COLUMNS, VERL_COLUMN, *SETUP_COLUMNS, *OTHER_COLUMNS)
        given = {x: lookup(row, x) for x in known if _is_given(row, x)}
        return _read(json.dumps(given, default=str))


def _is_given(row: Row, column: str) -> bool:
    return isinstance(lookup(row, column), str | list | dict) and is_filled(row, column)


@lru_cache(maxsize=2**14)
def _read(columns: str) -> Tests:
    row = json.loads(columns)
    found = [_items(row[x]) for x in TEST_COLUMNS if x in row]
    if "inputs" in row:
        found.append([{x: _parsed(row.get(x)) for x in ("inputs", "outputs")}])
    found = found or [_items(row[VERL_COLUMN])]
    code, pairs = [], []
    for items in found:
        if all(isinstance(item, str) for item in items):
            code += items
        elif all(isinstance(item, dict) for item in items):
            pairs += items
        else:
            raise ValueError(f"the tests are neither all code nor all pairs: {items!r:.60}")
    # LeetCodeDataset's pairs say again what its asserts do, in a form that cannot be run.
    is_repeated = set(row) & set(TEST_COLUMNS) == {"test", "input_output"}
    if code and pairs and not is_repeated:
        raise ValueError("the tests are both code and pairs: choose one with --reward_column")
    setup = [str(line) for x in SETUP_COLUMNS for line in _listed(_parsed(row.get(x, [])))]
    tests = read_python_tests(row, code, setup) if code else _of_pairs(row, pairs)
    starter = row.get("starter_code")
    if not isinstance(starter, str):
        return tests
    return tests._replace(starter=starter.strip(), prelude=tests.prelude or GRADERS_PRELUDE)


def _items(cell: Any) -> list[Any]:
    """A column's tests: pieces of code, or objects with inputs and outputs."""
    value = _parsed(cell)
    if not isinstance(value, dict):
        return _listed(value)
    if "test_cases" in value:
        if not str(value.get("language") or "python").lower().startswith("py"):
            raise ValueError(f"the tests are for {value['language']!r:.60}, and not for Python")
        return _items(value["test_cases"])
    if isinstance(value.get("input"), list) and isinstance(value.get("output"), list):
        is_text = all(isinstance(x, str) for x in value["input"] + value["output"])
        if is_text:  # parallel lists, as in CodeContests
            return [{"inputs": value["input"], "outputs": value["output"]}]
    return [value]


def _parsed(value: Any) -> Any:
    """A table holds a list or an object as text."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if re.fullmatch(r"eJ[\w+/]{16,}=*", text):
        return _unpacked(text)
    if text.startswith("{"):
        for read in (json.loads, ast.literal_eval):
            with suppress(*NOT_PYTHON, TypeError):
                return read(text)
    return parsed_cell(text)


def _unpacked(text: str) -> Any:
    """LiveCodeBench compresses a pickle of JSON text. That text is read out, and nothing loaded."""
    try:
        operations = pickletools.genops(zlib.decompress(base64.b64decode(text)))
        return json.loads(next(x for _, x, _ in operations if isinstance(x, str)))
    except (ValueError, zlib.error, StopIteration) as error:
        raise ValueError(f"the tests are compressed, but not as JSON: {text:.60}") from error


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


# Inputs and outputs


def _of_pairs(row: Row, items: list[dict[str, Any]]) -> Tests:
    pairs = [pair for item in items for pair in pairs_in(item)]
    if not pairs:
        raise ValueError("the tests have 0 inputs and 0 outputs")
    metadata = _parsed(row.get("metadata"))
    in_metadata = metadata.get("func_name") if isinstance(metadata, dict) else None
    function = items[0].get("fn_name") or row.get("entry_point") or in_metadata
    if function:
        return _of_calls(row, str(function).removeprefix("Solution()."), pairs, items[0])
    if any(str(x.get("testtype") or x.get("type")).startswith("function") for x in items):
        raise ValueError("the tests call a function: name it in a column entry_point")
    texts = [[as_stream(value) for value in pair] for pair in pairs]
    if not any(wanted.strip() for _, wanted in texts):
        raise ValueError("no test has an output, so a program that does nothing would pass")
    return Tests(pairs=json.dumps(texts))


def _of_calls(row: Row, function: str, pairs: list[Any], first: dict[str, Any]) -> Tests:
    if not function.isidentifier():
        raise ValueError(f"entry_point is {function!r:.60}, and not a function's name")
    calls = [as_call(function, *pair) for pair in pairs]
    is_method = "class Solution" in str(row.get("starter_code"))
    is_shown = len(calls) > 1 and "fn_name" not in first and not is_method
    arguments, result = calls[0]
    example = f"assert {function}({', '.join(map(repr, arguments))}) == {result!r}"
    are_lists = all(isinstance(x, list) and len(x) == 1 for _, x in calls)
    return Tests(
        pairs=json.dumps(calls),
        function=function,
        may_be_wrapped="fn_name" in first and are_lists,
        names=("Solution" if is_method else function,),
        prelude=GRADERS_PRELUDE,
        example=example if is_shown else "",
    )
