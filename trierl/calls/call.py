"""One call of a user's function, plain or async: a reward, a tool or an agent."""

import asyncio
import inspect
import threading
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from trierl.calls.event_loop import LoopHold
from trierl.calls.interrupts import Interrupted, allow_waking, interrupt
from trierl.calls.processes import children_of_thread, kill_trees
from trierl.calls.time_limit import Stopped, TimeLimit, overdue

UNWIND_SECONDS = 1.0  # for a call that has been stopped to run its `finally` blocks
# What users' code raises. On the main thread, anything else may come from a signal's handler.
USERS_ERRORS = (Exception, SystemExit, GeneratorExit, asyncio.CancelledError)


class LoopBlocked(Stopped):
    """An async call cannot go on, as other code has blocked its event loop for good."""


class Call(Future):
    """A future of what `function()` returns or raises. If it is stopped, that is `Stopped`.

    It is stopped after `seconds`, not counting the time while `is_paused`. It runs only while it
    holds one of the `slots`, if there are any.
    """

    def __init__(
        self,
        function: Callable[[], Any],
        seconds: float = 0.0,
        *,
        slots: threading.Semaphore | None = None,
        is_paused: Callable[[], bool] = lambda: False,
    ) -> None:
        super().__init__()
        self.is_abandoned = False  # it was stopped, and has gone on running all the same
        self._function = function
        self._seconds = seconds
        self._slots = slots
        self._is_paused = is_paused
        self._lock = threading.Lock()
        self._limit: TimeLimit | None = None  # from its start to its end
        self._stop_reason: Stopped | None = None
        self._is_settled = False
        self._thread: threading.Thread | None = None  # while `function` itself runs
        self._earlier_children: set[int] = set()  # of that thread
        self._hold: LoopHold | None = None  # of the loop that awaits its result
        self._task: asyncio.Task | None = None

    def run(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        """Call the function on this thread. An awaitable result is left for `loop` to finish."""
        if self._slots:
            self._slots.acquire()
            self.add_done_callback(self._free_slot)
        try:
            result = self._call_here()
        except BaseException as error:
            self._settle(error=error)
            if _may_be_a_signal(error):
                raise
            return
        if loop and inspect.isawaitable(result):
            self._hold = LoopHold.of(loop)
            asyncio.run_coroutine_threadsafe(self._await(result), loop)
        else:
            self._settle(result)

    def outcome(self) -> Any:
        """Wait for it, and return its result or its exception."""
        error = self.exception()
        return self.result() if error is None else error

    def restart_clock(self) -> None:
        limit = self._limit
        if limit and not self._stop_reason:
            limit.restart()

    def drop(self) -> None:
        """Stop it if it has not started, or if it has a time limit and so may be interrupted."""
        with self._lock:
            if self._limit and not self._seconds:
                return
        self.stop()

    def stop(self, reason: Stopped | None = None) -> None:
        """Cancel it if it is async. Else interrupt it, and kill the processes that it started."""
        with self._lock:
            if self._stop_reason or self._is_settled:
                return
            self._stop_reason = reason or Stopped("was cancelled")
            has_started = self._limit is not None
            if self._limit:
                self._limit.cancel()
                self._limit = TimeLimit(UNWIND_SECONDS, self._abandon)
                self._limit.start()
            if self._thread:
                started_processes = _children_of(self._thread) - self._earlier_children
                interrupt(self._thread)
                kill_trees(started_processes)  # under the lock, so before the call is done
        if self._task and self._hold:
            self._hold.cancel(self._task)
        if not has_started:
            self._settle()

    def _free_slot(self, _: Future) -> None:
        assert self._slots
        self._slots.release()

    def _call_here(self) -> Any:
        thread = threading.current_thread()
        if self._seconds:
            allow_waking()
        if self._seconds and not inspect.iscoroutinefunction(self._function):
            self._earlier_children = _children_of(thread)
        try:
            with self._lock:
                if self._stop_reason:
                    raise self._stop_reason
                self._thread = thread
                self._limit = TimeLimit(self._seconds, self._time_out, self._is_off_the_clock)
                self._limit.start()
            return self._function()
        finally:
            with self._lock:  # no interrupt is sent after this
                self._thread = None

    async def _await(self, awaitable: Awaitable[Any]) -> None:
        assert self._hold
        self._hold.thread = threading.current_thread()
        self._task = asyncio.current_task()
        try:
            if self._stop_reason:
                raise self._stop_reason
            self._settle(await awaitable)
        except BaseException as error:  # SystemExit would end the loop
            if isinstance(error, asyncio.CancelledError):
                await _kill_awaited_process(error)
            self._settle(error=error)
            if _may_be_a_signal(error):
                raise
        finally:
            self._task = None
            if inspect.iscoroutine(awaitable):
                awaitable.close()  # or Python warns that it was never awaited

    def _is_off_the_clock(self) -> bool:
        """An async call is not to blame while other code holds its event loop."""
        hold = self._hold
        held_seconds = hold.seconds() if hold else 0.0
        if hold is None or not held_seconds:
            return self._is_paused()
        if hold.task is self._task:
            return False
        if held_seconds > self._seconds + 2 * UNWIND_SECONDS:
            self._settle(error=LoopBlocked("was held up by a call that blocks the event loop"))
        elif held_seconds > self._seconds:  # the holder may be a task that a call has started
            hold.interrupt()
        return True

    def _time_out(self) -> None:
        self.stop(overdue(self._seconds))

    def _abandon(self) -> None:
        self._settle(is_abandoned=True)

    def _settle(
        self, result: Any = None, error: BaseException | None = None, is_abandoned: bool = False
    ) -> None:
        with self._lock:
            if self._is_settled:
                return
            self._is_settled = True
            self.is_abandoned = is_abandoned
            if self._limit:
                self._limit.cancel()
            self._limit = None
        if self._stop_reason:
            self.set_exception(self._stop_reason)
        elif isinstance(error, Interrupted):  # it held the event loop for too long
            self.set_exception(overdue(self._seconds))
        elif error is not None:
            self.set_exception(error)
        else:
            self.set_result(result)


def _children_of(thread: threading.Thread) -> set[int]:
    return set(children_of_thread(thread.native_id))


def _may_be_a_signal(error: BaseException) -> bool:
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and not isinstance(error, (*USERS_ERRORS, Interrupted))


async def _kill_awaited_process(error: asyncio.CancelledError) -> None:
    """Cancelling a wait for a subprocess would leave that process running."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        process = frame.f_locals.get("self")
        if isinstance(process, asyncio.subprocess.Process) and process.returncode is None:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
