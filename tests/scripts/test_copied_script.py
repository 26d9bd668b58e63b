"""`custom_task()` is one task, whether in grpo_custom.py or in a user's script."""

import json
import shutil
from pathlib import Path

import pytest

import trierl
from tests.helpers import CUSTOM, ROOT, read_jsonl
from trierl.core.run_folder import read_origin

SMALL = {"max_steps": 1, "batch_size": 2, "test_limit": 0, "eval_limit": 2, "report_to": "none"}
TRAINED = {"system_prompt": "ONE WORD", "prompt_template": "Q: {question}", "reward": ["contains"]}
SCRIPTS = ["grpo_custom", "mine.py"]


@pytest.fixture(autouse=True)
def files(isolated):
    rows = [json.dumps({"question": f"Code {n}?", "answer": f"c{n}"}) for n in range(40)]
    Path("rows.jsonl").write_text("\n".join(rows))
    shutil.copy(ROOT / CUSTOM, "mine.py")


def first_run(script, folder="first"):
    start = {"model_name": "gpt-nano", "data": "rows.jsonl", "max_new_tokens": 3}
    trierl.train(script=script, **SMALL, **TRAINED, **start, output_dir=folder)


def options_of_next_run(script):
    trierl.train(
        script=script, **SMALL, sft_model_path="first", max_new_tokens=3, output_dir="next"
    )
    return read_origin("next").task_options


@pytest.mark.parametrize(("first", "then"), [SCRIPTS, SCRIPTS[::-1]])
def test_a_run_inherits_the_prompt_and_reward_of_the_other_script(first, then, capsys):
    first_run(first)
    assert TRAINED.items() <= options_of_next_run(then).items()
    assert "from first: reward, system prompt, prompt template, data)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        (
            'custom_task(reward=["exact"], prompt_column="question")',
            {"system_prompt": "ONE WORD", "prompt_template": "", "reward": ["exact"]},
        ),
        (
            'custom_task(rows=[{"prompt": f"P{n}", "answer": "1"} for n in range(40)])',
            {"system_prompt": "", "prompt_template": "", "reward": ["number"]},
        ),
    ],
    ids=["its settings stay", "with rows it inherits nothing"],
)
def test_what_a_script_sets_outranks_what_another_script_recorded(own, expected):
    first_run("grpo_custom")
    Path("mine.py").write_text(Path("mine.py").read_text().replace("custom_task()", own))
    assert expected.items() <= options_of_next_run("mine.py").items()


def test_runs_of_both_scripts_are_compared_as_each_is_scored_alone():
    first_run("grpo_custom", "a")
    first_run("mine.py", "b")
    shutil.copytree("b/best", "shipped")
    trierl.evaluate("b", items="alone.jsonl")
    trierl.evaluate("a", "b", items="beside.jsonl")
    trierl.evaluate("shipped", data="rows.jsonl", items="shipped.jsonl")
    alone, beside, shipped = (
        [(x["prompt"], x["completion"], x["reward"]) for x in read_jsonl(f"{name}.jsonl")[-4:]]
        for name in ("alone", "beside", "shipped")
    )
    assert alone == beside == shipped
    assert all(prompt.startswith("ONE WORD") for prompt, _, _ in alone)


def test_a_shipped_model_answers_with_neither_its_script_nor_its_data():
    Path("rewards.py").write_text("def long(row, text):\n    return float(len(text))\n")
    start = {"model_name": "gpt-nano", "data": "rows.jsonl", "reward": "rewards.py:long"}
    trierl.train(script="mine.py", **SMALL, **start, max_new_tokens=3, output_dir="run")
    shutil.copytree("run/best", "shipped")
    with pytest.raises(trierl.UserError, match=r"their paths: --reward rewards\.py:long$"):
        trierl.evaluate("shipped", ask="Why?")
    assert trierl.evaluate("shipped", ask="Why?", reward="exact")["prompt"] == "Why?"
