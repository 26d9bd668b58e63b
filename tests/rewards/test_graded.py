"""Rewards that are not 0 or 1, and the settings that people bring from TRL."""

import json
from pathlib import Path

import pytest

import trierl
from tests.every_script import flags_of, state_of, train, write_task
from tests.helpers import CUSTOM, GRPO, error_of, eval_json, read_jsonl, run_script
from trierl.core.in_memory import InMemory
from trierl.core.run_folder import Origin
from trierl.evaluation.report import format_table
from trierl.evaluation.scoring import score_completions
from trierl.evaluation.summary import summarize_items
from trierl.run.dev import is_best

ROWS = [{"prompt": f"Q{n}", "answer": "7"} for n in range(120)]
SMALL = {"model_name": "gpt-nano", "max_new_tokens": 4, "batch_size": 2, "report_to": "none"}


def letters(row, completion):
    return (0.8 + int(row["prompt"][1:]) / 1200) * sum(map(str.isalpha, completion)) / 4


def test_a_graded_reward_and_its_parts_are_reported_everywhere(capsys):
    rewards = {"data": ROWS, "reward": [letters, "format"]}
    how = {"max_steps": 20, "eval_interval": 10, "learning_rate": 5e-3, "log_samples": "all"}
    metrics = trierl.train(**SMALL, **rewards, **how, output_dir="run").metrics
    printed, after = (
        capsys.readouterr().out,
        json.loads(Path("run/result.json").read_text())["after"],
    )
    assert after["difference"] == 0 < 0.3 < after["reward_difference_ci95"][0]
    assert f"{after['reward_difference']:+.3f} [" in printed and "accuracy by letters" in printed
    parts = after["reward_parts"]
    assert (parts["letters"]["mean"], parts["format"]["mean"]) == (after["reward"], 0)
    assert metrics[-1]["dev/reward/letters"] > metrics[0]["dev/start_reward/letters"] + 0.3
    assert metrics[-1]["dev/reward_margin"] > 0
    samples = [line for line in read_jsonl("run/samples.jsonl") if line["step"] == 1]
    assert [line["group"] for line in samples] == [0] * 8 + [1] * 8
    assert all(line["reward"] == sum(line["parts"].values()) for line in samples)
    trierl.evaluate("run", **rewards, report="a.html")
    page = Path("a.html").read_text()
    assert all(x in page for x in ("letters on dev", "<td>format</td>", "Best, at", "Worst, at"))


@pytest.mark.parametrize(("metric", "step"), [(None, 2), ("early", 1), ("accuracy", 3)])
def test_best_follows_any_score(metric, step):
    def early(completions, trainer_state):
        return [0.1 * (trainer_state.global_step == 1)] * len(completions)

    def middle(completions, trainer_state):
        return [0.5 * (trainer_state.global_step == 2)] * len(completions)

    how = {"max_steps": 3, "eval_interval": 1, "best_metric": metric, "test_limit": 0}
    trierl.train(**SMALL, **how, data=ROWS[:20], reward=[early, middle], output_dir="run")
    assert json.loads(Path("run/best/trierl.json").read_text())["step"] == step


def test_a_judges_outage_leaves_best_alone_is_shown_and_ends_the_run(capsys):
    def judge(completions, trainer_state):
        return [None if trainer_state.global_step >= 2 else len(x) % 2 for x in completions]

    how = {"max_steps": 20, "eval_interval": 1, "eval_limit": 2, "num_samples_per_prompt": 2}
    rows = [{"prompt": row["prompt"]} for row in ROWS]
    with pytest.raises(trierl.UserError, match="for 10 steps, at least 90% of samples"):
        trierl.train(**SMALL, **how, data=rows, reward=judge, output_dir="run")
    assert json.loads(Path("run/best/trierl.json").read_text())["step"] == 1
    assert Path("run/checkpoint-11/state.pt").is_file()
    metrics = read_jsonl("run/metrics.jsonl")
    assert [line["train/unscored_share"] for line in metrics[:3]] == [0, 0, 1]
    assert [line["dev/unscored_share"] for line in metrics[:3]] == [0, 1, 1]
    said = capsys.readouterr().err
    assert "most samples are unscored" in said and "stronger model" not in said


def dev(reward, unscored=0.0, judge=0.0):
    scores = {"accuracy": 0, "reward": reward, "unscored_share": unscored}
    return scores | {"unscored_share/judge": judge} | ({"reward/judge": 0} if judge < 1 else {})


@pytest.mark.parametrize(
    ("earlier", "now", "wins"),
    [
        (dev(0.2), dev(0.9, unscored=0.05), True),
        (dev(0.2), dev(0.9, unscored=0.6), False),
        (dev(0.2), dev(0.9, judge=1), False),  # another reward has gone on scoring
        (dev(0.2, judge=0.5), dev(0.3, judge=0.5), True),  # it applies to half of the rows
        (dev(0.9, judge=1), dev(0.2), True),
        ({"accuracy": 0, "reward": 0.2, "reward/judge": 0}, dev(0.9, judge=1), False),
        ({"accuracy": 0, "reward": 0.2, "reward/judge": 0}, dev(0.9, judge=0.5), True),
        (None, {"accuracy": 0, "unscored_share": 1}, False),
    ],
)
def test_best_compares_only_scores_of_much_the_same_rows(earlier, now, wins):
    assert is_best("reward", now, Origin(dev_scores=earlier)) == wins


def test_each_figure_names_its_rows():
    def maths(row, completion):
        return completion == "right" if row["kind"] == "maths" else None

    def code(row, completion):
        return 1 if row["kind"] == "code" else None

    cases = ["maths right", "maths wrong", "maths wrong", "maths wrong", "code x", "other x"]
    rows = [{"prompt": "Q", "kind": case.split()[0]} for case in cases]
    task = trierl.custom_task(reward=[InMemory("maths", maths), InMemory("code", code)])
    summary = summarize_items(score_completions(task, rows, [case.split()[1] for case in cases]))
    figures = {k: (x["n"], x["accuracy"]) for k, x in summary["reward_parts"].items()}
    assert figures == {"maths": (4, 0.25), "code": (1, 1)}
    assert (summary["reward_n"], summary["unscored_share"]) == (5, 1 / 6)
    table = " ".join(format_table([{"checkpoint": "mine", **summary}]).split())
    assert "accuracy by maths or code [95%] unscored mine 6 33.3%" in table and "16.7%" in table
    assert "mine maths 4 0.250" in table and "25.0% [4.6, 69.9] of 4 rows" in table


def test_a_rewards_prints_do_not_spoil_the_json_and_a_recorded_module_is_not_run(capsys):
    Path("a.jsonl").write_text("\n".join(map(json.dumps, ROWS[:20])))
    Path("loud.py").write_text("print('hi')\ndef f(row, text):\n    print('ho')\n    return 0.5")
    flags = "--task custom --data a.jsonl --reward loud.py:f"
    assert eval_json(capsys, "gpt-nano", flags)[0]["reward"] == 0.5
    trierl.train(**SMALL, data="a.jsonl", reward="loud:f", max_steps=1, output_dir="run")
    assert "names the reward 'loud:f': pass it as --reward" in error_of(capsys, "eval.py", "run")


def test_eval_keeps_the_runs_time_limit_and_an_unscored_row_is_not_called_wrong(capsys):
    Path("a.jsonl").write_text("\n".join(map(json.dumps, ROWS[:20])))
    stuck = f"row['prompt'] == {ROWS[0]['prompt']!r}"
    Path("slow.py").write_text(f"def f(row, text):\n    while {stuck}: pass\n    return bool(text)")
    how = {"data": "a.jsonl", "reward": "slow.py:f", "reward_timeout": 0.5, "max_steps": 1}
    trierl.train(**SMALL, **how, output_dir="run")
    assert json.loads(Path("run/preflight.json").read_text())["reward"]["gold"]["correct"] == 1
    capsys.readouterr()
    run_script("eval.py", "run --split all --num_samples 0 --failures 20 --device cpu")
    assert capsys.readouterr().out.count("(unscored)") == 1


def test_eval_data_is_the_dev_split_and_is_remembered(capsys):
    for name, rows in [("a", ROWS[:50]), ("b", ROWS[50:57])]:
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    trierl.train(**SMALL, data="a.jsonl", eval_data="b.jsonl", max_steps=1, output_dir="run")
    assert "(45 train, 7 dev, 5 test" in capsys.readouterr().err
    trierl.train(resume=True, max_steps=2, output_dir="run")
    assert trierl.evaluate("run", split="dev")["n"] == 7
    assert "trained on" not in capsys.readouterr().err


def test_rows_that_an_earlier_run_trained_on_are_left_out(capsys):
    train("sft_train.py", run="sft")
    train(GRPO, "--sft_model_path sft --split_seed 1")
    task = trierl.load_task("task.py")
    first, second = (trierl.load_splits(task, split_seed=seed) for seed in (0, 1))
    dev, test = (sum(row in first.train for row in rows) for rows in (second.dev, second.test))
    assert f"{dev + test} dev and test rows are left out" in capsys.readouterr().err
    run_script("eval.py", "run --task task.py")
    assert f"trained on {test} of these 4 rows" in capsys.readouterr().err


@pytest.mark.parametrize(
    "odd",
    [{"answer": "7" * 2000}, {"answer": "7" * 15_000_000}, {"prompt": "Odd" * 5_000_000}],
    ids=len,
)
def test_one_very_long_row_is_the_one_that_is_named(odd):
    rows = [*ROWS[:20], {"prompt": "Odd", "answer": "7", **odd}]
    with pytest.raises(trierl.UserError, match=r"the row .*(Odd|7777)"):
        trierl.train(model_name="gpt-nano", data=rows, check=True)


def test_trls_schedule_betas_and_top_p():
    flags = "--max_steps 4 --lr_schedule linear --learning_rate 0.004 --adam_beta2 0.95"
    metrics = train(CUSTOM, flags, "--top_p 0.001")
    assert [line["train/lr"] for line in metrics] == pytest.approx([0.004, 0.003, 0.002, 0.001])
    assert state_of("run/checkpoint-4")["optimizer"]["param_groups"][0]["betas"] == (0.9, 0.95)
    assert {line["train/identical_share"] for line in metrics} == {1}


def test_idle_flags_trls_names_and_wandbs_variables(capsys, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "mine")
    monkeypatch.setenv("WANDB_NAME", "outranked")
    train(GRPO, "--lora_alpha 4 --wandb_run_name typed")
    assert "--lora_alpha has no effect in this run: it needs --lora_rank" in capsys.readouterr().err
    flags = json.loads(Path("run/run.json").read_text())["flags"]
    assert (flags["wandb_project"], flags["wandb_run_name"]) == ("mine", "typed")
    write_task(CUSTOM)
    assert "is --num_samples_per_prompt here" in error_of(capsys, CUSTOM, "--num_generations 4")
    assert "--best_metric style" in error_of(
        capsys, CUSTOM, *flags_of(CUSTOM, "--best_metric style", run="b")
    )
