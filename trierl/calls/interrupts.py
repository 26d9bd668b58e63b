"""Raising an exception in another thread, which is how a call in this process is stopped."""

import ctypes
import signal
import threading


class Interrupted(BaseException):
    """Raised inside a call that is being stopped. It passes through `except Exception`."""


def can_wake() -> bool:
    """Can an interrupt reach this thread even while it sleeps or waits for the network?"""
    return hasattr(signal, "SIGURG") and threading.current_thread() is threading.main_thread()


def allow_waking() -> None:
    """Call it on the thread that may be interrupted. SIGURG is one that programs leave unused."""
    if can_wake() and signal.getsignal(signal.SIGURG) == signal.SIG_DFL:
        signal.signal(signal.SIGURG, _wake)


def _wake(*_: object) -> None:
    """Running any Python code is enough for a pending exception to be raised."""


def interrupt(thread: threading.Thread) -> None:
    """It takes effect when the thread next runs Python code, or at once if it can be woken."""
    if not (thread.ident and thread.is_alive()):
        return
    raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
    raise_in(ctypes.c_ulong(thread.ident), ctypes.py_object(Interrupted))
    if thread is threading.main_thread() and hasattr(signal, "SIGURG"):
        signal.pthread_kill(thread.ident, signal.SIGURG)
