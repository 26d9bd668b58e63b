"""The event loop that async rewards and tools run on."""

import asyncio
import os
import threading
import weakref
from collections.abc import Awaitable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from trierl.calls.threads import interrupt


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
                self._thread = threading.Thread(target=loop.run_forever, daemon=True)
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

    def interrupt(self) -> None:
        """Raise in whatever holds the loop's thread, when it next runs Python code."""
        if self._thread:
            interrupt(self._thread)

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


async def _awaited(work: Awaitable[Any]) -> Any:
    return await work


def _close(loop: asyncio.AbstractEventLoop) -> None:
    if not loop.is_running():  # it may hang in a call
        loop.close()


# One for the process, as a client or a lock binds to the first loop that uses it, and one that a
# module holds outlives any task.
LOOP = EventLoop()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=LOOP._reset)
