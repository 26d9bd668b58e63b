"""--reward tests: does the code in a reply pass the row's tests?"""

import json
import re
import textwrap

from trierl.chat.reasoning import split_reasoning
from trierl.core.errors import warn
from trierl.rewards.code.code_tests import Tests
from trierl.rewards.code.sandbox import SECONDS, Sandbox
from trierl.rewards.code_blocks import split_blocks

LANGUAGES = ("python", "python3", "py")


class CodeJudge:
    """Any thread may ask it."""

    def __init__(self) -> None:
        self.sandbox = Sandbox()
        self._seconds = SECONDS
        self._has_warned = False

    def set_time_limit(self, seconds: float) -> None:
        self._seconds = seconds or SECONDS

    def passes(self, completion: str, criterion: str) -> bool:
        tests = Tests(*json.loads(criterion))
        names = list(tests.names.values())
        if not (code := code_in(completion, names)).strip():
            return False
        if tests.pairs:
            return self.sandbox.ask("run_pairs", code, tests.pairs, self._seconds)["passed"]
        sources = [tests.stub, code]
        if tests.stub and not _defines(code, names):  # it is the function's body
            is_indented = code.lstrip("\n")[0].isspace()
            body = code if is_indented else textwrap.indent(code, "    ")
            sources = [f"{tests.stub.rstrip()}\n{body}"]
        verdict = self.sandbox.ask("run_tests", sources, tests._asdict(), self._seconds)
        if verdict["fault"] and not self._has_warned:
            self._has_warned = True
            warn(
                f"--reward tests: the tests of {names[0]} pass no code: {verdict['fault']!r:.200}. "
                "Other rows may be like it"
            )
        return verdict["passed"]


def code_in(completion: str, names: list[str]) -> str:
    """After any reasoning, the last block that defines one of the names. Later ones show its use.

    Failing that, it is the last block marked as Python, the first with no mark, or the whole reply.
    """
    reply = split_reasoning(completion)[1]
    blocks = [x for x in split_blocks(reply)[0] if x.language in ("", *LANGUAGES)]
    defining = [x.text for x in blocks if _defines(x.text, names)]
    marked = [x.text for x in blocks if x.language]
    return (defining[-1:] or marked[-1:] or [x.text for x in blocks] or [reply])[0]


def _defines(code: str, names: list[str]) -> bool:
    return any(re.search(rf"^(?:(?:def|class) +{x}\b|{x} *=)", code, re.M) for x in names)
