"""Lets pytest collect and run a module of tests that is already imported."""

import os
from collections.abc import Collection
from typing import Any

import pytest

# These plugins write files, as the default capture does, or only report.
DISABLED = ["cacheprovider", "faulthandler", "logging", "junitxml", "terminal", "pastebin"]
DISABLED += ["unraisableexception", "threadexception"]
OPTIONS = [
    *("--exitfirst", "--capture=sys", "--assert=plain", "--noconftest"),
    *(f"-pno:{x}" for x in DISABLED),
]
# A test may be skipped only if it has one of these as a mark, an attribute or a name that it uses.
SKIPPING = {"skip", "skipif", "xfail", "importorskip", "skipTest", "SkipTest"}
SKIPPING |= {"__unittest_skip__", "__unittest_expecting_failure__"}


class Tally:
    """A pytest plugin. pytest's exit code is not enough, as the code could skip tests or exit."""

    def __init__(self, code_names: Collection[str]) -> None:
        self._code_names = code_names
        self.unfinished: set[str] = set()
        self.passed = 0
        self.error: BaseException | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, name: str) -> list[Any] | None:
        """The code's function is no test, even if it is named test_prime."""
        return [] if name in self._code_names else None

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.unfinished = {item.nodeid for item in session.items}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Any:
        report = yield
        has_passed = report.passed and call.when == "call"
        self.passed += has_passed
        if has_passed or (report.skipped and _may_skip(item)):
            self.unfinished.discard(item.nodeid)
        elif call.excinfo:
            self.error = call.excinfo.value
        return report


def _may_skip(item: Any) -> bool:
    marks = [mark.name for mark in item.iter_markers()]
    names = [*marks, *item.function.__code__.co_names, *dir(item.function), *dir(item.cls)]
    return not SKIPPING.isdisjoint(names)


def run_pytest(folder: str, code_names: Collection[str]) -> None:
    """Raise unless every test has passed."""
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    tally = Tally(code_names)
    places = [f"--config-file={folder}/pytest.ini", f"--confcutdir={folder}", folder]
    code = pytest.main([*OPTIONS, *places], plugins=[tally])
    if code != pytest.ExitCode.OK or tally.unfinished or not tally.passed:
        raise tally.error or AssertionError(f"pytest ended with {code!r}")
