"""--reward tests: does the code in a reply pass the row's tests?"""

import json
import secrets
import textwrap
from enum import Enum, auto

from trierl.rewards.code.instrument import instrumented
from trierl.rewards.code.pairs import is_same_output, is_same_value
from trierl.rewards.code.replies import code_in, defines
from trierl.rewards.code.sandbox import OUT_OF_TIME, SECONDS, Job, Result, Sandbox
from trierl.rewards.code.suite import Tests


class Verdict(Enum):
    PASSED = auto()
    FAILED = auto()
    TIMED_OUT = auto()


class CodeJudge:
    """Any thread may ask it."""

    def __init__(self, sandbox: Sandbox | None = None) -> None:
        self.sandbox = sandbox or Sandbox()
        self.seconds = SECONDS

    def set_time_limit(self, seconds: float) -> None:
        self.seconds = seconds or SECONDS

    def passes(self, completion: str, criterion: str) -> bool:
        return self.verdict(completion, criterion) is Verdict.PASSED

    def verdict(self, completion: str, criterion: str) -> Verdict:
        tests = Tests.from_json(criterion)
        names = [*tests.names, tests.function] if tests.function else tests.names
        *helpers, main = code_in(completion, names)
        if not main.strip():
            return Verdict.FAILED
        if tests.stub and not defines(main, tests.names):
            main = _with_signature(main, tests.stub)
        code = [*helpers, main]
        if tests.source:
            result, parts = self._run_to_end({**instrumented(tests), "code": code})
            return _verdict(result, is_right=len(parts) > 1)
        if tests.function:
            return self._judge_calls(code, tests)
        return self._judge_program([tests.prelude, *code], tests)

    def _run_to_end(self, job: Job) -> tuple[Result, list[str]]:
        """With the output, split at a token that the job prints only if it gets to its end."""
        token = secrets.token_hex(16)
        result = self.sandbox.run({**job, "token": token}, "", self.seconds)
        return result, [] if result.problem else result.output.split(token)

    def _judge_calls(self, code: list[str], tests: Tests) -> Verdict:
        inputs, wanted = map(list, zip(*json.loads(tests.pairs), strict=True))
        job = {"role": "calls", "code": code, "prelude": tests.prelude}
        result, parts = self._run_to_end({**job, "function": tests.function, "inputs": inputs})
        try:
            values = json.loads(parts[1])
            is_right = is_same_value(values, wanted) or (
                tests.may_be_wrapped and is_same_value([[x] for x in values], wanted)
            )
        except (IndexError, ValueError, TypeError, OverflowError, RecursionError):
            is_right = False
        return _verdict(result, is_right)

    def _judge_program(self, code: list[str], tests: Tests) -> Verdict:
        for given, wanted in json.loads(tests.pairs):
            result = self.sandbox.run({"role": "program", "code": code}, given, self.seconds)
            if result.problem or not is_same_output(result.output, wanted):
                return _verdict(result, is_right=False)
        return Verdict.PASSED


def _verdict(result: Result, is_right: bool) -> Verdict:
    if result.problem == OUT_OF_TIME:
        return Verdict.TIMED_OUT
    return Verdict.PASSED if is_right else Verdict.FAILED


def _with_signature(body: str, stub: str) -> str:
    is_indented = body.lstrip("\n")[0].isspace()
    return f"{stub.rstrip()}\n{body if is_indented else textwrap.indent(body, '    ')}"
