"""Running a Python file that the user has named: a task, rewards, tools or a script."""

import re
import sys
import zlib
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from trierl.core import in_memory
from trierl.core.errors import UserError, last_line_in, summarize
from trierl.core.paths import BUNDLED_ROOT


def spec_file(spec: str) -> Path | None:
    """The file of FILE.py:FUNCTION."""
    path, found, _ = spec.rpartition(".py:")
    return Path(path + ".py") if found and not spec.startswith("regex:") else None


def absolute_spec(spec: str) -> str:
    path = spec_file(spec)
    return f"{path.expanduser().resolve()}:{spec.rpartition(':')[2]}" if path else spec


def spec_module(spec: str) -> tuple[str, str] | None:
    """The module and the function of package.module:function."""
    found = re.fullmatch(r"((?:\w+\.)*\w+):(\w+)", spec)
    is_other = spec.startswith(("regex:", in_memory.PREFIX)) or spec_file(spec)
    return (found[1], found[2]) if found and not is_other else None


class CodeFiles:
    """Runs each file once, so that a task's rewards and tools share its globals."""

    def __init__(self) -> None:
        self._names: dict[Path, dict[str, Any]] = {}

    def load(self, spec: str, flag: str, others: str = "") -> Callable[..., Any]:
        """What `spec` names. `others` lists what else the flag takes, for an error."""
        about = f"--{flag} {spec}"
        if spec.startswith(in_memory.PREFIX):
            return in_memory.value_of(spec, flag)
        if named := spec_module(spec):
            try:
                return getattr(import_module(named[0]), named[1])
            except (Exception, SystemExit) as error:
                raise UserError(f"{about}: {summarize(error)}") from error
        kind = "class" if flag == "environment" else "function"
        if (path := spec_file(spec)) is None:
            name = kind.upper()
            raise UserError(f"{about}: expected {others}FILE.py:{name} or MODULE:{name}")
        if path not in self._names:
            if not path.is_file():
                raise UserError(f"{about}: no such file")
            self._names[path] = run_file(path, about)
        if not callable(found := self._names[path].get(spec.rpartition(":")[2])):
            raise UserError(f"{about}: the file has no such {kind}")
        return found


def run_file(path: Path, flag: str) -> dict[str, Any]:
    """The names that it defines. `flag` begins any error, which also gives the line.

    It runs afresh each time, as a real module: pickle and process pools find its functions by name.
    """
    folder = path.resolve().parent
    is_in_wheel = folder == BUNDLED_ROOT and folder.name == "_bundled"
    if not is_in_wheel and str(folder) not in sys.path:
        sys.path.append(str(folder))  # so that it can import its neighbours
    module = ModuleType(_module_name(path.resolve()))
    vars(module).update(__file__=str(path.resolve()), _is_run_file=True)
    sys.modules[module.__name__] = module
    try:
        exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[module.__name__]
        line = last_line_in(str(path), error)
        where = f" at line {line}" if line else ""  # a SyntaxError names its own
        raise UserError(f"{flag}: the file failed to load{where} ({summarize(error)})") from error
    return vars(module)


def _module_name(path: Path) -> str:
    """Its own name, unless `import` means another module by that, or has loaded this one."""
    name, found = path.stem, PathFinder.find_spec(path.stem)
    is_free = name not in sys.modules or hasattr(sys.modules[name], "_is_run_file")
    is_found = found is not None and found.origin == str(path)
    if is_free and is_found and name not in sys.builtin_module_names:
        return name
    return f"_trierl_file_{zlib.crc32(bytes(path)):x}"
