"""A small process that starts sandboxes, as starting one from the trainer would fork all of that.

It runs no code of the model's or the data's itself. Requests and answers are lines of JSON.
"""

import json
import math
import os
import resource
import select
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

MEMORY_BYTES = 2**30
OUTPUT_BYTES = 2**23  # of a program's output
WALL_FACTOR = 3  # the limit is on CPU time, so that a busy machine fails no right answer
TIMED_OUT = "ran out of time"
FAILED = {"passed": False, "fault": ""}

RUNNER = Path(__file__).with_name("sandbox_runner.py").read_text(encoding="utf-8")
PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
PACKAGES = [x for x in [*site.getsitepackages(), site.getusersitepackages()] if x in sys.path]
LIBRARIES = str(Path(sys.base_prefix, "lib"))
READABLE = [
    *(PYTHON, LIBRARIES, sysconfig.get_path("stdlib"), *PACKAGES),
    *("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache", "/dev/urandom"),
]
ENVIRONMENT = {
    **{"PATH": "", "HOME": "/nonexistent", "USER": "nobody", "TERM": "dumb", "LANG": "C.UTF-8"},
    **{"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OMP_NUM_THREADS": "1"},
    "LD_LIBRARY_PATH": LIBRARIES,
}
# Landlock does not guard files' metadata, other processes' settings, or what root may do. And a
# candidate shares its sandbox with its tests.
DENIED = " ".join(
    [
        "ptrace process_vm_readv process_vm_writev pidfd_getfd",
        "fchmod fchmodat fchmodat2 fchown fchownat utimensat",
        "setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr",
        "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_open pidfd_send_signal",
        "prlimit64 setrlimit setpriority sched_setaffinity sched_setscheduler sched_setattr",
        "memfd_create mq_open settimeofday clock_settime clock_adjtime adjtimex",
        "chmod chown lchown utime utimes futimesat" * (os.uname().machine == "x86_64"),
    ]
).split()


class Server:
    def __init__(self, is_sandboxed: bool) -> None:
        self._start = _start_sandboxed if is_sandboxed else _start_plain

    def run(self, code: str, stdin: str, seconds: float, role: str = "tool") -> dict[str, Any]:
        """A program's output, and what went wrong, if anything did."""
        source = code.encode(errors="replace")
        data = b"%10d" % len(source) + source + stdin.encode(errors="replace")
        command = [PYTHON, "-S", "-B", "-c", RUNNER, role, *PACKAGES]
        with self._start(command, processes=2 if role == "tests" else 1) as process:
            group = process.pid
            try:
                _limit(group, seconds)  # it runs no code until it is sent some
                output, problem = _exchange(process, data, WALL_FACTOR * seconds)
            finally:
                with suppress(ProcessLookupError, PermissionError):  # they have all ended
                    os.killpg(group, signal.SIGKILL)
        return {"output": output.decode(errors="replace"), "problem": problem}

    def run_pairs(self, code: str, pairs: list[list[str]], seconds: float) -> dict[str, Any]:
        """Does the program print each output for its input? It never sees an output."""
        for given, wanted in pairs:
            result = self.run(code, given, seconds, "program")
            if result["problem"] or _lines(result["output"]) != _lines(wanted):
                return FAILED
        return {"passed": True, "fault": ""}

    def run_tests(self, sources: list[str], tests: Any, seconds: float) -> dict[str, Any]:
        result = self.run(json.dumps(sources), json.dumps(tests) + "\n", seconds, "tests")
        return FAILED if result["problem"] or not result["output"] else json.loads(result["output"])


def _exchange(process: Any, data: bytes, seconds: float) -> tuple[bytes, str]:
    """As `Popen.communicate`, which sandlock lacks, and with a limit on the output."""
    end, output, unsent = time.monotonic() + seconds, bytearray(), memoryview(data)
    os.set_blocking(process.stdin.fileno(), False)
    while True:
        left = end - time.monotonic()
        if left <= 0 or len(output) > OUTPUT_BYTES:
            return bytes(output), TIMED_OUT if left <= 0 else "wrote too much output"
        ready = select.select([process.stdout], [process.stdin] if unsent else [], [], left)
        if ready[1]:
            try:
                unsent = unsent[process.stdin.write(unsent) or 0 :]
            except BrokenPipeError:  # a program need not read its input
                unsent = unsent[:0]
            if not unsent:
                process.stdin.close()
        if ready[0]:
            if not (more := process.stdout.read(2**16)):
                return bytes(output), _wait(process, left)
            output += more


def _wait(process: Any, seconds: float) -> str:
    """What went wrong, or nothing."""
    start = time.monotonic()
    try:
        code = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return TIMED_OUT
    if not isinstance(code, int):  # sandlock's result
        code = -code.signal if code.signal > 0 else code.exit_code
    if code == -signal.SIGXCPU or time.monotonic() - start >= seconds:
        return TIMED_OUT
    if code < -1:
        return f"was ended by a signal ({signal.strsignal(-code)})"
    return f"exited with code {code}" if code else ""


def _start_sandboxed(command: list[str], processes: int) -> Any:
    from sandlock import Sandbox, StdioMode

    sandbox = Sandbox(
        fs_readable=[path for path in READABLE if Path(path).exists()],
        fs_writable=[os.devnull],
        cwd="/",
        clean_env=True,
        env=ENVIRONMENT,
        max_processes=processes,
        extra_deny_syscalls=DENIED,
    )
    return sandbox.popen(command, StdioMode.PIPED, StdioMode.PIPED, StdioMode.NULL)


@contextmanager
def _start_plain(command: list[str], processes: int) -> Iterator[Any]:
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=folder,
            env=ENVIRONMENT,
            start_new_session=True,
        ) as process,
    ):
        yield process


def _limit(pid: int, seconds: float) -> None:
    if sys.platform != "linux":  # only it can set another process's limits
        return
    cpu = math.ceil(seconds)
    limits = {
        resource.RLIMIT_CPU: (cpu, cpu + 1),
        resource.RLIMIT_AS: (MEMORY_BYTES, MEMORY_BYTES),
        resource.RLIMIT_FSIZE: (OUTPUT_BYTES, OUTPUT_BYTES),
        resource.RLIMIT_NOFILE: (64, 64),
        resource.RLIMIT_CORE: (0, 0),
    }
    for kind, wanted in limits.items():
        most = resource.getrlimit(kind)[1]
        is_allowed = most == resource.RLIM_INFINITY or most >= wanted[1]
        resource.prlimit(pid, kind, wanted if is_allowed else (most, most))


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().split("\n")]


def main(mode: str) -> None:
    server = Server(is_sandboxed=mode == "sandboxed")
    try:
        trial = server.run("6 * 7", "", 10)
    except Exception as error:
        trial = {"output": "", "problem": f"did not start ({error})"}
    print("ready" if trial["output"] == "42\n" else f"Python {trial['problem']}", flush=True)
    with suppress(BrokenPipeError):  # the trainer has ended
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            print(json.dumps(getattr(server, method)(*arguments)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
