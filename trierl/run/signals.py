"""Ctrl-C and SIGTERM, put off until the step has ended and can be saved.

A kill follows SIGTERM. So a step that then stays too long in its rollouts or rewards is abandoned,
and the steps before it are saved.
"""

import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

from trierl.core import ranks

NOTICE = b"\nsaving at the end of this step (Ctrl-C again quits without saving)\n"
GRACE_SECONDS = 15.0  # for the step, of the 30 that many schedulers give before a kill
RETRY_SECONDS = 1.0  # between attempts to abandon it
# Sampling, rewards and tools change nothing that a checkpoint holds, so they can stop anywhere.
INTERRUPTIBLE = ("trierl.rewards.", "trierl.tasks.", "trierl.rollouts.")
# These keep the rollouts in flight, which it does hold. They have a deadline of their own.
NOT_INTERRUPTIBLE = ("trierl.rollouts.collector", "trierl.rollouts.worker.")


class StepAbandoned(KeyboardInterrupt):
    """Raised inside a step that has outlasted SIGTERM. It passes a tool's `except Exception`."""


_replaced: dict[signal.Signals, Any] = {}  # the handlers from before `deferred_stop`


def _restore_handlers() -> None:
    while _replaced:
        signal.signal(*_replaced.popitem())


if hasattr(os, "register_at_fork"):  # so that a reward can terminate a process that it forks
    os.register_at_fork(after_in_child=_restore_handlers)


@contextmanager
def deferred_stop(can_abandon: Callable[[], bool]) -> Iterator[list[int]]:
    """Yield the list of signals received so far. A second Ctrl-C interrupts at once.

    `can_abandon` says whether the finished steps could be saved if the work stopped right now.
    """
    received: list[int] = []

    def handle(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and received:
            raise KeyboardInterrupt
        received.append(number)
        # print() is not safe here: the signal may have interrupted a write to the same stream.
        with suppress(OSError):  # the same Ctrl-C may have ended a `tee` that we write to
            os.write(2, NOTICE if ranks.is_main() else b"")
        if number == signal.SIGTERM and received.count(number) == 1 and os.name == "posix":
            stack.enter_context(_abandoning_after(GRACE_SECONDS, can_abandon))

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.enter_context(_handling(number, handle))
        yield received


@contextmanager
def _handling(number: signal.Signals, handler: Callable[..., None]) -> Iterator[None]:
    previous = _replaced[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)
        _replaced.pop(number, None)


@contextmanager
def _abandoning_after(seconds: float, can_abandon: Callable[[], bool]) -> Iterator[None]:
    """Raise `StepAbandoned` on the main thread, at the first safe moment after these seconds.

    The signal is SIGVTALRM, as rewards use SIGALRM for time limits of their own.
    """
    deadline, has_ended = time.monotonic() + seconds, threading.Event()
    main_thread = threading.get_ident()

    def abandon(number: int, frame: FrameType | None) -> None:
        if time.monotonic() >= deadline and can_abandon() and _is_interruptible(frame):
            raise StepAbandoned

    def keep_signalling() -> None:
        delay = seconds
        while not has_ended.wait(delay):
            signal.pthread_kill(main_thread, signal.SIGVTALRM)
            delay = RETRY_SECONDS

    with _handling(signal.SIGVTALRM, abandon):
        # The thread wakes a call that waits. The timer counts CPU time, and reaches a call that
        # lets no other thread run, as a regular expression does.
        thread = threading.Thread(target=keep_signalling, daemon=True)
        thread.start()
        signal.setitimer(signal.ITIMER_VIRTUAL, RETRY_SECONDS, RETRY_SECONDS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            has_ended.set()
            thread.join()


def _is_interruptible(frame: FrameType | None) -> bool:
    """Is this frame, or one that has called it, sampling or scoring?"""
    modules = (str(x.f_globals.get("__name__")) for x, _ in traceback.walk_stack(frame))
    return any(x.startswith(INTERRUPTIBLE) and not x.startswith(NOT_INTERRUPTIBLE) for x in modules)
