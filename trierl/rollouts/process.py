"""The trainer's hold on its rollout worker: starting it, hearing from it, and ending it."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from queue import Empty
from typing import Any

from trierl.core.errors import UserError
from trierl.rollouts.link import Channel

# The worker leads a process group, which also holds whatever its rewards start. A small guard in
# that group kills it all when the trainer's end of a pipe closes, as it does even on SIGKILL. A
# thread could not do this, as a hung reward may hold the interpreter's lock.
START = """
import os, signal, sys
if not os.fork():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.close(int(sys.argv[1]))
    os.read(int(sys.argv[3]), 1)
    os.killpg(0, signal.SIGKILL)
signal.signal(signal.SIGTERM, lambda *_: None)  # the trainer finishes its step, and then ends us
os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
sys.path[:] = sys.argv[4:]
from trierl.rollouts.worker import main
main(int(sys.argv[1]), int(sys.argv[2]))
"""


class WorkerProcess:
    def __init__(self, weights_file: int) -> None:
        ours, theirs = Pipe()
        watched, lifeline = os.pipe()
        self._lifeline = os.fdopen(lifeline, "wb", buffering=0)
        os.register_at_fork(
            after_in_child=self._lifeline.close
        )  # as a reward's pool may outlive us
        files = (theirs.fileno(), weights_file, watched)
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-c", START, *map(str, files), *sys.path],
            stdin=subprocess.DEVNULL,
            pass_fds=files,
            start_new_session=True,
        )
        theirs.close()
        os.close(watched)
        self.channel = Channel(ours)

    def receive(self, timeout: float, last_moment: Callable[[], float]) -> dict[str, Any]:
        """The next rollout. A worker that has failed, died or hung is a UserError."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            # Polled too, as a process forked by a reward keeps a dead worker's channel open.
            is_dead = self._process.poll() is not None
            try:
                message = self.channel.inbox.get(timeout=0.5)
            except Empty:
                if time.monotonic() > last_moment():
                    raise UserError("told to stop before the worker had finished") from None
                if not is_dead:
                    continue
                message = None
            if message is None:
                raise UserError(f"the rollout worker died ({self._cause_of_death()})")
            if "error" in message:
                raise UserError(message["error"])
            return message
        raise UserError(
            f"the rollout worker sent nothing for {timeout:g} s: it hangs, or needs a longer "
            "--rollout_timeout"
        )

    def _cause_of_death(self) -> str:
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
