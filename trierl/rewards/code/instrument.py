"""Prepares a row's tests for guest/guards.py, which watches for a forged pass while they run."""

import ast
from functools import lru_cache
from typing import Any

from trierl.rewards.code.python_tests import is_test
from trierl.rewards.code.suite import Tests
from trierl.rewards.code.syntax import DEFINITIONS, IMPORTS, bound_by, imported_modules, parse

OPERAND, MAPPED = "_trierl_operand", "_trierl_mapped"  # guest/guards.py defines them
MAY_BE_THE_CODES = (ast.Name, ast.Call, ast.Attribute, ast.Subscript)


class _Instrument(ast.NodeTransformer):
    """Shows the guard what the tests compare, compute with, or pass to a method like assertEqual.

    Each value comes back as it is, so the tests mean what they did.
    """

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if not all(isinstance(x, ast.Is | ast.IsNot) for x in node.ops):
            node.left = _operand(node.left)
            pairs = zip(node.comparators, node.ops, strict=True)
            node.comparators = [_operand(x, isinstance(op, ast.In | ast.NotIn)) for x, op in pairs]
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Sub):  # as in abs(result - expected) < 1e-6
            node.left, node.right = _operand(node.left), _operand(node.right)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if name.startswith("assert") or name.endswith(("eq", "equal", "close", "approx")):
            node.args = [_operand(x) for x in node.args]
        elif isinstance(node.func, ast.Name) and name in ("map", "filter") and len(node.args) > 1:
            node.args[0] = _call(MAPPED, node.args[0])
        return node

    def visit_Module(self, node: ast.Module) -> ast.AST:
        self.generic_visit(node)
        node.body = _with_hidden_tests(node.body)
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        self.generic_visit(node)
        node.body = _with_hidden_tests(node.body)
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        """The tests are given the names that they need. A star could replace their helpers too."""
        return ast.Pass() if node.module == "solution" and node.names[0].name == "*" else node


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])


def _operand(node: ast.expr, is_searched: bool = False) -> ast.expr:
    is_literal = not any(isinstance(x, MAY_BE_THE_CODES) for x in ast.walk(node))
    if is_literal or isinstance(node, ast.Starred):
        return node
    return _call(OPERAND, node, ast.Constant(is_searched))


def _with_hidden_tests(body: list[ast.stmt]) -> list[ast.stmt]:
    """A test that a later one of its name would hide gets a second name, so that both run."""
    last = {node.name: node for node in body if isinstance(node, DEFINITIONS)}
    result = []
    for node in body:
        result.append(node)
        if isinstance(node, DEFINITIONS) and is_test(node) and last[node.name] is not node:
            result += parse(f"{node.name}_line_{node.lineno} = {node.name}").body
    return result


@lru_cache(maxsize=1024)
def instrumented(tests: Tests) -> dict[str, Any]:
    """The part of a job that is the same for every sample of a row."""
    source, prelude = parse(tests.source), parse(tests.prelude)
    nodes = [*ast.walk(source), *ast.walk(prelude)]
    references = [x for x in nodes if isinstance(x, ast.Name | ast.Attribute)]
    read = {_last_name(x) for x in references if isinstance(x.ctx, ast.Load)}
    stored = [x for x in references if not isinstance(x.ctx, ast.Load)]
    patched = {x.attr for x in stored if isinstance(x, ast.Attribute)}
    assigned = {x.id for x in stored if isinstance(x, ast.Name)}
    assigned |= {name for node in source.body for name in bound_by(node)}
    # The tests' own imports are made before the code runs, so that it cannot change them unseen.
    own = [x for x in source.body if isinstance(x, IMPORTS) and not _imports_the_code(x)]
    imports = "\n".join([*map(ast.unparse, own), tests.imports])
    classes = [x.name for x in nodes if isinstance(x, ast.ClassDef) and _has_equality(x)]
    return {
        "role": "tests",
        "names": tests.names,
        "uses_pytest": tests.uses_pytest,
        "imports": imports,
        "helpers": sorted(read - patched),  # the code may not replace these,
        "assigned": sorted(assigned),  # though the tests may give these new values
        "modules": sorted(imported_modules(parse(imports)) | imported_modules(prelude)),
        "wildcards": classes + (["_ANY"] if "ANY" in read else []),  # the tests' own, and mock's
        "source": ast.unparse(_Instrument().visit(source)),
        "prelude": ast.unparse(_Instrument().visit(prelude)),
    }


def _last_name(node: ast.Name | ast.Attribute) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr


def _has_equality(node: ast.ClassDef) -> bool:
    return any("__eq__" in bound_by(member) for member in node.body)


def _imports_the_code(node: ast.stmt) -> bool:
    return "solution" in imported_modules(node)
