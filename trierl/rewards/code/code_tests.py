"""A row's tests for generated Python, in the shapes that public data sets have.

The data's code is parsed here, and is run only in the sandbox.
"""

import ast
import base64
import builtins
import json
import pickletools
import re
import sys
import zlib
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, NamedTuple

from trierl.data.choices import parsed_cell
from trierl.data.columns import Row
from trierl.data.criteria import Criterion
from trierl.data.values import as_in_file, is_filled, lookup, name_list
from trierl.rewards.code import sandbox
from trierl.rewards.code.pairs import as_call, as_stream, pairs_in
from trierl.rewards.code.syntax import (
    DEFINITIONS,
    FUNCTIONS,
    IMPORTS,
    NOT_PYTHON,
    bound_by,
    defined_in,
    free_names,
    imported_modules,
    nodes_of,
    parse,
    statements,
)

TEST_COLUMNS = (
    *("test_list", "test", "tests", "test_cases", "test_code", "input_output"),
    *("public_tests", "private_tests", "generated_tests"),  # CodeContests
    *("public_test_cases", "private_test_cases"),  # LiveCodeBench
    "verification_info",  # open-r1
)
VERL_COLUMN = "reward_model.ground_truth"  # it holds the tests where no other column does
SETUP_COLUMNS = ("test_imports", "test_setup_code")
REQUEST_COLUMNS = ("query", "problem_description", "question")  # where `prompt` is set-up code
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
# The sandbox can write no file, and has none of pytest's plugins.
UNAVAILABLE = {"tempfile", "tmp_path", "tmp_path_factory", "tmpdir", "capfd", "caplog", "mocker"}
NOT_IN_WASM = {"asyncio", "bz2", "concurrent", "ctypes", "lzma", "mmap", "ssl", "threading"}
ADDED_TO_WASM = {"pytest", "sortedcontainers"}
# Modules that are safe to import here, to learn what `from module import *` gives.
STAR_MODULES = {"bisect", "collections", "functools", "heapq", "itertools", "math", "operator"}
STAR_MODULES |= {"cmath", "copy", "datetime", "random", "re", "statistics", "string", "typing"}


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
    starter: str = ""  # code that the prompt shows
    example: str = ""  # a test that the prompt may show, as there are others

    @classmethod
    def from_json(cls, text: str) -> "Tests":
        tests = cls(*json.loads(text))
        return tests._replace(names=tuple(tests.names))


class TestColumns(Criterion):
    __test__ = False  # for pytest, which collects by name
    columns = (*TEST_COLUMNS, VERL_COLUMN, "inputs")

    def is_in(self, row: Row) -> bool:
        return any(_is_given(row, column) for column in self.columns)

    def read(self, row: Row) -> str:
        return json.dumps(self._tests(row))

    def question(self, row: Row, request: str) -> str:
        tests = self._tests(row) if self.is_in(row) else Tests()
        is_prelude = tests.request and tests.prelude.strip() == request.strip()
        return tests.request if is_prelude else request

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
    tests = _of_code(row, code) if code else _of_pairs(row, pairs)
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


# Python


def is_test(node: ast.stmt) -> bool:
    """Would pytest collect it?"""
    if isinstance(node, ast.ClassDef):
        is_case = any("TestCase" in ast.unparse(base) for base in node.bases)
        return is_case or (node.name.startswith("Test") and any(map(is_test, node.body)))
    return isinstance(node, FUNCTIONS) and node.name.startswith("test")


def _of_code(row: Row, items: list[str]) -> Tests:
    setup = [str(line) for x in SETUP_COLUMNS for line in _listed(_parsed(row.get(x, [])))]
    source = "\n".join([*setup, *items]).replace("\r\n", "\n")
    try:
        tree = parse(source)
        free = free_names(source)
    except NOT_PYTHON as error:
        raise ValueError(f"the tests are not Python: {error}") from error
    if not re.search(r"assert|raise|\bfail\(", source):
        raise ValueError(f"the tests have no assert, so any code would pass: {source!r:.60}")

    entry_point = row.get("entry_point", "")
    if entry_point and not re.fullmatch(r"(\w+\(\)\.)?[^\W\d]\w*", str(entry_point)):
        raise ValueError(f"entry_point is {entry_point!r:.60}, and not a function's name")
    tests = _with_prompt_code(row, entry_point)
    entry_point = entry_point or (defined_in(tests.stub)[-1] if tests.stub else "")

    used = {node.id for node in nodes_of(tree) if isinstance(node, ast.Name)}
    # A test that takes arguments and is called by name is a helper, whatever pytest would think.
    collected = [x for x in tree.body if is_test(x) and not _is_helper(x, used)]
    calls = _missing_calls(tree, used, entry_point, has_tests=bool(collected))

    reference = row.get("code") or row.get("solution")
    own = set(re.findall(r"^\w+", entry_point))
    free -= _provided_by(tests.prelude, tree) - own
    imports = _imports_for(free - own, tree, reference)
    _check_can_run(tree, "\n".join([*imports.values(), tests.prelude]))
    own |= free - imports.keys() - (vars(builtins).keys() - set(defined_in(reference)))
    own |= _taken_from_solution(tree)
    if not own:
        raise ValueError(
            "the tests use no name for the code to define, so any code would pass: if they hold a "
            "solution, remove it, or else name the function in a column entry_point"
        )

    has_others = len(set(items)) > 1 and not calls
    return tests._replace(
        source="\n".join([source, *calls]),
        uses_pytest=bool(collected),
        imports="\n".join(imports.values()),
        names=tuple(sorted(own, key=lambda name: (name != entry_point, name))),
        example="\n".join([*setup, items[0]]).replace("\r\n", "\n").strip() if has_others else "",
    )


def _with_prompt_code(row: Row, entry_point: str) -> Tests:
    """A `prompt` that is Python is a function to complete, or the set-up for a question."""
    prompt = row.get("prompt", "")
    body = statements(prompt)
    if not any(isinstance(node, DEFINITIONS | IMPORTS) for node in body):
        return Tests()
    is_stub = entry_point in defined_in(prompt) if entry_point else isinstance(body[-1], FUNCTIONS)
    if is_stub:
        return Tests(prelude=prompt, stub=prompt)
    request = next((row[x] for x in REQUEST_COLUMNS if isinstance(row.get(x), str)), "")
    return Tests(prelude=prompt, request=request.strip()) if request else Tests()


def _is_helper(node: ast.stmt, used: set[str]) -> bool:
    return isinstance(node, FUNCTIONS) and node.name in used and bool(node.args.args)


def _missing_calls(
    tree: ast.Module, used: set[str], entry_point: str, has_tests: bool
) -> list[str]:
    """Of the functions that hold asserts, and that neither the tests nor pytest would call."""
    calls = []
    for node in tree.body:
        if not isinstance(node, DEFINITIONS) or node.name in used:
            continue
        if isinstance(node, ast.AsyncFunctionDef) and is_test(node):
            raise ValueError(f"{node.name} is async, and pytest runs no such test by itself")
        count = len(node.args.args) if isinstance(node, ast.FunctionDef) else None
        if node.name == "check" and count == 1 and entry_point:
            calls.append(f"check({entry_point})")
        elif is_test(node) or node.decorator_list or "assert" not in ast.unparse(node):
            continue
        elif count == 0 and not node.name.startswith(("setup", "teardown")):
            calls.append(f"{node.name}()")
        elif not has_tests:
            raise ValueError(
                f"nothing calls {node.name} in the tests: write plain asserts, tests that pytest "
                "collects, or check(candidate) with a column entry_point"
            )
    return calls


def _provided_by(prelude: str, tree: ast.Module) -> set[str]:
    """The prelude's names, and those that a star imports from the standard library."""
    body = statements(prelude)
    names = {name for node in body for name in bound_by(node)}
    for node in [*body, *tree.body]:
        is_star = isinstance(node, ast.ImportFrom) and node.names[0].name == "*"
        if is_star and node.module in STAR_MODULES:  # type: ignore[attr-defined]
            names |= set(dir(__import__(node.module)))  # type: ignore[attr-defined]
    return names


def _taken_from_solution(tree: ast.Module) -> set[str]:
    """By `from solution import f`, or as `solution.f`."""
    is_imported = any(
        isinstance(node, ast.Import) and "solution" in bound_by(node) for node in tree.body
    )
    names = set()
    for node in nodes_of(tree):
        if isinstance(node, ast.ImportFrom) and node.module == "solution":
            names |= {alias.name for alias in node.names} - {"*"}
        elif is_imported and isinstance(node, ast.Attribute):
            names |= {node.attr} if getattr(node.value, "id", "") == "solution" else set()
    return names


def _imports_for(free: set[str], tree: ast.Module, reference: Any) -> dict[str, str]:
    """By name. Tests often count on the reference's imports, which other code need not make."""
    bases = (node.value for node in nodes_of(tree) if isinstance(node, ast.Attribute))
    modules = {x.id for x in bases if isinstance(x, ast.Name)}
    modules &= {*sys.stdlib_module_names, "pytest"}
    imports = {name: f"import {name}" for name in sorted(modules & free)}
    for node in statements(reference):
        if isinstance(node, IMPORTS):
            imports |= dict.fromkeys(sorted(bound_by(node) & free), ast.unparse(node))
    return imports


def _opens_to_write(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or getattr(node.func, "id", "") != "open":
        return False
    modes = [*node.args[1:2], *(x.value for x in node.keywords if x.arg == "mode")]
    return any(isinstance(x, ast.Constant) and re.search("[wax]", str(x.value)) for x in modes)


def _check_can_run(tree: ast.Module, preamble: str) -> None:
    """Refuse tests that no code could pass in this machine's sandbox."""
    modules = imported_modules(tree) | imported_modules(parse(preamble))
    packages = {name.partition(".")[0] for name in modules} - {"solution"}
    tests = [x for x in nodes_of(tree) if isinstance(x, FUNCTIONS) and is_test(x)]
    fixtures = {argument.arg for test in tests for argument in test.args.args}
    lacking = UNAVAILABLE & (packages | fixtures)
    if lacking:
        raise ValueError(f"the tests use {min(lacking)}, which the sandbox does not have")
    if any(map(_opens_to_write, nodes_of(tree))) and "mock_open" not in ast.unparse(tree):
        raise ValueError("the tests write a file, which the sandbox does not allow")
    in_wasm = (sys.stdlib_module_names | ADDED_TO_WASM) - NOT_IN_WASM
    for package in sorted(packages - in_wasm):
        if not package or not find_spec(package):
            raise ValueError(
                f"the tests import {package or 'from their own folder'}, which is not installed. "
                "If it means the code under test, name it `solution`"
            )
        if sandbox.why_no_sandlock():
            raise ValueError(
                f"the tests import {package}, which WebAssembly lacks, and "
                f"{sandbox.why_no_sandlock()}"
            )
