"""Runs one job inside a sandbox: a program, a tool's code, calls of a function, or tests.

A job that has a `token` prints it once it has run to its end. The code is never given the token,
so it gains nothing by exiting early or by what it prints.
"""

import builtins
import json
import os
import sys
import time
from types import ModuleType
from typing import Any

from guest.guards import CODE_FILE, Guard

# Exit codes. sandbox.py has the same.
NEEDS_NATIVE, TIMED_OUT = 75, 124
TEST_MODULE = "test_solution"  # the job's folder has an empty file of this name, for pytest to find

Job = dict[str, Any]
_write, _dumps = os.write, json.dumps  # the code may replace them in their modules


def run(job: Job, folder: str) -> int:
    """The exit code."""
    sys.argv[:] = ["solution.py"]
    sys.set_int_max_str_digits(0)
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # as `site` would, which is slow to run
    _limit_sleep(job["seconds"])
    if "random" in _dumps(job):  # so that a reward is the same each time
        __import__("random").seed(0)
    try:
        ROLES[job["role"]](job, folder)
    except SystemExit as end:
        if isinstance(end.code, str):
            print(end.code, file=sys.stderr)
        return end.code if isinstance(end.code, int) else int(end.code is not None)
    except BaseException as error:
        if job["role"] == "tool":
            _print_error(error)
        return NEEDS_NATIVE if sys.platform == "wasi" and _may_be_wasm_limit(error) else 1
    return 0


def _may_be_wasm_limit(error: BaseException) -> bool:
    """A missing module or system call, a thread, the small C stack, or a 32-bit size."""
    if isinstance(error, AttributeError):
        return isinstance(error.obj, ModuleType)
    return isinstance(error, ImportError | OSError | RuntimeError | OverflowError)


def _limit_sleep(seconds: float) -> None:
    """The sandbox limits CPU time, which sleep does not use."""
    sleep, slept = time.sleep, 0.0

    def limited_sleep(duration: float) -> None:
        nonlocal slept
        slept += max(duration, 0)
        if slept > seconds:
            sys.exit(TIMED_OUT)
        sleep(duration)

    time.sleep = limited_sleep  # type: ignore[assignment]


def _execute(source: Any, module: ModuleType, file: str = CODE_FILE, mode: str = "exec") -> None:
    exec(compile(source, file, mode, dont_inherit=True), vars(module))


def _new_module(name: str) -> ModuleType:
    """It is also `__main__`, where tests that expect to share a file with the code look for it."""
    module = sys.modules[name] = sys.modules["__main__"] = ModuleType(name)
    return module


def _send(text: str) -> None:
    data = text.encode()
    while data:
        data = data[_write(1, data) :]


def _run_program(job: Job, folder: str) -> None:
    module = _new_module("__main__")
    for source in job["code"]:
        _execute(source, module)


def _run_tool(job: Job, folder: str) -> None:
    import ast

    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    sys.stderr = sys.stdout
    module = _new_module("__main__")
    body = ast.parse(job["code"][0], CODE_FILE).body
    last = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
    _execute(ast.Module(body, []), module)
    _execute(ast.Interactive(last), module, mode="single")  # which prints its value


def _print_error(error: BaseException) -> None:
    import traceback

    frames = traceback.extract_tb(error.__traceback__)
    where = [f"Line {x.lineno}: " for x in frames if x.filename == CODE_FILE][-1:]
    print("".join(where + traceback.format_exception_only(error)).rstrip())


def _run_calls(job: Job, folder: str) -> None:
    """Print the results as JSON. The right ones stay outside the sandbox."""
    module = _new_module("solution")
    name, results = job["function"], []
    _execute(job["prelude"], module)
    vars(module).pop(name, None)  # or math.gcd would answer for code that has no gcd
    for source in job["code"]:
        _execute(source, module)
    is_method = hasattr(getattr(module, "Solution", None), name)
    for arguments in job["inputs"]:
        function = getattr(module.Solution() if is_method else module, name)
        results.append(_dumps(function(*arguments), default=lambda array: array.tolist()))
    _send(f"{job['token']}[{','.join(results)}]{job['token']}")


def _run_tests(job: Job, folder: str) -> None:
    """The tests have globals of their own, and take only `names` from the code's."""
    if job["uses_pytest"]:
        from guest.with_pytest import run_pytest
    tests = ModuleType(TEST_MODULE if job["uses_pytest"] else "__main__")
    solution = _new_module("solution")
    guard = Guard(tests, job)
    _execute(job["prelude"], tests, "<tests>")
    for name in job["names"]:  # or math.gcd would answer for code that has no gcd
        vars(tests).pop(name, None)
    vars(solution).update({k: x for k, x in vars(tests).items() if not k.startswith("__")})
    _execute(job["imports"], tests, "<tests>")

    guard.begin()
    for source in job["code"]:
        _execute(source, solution)
    guard.verify()
    vars(tests).update({k: x for k, x in vars(solution).items() if k in job["names"]})

    if job["uses_pytest"]:
        tests.__file__ = f"{folder}/{TEST_MODULE}.py"
        sys.modules[TEST_MODULE] = tests
    _execute(job["source"], tests, "<tests>")
    if job["uses_pytest"]:
        guard.watch_functions(tests)
        run_pytest(folder, job["names"])
    guard.verify()
    _send(job["token"])


ROLES = {"program": _run_program, "tool": _run_tool, "calls": _run_calls, "tests": _run_tests}


def main(folder: str, *packages: str) -> None:
    """In a process of its own. The job comes through a pipe, so the code cannot read it again."""
    sys.path[:] = [*filter(None, sys.path[1:]), *packages]
    with open(0, "rb", closefd=False) as pipe:
        job = json.load(pipe)
    os.dup2(os.open(f"{folder}/stdin", os.O_RDONLY), 0)
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # type: ignore[misc]  # noqa: SIM115
    sys.exit(run(job, folder))
