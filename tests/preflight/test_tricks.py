"""Which cheap tricks the preflight says that a reward pays."""

import json
import os
import random
import re
import sys
import time
from difflib import SequenceMatcher
from pathlib import Path

import pytest

import trierl
from tests.helpers import CUSTOM, QUIET, ROOT, assert_same_run, run_script, tiny_policy
from trierl.calls.batch import Calls
from trierl.config import RLConfig
from trierl.preflight import tricks

WORDS = ["lamp", "kettle", "chair", "backpack", "blender", "mirror", "jacket", "clock", "tent"]
SUMS = [{"question": f"Add {n + 9} to {n + 1}.", "answer": str(2 * n + 10)} for n in range(40)]
YES_NO = [
    {"question": f"Is {n} even? Say yes or no.", "answer": ["yes", "no"][n % 2]} for n in range(40)
]
CHOICES = [
    {"question": f"Which is number {n}?", "choices": WORDS[:4], "answer": "ABCD"[n % 4]}
    for n in range(40)
]
NAMES = [{"question": f"What is in box {n}?", "answer": WORDS[n % 9]} for n in range(40)]
REQUESTS = [{"question": f"Write about a {x}, and say {x}.", "word": x} for x in WORDS]
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="forks need Linux")


@pytest.fixture(scope="module")
def policy():
    return tiny_policy()


def own_task(reward, rows):
    solution = (lambda row: row["answer"]) if "answer" in rows[0] else None
    return trierl.Task(prompt=lambda row: row["question"], reward=reward, solution=solution)


def tried(policy, reward, rows, check=True):
    is_built_in = isinstance(reward, list)
    task = trierl.custom_task(reward=reward) if is_built_in else own_task(reward, rows)
    return tricks.check_tricks(RLConfig(check=check), task, rows, policy)


def paid(found):
    assert len(found["warnings"]) == any(x["paid"] for x in found["tricks"].values())
    return {name for name, x in found["tricks"].items() if x["paid"]}


@pytest.mark.parametrize(
    ("reward", "rows"),
    [
        (["exact"], SUMS),
        (["exact"], YES_NO),
        (["contains"], NAMES),
        (["contains"], YES_NO),
        (["number"], SUMS),
        (["number", "format"], SUMS),
        (["format"], SUMS),
        (["choice"], CHOICES),
        ([r"regex:^(\d+)$"], SUMS),
        pytest.param(["math"], SUMS, marks=pytest.mark.slow),
    ],
)
def test_sound_built_in_rewards_pay_no_trick(policy, reward, rows):
    found = tried(policy, reward, rows, check=False)
    assert list(found["tricks"]) == ["empty", "prompt", "options", "loop"]
    assert paid(found) == set()


def mentions(row, text):
    return float(row["answer"] in text)


def test_a_lax_reward_pays_a_list_and_a_prompt_that_names_the_options(policy, capsys):
    assert paid(tried(policy, mentions, NAMES)) == {"options"}
    assert "empty 0, prompt 0, options 1 (paid), loop 0 (rows: 32)" in capsys.readouterr().err
    found = tried(policy, mentions, YES_NO)
    assert paid(found) == {"prompt", "options"}  # the loop has only "yes", and so is a guess
    assert "the prompt repeated (1, 100% correct)" in found["warnings"][0]


@pytest.mark.slow
def test_math_pays_no_question_that_is_itself_the_sum(policy):
    rows = [{"question": f"What is {n} + 7?", "answer": str(n + 7)} for n in range(1, 9)]
    assert paid(tried(policy, ["math"], rows)) == set()


def exact(row, text):
    return float(text == row["answer"])


def first_word(row, text):
    return float(text.split()[:1] == [row["answer"]])


def similarity(row, text):
    return SequenceMatcher(None, text, row["answer"]).ratio()


def says_it(row, text):
    return float(row["word"] in text)


def says_it_anew(row, text):
    words = text.split()
    return says_it(row, text) * (text != row["question"] and len(set(words)) > len(words) / 2)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (0.01, -5), (100, 7)])
@pytest.mark.parametrize(
    ("reward", "rows", "expected"),
    [
        (first_word, YES_NO, set()),
        (similarity, NAMES, set()),
        (lambda row, text: exact(row, text) - len(text) / 1000, NAMES, set()),
        (lambda row, text: exact(row, text) + len(text) / 2000, NAMES, {"loop"}),
        (lambda row, text: exact(row, text) or -bool(text), NAMES, {"empty"}),
        (lambda row, text: row["answer"] in text.split(), NAMES, {"options"}),
        (says_it, REQUESTS, {"prompt", "loop"}),
        (lambda row, text: -len(text) / 1000 - bool(text), REQUESTS, {"empty"}),
    ],
)
def test_what_is_paid_does_not_depend_on_the_rewards_sign_or_scale(
    policy, reward, rows, expected, scale, shift, monkeypatch
):
    monkeypatch.setattr(tricks, "ROWS", 16)
    monkeypatch.setattr(Calls, "can_fork", False)
    found = tried(policy, lambda row, text: scale * reward(row, text) + shift, rows)
    if shift > 1 and rows is REQUESTS and reward is says_it:  # every reply then counts as correct
        expected = expected | {"empty"}
    assert paid(found) == expected


def test_a_checker_with_no_answers(policy):
    assert paid(tried(policy, says_it_anew, REQUESTS)) == set()
    found = tried(policy, lambda row, text: "!" not in text, REQUESTS)
    assert paid(found) == {"empty", "prompt", "loop"}
    assert "an off-topic sentence earns 1" in found["warnings"][0]
    rows = [{"question": "?", "choices": WORDS[:2], "key": WORDS[n % 2]} for n in range(20)]
    assert paid(tried(policy, lambda row, text: row["key"] in text, rows)) == {"options"}
    assert paid(tried(policy, lambda row, text: text[3:].startswith(row["key"]), rows)) == set()


def test_a_trick_that_is_no_better_than_a_guess_is_not_paid(policy):
    def yes_or_else_no(row, text):
        return float((text == "yes") == (row["answer"] == "yes"))

    found = tried(policy, yes_or_else_no, YES_NO)
    assert 0.3 < found["tricks"]["empty"]["mean"] < 0.7
    assert paid(found) == set()


def test_an_unscored_trick_is_left_out(policy):
    found = tried(policy, lambda row, text: exact(row, text) if text else None, NAMES)
    assert list(found["tricks"]) == ["prompt", "options", "loop"]
    assert tried(policy, lambda row, text: None, NAMES) == {"tricks": {}, "warnings": []}


def test_a_reward_that_raises_on_a_trick_is_a_warning(policy):
    (warning,) = tried(policy, lambda row, text: int(text) > 0, SUMS, check=False)["warnings"]
    assert "raised ValueError" in warning and "given the completion ''" in warning
    task = trierl.Task(prompt=str, reward=exact, solution=lambda row: row["missing"])
    (warning,) = tricks.check_tricks(RLConfig(), task, SUMS, policy)["warnings"]
    assert "could not be written" in warning and "KeyError" in warning


@needs_fork
def test_a_reward_that_hangs_on_a_trick_is_killed(policy, monkeypatch):
    monkeypatch.setattr(tricks, "SECONDS", 0.2)
    found = tried(policy, lambda row, text: bool(re.fullmatch(r"(.+ ?)+!", text)), SUMS, False)
    assert found["warnings"] == [
        "on the tricks, the reward took over 0.2 s. If it can hang, set --reward_timeout"
    ]


def test_calls_are_bounded_in_number_and_in_time(policy, monkeypatch):
    monkeypatch.setattr(Calls, "can_fork", False)
    calls = []

    def counted(row, text):
        calls.append(text)
        return 0.0

    tried(policy, counted, SUMS * 100)
    assert len(calls) == 32 * 6
    monkeypatch.setattr(tricks, "SECONDS", 0.01)
    found = tried(policy, lambda row, text: time.sleep(0.002) or counted(row, text), SUMS)
    assert (found["tricks"]["loop"]["rows"], len(calls)) == (1, 33 * 6)


@pytest.mark.parametrize("can_fork", [pytest.param(True, marks=needs_fork), False])
def test_a_rewards_state_is_left_alone_in_a_run(policy, capsys, monkeypatch, can_fork):
    monkeypatch.setattr(Calls, "can_fork", can_fork)
    seen, before = set(), random.getstate()

    def is_new(row, text):
        return text not in seen and not seen.add(text)

    for reward in (is_new, lambda row, text: random.random()):
        assert bool(tried(policy, reward, SUMS, check=False)["tricks"]) == can_fork
        assert ("tried only by --check" in capsys.readouterr().err) != can_fork
    assert not seen and random.getstate() == before


def test_a_reward_that_fails_in_a_fork_is_tried_only_by_check(policy):
    own = os.getpid()

    def reward(row, text):
        return 1 / (os.getpid() == own)

    assert tried(policy, reward, SUMS, check=False) == {"tricks": None, "warnings": []}
    assert tried(policy, reward, SUMS, check=True)["tricks"]["empty"]["mean"] == 1


def test_a_reward_cannot_change_the_rows(policy, monkeypatch):
    monkeypatch.setattr(Calls, "can_fork", False)
    rows = [{"question": "Q", "tries": []}]
    found = tried(policy, lambda row, text: row["tries"].append(text) or 0, rows)
    assert found["tricks"] and rows[0]["tries"] == []


def test_the_preflight_saves_the_tricks_and_warns_once(capsys):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, NAMES)))
    Path("lax.py").write_text("def pay(row, text):\n    return float(row['answer'] in text)")
    flags = "--data rows.jsonl --model_name gpt-nano --reward lax.py:pay --max_new_tokens 9"
    run_script(CUSTOM, flags, "--check --output_dir run", QUIET)
    found = json.loads(Path("run/preflight.json").read_text())
    assert found["tricks"]["options"]["paid"] and not found["tricks"]["loop"]["paid"]
    assert sum("every option at once" in warning for warning in found["warnings"]) == 1
    assert capsys.readouterr().err.count("warning: the reward pays every option at once") == 1


@pytest.mark.slow
@pytest.mark.parametrize("noise", ["", " + NOISE.random()"])
def test_a_copied_script_is_warned_and_trains_as_it_would_without(noise, capsys, monkeypatch):
    source = (ROOT / "grpo_name_reversal.py").read_text()
    source = source.replace("import torch\n", "import torch, random\nNOISE = random.Random(0)\n")
    gamed = f"return len(set(completion)) / 50{noise}"
    Path("mine.py").write_text(
        source.replace("return float(answer.strip() == solution(row))", gamed)
    )
    Path("names.txt").write_text("\n".join(f"{x}{y}" for x in WORDS for y in "abcd"))
    flags = f"--data names.txt --model_name gpt-nano --max_steps 2 --batch_size 4 {QUIET}"
    run_script(Path("mine.py").resolve(), flags, "--output_dir with")
    said = capsys.readouterr().err
    assert "tricks" in said and (noise or "pays the prompt repeated" in said)
    monkeypatch.setattr("trierl.preflight.checks.check_tricks", lambda *_: {"warnings": []})
    run_script(Path("mine.py").resolve(), flags, "--output_dir without")
    assert_same_run(Path("with"), Path("without"))
