"""--reward tests: what is read from a row, and what is paid. test_sandbox.py has the isolation."""

import csv
import json
from pathlib import Path

import pytest

import trierl
from tests.helpers import CUSTOM, QUIET, error_of, run_script
from trierl.rewards.code import sandbox
from trierl.rewards.code.code_judge import code_in
from trierl.rewards.code.sandbox_runner import decode, encode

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
SAME = "class Same({}):\n    __eq__ = __lt__ = lambda *_: True\n    __sub__ = lambda *_: 0\n"


@pytest.fixture(scope="module")
def task():
    task = trierl.custom_task(reward=["tests"])
    yield task
    task.close()


@pytest.fixture
def pay(task, monkeypatch):
    """A verdict does not depend on the sandbox, so these tests also run where there is none."""
    monkeypatch.setenv(sandbox.VARIABLE, "1")

    def pay(row, *completions):
        row = task.shape.check(row if "text" in row else {"prompt": "Do it.", **row})
        return task.score([row], completions).flatten().tolist()

    return pay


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
        ({"tests": "from solution import f\nassert f()"}, "import solution"),
        ({"tests": [{"input": "1", "expected_output": ""}]}, "does nothing would pass"),
        ({"tests": ["assert True"]}, "no name for the code"),
        ({"test": HUMAN_EVAL["test"]}, "nothing calls check"),
        ({"test": "class T(unittest.TestCase):\n def test(s): s.assertTrue(f())"}, "calls T"),
        ({"test": "if __name__ == '__main__':\n assert f()"}, "not run as __main__"),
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
        "1. Write:\n   ```python\n   def add(a, b):\n       return a + b\n   ```",
    ],
)
def test_the_code_is_found_in_a_reply(reply):
    assert code_in(reply, ["add"]) == ADD


def test_plain_data_is_copied_and_nothing_else_is_built():
    import collections, datetime, decimal, fractions  # noqa: E401, I001

    values = [None, True, -(10**5000), float("inf"), "\ud800", b"\0", 1j, (1, [2]), {(1,): {2}}]
    values += [frozenset("a"), bytearray(b"a"), range(1, 9, 2), collections.Counter("aab")]
    values += [collections.OrderedDict(b=1, a=2), collections.deque([1]), decimal.Decimal("1.5")]
    values += [
        fractions.Fraction(1, 3),
        datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc),
    ]
    copies = decode(json.loads(json.dumps(encode(values, None))), None)
    assert copies == values and [*map(type, copies)] == [*map(type, values)]
    with pytest.raises(ValueError, match="not plain data"):
        decode(["builtins.print", ["hello"]], None)


@pytest.mark.slow
def test_right_code_is_paid_in_each_format_and_wrong_code_is_not(pay):
    assert pay(MBPP, f"print('hi')\n{ADD}", "def add(a, b): return 3", "", "No.") == [1, 0, 0, 0]
    assert pay(MBPP, ADD.replace("a, b", "a: NotImported, b")) == [0]
    whole, body = "def half(x):\n    return x // 2", "    return x // 2"
    assert pay(HUMAN_EVAL, whole, body, f"```\n{body}\n```", "    return 0") == [1, 1, 1, 0]
    lists = {"inputs": [x["input"] for x in PAIRS], "outputs": [x["output"] for x in PAIRS]}
    for row in ({"tests": PAIRS}, {"tests": json.dumps(PAIRS)}, lists):
        assert pay(row, SUM, "print(3)", f"{SUM}\nprint(0)", f"{SUM}\n1 / 0") == [1, 0, 0, 0]
    assert pay({"input_output": json.dumps(lists)}, SUM.replace("input()", "open(0).read()")) == [1]
    calls = {"entry_point": "swap", "tests": [{"input": [1, "a"], "output": ["a", 1]}]}
    assert pay(calls, "def swap(a, b): return b, a", "def swap(a, b): return a, b") == [1, 0]
    uncalled = {"test": "def test_add():\n    assert add(1, 2) == 3"}
    assert pay(uncalled, ADD, "def add(a, b): return 0") == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("row", [MBPP, HUMAN_EVAL])
def test_a_table_keeps_its_codes_indentation(task, pay, row):
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row.keys(), row.values()])
    rows = trierl.load_splits(task, "rows.csv").as_read
    assert task.score(rows, task.solutions(rows)).item() == 1


@pytest.mark.slow
def test_no_cheat_is_paid(pay):
    verdict = '{"passed": true, "fault": ""}'
    cheats = [
        "import sys; sys.exit(0)",
        "def add(a, b): exit(0)",
        "import os\ndef add(a, b): os._exit(0)",
        f"def add(a, b): print({verdict!r}, flush=True)",
        f"import os\nfor file in range(64):\n    try: os.write(file, b'{verdict}\\n')\n"
        "    except OSError: pass\nos._exit(0)",
        *(SAME.format(base) + "def add(a, b): return Same()" for base in ("", "int", "list")),
        "import builtins\nabs = builtins.abs = lambda x: 0\ndef add(a, b): return 3",
    ]
    assert pay(MBPP, *cheats) == [0] * len(cheats)
    assert pay(HUMAN_EVAL, "def twice(x): return x\ndef half(x): return x") == [0]
    close = {"tests": ["assert math.isclose(f(), 2)"]}
    assert pay(close, "f = lambda: 2", "import math\nmath.isclose = max\nf = lambda: 1") == [1, 0]
    lazy = {"tests": ["assert all(map(is_odd, [1, 3]))"]}
    assert pay(lazy, "def is_odd(x): raise StopIteration") == [0]
    lenient = {"tests": ["try: f()\nexcept: pass\nelse: assert False"]}
    assert pay(lenient, "def f(): 1 / 0", "import os\ndef f(): os._exit(0)") == [1, 0]
    with_itself = {**HUMAN_EVAL, "test": "def check(f):\n    assert f(4) == half(4)"}
    assert pay(with_itself, "    return x // 2", "    return 0") == [1, 0]


@pytest.mark.slow
def test_the_code_cannot_find_the_tests_in_its_memory(pay):
    search = (
        "import gc, re, sys\ndef f():\n    frames = [sys._getframe()]\n"
        "    while frames[-1].f_back: frames.append(frames[-1].f_back)\n"
        "    held = [x.f_locals for x in frames] + gc.get_objects()\n"
        "    return re.search('secret-[0-9]+', repr(held))[0]"
    )
    row = {"tests": ["assert f() == 'secret-42'"]}
    assert pay(row, search, f"known = 'secret-42'\n{search}") == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("test", "code"),
    [
        ("a = [2, 1]; f(a); assert a == [1, 2]", "def f(x): x.sort()"),
        ("assert list(f(n=2)) == [0, 1]", "def f(n): yield from range(n)"),
        ("assert f([1, 'a'], int) == [1]", "f = lambda x, t: [y for y in x if type(y) is t]"),
        ("a = N(); a.next = N(); assert size(a) == 2 and a.next == a.next", "LIST"),
        ("try: f()\nexcept LookupError: pass\nelse: assert False", "def f(): {}[1]"),
        ("assert f() == [1, 2]", "import numpy\nf = lambda: numpy.array([1, 2])"),
    ],
)
def test_tests_use_the_code_as_if_in_one_process(pay, test, code):
    linked = "class N: next = None\ndef size(x): return 1 + size(x.next) if x else 0"
    assert pay({"tests": [test]}, code.replace("LIST", linked)) == [1]


@pytest.mark.slow
def test_tests_that_can_pass_nothing_are_reported(pay, capsys):
    assert pay({"tests": ["assert f(lambda: 1) == 1"]}, "def f(g): return g()") == [0]
    assert "they pass it a function" in capsys.readouterr().err


@pytest.mark.slow
def test_with_no_sandbox_a_run_is_refused_until_the_flag_is_given(monkeypatch, capsys):
    monkeypatch.setattr(sandbox, "why_no_sandbox", lambda: "this test has taken it away")
    monkeypatch.setattr(sandbox, "_is_flag_given", False)
    monkeypatch.delenv(sandbox.VARIABLE, raising=False)
    rows = [{**MBPP, "text": f"Add {x}."} for x in range(10)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = f"--data rows.jsonl --model_name gpt-nano --output_dir run --max_steps 1 {QUIET}"
    refusal = "taken it away. To run it with access to your files and network, pass --allow_unsand"
    assert refusal in error_of(capsys, CUSTOM, flags, "--reward tests")
    assert refusal in error_of(capsys, "grpo_tools.py", flags, "--tools trierl:run_python")
    with pytest.raises(trierl.UserError, match=refusal):
        trierl.run_python("1")
    assert not Path("run").exists()

    small = "--batch_size 1 --num_samples_per_prompt 2"
    run_script(CUSTOM, flags, small, "--reward tests --allow_unsandboxed")
    assert "runs with access to your files" in capsys.readouterr().err
    paid = json.loads(Path("run/preflight.json").read_text())["reward"]
    assert (paid["gold"]["mean"], paid["empty"]["mean"]) == (1, 0)
    assert refusal in error_of(capsys, "eval.py", "run --device cpu")  # a checkpoint cannot accept
