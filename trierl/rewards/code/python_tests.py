"""Tests that are written in Python: what they need of the code, and whether they can run.

They are parsed here, and are run only in the sandbox.
"""

import ast
import builtins
import re
import sys
from importlib.util import find_spec
from typing import Any

from trierl.data.columns import Row
from trierl.rewards.code import sandbox
from trierl.rewards.code.suite import Tests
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

REQUEST_COLUMNS = ("query", "problem_description", "question")  # where `prompt` is set-up code
# The sandbox can write no file, and has none of pytest's plugins.
UNAVAILABLE = {"tempfile", "tmp_path", "tmp_path_factory", "tmpdir", "capfd", "caplog", "mocker"}
NOT_IN_WASM = {"asyncio", "bz2", "concurrent", "ctypes", "lzma", "mmap", "ssl", "threading"}
ADDED_TO_WASM = {"pytest", "sortedcontainers"}
# Modules that are safe to import here, to learn what `from module import *` gives.
STAR_MODULES = {"bisect", "collections", "functools", "heapq", "itertools", "math", "operator"}
STAR_MODULES |= {"cmath", "copy", "datetime", "random", "re", "statistics", "string", "typing"}


def is_test(node: ast.stmt) -> bool:
    """Would pytest collect it?"""
    if isinstance(node, ast.ClassDef):
        is_case = any("TestCase" in ast.unparse(base) for base in node.bases)
        return is_case or (node.name.startswith("Test") and any(map(is_test, node.body)))
    return isinstance(node, FUNCTIONS) and node.name.startswith("test")


def read_python_tests(row: Row, items: list[str], setup: list[str]) -> Tests:
    """`items` are the tests, and `setup` runs before them. A ValueError refuses the row."""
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
    column = next((x for x in REQUEST_COLUMNS if isinstance(row.get(x), str)), "")
    request = row[column].strip() if column else ""
    return Tests(prelude=prompt, request=request, request_column=column) if request else Tests()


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
