"""The WebAssembly component's Python. It is imported once, when the component is built.

Every job starts from a copy of the memory as it is then. The standard library's files are gone by
that time, so whatever a job may import is imported here.
"""

import atexit
import bisect
import functools
import gc
import importlib
import json
import os
import pkgutil
import sys
import threading
import warnings
from contextlib import suppress
from typing import Any

from guest import runner, with_pytest  # noqa: F401 (the runner imports it only when needed)

FOLDER = "/dev"  # where wasm_server.py mounts the job's folder, so that /dev/stdin is its input
# These act when they are imported, or are large and of no use here.
UNWANTED = {"antigravity", "this", "idlelib", "turtledemo", "test", "ensurepip", "pydoc_data"}


def _import_with_submodules(name: str) -> None:
    with suppress(Exception):  # it needs what WebAssembly lacks
        module = importlib.import_module(name)
        for found in pkgutil.iter_modules(getattr(module, "__path__", []), f"{name}."):
            if not found.name.endswith("__main__"):
                _import_with_submodules(found.name)


def _lru_cache_in_python() -> Any:
    """The one in C uses the C stack, which here is full after about 3,000 nested calls."""
    spec: Any = functools.__spec__
    names: dict[str, Any] = {"__name__": "functools"}
    compiled = sys.modules["_functools"]
    sys.modules["_functools"] = None  # type: ignore[assignment]
    exec(spec.loader.get_code("functools"), names)
    sys.modules["_functools"] = compiled
    return names["_lru_cache_wrapper"]


with warnings.catch_warnings(action="ignore"):
    for _name in sorted({*sys.stdlib_module_names, "_pytest", "sortedcontainers"} - UNWANTED):
        _import_with_submodules(_name)
LRU_CACHE_IN_PYTHON = _lru_cache_in_python()
gc.collect()
gc.freeze()  # or each job's first collection would touch, and so copy, all of this memory


def _for_long_ranges(search: Any, is_before: Any) -> Any:
    """Programs bisect range(10**18), whose length does not fit in 32 bits."""

    def wrapper(a: Any, x: Any, lo: int = 0, hi: int | None = None, *, key: Any = None) -> int:
        if not isinstance(a, range):
            return search(a, x, lo, hi, key=key)
        if hi is None:
            hi = a.index(a[-1]) + 1 if a else 0
        while lo < hi:
            middle = (lo + hi) // 2
            if is_before(key(a[middle]) if key else a[middle], x):
                lo = middle + 1
            else:
                hi = middle
        return lo

    return wrapper


def _act_as_native(job: runner.Job) -> None:
    """Where contest programs count on a 64-bit Python with a deep stack."""
    sys.maxsize = 2**63 - 1  # they use it as infinity
    code = "\n".join(job["code"])
    if "setrecursionlimit" in code + job.get("prelude", ""):
        functools._lru_cache_wrapper = LRU_CACHE_IN_PYTHON  # type: ignore[misc]
    if "bisect" in code and "range" in code:
        left = _for_long_ranges(bisect.bisect_left, lambda item, x: item < x)
        right = _for_long_ranges(bisect.bisect_right, lambda item, x: not x < item)
        vars(bisect).update(bisect_left=left, bisect_right=right, bisect=right)
    if "stack_size" in code:  # they start one thread, only to have a larger stack
        threading.Thread.start = lambda self: self.run()  # type: ignore[method-assign]
        threading.Thread.join = lambda self, timeout=None: None  # type: ignore[method-assign]


def run(request: str) -> int:
    job = json.loads(request)
    _act_as_native(job)
    os.chdir(FOLDER)
    os.close(0)
    os.open(f"{FOLDER}/stdin", os.O_RDONLY)  # it takes the free number, 0
    sys.stdin = sys.__stdin__ = open(0, encoding="utf-8", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    stdout = open(1, "w", encoding="utf-8", closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = stdout  # type: ignore[misc]
    code = runner.run(job, FOLDER)

    # The interpreter never ends, so do the parts of that which write output.
    atexit._run_exitfuncs()
    for stream in (sys.stdout, stdout):
        with suppress(Exception):
            stream.flush()
    if job["role"] == "program":
        vars(sys.modules["__main__"]).clear()  # which closes the files that it left open
    return code
