"""Calling a reward that may be slow: in threads or an event loop, within a time limit."""

import asyncio
import threading
import time
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any


class Overdue(Exception):
    """The call at `index` is past its time limit."""

    def __init__(self, index: int, seconds: float) -> None:
        super().__init__(f"took over {seconds:g} s: mend it, or raise --reward_timeout")
        self.index = index


@dataclass(frozen=True)
class Calls:
    """With one worker and no time limit, calls are made on the caller's own thread."""

    workers: int = 1
    timeout: float = 0.0  # seconds for each call; 0 is no limit

    def run(self, jobs: Sequence[Callable[[], Any]]) -> list[Any]:
        """The jobs' results, in order. The first job to have failed raises its error."""
        if self.workers == 1 and not self.timeout:
            return [job() for job in jobs]
        futures: list[Future] = [Future() for _ in jobs]
        waiting, started = deque(range(len(jobs))), {}

        def work() -> None:
            with suppress(IndexError):  # none is waiting
                while True:
                    index = waiting.popleft()
                    started[index] = time.monotonic()
                    try:
                        futures[index].set_result(jobs[index]())
                    except BaseException as error:  # raised again on the caller's thread
                        futures[index].set_exception(error)

        # Daemons, unlike those of ThreadPoolExecutor, so that a hung call cannot block the exit.
        for _ in range(min(self.workers, len(jobs))):
            threading.Thread(target=work, daemon=True).start()
        try:
            for index, future in enumerate(futures):
                spent = time.monotonic() - started.get(index, time.monotonic())
                left = min(self.timeout - spent, threading.TIMEOUT_MAX) if self.timeout else None
                if not future.done() and not wait([future], left).done:
                    raise Overdue(index, self.timeout)
                future.result()
            return [future.result() for future in futures]
        finally:
            waiting.clear()


IN_TURN = Calls()


class EventLoop:
    """One loop for a run's async rewards and tools, as their clients and locks bind to theirs."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return EventLoop, ()  # a copy of a task gets a loop of its own

    def _opened(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            weakref.finalize(self, _close, self._loop).atexit = False
        return self._loop

    @contextmanager
    def running(self) -> Iterator[asyncio.AbstractEventLoop]:
        """The loop, run by a thread for as long as this is entered."""
        with self._lock:
            thread = threading.Thread(target=(loop := self._opened()).run_forever, daemon=True)
            thread.start()
            try:
                yield loop
            finally:
                loop.call_soon_threadsafe(loop.stop)
                thread.join(5)
                if thread.is_alive():  # an async tool blocks it, and so it is left behind
                    self._loop = None

    def wait_for(self, work: Awaitable[Any]) -> Any:
        with self._lock:
            run = partial(self._opened().run_until_complete, work)
            # A thread runs one loop at a time, and a notebook's has its own running.
            return Calls(workers=2 if asyncio._get_running_loop() else 1).run([run])[0]


def _close(loop: asyncio.AbstractEventLoop) -> None:
    if not loop.is_running():  # it may hang in a call
        loop.close()
