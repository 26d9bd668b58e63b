"""The time limit on users' code, and the watchdog thread that enforces it."""

import os
import threading
import time
from collections.abc import Callable

TICK_SECONDS = 0.02


class Stopped(Exception):
    """A call gave no answer, as it ran out of time or its process died. The message says which."""


def overdue(seconds: float) -> Stopped:
    return Stopped(f"took over {seconds:g} s")


class TimeLimit:
    """Calls `expire`, on the watchdog's thread, `seconds` after `start`. 0 is no limit.

    Time does not count while `is_paused` returns true.
    """

    def __init__(
        self,
        seconds: float,
        expire: Callable[[], object],
        is_paused: Callable[[], bool] = lambda: False,
    ) -> None:
        self.seconds = seconds
        self.expire = expire
        self._is_paused = is_paused
        self.restart()

    def start(self) -> None:
        if self.seconds:
            self.restart()
            _WATCHDOG.add(self)

    def restart(self) -> None:
        """Give it all its time again."""
        self._spent = 0.0
        self._counted_until = time.monotonic()

    def cancel(self) -> bool:
        """False if it is too late, as the limit has expired."""
        return not self.seconds or _WATCHDOG.remove(self)

    def has_run_out(self) -> bool:
        now = time.monotonic()
        if not self._is_paused():
            self._spent += now - self._counted_until
        self._counted_until = now
        return self._spent > self.seconds


class _Watchdog:
    """Its thread lives only while there are limits to watch."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._limits: set[TimeLimit] = set()
        self._lock = threading.Lock()
        self._is_running = False

    def add(self, limit: TimeLimit) -> None:
        with self._lock:
            self._limits.add(limit)
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._watch, daemon=True).start()

    def remove(self, limit: TimeLimit) -> bool:
        """True for only one caller, so a limit is either cancelled or expires."""
        with self._lock:
            was_watched = limit in self._limits
            self._limits.discard(limit)
        return was_watched

    def _watch(self) -> None:
        while self._tick():
            time.sleep(TICK_SECONDS)

    def _tick(self) -> bool:
        with self._lock:
            limits = list(self._limits)
            self._is_running = bool(limits)
        for limit in limits:
            if limit.has_run_out() and self.remove(limit):
                limit.expire()
        return bool(limits)


_WATCHDOG = _Watchdog()
if hasattr(os, "register_at_fork"):  # a fork has none of its parent's threads
    os.register_at_fork(after_in_child=_WATCHDOG.reset)
