"""A process that runs each job in this machine's own Python, inside a new sandlock sandbox.

Starting a sandbox from the trainer would fork all of that. Requests and answers are lines of JSON.
"""

import json
import math
import os
import resource
import select
import signal
import site
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandlock import Sandbox, StdioMode

TIMED_OUT = 124  # as in sandbox.py
TICK = 0.05  # seconds between looks at a running job
HERE = str(Path(__file__).parent)
START = (
    f"import sys; sys.path.insert(0, {HERE!r}); from guest import runner; "
    "runner.main(*sys.argv[1:])"
)
PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
PACKAGES = [x for x in [*site.getsitepackages(), site.getusersitepackages()] if x in sys.path]
LIBRARIES = str(Path(sys.base_prefix, "lib"))
READABLE = [
    *(HERE, PYTHON, LIBRARIES, sysconfig.get_path("stdlib"), *PACKAGES),
    *("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache", "/dev/urandom"),
]
ENVIRONMENT = {
    **{"PATH": "", "HOME": "/nonexistent", "USER": "nobody", "TERM": "dumb", "LANG": "C.UTF-8"},
    **{"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OMP_NUM_THREADS": "1"},
    "LD_LIBRARY_PATH": LIBRARIES,
}
# Landlock does not guard files' metadata, other processes' settings, or what root may do.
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


def run(job: dict[str, Any], folder: str, limits: dict[str, int]) -> int:
    """The job's exit code, or minus the signal that ended it."""
    inputs = str(Path(folder, "job"))
    sandbox = Sandbox(
        fs_readable=[path for path in [*READABLE, inputs] if Path(path).exists()],
        fs_writable=[os.devnull],
        cwd=inputs,
        clean_env=True,
        env=ENVIRONMENT,
        max_processes=1,
        extra_deny_syscalls=DENIED,
    )
    command = [PYTHON, "-S", "-B", "-c", START, inputs, *PACKAGES]
    with sandbox.popen(command, StdioMode.PIPED, StdioMode.PIPED, StdioMode.NULL) as process:
        group = process.pid
        try:
            _limit(group, job["seconds"], limits)  # it runs no code until it is sent some
            with open(process.stdin.fileno(), "w", closefd=False) as pipe:
                pipe.write(json.dumps(job))
            process.stdin.close()
            return _follow(process, Path(folder, "stdout"), limits)
        finally:
            with suppress(ProcessLookupError, PermissionError):  # it has ended
                os.killpg(group, signal.SIGKILL)


def _follow(process: Any, output: Path, limits: dict[str, int]) -> int:
    """Copy its output until it ends. A pipe, unlike a file, cannot be made to fill a disk."""
    ticks = int(limits["clock"] / TICK)
    with output.open("wb") as file:
        while True:
            if not ticks or file.tell() > limits["output"]:
                return TIMED_OUT
            if not select.select([process.stdout], [], [], TICK)[0]:
                ticks -= 1
            elif not file.write(process.stdout.read(2**16)):
                break
    result = process.wait(ticks * TICK)
    if result.signal == signal.SIGXCPU:
        return TIMED_OUT
    return -result.signal if result.signal > 0 else result.exit_code


def _limit(pid: int, seconds: float, limits: dict[str, int]) -> None:
    cpu = math.ceil(seconds)
    wanted_limits = {
        resource.RLIMIT_CPU: (cpu, cpu + 1),
        resource.RLIMIT_AS: (limits["memory"], limits["memory"]),
        resource.RLIMIT_NOFILE: (64, 64),
        resource.RLIMIT_CORE: (0, 0),
    }
    for kind, wanted in wanted_limits.items():
        most = resource.getrlimit(kind)[1]
        is_allowed = most == resource.RLIM_INFINITY or most >= wanted[1]
        resource.prlimit(pid, kind, wanted if is_allowed else (most, most))


def main() -> None:
    with suppress(BrokenPipeError):  # the trainer has ended
        print("ready", flush=True)
        for line in sys.stdin:
            try:
                answer: int | str = run(*json.loads(line))
            except Exception as error:  # as in a container that forbids what sandlock needs
                answer = f"sandlock failed ({error})"
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
