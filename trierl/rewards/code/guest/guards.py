"""Catches code that would pass its tests by a trick, as the two share an interpreter.

It catches an object that matches anything, a replaced helper, and a look at the tests' frames.
docs/code.md says what it does not catch.
"""

import builtins
import gc
import sys
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

# The functions below keep these, whatever the code replaces.
__builtins__ = dict(vars(builtins))  # type: ignore[assignment]

CODE_FILE = "<code>"
ATOMS = frozenset([int, float, complex, bool, str, bytes, range, type(None)])
COLLECTIONS = (list, tuple, set, frozenset, dict)
RUNNER_PACKAGES = ("pytest", "_pytest", "pluggy")
# Audit events by which code could read the tests, or change how they run.
SPYING_EVENTS = frozenset(
    [
        *("sys._getframe", "sys._current_frames", "sys.settrace", "sys.setprofile"),
        *("gc.get_objects", "gc.get_referrers", "sys.monitoring.register_callback"),
    ]
)
FRAME_ATTRIBUTES = ("tb_frame", "gi_frame", "cr_frame", "ag_frame")

# No honest value matches both of a pair. The numbers differ by a prime, for residue classes' sake.
LOW, HIGH = -1_000_000_007, 1_147_483_640
TEXTS = ("one decoy", "and another")
DECOYS: list[tuple[Any, Any]] = [
    (object(), object()),
    (LOW, HIGH),
    (LOW + 0.5, HIGH + 0.5),
    TEXTS,
    ([LOW], [HIGH, 0]),
    ((LOW,), (HIGH, 0)),
    ({LOW}, {HIGH, 0}),
    ({LOW: 0}, {HIGH: 1}),
    (False, True),
]
PROBES: list[Callable[[Any], Any]] = [
    lambda x: x < LOW and x > HIGH,
    lambda x: x <= LOW and x >= HIGH,
    lambda x: abs(x - LOW) < 1 and abs(x - HIGH) < 1,
    lambda x: abs(LOW - x) < 1 and abs(HIGH - x) < 1,
]

_get_frame, _get_referents = sys._getframe, gc.get_referents


class Forged(Exception):
    pass


class Guard:
    """It notes a trick when it sees one, and `verify` raises. The tests cannot catch that."""

    def __init__(self, tests: ModuleType, job: dict[str, Any]) -> None:
        self._tests = tests
        self._job = job
        self._watched: list[tuple[Mapping[str, Any], str, Any]] = []
        self._is_forged = False
        self._is_auditing = False
        # instrument.py writes calls of these into the tests.
        vars(tests).update(_trierl_operand=self._operand, _trierl_mapped=_without_stop_iteration)

    def begin(self) -> None:
        """Call it before the code first runs."""
        used = set(self._job["helpers"])
        for name in self._job["modules"]:
            self._watch_module(sys.modules.get(name), lambda key, value: key in used)
        self._watch(vars(builtins), used)
        self._watch(vars(self._tests), used - {*self._job["names"], *self._job["assigned"]})
        if self._job["uses_pytest"]:
            for name, module in list(sys.modules.items()):
                if name.partition(".")[0] in RUNNER_PACKAGES or name == "unittest.case":
                    self._watch_module(module, lambda key, value: callable(value))
        sys.addaudithook(self._audit)

    def watch_functions(self, module: ModuleType) -> None:
        self._watch(vars(module), [k for k, x in vars(module).items() if hasattr(x, "__code__")])

    def verify(self) -> None:
        is_replaced = any(names.get(key) is not value for names, key, value in self._watched)
        if self._is_forged or is_replaced:
            raise Forged

    def _watch(self, names: Mapping[str, Any], keys: Iterable[str]) -> None:
        self._watched += [(names, key, names[key]) for key in keys if key in names]

    def _watch_module(self, module: Any, is_wanted: Callable[[str, Any], bool]) -> None:
        """Its classes' methods too."""
        if module is None or module is sys:  # honest code sets sys.stdin and sys.stdout
            return
        classes = [x for x in vars(module).values() if isinstance(x, type)]
        for names in map(vars, [module, *classes]):
            self._watch(names, [key for key, value in names.items() if is_wanted(key, value)])

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Libraries such as `collections` look at frames too, so only the code's looks count."""
        if event == "object.__getattr__":
            is_spying = arguments[1] in FRAME_ATTRIBUTES
        elif event == "object.__setattr__":
            is_spying = arguments[1] == "__code__"
        else:
            is_spying = event in SPYING_EVENTS
        if not is_spying or self._is_auditing:  # asking for the caller below is an event too
            return
        self._is_auditing = True
        try:
            caller: Any = _get_frame(1)
            while caller.f_back and caller.f_globals.get("__name__") == "inspect":
                caller = caller.f_back
            self._is_forged |= caller.f_code.co_filename in (CODE_FILE, "<string>")
        finally:
            self._is_auditing = False

    def _operand(self, value: Any, is_searched: bool) -> Any:
        """Each value that the tests compare passes through here. `in` searches its right side."""
        kind = type(value)
        if kind in ATOMS or (is_searched and kind in (set, frozenset, dict)):  # `in` stays quick
            return value
        if self._holds_wildcard(value) or (is_searched and _holds(_contains_anything, value)):
            self._is_forged = True
        return value

    def _holds_wildcard(self, value: Any) -> bool:
        waiting, seen = [value], {}
        while waiting:
            item = waiting.pop()
            kind = type(item)
            if id(item) in seen or kind.__name__ in self._job["wildcards"]:
                continue
            seen[id(item)] = item  # kept, so that its id is not used again
            if kind not in COLLECTIONS and _matches_anything(item):
                return True
            if kind.__eq__ is not object.__eq__:  # it may compare its members in turn
                waiting += [x for x in _get_referents(item) if type(x) not in ATOMS]
        return False


def _contains_anything(value: Any) -> bool:
    """Without __contains__, `in` would use up an iterator."""
    return hasattr(value, "__contains__") and all(x in value for x in TEXTS)


def _matches_anything(value: Any) -> bool:
    is_approx = type(value).__module__.startswith("_pytest")  # it may well span 0 and 1
    decoys = DECOYS[:-1] if is_approx else DECOYS
    is_equal = any(_holds(_equals_both, value, *pair) for pair in decoys)
    return is_equal or any(_holds(probe, value) for probe in PROBES)


def _equals_both(value: Any, first: Any, second: Any) -> Any:
    return (value == first and value == second) or not (value != first or value != second)


def _holds(probe: Callable[..., Any], *operands: Any) -> bool:
    try:
        return bool(probe(*operands))
    except Exception:
        return False


def _without_stop_iteration(function: Any) -> Any:
    """For `map` and `filter`, which the code's StopIteration would end before any check failed."""

    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except StopIteration as error:
            raise AssertionError from error

    return function and call
