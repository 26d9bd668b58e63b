"""Child processes that end, with all that they have started, however their parent ends."""

import gc
import os
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import torch

# The child leads a process group, which also holds whatever it starts. A small guard in that group
# kills it all when the parent's end of a pipe closes, as it does even on SIGKILL. A thread could
# not do this, as a hung reward may hold the interpreter's lock.
START = """
import importlib, os, signal, sys
module, (lifeline, *files) = sys.argv[1], map(int, sys.argv[2].split())
if not os.fork():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.close(files[0])
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)
signal.signal(signal.SIGTERM, lambda *_: None)  # the parent finishes its step, and then ends us
os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
sys.path[:] = sys.argv[3:]
importlib.import_module(module).main(*files)
"""
# The same guard for a fork, as a shell, which is quicker to start than a second fork.
GUARD = 'trap "" TERM; read line; kill -s KILL -- "-$1"'


def own_cores() -> int:
    """The cores that this process may use, shared evenly among torchrun's ranks on this machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def free_file_handles(wanted: int) -> int:
    """How many of `wanted` more files can be opened, once the limit is as high as that needs."""
    if sys.platform == "win32":
        return wanted
    import resource  # which Windows lacks

    in_use = psutil.Process().num_fds()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= in_use + wanted:
        return wanted
    raised = in_use + wanted if hard == resource.RLIM_INFINITY else min(in_use + wanted, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
    return raised - in_use


def describe_exit(code: int | None) -> str:
    if os.name == "posix" and code == -signal.SIGKILL:
        return "it was killed, perhaps for lack of memory"
    return str(signal.strsignal(-code)) if code and code < 0 else f"exit code {code}"


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # there is none, or it is closed
            stream.flush()


def children_of_thread(native_id: int | None) -> list[int]:
    """The processes that one of this process's threads has started. Only Linux tells."""
    try:
        listed = Path(f"/proc/self/task/{native_id}/children").read_bytes()
    except OSError:  # it has ended, or this is not Linux
        return []
    return [int(pid) for pid in listed.split()]


def _may_have_children(pid: int) -> bool:
    """Linux can say no at once, where psutil would look at every process of the machine."""
    try:
        lists = [path.read_bytes() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:
        return True
    return not lists or any(lists)


def _kill_tree(pid: int) -> None:
    """By descent, which also finds a process that has left its group, as sandboxes do."""
    with suppress(psutil.Error):  # it has ended
        process = psutil.Process(pid)
        process.suspend()  # so that it starts no more
        for child in process.children() if _may_have_children(pid) else ():
            _kill_tree(child.pid)
        process.kill()


def kill_trees(children: Iterable[int]) -> None:
    """Kill these children of this process, with all that they have started."""
    for pid in children:
        _kill_tree(pid)
        with suppress(psutil.Error):  # whoever started it was waiting too
            psutil.Process(pid).wait(5)


def nameless_file() -> int:
    """Nothing is left of it after a kill, and it is not in /dev/shm, which containers cap."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("weights")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class ChildProcess:
    """Runs `main(*files)` of a module. The first file is the socket that it talks through."""

    def __init__(
        self, module: str, files: Sequence[int], environment: Mapping[str, str] | None = None
    ) -> None:
        watched, lifeline = os.pipe()
        self._lifeline = os.fdopen(lifeline, "wb", buffering=0)
        # A process that a reward forks may outlive us, and must not hold the pipe open.
        os.register_at_fork(after_in_child=self._lifeline.close)
        passed = (watched, *files)
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-c", START, module, " ".join(map(str, passed)), *sys.path],
            stdin=subprocess.DEVNULL,
            pass_fds=passed,
            start_new_session=True,
            env=environment,
        )
        os.close(watched)

    @property
    def is_dead(self) -> bool:
        return self._process.poll() is not None

    def cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        return describe_exit(self._process.returncode)

    def end(self) -> None:
        with suppress(ProcessLookupError, PermissionError):  # the group has ended already
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._lifeline.close()


class ForkedProcess:
    """Runs `main()` in a copy of this process, which leads a process group of its own."""

    def __init__(self, main: Callable[[], None]) -> None:
        flush_output()  # or the copy would print it again
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
            self._pid = os.fork()
        if not self._pid:
            _run_as_fork(main)
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", GUARD, "guard", str(self._pid)],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def end(self) -> str:
        """Kill it, with all that it has started. If it had ended by itself, this says how."""
        _kill_tree(self._pid)
        with suppress(ProcessLookupError, PermissionError):  # the group has ended already
            os.killpg(self._pid, signal.SIGKILL)
        with self._guard:
            self._guard.kill()
        with suppress(ChildProcessError):  # the program ignores SIGCHLD
            return describe_exit(os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1]))
        return describe_exit(None)


def _run_as_fork(main: Callable[[], None]) -> None:
    try:
        os.setsid()  # also so that Ctrl-C, which lets the step finish, does not reach it
        gc.freeze()  # the parent's garbage may own files and processes
        signal.signal(signal.SIGTERM, lambda *_: None)  # the parent finishes its step first
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        torch.set_num_threads(1)  # the parent's thread pool would hang a fork
        main()
    finally:
        os._exit(1)
