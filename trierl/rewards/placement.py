"""Where a user's reward runs under --reward_workers or --reward_timeout.

Those flags are about speed, and must change no score. Forks use every core and can be killed, but
lose what a call changes in memory. Threads keep that, but signals do not work in them. So the
first samples are scored on the caller's thread, and a faster place is used only if it agrees.
"""

import gc
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any

from trierl.calls.batch import Calls, Job, Outcomes, Place
from trierl.calls.interrupts import can_wake
from trierl.calls.time_limit import Stopped
from trierl.core.errors import UserError, note

CHECK_SIZE = 8  # calls that are compared at a time
# A place is trusted once it has agreed on two different scores, or else on this many calls. A
# reward that fails quietly in a thread gives one score to everything, as a hard task does too.
MOST_CHECKED = {"forks": 32, "threads": 256, "caller": 0}
REPEATS = 3  # of a call whose scores differ, to tell a thread's effect from a noisy reward
MOST_OBJECTS = 50_000  # that are watched for changes


class Placement:
    """One function's place under one setting of the flags. Its jobs' results have `values`."""

    def __init__(self, name: str, function: Callable[..., Any], calls: Calls) -> None:
        self.calls = calls
        self._name = name
        self._function = function
        self._use("forks" if calls.can_fork else self._place_in_this_process())

    def keep_in_this_process(self) -> None:
        if self._place == "forks":
            self._use(self._place_in_this_process())

    def run(self, jobs: Sequence[Job]) -> Outcomes:
        """As `Calls.run`."""
        while jobs and not self._is_trusted:
            yield from self._check(jobs[:CHECK_SIZE])
            jobs = jobs[CHECK_SIZE:]
        yield from self.calls.run(jobs, self._place)

    def _place_in_this_process(self) -> Place:
        return "caller" if self.calls.workers == 1 and can_wake() else "threads"

    def _use(self, place: Place, reason: str = "") -> None:
        self._place = place
        self._checked_calls = 0
        self._checked_scores: set[str] = set()
        self._reason = reason

    @property
    def _is_trusted(self) -> bool:
        has_varied = len(self._checked_scores) > 1 and self._checked_calls >= CHECK_SIZE
        return has_varied or self._checked_calls >= MOST_CHECKED[self._place]

    def _check(self, jobs: Sequence[Job]) -> list[Any]:
        """The jobs' results on the caller's thread. They decide whether the place must change."""
        hung = self._hung_in_forks(jobs)
        unhung = [job for index, job in enumerate(jobs) if index not in hung]
        memory = Snapshot(self._function)
        start = time.monotonic()
        results = list(self.calls.run(unhung, "caller"))
        seconds = time.monotonic() - start

        pairs = zip(unhung, results, strict=True)
        answered = [(job, result) for job, result in pairs if not isinstance(result, Stopped)]
        if self._place == "forks" and memory.has_changed():
            self._use(self._place_in_this_process(), "its calls change what it keeps in memory")
        elif self._place == "forks" and self._differs_in_forks(answered, seconds):
            self._use(self._place_in_this_process(), "it gives other scores in another process")
        if self._place == "threads" and self._differs_in_threads(answered):
            self._use("caller", "it gives other scores in a thread")
        self._checked_calls += len(answered)
        self._checked_scores.update(str(x) for _, result in answered for x in result["values"])
        if self._is_trusted and self._reason:
            where = (
                "in threads" if self._place == "threads" else "one call at a time, in this process"
            )
            note(f"the reward {self._name} runs {where}, as {self._reason}")

        rest = iter(results)
        return [hung[index] if index in hung else next(rest) for index in range(len(jobs))]

    def _hung_in_forks(self, jobs: Sequence[Job]) -> dict[int, Stopped]:
        """By index. Some hangs, and any crash, can be survived only in a fork."""
        if self._place != "forks" or not self.calls.timeout:
            return {}
        results = enumerate(_results(self.calls, jobs, "forks"))
        return {index: result for index, result in results if isinstance(result, Stopped)}

    def _differs_in_forks(self, answered: list[tuple[Job, Any]], seconds: float) -> bool:
        """Asked after the plain calls, so a count or a random stream that they moved on shows."""
        patient = replace(self.calls, timeout=10 * seconds + 10)  # a fork may deadlock on a lock
        found = _results(patient, [job for job, _ in answered], "forks")
        return list(map(_scores, found)) != [_scores(result) for _, result in answered]

    def _differs_in_threads(self, answered: list[tuple[Job, Any]]) -> bool:
        found = _results(self.calls, [job for job, _ in answered], "threads")
        if len(found) < len(answered):  # it raised
            return True
        for (job, plain), threaded in zip(answered, found, strict=True):
            if _scores(plain) != _scores(threaded) and not isinstance(threaded, Stopped):
                return self._repeats(job, "caller", plain) and self._repeats(
                    job, "threads", threaded
                )
        return False

    def _repeats(self, job: Job, place: Place, result: Any) -> bool:
        again = (_results(self.calls, [job], place) for _ in range(REPEATS))
        return all(list(map(_scores, found)) == [_scores(result)] for found in again)


def _results(calls: Calls, jobs: Sequence[Job], place: Place) -> list[Any]:
    """Those before the first error."""
    results = []
    try:
        for result in calls.run(jobs, place):
            results.append(result)
    except UserError:
        pass
    return results


def _scores(result: Any) -> str:
    """As text, so that NaN equals NaN."""
    return str(result if isinstance(result, Stopped) else result["values"])


class Snapshot:
    """What a function can reach through its file's globals, its closure and its object, now."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._contents: list[tuple[object, list[object]]] = []
        found: list[object] = [function]
        seen = {id(function)}
        for value in found:  # which grows, breadth first
            if len(found) > MOST_OBJECTS:
                break
            parts = _parts_of(value)
            self._contents.append((value, parts))
            for part in parts:
                if id(part) not in seen:
                    seen.add(id(part))
                    found.append(part)

    def has_changed(self) -> bool:
        return any(
            list(map(id, _parts_of(value))) != list(map(id, parts))
            for value, parts in self._contents
        )


def _parts_of(value: object) -> list[object]:
    """The objects that it refers to. Imported modules, and what they define, are left out."""
    if isinstance(value, FunctionType):
        own: list[object] = [value.__closure__, value.__defaults__, value.__kwdefaults__]
        own.append(vars(value))
        if not _is_library(value.__globals__.get("__name__")):
            names = value.__globals__.items()
            own += [named for name, named in names if not name.startswith("__")]
        return own
    if isinstance(value, ModuleType) or (isinstance(value, type) and _is_library(value.__module__)):
        return []
    return gc.get_referents(value)


def _is_library(module: str | None) -> bool:
    """Is the module part of Python, of an installed package, or of this one?"""
    package = (module or "").partition(".")[0]
    file = str(getattr(sys.modules.get(package), "__file__", ""))
    is_installed = "site-packages" in file or "dist-packages" in file
    return is_installed or package in sys.stdlib_module_names or package == "trierl"
