"""Where rewards run, how they are stopped, and what they leave behind."""

import asyncio
import gc
import os
import random
import signal
import sys
import threading
import time
import weakref
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import trierl
from tests.helpers import read_jsonl
from trierl.calls import batch as calls
from trierl.calls.batch import Calls
from trierl.calls.code_files import run_file
from trierl.calls.event_loop import LOOP as EVENT_LOOP
from trierl.core.in_memory import InMemory
from trierl.core.trajectory import Reply
from trierl.rewards import placement
from trierl.rewards.maths import math_judge

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and /proc")

ROWS = [{"prompt": f"p{n}", "answer": "7"} for n in range(30)]
SMALL = {"model_name": "gpt-nano", "max_new_tokens": 2, "batch_size": 2, "report_to": "none"}
HEADER = """
import asyncio, functools, math, os, random, re, signal, subprocess, sys, threading, time
from pathlib import Path
import numpy as np
import torch
seen = []

def start_children(may_leave=True):
    for leaves_group in (False, may_leave):
        child = subprocess.Popen(["sleep", "600"], start_new_session=leaves_group)
        Path(f"pid-{child.pid}").touch()
    return child
"""


def function_in(source):
    Path("mine.py").write_text(HEADER + source)
    return run_file(Path("mine.py"), "")["f"]


def task_of(*functions, **how):
    task = trierl.custom_task(reward=[InMemory("f", x) if callable(x) else x for x in functions])
    return replace(task, reward_calls=Calls(**how))


def children():
    return {child.pid for child in psutil.Process().children(recursive=True)}


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_all_end(count):
    pids = [int(path.name[4:]) for path in Path().glob("pid-*")]
    assert len(pids) == count
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


HANGS = """
{kind}:
    {state}
    if {is_odd}:
        child = start_children()
        {hang}
    return {result}
"""
EACH = {"kind": "def f(row, text)", "state": "", "is_odd": "text == 'c'", "result": "1"}
LISTS = {"kind": "def f(completions)", "is_odd": "completions == ['c']", "result": "[1]"}
ASYNC, STATEFUL = {"kind": "async def f(row, text)"}, {"state": "seen.append(1)"}
LOOP = "while True: pass"


@pytest.mark.parametrize(
    ("form", "hang", "workers"),
    [
        ({}, LOOP, 1),
        ({}, "re.match('(a+)+b', 'a' * 99)", 3),  # it holds the interpreter's lock
        ({}, "os._exit(3)", 1),
        (LISTS, "child.wait()", 1),
        (STATEFUL, LOOP, 1),
        (STATEFUL, "child.wait()", 3),
        (ASYNC, "await asyncio.sleep(600)", 1),
        (ASYNC, LOOP, 1),
    ],
)
def test_a_hung_sample_costs_one_time_out_and_leaves_nothing(form, hang, workers, capsys):
    source = HANGS.format(**EACH | form, hang=hang)
    if "_exit" in hang:  # its orphans can be found only by their group
        source = source.replace("start_children()", "start_children(may_leave=False)")
    before, threads = children(), set(threading.enumerate())
    task = task_of(function_in(source), "regex:.", workers=workers, timeout=1)
    scores = task.assess(ROWS[:5], list("abcde"))
    assert scores.rewards.nan_to_num(-1).flatten().tolist() == [2, 2, -1, 2, 2]
    assert scores.correct.flatten().tolist() == [True, True, False, True, True]
    assert scores.metrics["failed_share/f"] == 0.2
    why = "ended its process (exit code 3)" if "_exit" in hang else "took over 1 s"
    assert f"'p2', 'answer': '7'}}, the task's function `f` {why}" in capsys.readouterr().err
    assert_all_end(2)  # so the hung call was made once
    assert children() <= before
    for thread in set(threading.enumerate()) - threads:
        thread.join(30)
        assert not thread.is_alive()  # the call itself has stopped


def test_a_runaway_pattern_is_stopped():
    scores = task_of("regex:(?:a+)+b", timeout=0.5).assess(ROWS[:2], ["a" * 99, "ab"])
    assert scores.rewards.isnan().flatten().tolist() == [True, False]


def test_a_run_goes_on_past_a_hung_sample():
    source = f"""
def f(row, text):
    is_training = Path("run/metrics.jsonl").exists()  # and not trying the cheap tricks
    if is_training and row["prompt"] == "hangs" and not list(Path().glob("pid-*")):
        start_children()
        {LOOP}
    return len(text) % 2
"""
    how = {"max_steps": 2, "reward_timeout": 1, "num_samples_per_prompt": 2}
    how |= {"max_staleness": 0, "reward_workers": 1}
    task = trierl.Task(
        rows=lambda seed: {"train": [{"prompt": "hangs"}, {"prompt": "fine"}]},
        prompt=lambda row: row["prompt"],
        reward=function_in(source),
    )
    before = children()
    trierl.train(**SMALL, **how, script="grpo_countdown", task=task, output_dir="run")
    assert [x["train/unscored_share"] for x in read_jsonl("run/metrics.jsonl")] == [0.25, 0]
    assert_all_end(2)
    assert children() <= before


def test_only_many_failures_in_a_row_on_several_rows_end_a_run():
    async def hung(row, text):
        await asyncio.sleep(600 * (text == "hang"))
        return 1

    task = task_of(hung, timeout=0.2)
    assert task.assess(ROWS[:2], ["hang"] * 64).rewards.isnan().all()
    assert task.assess(ROWS, ["fine", "hang", "hang"] * 10).rewards.nansum() == 10
    with pytest.raises(trierl.UserError, match=r"`hung` took over 0.2 s, and 16 calls in a row"):
        task.assess(ROWS, ["hang"] * 30)


def test_a_hung_fork_and_its_children_end_when_the_trainer_is_killed():
    source = f"""
def f(row, text):
    child = subprocess.Popen(["sleep", "600"])
    for pid in (child.pid, os.getpid()):
        Path(f"pid-{{pid}}").touch()
    {LOOP}
"""
    task = task_of(function_in(source), timeout=600)
    if not (trainer := os.fork()):  # a new interpreter would take long to import torch
        try:
            task.assess(ROWS[:1], ["a"])
        finally:
            os._exit(1)
    while len(list(Path().glob("pid-*"))) < 2:
        assert is_running(trainer)
        time.sleep(0.01)
    os.kill(trainer, signal.SIGKILL)
    os.waitpid(trainer, 0)
    assert_all_end(2)


def test_slow_calls_get_a_process_each_and_may_use_signals(monkeypatch):
    """No call returns until three processes have each begun one."""
    monkeypatch.setitem(placement.MOST_CHECKED, "forks", 0)
    source = """
def f(row, text):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    Path(f"pid-{os.getpid()}").touch()
    while len(list(Path().glob("pid-*"))) < 3:
        time.sleep(0.01)
    return int(text)
"""
    scores = task_of(function_in(source), workers=3, timeout=60).assess(ROWS[:6], list("012345"))
    assert scores.rewards.flatten().tolist() == [0, 1, 2, 3, 4, 5]
    assert_all_end(3)


@pytest.mark.parametrize("seed", range(3))
def test_scores_and_errors_are_the_same_wherever_a_reward_runs(seed, monkeypatch):
    rng, scale = random.Random(seed), 1

    def each(row, text):
        return None if text == "a" else scale / len(text)

    def lists(completions, prompts, log_metric, log_extra):
        for text in completions:
            log_metric("length", len(text))
        log_extra("asked", prompts)
        return [None if "b" in text else len(text) for text in completions]

    texts = ["".join(rng.choices("ab", k=rng.randint(1, 3))) for _ in range(24)]
    plain = task_of(each, lists)
    for most_forks, scale in [(32, 1), (32, 2), (0, 3)]:  # a fork sees the new scale
        monkeypatch.setattr(calls, "MOST_FORKS", most_forks)
        monkeypatch.setattr(calls, "own_cores", lambda: 1)
        if scale != 2:
            spread = task_of(each, lists, workers=rng.randint(2, 4))
        expected, found = (str(x.assess(ROWS[:8], texts).to_record()) for x in (plain, spread))
        assert found == expected
        with pytest.raises(trierl.UserError, match=r"'p1'.*`each` raised ZeroDivisionError.*line"):
            spread.assess(ROWS[:3], ["b", "", ""])


QUIETLY_NEEDS_SIGNALS = """
import logging
log = logging.getLogger("mine")
def f(row, text):
    seen.append(text)
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
    except ValueError as error:
        log.debug(error)
        return 0
    return text == "ccc"
"""


@pytest.mark.parametrize("how", [{"timeout": 60}, {"workers": 3}, {"workers": 3, "timeout": 60}])
@pytest.mark.parametrize(
    "source",
    [
        QUIETLY_NEEDS_SIGNALS,
        "f = lambda row, text: len(text) * (threading.current_thread().name == 'MainThread')",
        "PID = os.getpid()\nf = lambda row, text: len(text) * (os.getpid() == PID)",
        "f = lambda row, text: (torch.ones(300, 300) @ torch.ones(300, 300)).mean() * len(text)",
    ],
    ids=["signals", "thread", "process", "torch"],
)
def test_a_flag_about_speed_changes_no_score(source, how):
    """The first batches earn nothing, so they cannot show that a thread fails."""
    batches = [["a"] * 20, ["a"] * 20, ["a", "bb", "ccc", "a"] * 5, ["ccc", "a"] * 10]
    plain, quick = task_of(function_in(source)), task_of(function_in(source), **how)
    for texts in batches:
        expected = plain.assess(ROWS[:20], texts).rewards
        assert quick.assess(ROWS[:20], texts).rewards.tolist() == expected.tolist()
    assert expected.any()


@pytest.mark.parametrize(
    "source",
    [
        "f = lambda row, text: seen.append(1) or len(seen) > 60",
        "n = 0\ndef f(row, text):\n  global n\n  n += 1\n  return n > 60",
        "def g(n=0):\n  def f(row, text):\n    nonlocal n\n    n += 1\n    return n > 60\n"
        "  return f\nf = g()",
        "def f(row, text, memory={}):\n  memory[len(memory)] = 1\n  return len(memory) > 60",
        "class Count:\n  all = []\n  def __call__(self, row, text):\n    self.all.append(1)\n"
        "    return len(self.all) > 60\nf = Count()",
        "rng = np.random.default_rng(0)\nf = lambda row, text: rng.random()",
    ],
)
def test_what_a_reward_remembers_is_kept_even_if_its_first_scores_do_not_show_it(source):
    task = task_of(function_in(source), timeout=60)
    found = [task.assess(ROWS[:20], ["a"] * 20).rewards.flatten().tolist() for _ in range(5)]
    plain = task_of(function_in(source))
    expected = [plain.assess(ROWS[:20], ["a"] * 20).rewards.flatten().tolist() for _ in range(5)]
    assert found == expected and any(found[-1])


def test_a_reward_with_no_state_runs_in_forks_once_it_is_checked():
    source = "f = lambda row, text: Path(f'ran-{text}-{os.getpid()}').touch() or int(text) % 2"
    task = task_of(function_in(source), workers=2)
    assert task.assess(ROWS, list(map(str, range(30)))).rewards.sum() == 15
    assert len(list(Path().glob(f"ran-*-{os.getpid()}"))) == placement.CHECK_SIZE


def test_a_noisy_judge_keeps_its_threads(capsys):
    task = task_of(
        function_in("f = lambda row, text: seen.append(1) or random.random()"), workers=4
    )
    task.assess(ROWS, ["a"] * 30)
    said = capsys.readouterr().err
    assert "runs in threads" in said and "one call at a time" not in said


def test_a_sleep_on_the_main_thread_is_stopped(monkeypatch):
    monkeypatch.setattr(Calls, "can_fork", False)
    task = task_of(lambda row, text: time.sleep(600 * (text == "b")) or 1, timeout=0.2)
    assert task.assess(ROWS[:3], list("abc")).rewards.isnan().flatten().tolist() == [0, 1, 0]


def test_a_reward_with_state_keeps_it(capsys):
    seen = set()

    def is_new(row, text):
        return text not in seen and not seen.add(text)

    task = task_of(is_new, timeout=60)
    assert [task.assess(ROWS[:2], list(x)).rewards.sum() for x in ("ab", "bc")] == [2, 1]
    assert capsys.readouterr().err.count("its calls change what it keeps in memory") == 1


def test_a_live_environment_is_asked_in_this_process():
    def pop(completions, environments):
        return [environment.pop() for environment in environments]

    stack = [1, 2]
    reply = Reply((1,), (2,), written="", prompt_messages=[], messages=[], environment=stack)
    assert task_of(pop, timeout=60).assess(ROWS[:1], [reply]).rewards.item() == 2
    assert stack == [1]


@pytest.mark.parametrize(("workers", "most"), [(4, 4), (1, 30)])
def test_workers_limit_async_calls(workers, most):
    waiting, counts = [], []

    async def judge(row, text):
        waiting.append(text)
        await asyncio.sleep(0.01)
        counts.append(len(waiting))
        return len(waiting.pop())

    assert task_of(judge, workers=workers).assess(ROWS, ["a"] * 30).rewards.sum() == 30
    assert max(counts) == most


def test_an_async_client_outlives_a_task_and_async_rewards_may_nest():
    lock = asyncio.Lock()  # it binds to a loop when it is first waited for

    async def judge(row, text):
        async with lock:
            await asyncio.sleep(0)
        return 1

    async def inner(row, text):
        return 2

    async def outer(row, text):
        return task_of(inner).reward(row, text)

    for how in ({}, {"timeout": 60}):
        assert task_of(judge, outer, **how).assess(ROWS[:2], ["a", "b"]).rewards.sum() == 6
    with EVENT_LOOP.running():  # as while tools are played
        assert task_of(judge).assess(ROWS[:2], ["a", "b"]).rewards.sum() == 2


@pytest.fixture
def no_collection():
    gc.disable()
    yield
    gc.enable()


def test_a_dropped_task_lets_go_of_its_reward(no_collection):
    class Judge:
        def __call__(self, completions):
            return [1] * len(completions)

    task = trierl.Task(prompt=lambda row: row["prompt"], reward=Judge())
    judge = weakref.ref(task.reward)
    assert task.assess(ROWS[:1], ["a"]).rewards.item() == 1
    del task
    assert judge() is None


def test_math_uses_several_processes_which_end_with_the_task(no_collection, monkeypatch):
    pytest.importorskip("math_verify")
    monkeypatch.setattr(math_judge, "PATIENCE", 0)
    before, files = children(), psutil.Process().num_fds()
    task, rows = task_of("math", workers=2), [{"prompt": "Q", "answer": "2x"}] * 8
    texts = [rf"\boxed{{{n}x - x}}" for n in range(8)]
    assert task.assess(rows, texts).rewards.flatten().tolist() == [n == 3 for n in range(8)]
    assert len(children() - before) == 2
    task.close()
    assert children() <= before
    assert task.reward(rows[0], r"\boxed{x + x}") == 1 and len(children() - before) == 1
    del task
    assert children() <= before and psutil.Process().num_fds() <= files
