"""Running generated Python in a sandbox, for --reward tests and for the tool `run_python`."""

import os
import platform
import sys
import threading
from functools import cache
from pathlib import Path
from typing import Any

from trierl.calls.pool import ProcessPool, Worker, script_worker
from trierl.calls.processes import own_cores
from trierl.core.errors import UserError, warn
from trierl.core.extras import require

SECONDS = 10.0  # of CPU time for each process
PATIENCE = 0.1  # seconds of work before another server is worth its start
TOOL_CHARACTERS = 100_000
VARIABLE = "TRIERL_ALLOW_UNSANDBOXED"
SERVER = Path(__file__).with_name("sandbox_server.py")

_is_flag_given = False


def allow_unsandboxed(is_allowed: bool) -> None:
    """--allow_unsandboxed. It holds for the process, as a tool is given no settings."""
    global _is_flag_given
    _is_flag_given = is_allowed


@cache
def why_no_sandbox() -> str:
    """Empty where the sandbox has run a program."""
    if sys.platform != "linux":
        return "the sandbox needs Linux"
    try:
        require("sandlock", "the sandbox")
    except UserError as error:
        return str(error)
    from sandlock import landlock_abi_version, min_landlock_abi

    if landlock_abi_version() < min_landlock_abi():
        return f"the sandbox needs Linux 6.12 or later with Landlock on, not {platform.release()}"
    worker, greeting = script_worker(SERVER, "sandboxed")
    worker.end()
    return "" if greeting == "ready" else f"in the sandbox, {greeting or 'nothing started'}"


def check_can_run_code() -> None:
    """Refuse where there is no sandbox, unless the user has accepted that."""
    if not (reason := why_no_sandbox()):
        return
    if os.name != "posix":
        raise UserError("generated code cannot be run on Windows: use WSL")
    if not _is_flag_given and os.environ.get(VARIABLE) != "1":
        raise UserError(
            f"generated code is run only in a sandbox, and {reason}. To run it with access to "
            f"your files and network, pass --allow_unsandboxed, or set {VARIABLE}=1"
        )
    _warn_of_no_sandbox(reason)


@cache
def _warn_of_no_sandbox(reason: str) -> None:
    warn(f"generated code runs with access to your files and network, as {reason}")


def _start_server() -> Worker:
    worker, greeting = script_worker(SERVER, "plain" if why_no_sandbox() else "sandboxed")
    if greeting != "ready":
        worker.end()
        raise UserError(f"generated code cannot be run: {greeting or 'see above'}")
    return worker


class Sandbox:
    """Any thread may ask it. Each request gets new processes, from a pool of servers."""

    def __init__(self) -> None:
        self._pool = ProcessPool(_start_server, PATIENCE)

    def ask(self, method: str, *arguments: Any) -> dict[str, Any]:
        """Call a method of `Server` in sandbox_server.py."""
        check_can_run_code()
        return self._pool.ask([method, *arguments])

    def close(self) -> None:
        """End its servers. A later request starts new ones."""
        pool, self._pool = self._pool, ProcessPool(_start_server, PATIENCE)
        pool.close()


@cache
def _tool_sandbox(pid: int) -> tuple[Sandbox, threading.Semaphore]:
    """By process, as a fork must not use its parent's servers. Hundreds of threads may call."""
    return Sandbox(), threading.Semaphore(own_cores())


def run_python(code: str) -> str:
    """Run a Python program, and return what it prints. It has no files and no network.

    Args:
        code: The whole program. Nothing is kept from earlier calls.
    """
    sandbox, cores = _tool_sandbox(os.getpid())
    with cores:
        result = sandbox.ask("run", code, "", SECONDS)
    output = result["output"][:TOOL_CHARACTERS].rstrip()
    return f"{output}\n[The program {result['problem']}]".lstrip() if result["problem"] else output
