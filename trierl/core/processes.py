"""Child processes that end, with all that they have started, however their parent ends."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress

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
        code = self._process.returncode
        if code == -signal.SIGKILL:
            return "it was killed, perhaps for lack of memory"
        return str(signal.strsignal(-code)) if code and code < 0 else f"exit code {code}"

    def end(self) -> None:
        with suppress(ProcessLookupError, PermissionError):  # the group has ended already
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._lifeline.close()
