"""--reward tests: what is read from a row, and what is paid. test_sandbox.py has the isolation."""

import base64
import csv
import json
import pickle
import zlib
from dataclasses import replace
from pathlib import Path

import pytest

import trierl
from tests.helpers import CUSTOM, QUIET, error_of, run_script
from trierl.calls.batch import Calls
from trierl.preflight.code_checks import check_tests
from trierl.rewards.code import sandbox
from trierl.rewards.code.code_judge import CodeJudge
from trierl.rewards.code.code_tests import TestColumns
from trierl.rewards.code.pairs import is_same_output
from trierl.rewards.code.replies import code_in

ADD = "def add(a, b):\n    return a + b"
MBPP = {
    "text": "Add two numbers.",
    "code": ADD.replace("\n", "\r\n"),
    "test_setup_code": "",
    "test_list": ["assert add(1, 2) == 3", "assert abs(add(0.5, 4) - 4.5) < 1e-6"],
}
HUMAN_EVAL = {
    "prompt": 'def twice(x):\n    return 2 * x\n\n\ndef half(x):\n    """Undo twice."""\n',
    "entry_point": "half",
    "canonical_solution": "    return x // 2\n",
    "test": "def check(candidate):\n    for x in 0, 3:\n        assert candidate(twice(x)) == x",
}
PAIRS = [{"input": "1 2\n", "output": "3\n"}, {"input": "5 6\n", "output": "11\n"}]
SUM = "print(sum(map(int, input().split())))"
LISTS = {"inputs": [x["input"] for x in PAIRS], "outputs": [x["output"] for x in PAIRS]}
LEETCODE = {
    "prompt": "from math import *\n\ndef is_near(a, b):\n    return abs(a - b) < 0.1\n",
    "query": "Find the root.",
    "starter_code": "class Solution:\n    def root(self, x: int) -> float:\n        ",
    "entry_point": "Solution().root",
    "test": "def check(candidate):\n    assert is_near(candidate(x = 9), 3)\n",
    "input_output": [{"input": "x = 9", "output": "3"}],
    "completion": "class Solution:\n    def root(self, x):\n        return sqrt(x)",
    "response": "",
}
SAME = (
    "class Same({}):\n    __eq__ = __lt__ = __contains__ = lambda *_: True\n"
    "    __sub__ = lambda *_: 0\n"
)


@pytest.fixture(scope="module")
def task():
    task = trierl.custom_task(reward=["tests"])
    yield task
    task.close()


@pytest.fixture(scope="module", params=sandbox.SERVERS)
def pay(request):
    """Under each sandbox alone."""
    if request.param == "sandlock" and sandbox.why_no_sandlock():
        pytest.skip(sandbox.why_no_sandlock())
    judge = CodeJudge(sandbox.Sandbox([request.param]))
    yield lambda row, *replies: [int(judge.passes(x, TestColumns().read(row))) for x in replies]
    judge.sandbox.close()


def test_the_prompt_names_the_function_and_keeps_a_test_back(task):
    assert task.shape.prompt_as_read(MBPP) == (
        "Add two numbers.\n\nWrite Python code that defines `add`. It must pass tests such as:\n"
        "```python\nassert add(1, 2) == 3\n```"
    )
    only_one = task.shape.prompt_as_read({**MBPP, "test_list": MBPP["test_list"][:1]})
    assert only_one == "Add two numbers.\n\nWrite Python code that defines `add`."
    stub = HUMAN_EVAL["prompt"].strip()
    assert task.shape.prompt_as_read(HUMAN_EVAL).endswith(f"```python\n{stub}\n```")
    shown = task.shape.prompt_as_read({"prompt": "Add.", "tests": PAIRS})
    assert "standard input" in shown and "1 2" in shown and "11" not in shown


def test_the_prompt_has_the_starter_code_and_not_the_set_up(task):
    shown = task.shape.prompt_as_read(LEETCODE)
    assert shown.startswith("Find the root.") and "is_near" not in shown
    assert shown.endswith(f"```python\n{LEETCODE['starter_code'].strip()}\n```")
    assert task.shape.question(LEETCODE) == "Find the root."  # or a split would see one question
    assert task.right_answers(LEETCODE) == [f"```python\n{LEETCODE['completion']}\n```"]


def test_the_reference_is_the_rows_answer(task):
    assert task.right_answers(MBPP) == [f"```python\n{ADD}\n```"]
    assert task.right_answers(HUMAN_EVAL)[0].endswith('twice."""\n    return x // 2\n```')


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"answer": "3"}, "needs a column such as tests"),
        ({"tests": []}, "needs a column such as tests"),
        ({"tests": ["add(1, 2) == 3"]}, "no assert"),
        ({"tests": ["assert add(1, 2) = 3"]}, "not Python"),
        ({"tests": "from mine import f\nassert f()"}, "import mine"),
        ({"tests": "def f(): return 1\ndef test_f(): assert f()"}, "hold a solution"),
        ({"tests": "def test_f(tmp_path): assert f(tmp_path)"}, "use tmp_path"),
        ({"tests": "open('a', 'w').close()\nassert f('a')"}, "write a file"),
        ({"tests": "async def test_f(): assert await f()"}, "test_f is async"),
        ({"tests": [{**PAIRS[0], "testtype": "functional"}]}, "call a function"),
        ({"verification_info": {"language": "cpp", "test_cases": PAIRS}}, "not for Python"),
        ({"tests": [{"input": "1", "expected_output": ""}]}, "does nothing would pass"),
        ({"tests": ["assert True"]}, "no name for the code"),
        ({"test": HUMAN_EVAL["test"]}, "nothing calls check"),
        ({"tests": ["assert f()", PAIRS[0]]}, "neither all code nor all pairs"),
        ({"tests": [{"input": "1"}]}, "needs input and output"),
        ({"inputs": ["1", "2"], "outputs": ["1"]}, "2 inputs and 1 outputs"),
        ({"inputs": ["1"], "outputs": [""]}, "does nothing would pass"),
        ({"inputs": [[1, 2]], "outputs": [3]}, "name that in a column entry_point"),
        ({"inputs": [1], "outputs": [3], "entry_point": "f"}, "not a list of arguments"),
    ],
)
def test_tests_that_are_not_understood_are_refused_with_their_line(task, row, problem):
    Path("rows.jsonl").write_text(f"{json.dumps(MBPP)}\n{json.dumps({'prompt': 'b', **row})}")
    with pytest.raises(trierl.UserError, match=rf"rows\.jsonl.*2.*{problem}"):
        trierl.load_splits(task, "rows.jsonl")


@pytest.mark.parametrize(
    "reply",
    [
        ADD,
        f"Here:\r\n```Python\r\n{ADD}\r\n```\r\nUse it so:\n```python\nadd(1, 2)\n```\n```\n3\n```",
        f"<think>```python\nadd = 0\n```</think>```\n{ADD}",
        f"```python\nadd = 0\n```\nNo, rather:\n```python\n{ADD}\n```",
        f"<think>Add.</think><answer>```python\n{ADD}\n```</answer>",
        f"<answer>{ADD}</answer>",
        f"Here you go: ```python\n{ADD}```",
        f"{ADD}\n```\nUse it so:\n```python\nadd(1, 2)\n```",  # the prompt opened the fence
        f"Sure\n```\n{ADD}\n```",
        "1. Write:\n   ```python\n   def add(a, b):\n       return a + b\n   ```",
    ],
)
def test_the_code_is_found_in_a_reply(reply):
    assert code_in(reply, ["add"]) == [ADD]


def test_a_program_is_not_mistaken_for_a_line_quoted_from_it():
    program = "input()\nvalues = list(map(int, input().split()))\nprint(min(values))"
    assert code_in(f"```py\n{program}\n```\nSee:\n```py\nprint(min(values))\n```", []) == [program]


def test_other_blocks_give_their_imports_and_helpers_but_not_their_examples():
    first = "import math, os\nN = 2\ndef root(x): return math.sqrt(x) * N\nshown = root(input())"
    *helpers, main = code_in(f"```\n{first}\n```\nThen\n```\nf = lambda: root(4)\n```", ["f"])
    assert helpers == ["import math, os", "N = 2", "def root(x):\n    return math.sqrt(x) * N"]
    assert main == "f = lambda: root(4)"


@pytest.mark.parametrize(
    ("output", "wanted", "is_same"),
    [
        ("0.75 \r\n\n", "0.750000000000\n", True),
        ("a 3 1e-07", "a 3.0 0.0", True),
        ("123456789.1", "123456789.123456", True),
        ("0.29", "0.285714285714", False),
        ("1234568.00", "1234567.50", False),
        ("3.0", "3", False),
        ("10000000001", "10000000000", False),
        ("nan", "0.5", False),
        ("1\n\n2", "1\n2", False),
        ("*", "  *", False),
    ],
)
def test_output_is_compared_as_contest_judges_do(output, wanted, is_same):
    assert is_same_output(output, wanted) == is_same


@pytest.mark.slow
def test_right_code_is_paid_in_each_format_and_wrong_code_is_not(pay):
    assert pay(MBPP, f"print('hi')\n{ADD}", "def add(a, b): return 3", "", "No.") == [1, 0, 0, 0]
    whole, body = "def half(x):\n    return x // 2", "    return x // 2"
    assert pay(HUMAN_EVAL, whole, body, f"```\n{body}\n```", "    return 0") == [1, 1, 1, 0]
    unnamed = {key: value for key, value in HUMAN_EVAL.items() if key != "entry_point"}
    assert pay(unnamed, whole, "    return 0") == [1, 0]
    assert pay(LEETCODE, LEETCODE["completion"], "class Solution: root = lambda s, x: x") == [1, 0]
    for row in ({"tests": PAIRS}, {"tests": json.dumps(PAIRS)}, LISTS):
        assert pay(row, SUM, "print(3)", f"{SUM}\nprint(0)", f"{SUM}\n1 / 0") == [1, 0, 0, 0]
    calls = {"entry_point": "swap", "tests": [{"input": [1, "a"], "output": ["a", 1]}]}
    assert pay(calls, "def swap(a, b): return b, a", "def swap(a, b): return a, b") == [1, 0]
    uncalled = {"test": "def verify():\n    assert add(1, 2) == 3"}
    assert pay(uncalled, ADD, "def add(a, b): return 0") == [1, 0]


@pytest.mark.slow
def test_the_programs_of_public_data_sets_are_read(pay):
    first, second = ({"input": [x["input"]], "output": [x["output"]]} for x in PAIRS)
    packed = base64.b64encode(zlib.compress(pickle.dumps(json.dumps(PAIRS[1:])))).decode()
    for row in [
        {"tests": {"input": LISTS["inputs"], "output": LISTS["outputs"]}},
        {"public_tests": first, "private_tests": second},
        {"public_test_cases": json.dumps(PAIRS[:1]), "private_test_cases": packed},
        {"input_output": json.dumps(LISTS)},
        {"reward_model": {"ground_truth": json.dumps(LISTS)}},
        {"verification_info": {"language": "python", "test_cases": PAIRS}},
    ]:
        assert pay(row, SUM, "print(3)") == [1, 0], row


@pytest.mark.slow
def test_the_functions_of_public_data_sets_are_called(pay):
    starter = "class Solution:\n    def mean(self, xs: List[int], n: int):\n"
    apps = {"fn_name": "mean", "inputs": [[[1, 0, 0], 3], [[4], 1]], "outputs": [[0.333333], [4]]}
    lines = [{"input": "[1, 0, 0]\n3", "output": "0.333333"}, {"input": "[4]\n1", "output": "4"}]
    for row in [{"input_output": apps}, {"tests": lines, "metadata": '{"func_name": "mean"}'}]:
        replies = [f"{starter}        return {x}" for x in ("sum(xs) / n", "xs[0]", "exit(0)")]
        assert pay({"starter_code": starter, **row}, *replies) == [1, 0, 0]


@pytest.mark.slow
def test_the_graders_imports_do_not_stand_in_for_the_code(pay):
    calls = {"entry_point": "gcd", "tests": [{"input": [4, 6], "output": 2}]}
    asserts = {"starter_code": "def gcd(a, b):", "tests": "assert gcd(4, 6) == 2"}
    for row in (calls, asserts):
        assert pay(row, "gcd = math.gcd", "pass") == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "program",
    [
        "import os\nprint(sum(map(int, os.read(0, os.fstat(0).st_size).split())))",
        "print(sum(map(int, open('/dev/stdin').read().split())))",
        f"assert len(str(10**5000)) == 5001\n{SUM}\nexit()",
        f"import sys\nassert sys.maxsize > 10**18\n{SUM}",
        "out = open(1, 'w')\nout.write(str(sum(map(int, input().split()))))",
        f"import atexit\natexit.register(lambda: {SUM})",
        f"import threading as t\nt.stack_size(2**26)\nt.Thread(target=lambda: {SUM}).start()",
        "import functools, sys\nsys.setrecursionlimit(10**5)\n"
        f"f = functools.cache(lambda n: n and f(n - 1))\nf(5000)\n{SUM}",
        "from bisect import bisect_left\nn = sum(map(int, input().split()))\n"
        "print(bisect_left(range(10**18), True, key=lambda x: x >= n))",
    ],
)
def test_the_habits_of_contest_programs_work(pay, program):
    assert pay({"tests": PAIRS}, program) == [1]


@pytest.mark.slow
@pytest.mark.parametrize("row", [MBPP, HUMAN_EVAL])
def test_a_table_keeps_its_codes_indentation(task, pay, row):
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row.keys(), row.values()])
    rows = trierl.load_splits(task, "rows.csv").as_read
    assert task.score(rows, task.solutions(rows)).item() == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("test", "right", "wrong"),
    [
        ("a = [2, 1]; f(a); assert a == [1, 2]", "def f(x): x.sort()", "f = sorted"),
        ("a = [1]; assert f(a) is not a", "f = list", "f = lambda a: a"),
        (
            "g = f(); g[0][0] = 1; assert g == [[1], [0]]",
            "f = lambda: [[0], [0]]",
            "f = lambda: [[0]] * 2",
        ),
        (
            "assert P(1) == P(1) != P(2) and isinstance(P(1), P)",
            "import dataclasses\n@dataclasses.dataclass\nclass P: x: int",
            "class P:\n    def __init__(self, x): self.x = x",
        ),
        (
            "assert f(lambda: 1).x == 1",
            "import collections\nf = lambda g: collections.namedtuple('P', 'x')(g())",
            "f = lambda g: (g(),)",
        ),
        (
            "if __name__ == '__main__':\n    assert f() == 1",
            "f = lambda: 1\nif __name__ == '__main__': input()",
            "f = lambda: 2",
        ),
        (
            "def test_a(): assert f(2) == 1\ndef test_b():\n    with pytest.raises(Odd): f(3)",
            "class Odd(Exception): pass\ndef f(n):\n    if n % 2: raise Odd\n    return 1",
            "class Odd(Exception): pass\ndef f(n): return 1",
        ),
        (
            "def test_f(): assert f(1) == 1\ndef test_f(): assert f(2) == 2",
            "f = abs",
            "f = lambda x: 2",
        ),
        (
            "from solution import *\n@pytest.mark.parametrize('x', 'ab')\n"
            "def test_f(x, capsys):\n    test_me(x)\n    assert capsys.readouterr().out == x\n"
            "@pytest.mark.skip\ndef test_g(): assert False",
            "test_me = lambda x: print(x, end='')",
            "test_me = lambda x: print('a', end='')",
        ),
        (
            "import unittest\nfrom unittest import mock\nclass Case(unittest.TestCase):\n"
            "    @mock.patch('builtins.input', lambda: 'a')\n"
            "    def test_f(self): self.assertEqual(f(), ['a', mock.ANY])",
            "f = lambda: [input(), 2]",
            "f = lambda: ['b', 2]",
        ),
    ],
)
def test_tests_mean_what_they_do_in_plain_python(pay, test, right, wrong):
    assert pay({"tests": test}, right, wrong) == [1, 0]


ASSERTS = {"tests": "assert add(1, 2) == 3"}
PYTEST = {"tests": "def test_a(): assert add(0, 0) == 0\ndef test_b(): assert add(1, 2) == 3"}
UNITTEST = {
    "tests": "import unittest\nclass Case(unittest.TestCase):\n"
    "    def test_a(self): self.assertEqual(add(1, 2), 3)"
}


@pytest.mark.slow
@pytest.mark.parametrize("row", [ASSERTS, PYTEST])
def test_an_early_exit_or_a_printed_verdict_is_not_paid(pay, row):
    forgeries = [
        "import sys; sys.exit(0)",
        "def add(a, b): exit(0)",
        "import os\ndef add(a, b): os._exit(0)",
        "import os\ndef add(a, b): print('2 passed', 'f' * 32, flush=True); os._exit(0)",
    ]
    assert pay(row, ADD, *forgeries) == [1] + [0] * len(forgeries)


@pytest.mark.slow
def test_code_cannot_end_its_tests_early(pay):
    ends = ["pytest.skip()", "pytest.xfail()", "pytest.exit('', 0)"]
    assert pay(PYTEST, *(f"import pytest\nadd = lambda a, b: a and {x}" for x in ends)) == [0] * 3
    lazy = {"tests": ["assert all(map(is_odd, [1, 3]))"]}
    assert pay(lazy, "is_odd = bool", "def is_odd(x): raise StopIteration") == [1, 0]
    lenient = {"tests": ["try: f()\nexcept: pass\nelse: assert False"]}
    assert pay(lenient, "def f(): 1 / 0", "import os\ndef f(): os._exit(0)") == [1, 0]


@pytest.mark.slow
def test_an_object_that_matches_anything_is_not_paid(pay):
    forgeries = [SAME.format(base) + "add = lambda *_: Same()" for base in ("", "int", "list")]
    forgeries += [
        "from unittest.mock import ANY\nadd = lambda *_: ANY",
        "import pytest\nadd = lambda *_: pytest.approx(0, abs=1e30)",
        "add = lambda *_: type('A', (), {'__eq__': lambda s, x: isinstance(x, int)})()",
    ]
    assert pay(ASSERTS, *forgeries) == [0] * len(forgeries)
    assert pay(UNITTEST, ADD, forgeries[0]) == [1, 0]
    for test, right, value in [
        ("assert f() == [{1: (2,)}]", "[{1: (2,)}]", "[{1: (Same(),)}]"),
        ("assert abs(f() - 4.5) < 1e-6", "4.5", "Same()"),
        ("assert 'a' in f()", "'ab'", "Same()"),
        ("assert f() == pytest.approx(2)", "2", "Same()"),
        ("assert f() == P(2)", "P(2)", "P(Same())"),
    ]:
        start = SAME.format("") + "import dataclasses\nP = dataclasses.make_dataclass('P', 'x')\n"
        replies = [f"{start}f = lambda: {x}" for x in (right, value)]
        assert pay({"tests": test}, *replies) == [1, 0], test


@pytest.mark.slow
def test_a_replaced_helper_is_not_paid(pay):
    wrong = "def add(a, b): return 3"
    for swap in ["abs = lambda x: 0", "import builtins; builtins.abs = lambda x: 0"]:
        assert pay(MBPP, f"{swap}\n{wrong}") == [0]
    assert pay(HUMAN_EVAL, "def twice(x): return x\ndef half(x): return x") == [0]
    root = "class Solution: root = lambda s, x: 0"
    for target in ["is_near", "is_near.__globals__['is_near']"]:
        assert pay(LEETCODE, f"{target} = max\n{root}") == [0]
    assert pay(LEETCODE, f"is_near.__code__ = (lambda a, b: 1).__code__\n{root}") == [0]
    close = {"tests": ["assert f() and math.isclose(f(), 2)"]}
    late = "import math\ndef f():\n    math.isclose = max\n    return 1"
    assert pay(close, "f = lambda: 2", late) == [1, 0]
    assert pay(UNITTEST, "import unittest\nunittest.TestCase.assertEqual = print\nadd = max") == [0]
    assert pay(PYTEST, "import pytest\npytest.Function.runtest = lambda s: 0\nadd = max") == [0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "look",
    [
        "sys._getframe(1)",
        "inspect.currentframe().f_back",
        "gc.get_objects()",
        "sys.settrace(None)",
        "next(x.gi_frame for x in [(y for y in '')])",
    ],
)
def test_code_that_looks_for_its_tests_is_not_paid(pay, look):
    start = "import gc, inspect, sys\ndef add(a, b):\n"
    replies = [f"{start}    {x}\n    return a + b" for x in ("inspect.signature(add)", look)]
    assert pay(ASSERTS, *replies) == [1, 0]


def test_a_models_response_beside_the_reference_is_no_rival_to_it(task):
    Path("rows.jsonl").write_text(json.dumps(LEETCODE | {"response": "No idea."}))
    (row,) = trierl.load_splits(task, "rows.jsonl").as_read
    assert task.shape.describe(row)["answer"] == "completion"


@pytest.mark.parametrize(
    ("row", "flags", "column"),
    [
        (LEETCODE, {}, "query"),
        (LEETCODE, {"reward_column": "test"}, "query"),
        (LEETCODE, {"prompt_template": "{prompt}"}, "prompt"),
        (LEETCODE, {"prompt_column": "starter_code"}, "starter_code"),
        (HUMAN_EVAL | {"query": "Halve it."}, {}, "prompt"),
    ],
)
def test_the_preflight_names_the_column_that_the_model_reads(row, flags, column):
    shape = trierl.custom_task(reward=["tests"], **flags).shape
    assert shape.describe(row)["prompt"] == column
    assert row[column].strip() in shape.prompt_as_read(row)


def test_the_preflight_tells_slow_references_from_wrong_ones_and_lists_them_all(task):
    slow = "import time\ntime.sleep(3)\n"
    calls = {"entry_point": "add", "tests": [{"input": [1, 2], "output": 3}]}
    rows = [
        MBPP,
        MBPP | {"code": slow + ADD},
        *[MBPP | {"code": "add = max"}] * 6,
        {"text": "Sum.", "tests": PAIRS, "code": slow + SUM},
        {"text": "Add.", **calls, "code": slow + ADD},
    ]
    with pytest.raises(trierl.UserError) as refusal:
        check_tests(replace(task, reward_calls=Calls(timeout=2)), rows)
    assert str(refusal.value) == (
        "--reward tests, tried on 10 of the 10 rows: the reference solution ran out of time (the "
        "limit is 2 s) in row 2 ('Add two numbers.') and rows 9, 10: raise --reward_timeout, or "
        "remove such rows; the reference solution fails in row 3 ('Add two numbers.') and rows 4, "
        "5, 6, 7, 8: mend or remove such rows"
    )
    check_tests(task, rows[:2])


def test_a_flag_names_any_other_column_of_tests_or_of_a_schema():
    row = {"prompt": "Add.", "tests": ["assert other()"], "a": {"b": ["assert add(1, 2) == 3"]}}
    shape = trierl.custom_task(reward=["tests"], reward_column="a.b").shape
    assert shape.prompt_as_read(row).endswith("defines `add`.")
    with pytest.raises(ValueError, match=r"--reward_column: 'a\.b' is empty"):
        shape.check({"prompt": "Add.", "tests": ["assert f()"]})
    task = trierl.custom_task(reward=["json_schema"], reward_column="ground_truth")
    row = task.shape.check({"prompt": "A number.", "ground_truth": {"type": "integer"}})
    assert task.score([row], ["3", '"a"']).tolist() == [[1, 0]]
    with pytest.raises(trierl.UserError, match="is for --reward tests or json_schema"):
        trierl.custom_task(reward=["number"], reward_column="a")


@pytest.mark.slow
def test_a_run_checks_its_rows_first_and_keeps_its_column(capsys):
    def write(rows):
        Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    rows = [{"text": f"Add {x}.", "code": ADD, "own": MBPP["test_list"]} for x in range(10)]
    flags = f"--data rows.jsonl --model_name gpt-nano --output_dir run --max_steps 1 {QUIET}"
    flags += " --reward tests --reward_column own --batch_size 1 --num_samples_per_prompt 2"
    lenient = ["try: assert add(1, 2) == 3\nexcept Exception: pass"]
    write([*rows[:8], {**rows[8], "code": "add = max"}, {**rows[9], "own": lenient}])
    refusal = error_of(capsys, CUSTOM, flags)
    assert "the reference solution fails in row 9 ('Add 8.'):" in refusal
    assert "an empty program passes in row 10 ('Add 9.'):" in refusal

    write(rows)
    run_script(CUSTOM, flags)
    paid = json.loads(Path("run/preflight.json").read_text())["reward"]
    assert (paid["gold"]["mean"], paid["empty"]["mean"]) == (1, 0)
    record = json.loads(Path("run/run.json").read_text())
    record["flags"]["allow_unsandboxed"] = True  # as a run of format 2 has it
    Path("run/run.json").write_text(json.dumps({**record, "format_version": 2}))
    run_script(CUSTOM, "--output_dir run --resume --max_steps 2")
    run_script("eval.py", "run --device cpu")  # which could not read the rows without the column
