"""Threads that run calls."""

import asyncio
import threading
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue

from trierl.calls.call import Call
from trierl.calls.interrupts import Interrupted


class Threads:
    """Runs calls in the order given, `count` at a time. With 0, `submit` itself runs the call.

    Unlike ThreadPoolExecutor's, its threads are daemons, so a hung call cannot block the exit.
    A thread that is stuck in a stopped call is replaced. `loop` finishes async calls.
    """

    def __init__(self, count: int, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self._count = count
        self._loop = loop
        self._queue: SimpleQueue[Call | None] = SimpleQueue()
        for _ in range(count):
            self._add_thread()

    def submit(self, call: Call) -> None:
        if self._count:
            call.add_done_callback(self._replace_if_stuck)
            self._queue.put(call)
        else:
            self._finish(call)

    def close(self) -> None:
        """The threads end once they have run what was submitted."""
        for _ in range(self._count):
            self._queue.put(None)

    def _finish(self, call: Call) -> None:
        call.run(self._loop)
        call.outcome()

    def _add_thread(self) -> None:
        threading.Thread(target=self._serve, daemon=True).start()

    def _replace_if_stuck(self, call: Future) -> None:
        if isinstance(call, Call) and call.is_abandoned:
            self._add_thread()

    def _serve(self) -> None:
        with suppress(Interrupted):
            for call in iter(self._queue.get, None):
                self._finish(call)
                if call.is_abandoned:  # another thread has taken this one's place
                    return
