"""Running generated Python in a sandbox, for --reward tests and for the tool `run_python`.

A job runs in WebAssembly, which works on every system. If it fails there for want of something
that WebAssembly lacks, such as NumPy, it runs again in sandlock, where the system has that.
"""

import os
import platform
import signal
import sys
import tempfile
import threading
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from trierl.calls.pool import ProcessPool, Stopped, Worker, script_worker
from trierl.calls.processes import own_cores
from trierl.core.errors import UserError, note
from trierl.core.extras import require

SECONDS = 10.0  # of CPU time for each job, so that a busy machine fails no right answer
CLOCK_FACTOR = 30  # a job that is blocked uses no CPU, and is stopped after this many times as long
MEMORY_BYTES = 2**30
OUTPUT_BYTES = 2**23
TOOL_CHARACTERS = 100_000
PATIENCE = 0.1  # seconds of work before another server is worth its start
NEEDS_NATIVE, TIMED_OUT = 75, 124  # exit codes
OUT_OF_TIME = "ran out of time"  # a Result's problem
SERVERS = {"wasm": "wasm_server.py", "sandlock": "sandlock_server.py"}
WASM_PACKAGES = ("wasmtime", "componentize_py", "pytest", "sortedcontainers", "platformdirs")

Job = dict[str, Any]  # guest/runner.py reads it
_lock = threading.RLock()


class Result(NamedTuple):
    output: str
    problem: str  # empty if it exited with code 0


class Sandbox:
    """Any thread may ask it. At most one job runs on each core, however many threads ask."""

    def __init__(self, kinds: Sequence[str] = ()) -> None:
        """`kinds` are keys of SERVERS, in the order they are tried. By default, all that work."""
        self._kinds = kinds
        self._cores = threading.Semaphore(own_cores())
        self._pools = _new_pools()

    def run(self, job: Job, stdin: str = "", seconds: float = SECONDS) -> Result:
        with _lock:
            kinds = self._kinds or available_kinds()
        with self._cores:
            for kind in kinds:
                output, code = _run_in(self._pools[kind], {**job, "seconds": seconds}, stdin)
                if code != NEEDS_NATIVE:
                    break
        return Result(output[:OUTPUT_BYTES].decode(errors="replace"), _problem(output, code))

    def close(self) -> None:
        """End its servers. A later job starts new ones."""
        pools, self._pools = self._pools, _new_pools()
        for pool in pools.values():
            pool.close()


def _new_pools() -> dict[str, ProcessPool]:
    return {kind: ProcessPool(partial(_start_server, kind), PATIENCE) for kind in SERVERS}


def _start_server(kind: str) -> Worker:
    worker, greeting = script_worker(Path(__file__).with_name(SERVERS[kind]))
    if greeting != "ready":
        worker.end()
        raise UserError(f"the sandbox for generated code did not start: {greeting or 'see above'}")
    return worker


def _run_in(pool: ProcessPool, job: Job, stdin: str) -> tuple[bytes, int]:
    """The output and the exit code. The job can read the folder `job`, and nothing beside it."""
    clock = CLOCK_FACTOR * job["seconds"]
    limits = {"memory": MEMORY_BYTES, "output": OUTPUT_BYTES, "clock": clock}
    with tempfile.TemporaryDirectory(prefix="trierl-", ignore_cleanup_errors=True) as folder:
        inputs, output = Path(folder, "job"), Path(folder, "stdout")
        inputs.mkdir()
        (inputs / "stdin").write_bytes(stdin.encode(errors="replace"))
        for file in (output, inputs / "test_solution.py", inputs / "pytest.ini"):
            file.touch()
        try:
            code = pool.ask([job, folder, limits])
        except Stopped:
            if not Path(folder, "stopped").exists():  # the server died, and not for the job's fault
                raise
            code = TIMED_OUT
        if isinstance(code, str):
            raise Stopped(code)
        with output.open("rb") as written:
            return written.read(OUTPUT_BYTES + 1), code


def _problem(output: bytes, code: int) -> str:
    if len(output) > OUTPUT_BYTES:
        return "wrote too much output"
    if code == TIMED_OUT:
        return OUT_OF_TIME
    if code < -1:
        return f"was ended by a signal ({signal.strsignal(-code)})"
    return f"exited with code {1 if code == NEEDS_NATIVE else code}" if code else ""


@cache
def why_no_sandlock() -> str:
    """Empty where it has run a program."""
    if sys.platform != "linux":
        return "sandlock needs Linux"
    try:
        require("sandlock", "sandlock")
        from sandlock import landlock_abi_version, min_landlock_abi

        if landlock_abi_version() < min_landlock_abi():
            return f"sandlock needs Linux 6.12 or later with Landlock on, not {platform.release()}"
        trial = Sandbox(["sandlock"]).run({"role": "tool", "code": ["6 * 7"]})
    except (UserError, Stopped) as error:
        return str(error)
    return "" if trial.output == "42\n" else f"in sandlock, Python {trial.problem}"


@cache
def available_kinds() -> tuple[str, ...]:
    """It refuses where there is no sandbox, and otherwise says which there are."""
    try:
        require(WASM_PACKAGES, "running generated code")
    except UserError as error:
        raise UserError(f'{error}, or with its second sandbox, "trierl[code]"') from error
    reason = why_no_sandlock()
    if reason:
        note(f"Generated code runs in WebAssembly, with no NumPy and no threads, as {reason}")
        return ("wasm",)
    note("Generated code runs in WebAssembly, or in sandlock if it needs more, such as NumPy")
    return ("wasm", "sandlock")


@cache
def _tool_sandbox(pid: int) -> Sandbox:
    """By process, as a fork must not use its parent's servers."""
    return Sandbox()


def check_can_run_code() -> None:
    """Build the sandbox now if it must be built, and not within a tool's time limit."""
    available_kinds()
    _start_server("wasm").end()


def run_python(code: str) -> str:
    """Run a Python program, and return what it prints. It has no files and no network.

    Args:
        code: The whole program. Nothing is kept from earlier calls.
    """
    with _lock:
        sandbox = _tool_sandbox(os.getpid())
    result = sandbox.run({"role": "tool", "code": [code]})
    output = result.output[:TOOL_CHARACTERS].rstrip()
    return f"{output}\n[The program {result.problem}]".lstrip() if result.problem else output
