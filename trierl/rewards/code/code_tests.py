"""A row's tests for generated Python: asserts as in MBPP and HumanEval, or inputs and outputs.

The data's code is parsed here, and is run only in the sandbox.
"""

import ast
import builtins
import json
import sys
import warnings
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, NamedTuple

from trierl.data.choices import parsed_cell
from trierl.data.columns import Row
from trierl.data.criteria import Criterion
from trierl.data.values import as_in_file, is_filled, lookup, name_list

TEST_COLUMNS = ("test_list", "test", "tests", "test_cases", "input_output")
SETUP_COLUMNS = ("test_imports", "test_setup_code")
OTHER_COLUMNS = ("inputs", "outputs", "entry_point", "prompt", "canonical_solution", "code")
CANDIDATE = "_candidate"  # what HumanEval's check() is given
DEFINITIONS = ast.FunctionDef | ast.ClassDef


class Tests(NamedTuple):
    """Either `pairs`, or else `source` and `names`."""

    pairs: list[list[str]]  # a program's input, and its output
    source: str = ""
    names: dict[str, str] = {}  # noqa: RUF012 (by its name in `source`, each that the code defines)
    prelude: str = ""  # defines the other names in `source`
    stub: str = ""  # the prompt, where that is code for the model to complete
    example: str = ""  # a test that the prompt may show, as there are others


class TestColumns(Criterion):
    __test__ = False  # for pytest, which collects by name

    def is_in(self, row: Row) -> bool:
        return any(_is_given(row, column) for column in (*TEST_COLUMNS, "inputs"))

    def read(self, row: Row) -> str:
        return json.dumps(self._tests(row))

    def ask(self, row: Row, request: str, context: str) -> str:
        tests = self._tests(row)
        if tests.stub and tests.stub.strip() == request.strip():
            return f"Complete this Python code.\n\n```python\n{request.strip()}\n```"
        parts = [request]
        if tests.pairs:
            parts.append("Write a Python program that reads standard input and prints the answer.")
            if len(tests.pairs) > 1 and tests.pairs[0][0].strip() not in context + request:
                given, wanted = (text.rstrip() for text in tests.pairs[0])
                parts.append(f"For the input\n```\n{given}\n```\nit prints\n```\n{wanted}\n```")
        else:
            names = " and ".join(f"`{name}`" for name in dict.fromkeys(tests.names.values()))
            parts.append(f"Write Python code that defines {names}.")
            if tests.example and tests.example not in context + request:
                parts[-1] += f" It must pass tests such as:\n```python\n{tests.example}\n```"
        return "\n\n".join(parts)

    def solutions(self, row: Row) -> list[str] | None:
        row = as_in_file(row)
        if _is_given(row, "canonical_solution"):
            code = self._tests(row).stub + lookup(row, "canonical_solution")
        elif _is_given(row, "code"):
            code = lookup(row, "code")
        else:  # `output` is a test's, and `solution` is found as usual
            return [] if _is_given(row, "output") else None
        return ["```python\n" + code.replace("\r\n", "\n").strip() + "\n```"]

    def _tests(self, row: Row) -> Tests:
        if not self.is_in(row):
            raise ValueError(
                "--reward tests needs a column such as tests, test_list or test, or inputs and "
                f"outputs, and the row has {name_list(row)}"
            )
        row = as_in_file(row)
        known = (*TEST_COLUMNS, *SETUP_COLUMNS, *OTHER_COLUMNS)
        return _read(json.dumps({x: lookup(row, x) for x in known if _is_given(row, x)}))


def _is_given(row: Row, column: str) -> bool:
    return isinstance(lookup(row, column), str | list | dict) and is_filled(row, column)


@lru_cache(maxsize=1024)
def _read(columns: str) -> Tests:
    row = json.loads(columns)
    found = [_parsed(row[x]) for x in TEST_COLUMNS if x in row]
    if "inputs" in row:
        found.append({x: _parsed(row.get(x)) for x in ("inputs", "outputs")})
    items = [item for value in found for item in _listed(value)]
    if all(isinstance(item, str) for item in items):
        return _of_asserts(row, items)
    if not all(isinstance(item, dict) for item in items):
        raise ValueError(f"the tests are neither all code nor all pairs: {items!r:.60}")
    pairs = [pair for item in items for pair in _pairs_in(item)]
    if name := items[0].get("fn_name") or row.get("entry_point"):
        asserts = [_as_assert(name, *pair, may_be_wrapped="fn_name" in items[0]) for pair in pairs]
        tests = _of_asserts({**row, "entry_point": name}, asserts)
        example = f"assert {_call(name, pairs[0][0])} == {pairs[0][1]!r}"
        is_shown = len(pairs) > 1 and "fn_name" not in items[0]
        return tests._replace(example=example if is_shown else "")
    texts = [[_as_stream(value) for value in pair] for pair in pairs]
    if not any(wanted.strip() for _, wanted in texts):
        raise ValueError("no test has an output, so a program that does nothing would pass")
    return Tests(texts)


def _parsed(value: Any) -> Any:
    """A table holds a list or an object as text."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(ValueError):
            return json.loads(value)
    return parsed_cell(value.strip()) if isinstance(value, str) else value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


# Inputs and outputs


def _pairs_in(item: dict[str, Any]) -> list[tuple[Any, Any]]:
    for name in ("output", "expected_output"):
        if {"input", name} <= item.keys():
            return [(item["input"], item[name])]
    inputs, outputs = item.get("inputs"), item.get("outputs")
    if not isinstance(inputs, list) or not isinstance(outputs, list):
        raise ValueError(
            f"a test needs input and output, or lists of inputs and outputs: {item!r:.60}"
        )
    if not inputs or len(inputs) != len(outputs):
        raise ValueError(f"the tests have {len(inputs)} inputs and {len(outputs)} outputs")
    return list(zip(inputs, outputs, strict=True))


def _as_stream(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "\n".join(value)
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(
            f"a test has {value!r:.60}, which is not a program's text: if it is for a function, "
            "name that in a column entry_point"
        )
    return str(value).replace("\r\n", "\n")


def _call(name: str, arguments: Any) -> str:
    if not isinstance(arguments, list):
        raise ValueError(f"an input of {name} is {arguments!r:.60}, and not a list of arguments")
    return f"{name}({', '.join(map(repr, arguments))})"


def _as_assert(name: str, arguments: Any, output: Any, may_be_wrapped: bool) -> str:
    """Compared as JSON, which has no tuples. APPS puts some of its outputs in a list."""
    is_wrapped = may_be_wrapped and isinstance(output, list) and len(output) == 1
    accepted = json.dumps([output, *output] if is_wrapped else [output])
    return f"assert json.loads(json.dumps({_call(name, arguments)})) in json.loads({accepted!r})"


# Asserts


def _of_asserts(row: Row, items: list[str]) -> Tests:
    setup = [line for x in SETUP_COLUMNS for line in _listed(_parsed(row.get(x, [])))]
    source = "\n".join([*map(str, setup), *items]).replace("\r\n", "\n")
    try:
        tree = _parse(source)
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"the tests are not Python: {error}") from error
    if "assert" not in source:
        raise ValueError(f"the tests have no assert, so any code would pass: {source!r:.60}")
    _check_imports(tree)
    entry_point = row.get("entry_point", "")
    if entry_point and not (isinstance(entry_point, str) and entry_point.isidentifier()):
        raise ValueError(f"entry_point is {entry_point!r:.60}, and not a function's name")
    stub = row["prompt"] if entry_point in _defined_in(row.get("prompt")) else ""
    calls = _missing_calls(tree, entry_point)
    # The stub's helpers are the data's, whatever the model makes of them.
    prelude, free = stub, _free_names(tree) - _bound_names(_parse(stub))
    names = {entry_point: entry_point} if entry_point else {}
    if f"check({CANDIDATE})" in calls:
        if stub and "canonical_solution" in row:  # some tests compare with it, by its name
            prelude, names = stub + row["canonical_solution"], {}
        names[CANDIDATE] = entry_point
    reference = row.get("code")
    imports = _imports_for(free - {entry_point}, tree, reference)
    own = free - imports.keys() - (vars(builtins).keys() - _defined_in(reference))
    names |= {name: name for name in sorted(own)}
    if not names:
        raise ValueError("the tests use no name for the code to define: give one as entry_point")
    has_others = len(set(items)) > 1 and not calls
    return Tests(
        pairs=[],
        source="\n".join([source, *calls]),
        names=names,
        prelude="\n".join([prelude, *imports.values()]),
        stub=stub,
        example="\n".join([*setup, items[0]]).replace("\r\n", "\n").strip() if has_others else "",
    )


def _check_imports(tree: ast.Module) -> None:
    """With a line such as `from solution import f`, no code could pass."""
    modules = [x.module or "." for x in tree.body if isinstance(x, ast.ImportFrom)]
    modules += [name.name for x in tree.body if isinstance(x, ast.Import) for name in x.names]
    for module in modules:
        if not (package := module.partition(".")[0]) or not find_spec(package):
            raise ValueError(
                f"the tests import {module}, which is not installed. If it means the code under "
                "test, remove that line, and use the code's names as they are"
            )


def _missing_calls(tree: ast.Module, entry_point: str) -> list[str]:
    """Of the functions that hold asserts, and that the tests only define."""
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    calls = []
    for node in tree.body:
        if isinstance(node, ast.If) and "__main__" in ast.unparse(node.test):
            raise ValueError("the tests are not run as __main__: remove that `if`")
        is_definition = isinstance(node, DEFINITIONS | ast.AsyncFunctionDef)
        if not is_definition or node.name in used or "assert" not in ast.unparse(node):  # type: ignore[attr-defined]
            continue
        name = node.name  # type: ignore[attr-defined]
        count = len(node.args.args) if isinstance(node, ast.FunctionDef) else None
        if name == "check" and count == 1 and entry_point:
            calls.append(f"check({CANDIDATE})")
        elif count == 0:
            calls.append(f"{name}()")
        else:
            raise ValueError(
                f"nothing calls {name} in the tests: write plain asserts, functions with no "
                "arguments, or check(candidate) with a column entry_point"
            )
    return calls


def _imports_for(free: set[str], tree: ast.Module, reference: Any) -> dict[str, str]:
    """By name. Tests often count on a solution's imports, which a candidate could replace."""
    bases = (node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    modules = {x.id for x in bases if isinstance(x, ast.Name)} & sys.stdlib_module_names
    imports = {name: f"import {name}" for name in sorted(modules & free)}
    for node in _statements(reference):
        if isinstance(node, ast.Import | ast.ImportFrom):
            imports |= dict.fromkeys(sorted(_bound_names(node) & free), ast.unparse(node))
    return imports


def _parse(source: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of escapes such as "\d"
        return ast.parse(source)


def _statements(source: Any) -> list[ast.stmt]:
    """None if it is not Python."""
    try:
        return _parse(source).body if isinstance(source, str) else []
    except (SyntaxError, ValueError):
        return []


def _defined_in(source: Any) -> set[str]:
    return {node.name for node in _statements(source) if isinstance(node, DEFINITIONS)}


def _free_names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - _bound_names(tree)


def _bound_names(tree: ast.AST) -> set[str]:
    """In any scope."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, DEFINITIONS | ast.ExceptHandler) and node.name:
            names.add(node.name)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
    return names
