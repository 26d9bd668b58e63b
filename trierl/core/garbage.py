"""Keeping the garbage collector from searching many objects that are made to last."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_gc() -> Iterator[None]:
    """For importing torch and transformers, whose 400,000 objects take long to search."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # what the program itself has frozen must stay so
            gc.freeze()
            gc.unfreeze()  # the two calls move every object to the oldest generation, unsearched
        if was_enabled:
            gc.enable()


@contextmanager
def rare_full_gc() -> Iterator[None]:
    """For passes over all the data, where full collections would take a third of the time.

    Young garbage is collected as usual. The limit is finite, as a forked process keeps it.
    """
    young, middle, old = gc.get_threshold()
    since_last_full = gc.get_count()[2]  # which a long-lived process takes far past `old`
    gc.set_threshold(young, middle, max(old, since_last_full + 1000))
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
