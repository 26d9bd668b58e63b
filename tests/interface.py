"""What a user's program can rely on: public names, their arguments, and the scripts' flags.

    PYTHONPATH=CHECKOUT python tests/interface.py CHECKOUT > tests/released/COMMIT.interface.json

That records a release from its own package. `broken_names` and `broken_flags` compare today's.
"""

import argparse
import ast
import dataclasses
import inspect
import json
import pkgutil
import runpy
import sys
from inspect import Parameter
from pathlib import Path
from unittest.mock import patch

import trierl

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
SPECIAL_METHODS = {"__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}
ANY_DEFAULT = "..."  # stands for a default that is not a plain value


def is_our_class(thing):
    return inspect.isclass(thing) and thing.__module__.startswith("trierl")


def fields_of(kind):
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(getattr(kind, "_fields", ()))


def members_of(thing):
    """The public names in one of our modules or classes."""
    if inspect.ismodule(thing):
        own = [
            name
            for name, value in vars(thing).items()
            if name.isupper() or getattr(value, "__module__", None) == thing.__name__
        ]
        return [name for name in getattr(thing, "__all__", own) if not name.startswith("_")]
    if is_our_class(thing):
        names = {name for base in thing.__mro__ if is_our_class(base) for name in vars(base)}
        names |= set(fields_of(thing))
        return sorted(x for x in names if not x.startswith("_") or x in SPECIAL_METHODS)
    return []


def look_up(path):
    """The object with this dotted name, or None for a field. It raises if there is neither."""
    owner, _, name = path.rpartition(".")
    if name in fields_of(pkgutil.resolve_name(owner)):
        return None
    return pkgutil.resolve_name(path)


def default_of(parameter):
    is_plain = isinstance(parameter.default, bool | int | float | str | None)
    return repr(parameter.default) if is_plain else ANY_DEFAULT


def arguments_of(thing):
    """Such as ["rows", "seed=0", "*", "greedy=False"]. None if it is not ours to call."""
    if not (inspect.isfunction(thing) or inspect.ismethod(thing) or is_our_class(thing)):
        return None
    try:
        parameters = inspect.signature(thing).parameters
    except ValueError:  # a subclass of a built-in type, with that type's constructor
        return None
    words = []
    for name, parameter in parameters.items():
        if parameter.kind == Parameter.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        if parameter.kind in (*POSITIONAL, Parameter.KEYWORD_ONLY):
            has_default = parameter.default is not Parameter.empty
            words.append(f"{name}={default_of(parameter)}" if has_default else name)
    return words


def imported_names(script):
    """What a script imports from the package, and what it uses of a module that it imports."""
    nodes = list(ast.walk(ast.parse(script.read_text())))
    paths = {
        alias.asname or alias.name: f"{node.module}.{alias.name}"
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.startswith("trierl.")
        for alias in node.names
    }
    yield from paths.values()
    for node in nodes:
        if isinstance(node, ast.Attribute) and (path := paths.get(getattr(node.value, "id", ""))):
            yield f"{path}.{node.attr}"


def record_names(scripts):
    def with_members(path):
        yield path
        for name in members_of(look_up(path)):
            yield from with_members(f"{path}.{name}")

    paths = {path for name in trierl.__all__ for path in with_members(f"trierl.{name}")}
    paths |= {path for script in scripts for path in imported_names(script)}
    return {path: arguments_of(look_up(path)) for path in sorted(paths)}


def broken_calls(released, function):
    """How calls that the released arguments allowed would fail today, or mean something else."""
    signature = inspect.signature(function)
    defaults = dict(word.partition("=")[::2] for word in released if word != "*")
    positional = list(defaults)[: released.index("*")] if "*" in released else list(defaults)
    today = [name for name, x in signature.parameters.items() if x.kind in POSITIONAL]
    if any(x.kind == Parameter.VAR_POSITIONAL for x in signature.parameters.values()):
        today += positional[len(today) :]
    if today[: len(positional)] != positional:
        yield f"its positional arguments were {positional}, and are {today}"
        return
    for given in (defaults, [name for name, default in defaults.items() if not default]):
        try:
            signature.bind(**dict.fromkeys(given))
        except TypeError as error:
            yield str(error)
    for name, parameter in signature.parameters.items():
        if defaults.get(name, "") not in ("", ANY_DEFAULT, default_of(parameter)):
            yield f"the default of {name} was {defaults[name]}, and is {default_of(parameter)}"


def broken_names(released):
    for path, arguments in released.items():
        try:
            thing = look_up(path)
        except (AttributeError, ImportError):
            yield f"{path} is gone"
            continue
        if arguments is not None:
            yield from (f"{path}: {problem}" for problem in broken_calls(arguments, thing))


def record_flags(script):
    """For each spelling of each flag: how many values it takes, its choices, and its default."""
    start = ["model"] if script.name == "eval.py" else ["--model_name", "gpt-nano"]
    add, actions = argparse._ActionsContainer.add_argument, []

    def watched(*args, **options):
        actions.append(add(*args, **options))
        return actions[-1]

    with (
        patch.object(argparse._ActionsContainer, "add_argument", watched),
        patch.object(sys, "argv", [script.name, *start]),
    ):
        settings = vars(runpy.run_path(str(script))["parse_flags"]())
    flags = {
        spelling: {
            "nargs": action.nargs,
            "choices": action.choices and list(action.choices),
            "default": settings.get(action.dest),
        }
        for action in actions
        for spelling in action.option_strings
    }
    return json.loads(json.dumps(flags))  # with lists for tuples, as they are stored


def broken_flags(released, script):
    today = record_flags(script)
    for flag, then in released.items():
        if not (now := today.get(flag)):
            yield f"{flag} is gone"
            continue
        for key in ("nargs", "default"):
            if now[key] != then[key]:
                yield f"{flag}: its {key} was {then[key]!r}, and is {now[key]!r}"
        if now["choices"] and not (then["choices"] and {*then["choices"]} <= {*now["choices"]}):
            yield f"{flag}: its choices were {then['choices']}, and are {now['choices']}"


def to_json(tables):
    """With one entry on each line."""

    def braced(lines):
        return "{\n" + ",\n".join(lines) + "\n}"

    def table(entries):
        return braced(f" {json.dumps(key)}: {json.dumps(x)}" for key, x in entries.items())

    return braced(f"{json.dumps(name)}: {table(entries)}" for name, entries in tables.items())


if __name__ == "__main__":
    checkout = Path(sys.argv[1]).resolve()
    assert Path(trierl.__file__).is_relative_to(checkout), "put the checkout in PYTHONPATH"
    scripts = sorted(checkout.glob("*.py"))
    names = record_names([*scripts, *checkout.glob("examples/*.py")])
    print(to_json({"names": names, **{script.name: record_flags(script) for script in scripts}}))
