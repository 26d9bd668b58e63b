"""Ctrl-C and SIGTERM, put off until the step has ended and can be saved."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from trierl.core import ranks

NOTICE = b"\nsaving at the end of this step (Ctrl-C again quits without saving)\n"


_replaced: dict[signal.Signals, Any] = {}  # the handlers from before `deferred_stop`


def _restore_handlers() -> None:
    while _replaced:
        signal.signal(*_replaced.popitem())


if hasattr(os, "register_at_fork"):  # so that a reward can terminate a process that it forks
    os.register_at_fork(after_in_child=_restore_handlers)


@contextmanager
def deferred_stop() -> Iterator[list[int]]:
    """Yield the list of signals received so far. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def handle(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and received:
            raise KeyboardInterrupt
        received.append(number)
        # print() is not safe here: the signal may have interrupted a write to the same stream.
        with suppress(OSError):  # the same Ctrl-C may have ended a `tee` that we write to
            os.write(2, NOTICE if ranks.is_main() else b"")

    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    _replaced.update(previous)
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
            _replaced.pop(number, None)
