"""The rules of docs/architecture.md, and the manual's links and commands."""

import argparse
import ast
import re
import runpy
import shlex
import sys
from collections import defaultdict
from functools import cache
from graphlib import TopologicalSorter
from unittest.mock import patch

import pytest

import trierl
from tests.helpers import ROOT
from trierl import config, evaluation
from trierl.cli.parser import Parser

LAYERS = [
    *("core", "config", "chat", "data", "calls", "rewards", "tasks", "engine", "model"),
    *("rollouts", "run", "preflight", "inspect", "evaluation", "cli", "api"),
]
SCRIPTS = sorted(ROOT.glob("*.py"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("*/*.md"))]
PAGES = [page for page in PAGES if not page.parent.name.startswith(".") or page.parent == ROOT]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                yield name if (ROOT / f"{name.replace('.', '/')}.py").exists() else node.module


def test_imports_point_one_way():
    graph = {}
    for path in ROOT.glob("trierl/**/[!_]*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        imported = set(imports_of(path))
        assert imported.isdisjoint(["trierl", *(script.stem for script in SCRIPTS)]), module
        graph[module] = {name for name in imported if name.startswith("trierl.")}
        if "trierl.config" in graph[module]:  # which stands for its modules
            graph[module] = graph[module] - {"trierl.config"} | {"trierl.config.rl"}
        for name in graph[module]:
            assert LAYERS.index(name.split(".")[1]) <= LAYERS.index(module.split(".")[1]), module
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph) > 50  # no cycle


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_a_script_imports_no_other_and_only_names_that_releases_keep(script):
    assert set(imports_of(script)).isdisjoint(other.stem for other in SCRIPTS)
    public = {"trierl": trierl, "trierl.config": config, "trierl.evaluation": evaluation}
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.Import):
            assert not [alias.name for alias in node.names if alias.name.startswith("trierl.")]
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("trierl"):
            assert {alias.name for alias in node.names} <= {*public[node.module].__all__}
        elif isinstance(node, ast.Attribute) and (module := public.get(ast.unparse(node.value))):
            assert node.attr in module.__all__


def test_only_the_command_line_sees_a_namespace():
    for path in [*ROOT.glob("trierl/**/*.py"), *SCRIPTS]:
        assert path.parent.name == "cli" or "Namespace" not in path.read_text(), path


@cache
def actions_of(script):
    """By flag."""
    with (
        patch.object(sys, "argv", [str(script), "--help"]),
        patch.object(Parser, "print_help", autospec=True) as print_help,
        pytest.raises(SystemExit),
    ):
        runpy.run_path(str(script))["parse_flags"]()
    return print_help.call_args[0][0]._option_string_actions


def test_a_flag_takes_the_same_values_in_every_script():
    def accepts(action, text):
        try:
            return (action.type or str)(text) in (action.choices or [(action.type or str)(text)])
        except argparse.ArgumentTypeError:
            return False

    kinds = defaultdict(set)
    for script in SCRIPTS:
        for flag, action in actions_of(script).items():
            kinds[flag].add(
                (action.nargs, *(accepts(action, x) for x in ["-1", "0", ".5", "2", "100", "x"]))
            )
    # --reward names one of the task's rewards, and only the task `custom` has several at once.
    assert {flag for flag, found in kinds.items() if len(found) > 1} == {"--reward"}


def test_every_documented_command_has_only_flags_that_exist():
    checked = 0
    for page in [*PAGES, *SCRIPTS, *ROOT.glob("examples/*.py")]:
        text = re.sub(r"\\+\n", " ", page.read_text())
        for name, rest in re.findall(
            r"^ *(?:python|trierl|torchrun .*) (\w+)(?:\.py)? (.*)", text, re.M
        ):
            if (script := ROOT / f"{name}.py") in SCRIPTS:
                used = {x for x in shlex.split(rest, comments=True) if x.startswith("--")}
                assert used <= actions_of(script).keys(), (page.name, rest)
                checked += 1
    assert checked > 50


@pytest.mark.parametrize("page", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings], file
