"""A pool of worker processes that can be killed. Requests and answers are lines of JSON."""

import json
import math
import os
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from trierl.calls.processes import ForkedProcess, describe_exit, kill_trees, own_cores
from trierl.calls.time_limit import Stopped, TimeLimit, overdue

QUICK_SECONDS = 0.01  # calls shorter than this gain nothing from more workers than cores
RUN_SCRIPT = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"


class Worker:
    """A process that answers one request at a time. `kill` ends it, and says how it had ended."""

    def __init__(self, requests: IO[bytes], answers: IO[bytes], kill: Callable[[], str]) -> None:
        self._requests, self._answers, self._kill = requests, answers, kill
        self._lock = threading.Lock()
        self._cause_of_death = ""

    def ask(self, request: Any, seconds: float = 0.0) -> Any:
        """After `seconds`, the process is killed. 0 is no limit."""
        limit = TimeLimit(seconds, self.end)
        limit.start()
        try:
            _write_line(self._requests, request)
            line = self._answers.readline()
        except (OSError, ValueError):  # it has died, or another thread has ended it
            line = b""
        finally:
            is_in_time = limit.cancel()
        if not is_in_time:
            raise overdue(seconds)
        with suppress(ValueError):
            return json.loads(line)
        raise Stopped(f"ended its process ({self.end()})")

    def end(self) -> str:
        with self._lock:
            if not self._cause_of_death:
                self._cause_of_death = self._kill()
                for file in (self._requests, self._answers):
                    with suppress(OSError):  # a request that was never read
                        file.close()
        return self._cause_of_death


def forked_worker(answer: Callable[[Any], Any]) -> Worker:
    """A copy of this process that calls `answer`, so neither code nor data has to be pickled."""
    their_requests, requests = _pipe()
    answers, their_answers = _pipe()
    with their_requests, their_answers:
        process = ForkedProcess(partial(_serve, answer, their_requests, their_answers))
    return Worker(requests, answers, process.end)


def script_worker(script: Path, *arguments: str) -> tuple[Worker, str]:
    """A new interpreter, and the first line that it prints. It imports neither trierl nor torch."""
    process = subprocess.Popen(
        [sys.executable, "-c", RUN_SCRIPT, str(script), *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=Path(__file__).parents[2],  # not the user's, whose files could shadow
        start_new_session=True,  # Ctrl-C lets the step finish, so it must not reach here
    )

    def kill() -> str:
        if process.poll() is None:
            kill_trees([process.pid])
        return describe_exit(process.wait())

    assert process.stdin and process.stdout
    return Worker(process.stdin, process.stdout, kill), process.stdout.readline().decode().strip()


def _serve(answer: Callable[[Any], Any], requests: IO[bytes], answers: IO[bytes]) -> None:
    # A process that this one forks must not hold the pipe open, and so hide this one's death.
    os.register_at_fork(after_in_child=answers.close)
    for line in requests:
        _write_line(answers, answer(json.loads(line)))


def _pipe() -> tuple[IO[bytes], IO[bytes]]:
    reading, writing = os.pipe()
    return os.fdopen(reading, "rb"), os.fdopen(writing, "wb")


def _write_line(file: IO[bytes], value: Any) -> None:
    file.write(json.dumps(value).encode() + b"\n")
    file.flush()


class ProcessPool:
    """Any thread may ask. The workers end when the pool is closed or dropped.

    It starts with one worker. As more cost time and memory, they are added only once the pool has
    been busy for `patience` seconds. There are never more of them than threads that ask at once.
    """

    def __init__(self, start: Callable[[], Worker], patience: float) -> None:
        self._start, self._patience = start, patience
        self._workers: list[Worker] = []
        self._idle: list[Worker] = []
        self._changed = threading.Condition()
        self._askers = 0
        self._busy_since = self._last_quick_call = -math.inf
        self._cores = own_cores()
        self._is_starting = False
        self._end_workers = weakref.finalize(self, _end_all, self._workers, os.getpid())

    def ask(self, request: Any, seconds: float = 0.0) -> Any:
        """A worker's answer. One that gives none is killed, and `Stopped` is raised."""
        with self._changed:
            if not self._askers:
                self._busy_since = time.monotonic()
            self._askers += 1
        try:
            return self._ask(self._take_idle() or self._add_worker(), request, seconds)
        finally:
            with self._changed:
                self._askers -= 1
                self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_starting)
            self._end_workers()
            self._changed.notify_all()

    def _ask(self, worker: Worker, request: Any, seconds: float) -> Any:
        start = time.monotonic()
        try:
            answer = worker.ask(request, seconds)
        except BaseException:
            worker.end()
            with self._changed:
                self._workers.remove(worker)
            raise
        with self._changed:
            self._idle.append(worker)
            now = time.monotonic()
            if now - start < QUICK_SECONDS:
                self._last_quick_call = now
        return answer

    def _take_idle(self) -> Worker | None:
        """Wait for an idle worker. None means that this thread is to start one."""
        with self._changed:
            while self._end_workers.alive:
                if self._idle:
                    return self._idle.pop()
                since = self._busy_since
                if len(self._workers) >= self._cores:
                    since = max(since, self._last_quick_call)
                left = since + self._patience - time.monotonic()
                if not self._is_starting and (left <= 0 or not self._workers):
                    self._is_starting = True
                    return None
                self._changed.wait(left if left > 0 else None)
        raise Stopped("was cancelled")

    def _add_worker(self) -> Worker:
        try:
            worker = self._start()
            self._workers.append(worker)
            return worker
        finally:
            with self._changed:
                if len(self._workers) == 1:  # the wait for the first says nothing of the work
                    self._busy_since = time.monotonic()
                self._is_starting = False
                self._changed.notify_all()


def _end_all(workers: list[Worker], owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        for worker in workers[:]:
            worker.end()
