"""Calls that run at once in this process, in threads or as coroutines, within a time limit."""

import asyncio
import ctypes
import math
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any

from trierl.calls.pool import overdue
from trierl.calls.processes import children_of_thread, kill_trees

# Each call's place and outcome is given to one of these, in order. An outcome is the call's result,
# or its exception, or `Stopped`.
Take = Callable[[int, Any], None]
UNWIND_SECONDS = 0.5  # for a call that has been stopped to run its `finally` blocks


class Interrupted(BaseException):
    """Raised inside a call that is out of time. It passes through `except Exception`."""


def interrupt(thread: threading.Thread) -> None:
    """It takes effect when the thread next runs Python, so not in a sleep or a long C call."""
    if thread.ident and thread.is_alive():
        raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
        raise_in(ctypes.c_ulong(thread.ident), ctypes.py_object(Interrupted))


class _RunningCall:
    """A call that the current thread is about to make."""

    def __init__(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        self._thread = threading.current_thread()
        self._earlier_children = self._children() if seconds else set()

    def _children(self) -> set[int]:
        return set(children_of_thread(self._thread.native_id))

    def stop(self) -> None:
        """Interrupt it, and kill the processes that it has started."""
        started = self._children() - self._earlier_children  # first, as the thread is about to end
        interrupt(self._thread)
        kill_trees(started)
        self._thread.join(UNWIND_SECONDS)


def run_in_threads(
    calls: Sequence[Callable[[], Any]], take: Take, at_once: int, seconds: float = 0.0
) -> None:
    """A call that is out of time is stopped, and a new thread takes the place of its own."""
    waiting = deque(range(len(calls)))
    running: dict[int, _RunningCall] = {}  # whoever pops a call from here says how it ended
    outcomes: list[Future] = [Future() for _ in calls]

    def work() -> None:
        with suppress(Interrupted, IndexError):  # none is waiting
            while True:
                index = waiting.popleft()
                running[index] = _RunningCall(seconds)
                try:
                    outcome = calls[index]()
                except BaseException as error:
                    outcome = error
                if not running.pop(index, None):
                    return
                outcomes[index].set_result(outcome)

    def add_thread() -> None:
        # A daemon, unlike those of ThreadPoolExecutor, so that a hung call cannot block the exit.
        threading.Thread(target=work, daemon=True).start()

    def stop_overdue() -> float:
        """Returns the seconds until another call can be overdue."""
        left = min(seconds, threading.TIMEOUT_MAX)
        for index, call in running.copy().items():
            if (own := call.deadline - time.monotonic()) > 0:
                left = min(left, own)
            elif running.pop(index, None):
                call.stop()
                outcomes[index].set_result(overdue(seconds))
                add_thread()
                left = 0  # that took time, so look again
        return left

    for _ in range(min(at_once, len(calls))):
        add_thread()
    try:
        for index, future in enumerate(outcomes):
            while seconds and not future.done():
                wait([future], stop_overdue())
            take(index, future.result())
    finally:
        waiting.clear()
        for index in running.copy() if seconds else ():
            if call := running.pop(index, None):
                call.stop()


class _Watchdog:
    """Interrupts a coroutine that holds the event loop for too long, where no timer can fire."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._lost_seconds = 0.0

    def now(self) -> float:
        """A clock that leaves out such holds, as the other calls are not to blame for them."""
        return time.monotonic() - self._lost_seconds

    @contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()
        if self._seconds:
            watched = asyncio.get_running_loop(), threading.current_thread(), done
            threading.Thread(target=self._watch, args=watched, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _watch(
        self, loop: asyncio.AbstractEventLoop, thread: threading.Thread, done: threading.Event
    ) -> None:
        holder, since = None, time.monotonic()
        while not done.wait(min(self._seconds / 10, 0.1)):
            task, now = asyncio.current_task(loop), time.monotonic()
            if task is None or task is not holder:
                holder, since = task, now
            elif now - since > self._seconds:
                self._lost_seconds += now - since
                since = now
                interrupt(thread)


async def await_all(
    calls: Sequence[Awaitable[Any]], take: Take, at_once: int, seconds: float = 0.0
) -> None:
    """A call that is out of time is cancelled."""
    slots, watchdog = asyncio.Semaphore(at_once), _Watchdog(seconds)
    thread = threading.get_native_id()
    earlier_children = set(children_of_thread(thread))
    stopped = []

    async def outcome_of(call: Awaitable[Any]) -> Any:
        try:
            return await call
        except (Exception, SystemExit) as error:
            return error

    async def within_limits(call: Awaitable[Any]) -> Any:
        async with slots:
            task = asyncio.ensure_future(outcome_of(call))
            deadline = watchdog.now() + (seconds or math.inf)
            try:
                while not task.done() and (left := deadline - watchdog.now()) > 0:
                    await asyncio.wait([task], timeout=left if seconds else None)
            finally:
                if was_running := task.cancel():
                    await asyncio.wait([task], timeout=UNWIND_SECONDS)
            if not was_running and task.cancelled():  # by its own code
                return asyncio.CancelledError()
            if was_running or isinstance(task.exception(), Interrupted):
                stopped.append(task)
                return overdue(seconds)
            return task.result()

    with watchdog.watching():
        tasks = [asyncio.ensure_future(within_limits(call)) for call in calls]
        try:
            for index, task in enumerate(tasks):
                take(index, await task)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            if stopped:  # the other calls have ended by now, and so have their processes
                kill_trees(set(children_of_thread(thread)) - earlier_children)
