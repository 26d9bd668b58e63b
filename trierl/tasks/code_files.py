"""Running a Python file that the user has named: a task, rewards or a script."""

import sys
import zlib
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from trierl.core.errors import UserError, last_line_in, summarize
from trierl.core.paths import BUNDLED_ROOT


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
