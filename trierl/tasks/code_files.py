"""Running a Python file that the user has named: a task, or rewards."""

import runpy
import sys
from pathlib import Path
from typing import Any

from trierl.core.errors import UserError, last_line_in, summarize
from trierl.core.paths import BUNDLED_ROOT


def run_file(path: Path, flag: str) -> dict[str, Any]:
    """The names that it defines. `flag` begins any error, which also gives the line."""
    folder = path.resolve().parent
    is_in_wheel = folder == BUNDLED_ROOT and folder.name == "_bundled"
    if not is_in_wheel and str(folder) not in sys.path:
        sys.path.append(str(folder))  # so that it can import its neighbours
    try:
        return runpy.run_path(str(path))
    except (Exception, SystemExit) as error:
        line = last_line_in(str(path), error)
        where = f" at line {line}" if line else ""  # a SyntaxError names its own
        raise UserError(f"{flag}: the file failed to load{where} ({summarize(error)})") from error
