"""--reward tests: does the code in a reply pass the row's tests?"""

import json
import secrets
import textwrap

from trierl.rewards.code.code_tests import Tests
from trierl.rewards.code.instrument import instrumented
from trierl.rewards.code.pairs import is_same_output, is_same_value
from trierl.rewards.code.replies import code_in, defines
from trierl.rewards.code.sandbox import SECONDS, Job, Sandbox


class CodeJudge:
    """Any thread may ask it."""

    def __init__(self, sandbox: Sandbox | None = None) -> None:
        self.sandbox = sandbox or Sandbox()
        self._seconds = SECONDS

    def set_time_limit(self, seconds: float) -> None:
        self._seconds = seconds or SECONDS

    def passes(self, completion: str, criterion: str) -> bool:
        tests = Tests.from_json(criterion)
        names = [*tests.names, tests.function] if tests.function else tests.names
        *helpers, main = code_in(completion, names)
        if not main.strip():
            return False
        if tests.stub and not defines(main, tests.names):
            main = _with_signature(main, tests.stub)
        code = [*helpers, main]
        if tests.source:
            return len(self._run_to_end({**instrumented(tests), "code": code})) > 1
        if tests.function:
            return self._passes_calls(code, tests)
        return self._passes_as_program([tests.prelude, *code], tests)

    def _run_to_end(self, job: Job) -> list[str]:
        """The output, split at a token that the job prints only if it gets to its end."""
        token = secrets.token_hex(16)
        result = self.sandbox.run({**job, "token": token}, "", self._seconds)
        return [] if result.problem else result.output.split(token)

    def _passes_calls(self, code: list[str], tests: Tests) -> bool:
        inputs, wanted = map(list, zip(*json.loads(tests.pairs), strict=True))
        job = {"role": "calls", "code": code, "prelude": tests.prelude}
        parts = self._run_to_end({**job, "function": tests.function, "inputs": inputs})
        try:
            results = json.loads(parts[1])
            is_right = is_same_value(results, wanted)
            return is_right or (
                tests.may_be_wrapped and is_same_value([[x] for x in results], wanted)
            )
        except (IndexError, ValueError, TypeError, OverflowError, RecursionError):
            return False

    def _passes_as_program(self, code: list[str], tests: Tests) -> bool:
        for given, wanted in json.loads(tests.pairs):
            result = self.sandbox.run({"role": "program", "code": code}, given, self._seconds)
            if result.problem or not is_same_output(result.output, wanted):
                return False
        return True


def _with_signature(body: str, stub: str) -> str:
    is_indented = body.lstrip("\n")[0].isspace()
    return f"{stub.rstrip()}\n{body if is_indented else textwrap.indent(body, '    ')}"
