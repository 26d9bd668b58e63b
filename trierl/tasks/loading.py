"""Loading the TASK of a bundled script, or of the user's own file."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trierl.calls.code_files import run_file
from trierl.core import in_memory
from trierl.core.errors import UserError, warn
from trierl.tasks.checks import check_definition
from trierl.tasks.task import Task, bundled_tasks


def mark_as_defined_in(names: Mapping[str, Any]) -> None:
    """Note on the TASK among a file's top-level `names` that it comes from that file."""
    task, file = names.get("TASK"), names.get("__file__")
    if isinstance(task, Task) and file:
        vars(task)["source"] = str(Path(file).resolve()) if task.source == "" else task.source
        if Path(str(task.source)).resolve() == Path(file).resolve():  # and not another file's
            vars(task)["as_defined"] = task.code


def load_task(name: str) -> Task:
    """The TASK of a bundled script, or of the Python file `name`."""
    if isinstance(name, str) and name.startswith(in_memory.PREFIX):
        return replace(in_memory.value_of(name, "task"))
    path = bundled_tasks().get(name, Path(name).expanduser())
    if path.suffix != ".py" or not path.is_file():
        choices = ", ".join(bundled_tasks())
        raise UserError(f"--task {name}: not a bundled task ({choices}) or an existing .py file")
    names = run_file(path, f"--task {name}")
    task = names.get("TASK")
    if not isinstance(task, Task):
        raise UserError(
            f"--task {name}: the file must define TASK = trierl.Task(...), or "
            "for an environment TASK = trierl.environment_task(__file__, YourClass)"
        )
    mark_as_defined_in(names)
    check_definition(task)
    if not Path(task.source).is_file():
        warn(f"--task {name}: leave out `source`, or eval.py will not find the task by itself")
    return task
