"""The event loop that async rewards, tools and agents run on."""

import asyncio
import os
import threading
import time
import weakref
from collections.abc import Awaitable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from trierl.calls.interrupts import Interrupted, interrupt
from trierl.calls.time_limit import TICK_SECONDS


class EventLoop:
    """An asyncio loop that is opened on first use, and runs only while something waits for it."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._users = 0  # of that thread

    def _opened(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            weakref.finalize(self, _close, self._loop).atexit = False
        return self._loop

    @contextmanager
    def running(self) -> Iterator[asyncio.AbstractEventLoop]:
        """The loop, run by a thread for as long as this is entered."""
        with self._lock:
            loop = self._opened()
            if not self._users:
                self._thread = threading.Thread(target=_run_forever, args=[loop], daemon=True)
                self._thread.start()
            self._users += 1
        try:
            yield loop
        finally:
            with self._lock:
                self._users -= 1
                if self._thread and not self._users:
                    loop.call_soon_threadsafe(loop.stop)
                    self._thread.join(5)
                    if self._thread.is_alive():  # a call blocks it, and so it is left behind
                        self._loop = None

    def close(self) -> None:
        """Free its sockets now, and not when it is dropped."""
        if self._loop:
            _close(self._loop)
        self._reset()

    def wait_for(self, work: Awaitable[Any]) -> Any:
        """The result of `work`. If it can, the caller's thread runs the loop, so signals work."""
        current = asyncio._get_running_loop()  # a notebook has its own
        if current is not None and current is self._loop:  # an async reward has called another
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(EventLoop().wait_for, work).result()
        with self._lock:
            if current is None and not self._users:
                task = self._opened().create_task(_awaited(work))
                try:
                    return self._opened().run_until_complete(task)
                finally:
                    task.cancel()  # after Ctrl-C, it must not go on in the next run
        with self.running() as loop:
            future = asyncio.run_coroutine_threadsafe(_awaited(work), loop)
            try:
                return future.result()
            finally:
                future.cancel()


class LoopHold:
    """Watches, from another thread, for a task that runs without awaiting and so holds its loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.thread: threading.Thread | None = None  # the one that runs the loop
        self.task: asyncio.Task | None = None  # the one that was running at the last look
        self._loop = weakref.ref(loop)
        self._since = 0.0
        self._has_interrupted = False

    @staticmethod
    def of(loop: asyncio.AbstractEventLoop) -> "LoopHold":
        return _HOLDS.setdefault(loop, LoopHold(loop))

    def seconds(self) -> float:
        """How long one task has been seen running. It is 0 until that is long enough to tell."""
        loop = self._loop()
        task = asyncio.current_task(loop) if loop else None
        now = time.monotonic()
        if task is None or task is not self.task:
            self.task = task
            self._since = now
            self._has_interrupted = False
        held_seconds = now - self._since
        return held_seconds if held_seconds > TICK_SECONDS / 2 else 0.0

    def interrupt(self) -> None:
        """Raise in the task that holds the loop, once."""
        if self.thread and not self._has_interrupted:
            self._has_interrupted = True
            interrupt(self.thread)

    def cancel(self, task: asyncio.Task) -> None:
        """Cancel a task, and interrupt it if it would never get as far as an `await`."""
        with suppress(RuntimeError):  # the loop has been closed
            task.get_loop().call_soon_threadsafe(task.cancel)
        if self.seconds() and self.task is task:
            self.interrupt()


_HOLDS = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, LoopHold]()


def _run_forever(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with suppress(Interrupted):  # one that came just after its task had let go
            return loop.run_forever()


async def _awaited(work: Awaitable[Any]) -> Any:
    return await work


def _close(loop: asyncio.AbstractEventLoop) -> None:
    if not loop.is_running():  # it may hang in a call
        loop.close()


# The process has one loop. An async client or lock binds to the first loop that uses it, and a
# user's module may keep it for longer than any task lives.
LOOP = EventLoop()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=LOOP._reset)
