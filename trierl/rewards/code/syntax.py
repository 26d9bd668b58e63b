"""Reading Python's syntax, of tests and of replies. Nothing here runs any of it."""

import ast
import symtable
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
DEFINITIONS = FUNCTIONS | ast.ClassDef
IMPORTS = ast.Import | ast.ImportFrom
NOT_PYTHON = (SyntaxError, ValueError, RecursionError, MemoryError)

_lock = threading.Lock()


@contextmanager
def _quietly() -> Iterator[None]:
    """With no warning of escapes such as "\\d". The filter is shared by all threads."""
    with _lock, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def parse(source: str) -> ast.Module:
    with _quietly():
        return ast.parse(source)


@lru_cache(maxsize=4)
def nodes_of(tree: ast.AST) -> list[ast.AST]:
    """But for constants, which are most of a long test. Reading a row looks through it often."""
    return [x for x in ast.walk(tree) if not isinstance(x, ast.Constant | ast.expr_context)]


def statements(source: Any) -> list[ast.stmt]:
    """None if it is not Python."""
    try:
        return parse(source).body if isinstance(source, str) else []
    except NOT_PYTHON:
        return []


def defined_in(source: Any) -> list[str]:
    return [node.name for node in statements(source) if isinstance(node, DEFINITIONS)]


def bound_by(node: ast.stmt) -> set[str]:
    """The names that a definition, an import or an assignment gives a value."""
    if isinstance(node, DEFINITIONS):
        return {node.name}
    if isinstance(node, IMPORTS):
        return {(x.asname or x.name).partition(".")[0] for x in node.names}
    if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        names = [x for target in targets for x in ast.walk(target) if isinstance(x, ast.Name)]
        return {x.id for x in names if isinstance(x.ctx, ast.Store)}
    return set()


def free_names(source: str) -> set[str]:
    """The globals that it reads and never sets, built-in ones included."""
    with _quietly():
        module = symtable.symtable(source, "<code>", "exec")
    read, bound, scopes = set(), set(), [module]
    while scopes:
        scope = scopes.pop()
        scopes += scope.get_children()
        for symbol in scope.get_symbols():
            if scope is module or symbol.is_global():
                if symbol.is_assigned() or symbol.is_imported():
                    bound.add(symbol.get_name())
                elif symbol.is_referenced():
                    read.add(symbol.get_name())
    return {name for name in read - bound if not name.startswith("__")}


def imported_modules(tree: ast.AST) -> set[str]:
    """By their dotted names."""
    modules = set()
    for node in nodes_of(tree):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            modules.add("." * node.level + (node.module or ""))
    return modules
