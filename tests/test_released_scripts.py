"""A release's scripts and examples, unedited, on today's package. See released/README.md."""

import hashlib
import inspect
import json
import runpy
from pathlib import Path

import pytest
import torch
from every_script import TRAINING, flags_of, write_model, write_task
from helpers import QUIET, ROOT, read_jsonl, run_script, weights_of
from test_memory import run_out_above

import trierl

RELEASED = ROOT / "tests/released"
SCRIPTS, EXAMPLES = RELEASED / "a7691d6", RELEASED / "a7691d6/examples"
TINY = f"{QUIET} --model_name gpt-nano --max_steps 1 --batch_size 2 --eval_limit 2"
STEPS = "--max_steps 2 --learning_rate 1e-3"


def train_released(script):
    write_task(script)
    write_model()
    run_script(SCRIPTS / script, *flags_of(script, STEPS))
    return read_jsonl("run/metrics.jsonl")


def test_the_files_are_unedited():
    sums = [line.split() for line in (RELEASED / "SHA256SUMS").read_text().splitlines()]
    assert len(sums) == 14
    for digest, name in sums:
        assert hashlib.sha256((RELEASED / name).read_bytes()).hexdigest() == digest, name


@pytest.mark.parametrize("script", TRAINING)
def test_a_released_script_logs_what_it_logged_then_and_trains_as_its_successor_does(
    script, capsys
):
    then = json.loads((RELEASED / "a7691d6.json").read_text())[script]
    for new, old in zip(train_released(script), then, strict=True):
        assert {name: new[name] for name in old} == pytest.approx(old, rel=1e-3, abs=1e-4)
    run_script(script, *flags_of(script, STEPS, run="today"))
    start, released, ours = map(weights_of, ["model", "run/final", "today/final"])
    moved, apart = (
        torch.cat([(other[name] - weight).flatten() for name, weight in released.items()]).norm()
        for other in (start, ours)
    )
    assert apart < 0.01 * moved  # Adam makes whole steps of the rounding in a zero gradient
    capsys.readouterr()
    run_script(SCRIPTS / "eval.py", "run --task task.py --json --device cpu")
    assert json.loads(capsys.readouterr().out)["step"] == 2


@pytest.mark.parametrize(
    ("script", "more"),
    [
        ("grpo_name_reversal.py", ""),
        ("ppo_24game.py", "--data hands.txt"),
        ("ppo_target_word.py", ""),
        ("ppo_taxi.py", ""),
        ("ppo_taxi.py", "--curriculum success"),
        ("ppo_taxi.py", f"--env {EXAMPLES}/file_tree.py"),
        ("grpo_countdown.py", f"--config {EXAMPLES}/countdown_preset.yaml --data puzzles.jsonl"),
        ("grpo_custom.py", f"--task {EXAMPLES}/gsm8k.py --data sums.jsonl"),
        ("grpo_custom.py", f"--data orders.csv --reward {EXAMPLES}/orders_reward.py:short_answer"),
    ],
    ids=lambda words: Path(words.split(" --")[0]).stem,
)
def test_a_released_task_trains(script, more):
    Path("hands.txt").write_text("\n".join(f"1 2 3 {n}" for n in range(20)))
    puzzles = [{"numbers": [1, 2, n], "target": 3 + n} for n in range(20)]
    sums = [{"question": f"{n} + 1?", "answer": f"So\n#### {n + 1}"} for n in range(20)]
    for name, rows in [("puzzles", puzzles), ("sums", sums)]:
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run_script(EXAMPLES / "make_orders.py")
    run_script(SCRIPTS / script, more, TINY, "--max_new_tokens 4 --output_dir run")
    (metrics,) = read_jsonl("run/metrics.jsonl")
    assert {"train/reward", "dev/accuracy"} <= metrics.keys()


@pytest.mark.parametrize("script", [*TRAINING, "eval.py"])
def test_a_script_still_has_its_released_functions_flags_and_defaults(script, monkeypatch):
    then, now = (runpy.run_path(str(folder / script)) for folder in (SCRIPTS, ROOT))
    for name, function in then.items():
        if inspect.isfunction(function) and function.__module__ == "<run_path>":
            old, new = (list(inspect.signature(x).parameters) for x in (function, now[name]))
            assert new[: len(old)] == old, name
    start = ["model"] if script == "eval.py" else ["--model_name", "gpt-nano"]
    monkeypatch.setattr("sys.argv", [script, *start])
    old, new = vars(then["parse_flags"]()), now["parse_flags"]().as_flags()
    if script == "sft_train.py":
        assert (old.pop("num_epochs"), new["num_epochs"]) == (1, None)  # which means 1
    assert {name: new[name] for name in old} == old


def test_a_released_script_goes_on_when_it_runs_out_of_memory(monkeypatch, capsys):
    run_out_above(monkeypatch, 40)
    assert len(train_released("grpo_name_reversal.py")) == 2
    assert "out of memory: going on" in capsys.readouterr().err
    assert not trierl.flags.restart_flags


def test_released_module_paths_still_import():
    from trierl.data.tasks import Task
    from trierl.training.order import rows_for_step
    from trierl.training.run import Run

    assert (Task, Run) == (trierl.Task, trierl.Run)
    assert rows_for_step([{"a": 1}], 1, 0, 1) == [{"a": 1}]


def test_the_released_generated_task_pays_its_own_solutions():
    pytest.importorskip("reasoning_gym")
    task = trierl.load_task(str(EXAMPLES / "leg_counting.py"))
    rows = trierl.load_splits(task).test
    assert task.assess(rows, task.solutions(rows)).correct.all()
