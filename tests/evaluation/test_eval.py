import io
import json
import re
import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

import trierl
from tests.helpers import GRPO, QUIET, ROOT, error_of, eval_json, read_jsonl, run_script
from trierl.core.stats import mean_interval, paired_difference, pass_at_k, wilson_interval
from trierl.evaluation import format_table


def test_wilson_interval():
    assert wilson_interval(0.5, 100) == pytest.approx((0.40383, 0.59617), abs=1e-5)
    assert wilson_interval(0, 10) == pytest.approx((0, 0.27753), abs=1e-5)
    assert wilson_interval(1, 10) == pytest.approx((0.72247, 1), abs=1e-5)


@pytest.mark.parametrize("correct", range(7))
@pytest.mark.parametrize("k", [1, 3, 6])
def test_pass_at_k_is_the_mean_over_all_subsets(correct, k):
    subsets = combinations([True] * correct + [False] * (6 - correct), k)
    assert pass_at_k(6, correct, k) == pytest.approx(np.mean([any(s) for s in subsets]))


def test_the_paired_interval_covers_the_true_difference_95_times_in_100():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(2000):
        cells = rng.choice(4, size=150, p=[0.3, 0.15, 0.05, 0.5])  # neither, gained, lost, both
        _, (low, high) = paired_difference((cells >= 2).tolist(), (cells % 2 == 1).tolist())
        covered += low <= 0.1 <= high
    assert 0.935 < covered / 2000 < 0.97


def test_checkpoints_side_by_side_agree_with_their_items(sft_run, capsys):
    first, second = eval_json(capsys, sft_run, "gpt-nano --limit 60 --items items.jsonl")
    items = [item for item in read_jsonl("items.jsonl") if item["checkpoint"] == str(sft_run)]
    assert (first["n"], second["n"], len(items), second["accuracy"]) == (60, 60, 60, 0)
    right = [item["completion"] == item["row"]["name"][::-1] for item in items]
    assert 0 < first["accuracy"] == np.mean(right) == -second["difference"]
    assert first["ci95"][0] < first["accuracy"] < first["ci95"][1]
    sampled = np.array([item["sampled_correct"] for item in items])
    assert first["sampled_accuracy"] == pytest.approx(sampled.mean())
    assert first["pass_at_k"]["4"] == pytest.approx(sampled.any(axis=1).mean())
    assert "exists" in error_of(capsys, "eval.py", sft_run, "--items items.jsonl")

    run_script("eval.py", sft_run, "gpt-nano --limit 60 --device cpu")
    table = capsys.readouterr().out
    assert f"{first['accuracy']:.1%} [" in table
    assert f"{100 * second['difference']:+.1f} [" in table
    assert "gpt-nano: 60 wrong" in table


def test_completions_made_elsewhere(capsys):
    answers = [("emma", "amme."), ("bob", ""), ("emma", "\x1b[2Jemma"), ("ann", " nna\n")]
    lines = [json.dumps({"name": name, "completion": text}) for name, text in answers]
    Path("made.jsonl").write_text("\n".join(lines))
    (result,) = eval_json(capsys, "--task name_reversal --completions made.jsonl")
    assert (result["correct"], result["accuracy"]) == ([True, False, False, True], 0.5)
    run_script("eval.py", "--completions made.jsonl")
    assert r"'\x1b[2Jemma'" in capsys.readouterr().out
    Path("made.jsonl").write_text('{"name": "emma"}')
    assert "line 1: 'completion'" in error_of(capsys, "eval.py", "--completions made.jsonl")


@pytest.mark.parametrize("terminal", ["dumb", "xterm-256color"])
def test_the_table_is_plain_and_whole_in_any_terminal(terminal, monkeypatch):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": terminal}.items():
        monkeypatch.setenv(name, value)
    name = "[bold]a[/x] :smile: " + "long " * 60
    scores = {"n": 8, "accuracy": 0.5, "ci95": (0.2, 0.8)}
    table = format_table([{"checkpoint": x, **scores} for x in (name, "\x1b[2J\n")])
    header, first, second = table.split("\n")
    assert first == f"{name}  8  50.0% [20.0, 80.0]"
    assert second.startswith(r"\x1b[2J\n ")
    assert header.index("accuracy") == first.index("50.0%") == second.index("50.0%")


def test_a_console_that_cannot_show_a_name_gets_an_escape(monkeypatch):
    Path("made.jsonl").write_text(json.dumps({"name": "Zoë", "completion": ""}))
    console = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    monkeypatch.setattr("sys.stdout", console)
    run_script("eval.py", "--completions made.jsonl")
    assert rb"Zo\xeb" in console.buffer.getvalue()


def test_data_and_split_follow_the_checkpoint_through_rl_and_a_state_dict(names, capsys):
    flags = "--model_name gpt-nano --split_seed 3 --max_steps 1 --output_dir sft --save_path sft.pt"
    run_script("sft_train.py", flags, "--data", names, QUIET)
    run_script(
        GRPO, "--sft_model_path sft.pt --max_steps 1 --output_dir rl --save_path rl.pt", QUIET
    )
    hashes = [json.loads(Path(run, "run.json").read_text())["data_hash"] for run in ("sft", "rl")]
    assert hashes[0] == hashes[1]
    for checkpoint in ("rl", "sft.pt", "rl.pt"):
        run_script("eval.py", checkpoint, "--limit 50 --num_samples 0")
        assert "trained on" not in capsys.readouterr().err
    run_script("eval.py", "rl --limit 50 --num_samples 0 --split_seed 0")
    assert "of these 270 rows: they are left out" in capsys.readouterr().err
    run_script("eval.py", "rl --limit 50 --num_samples 0 --split all")
    assert "trained on 2,159 of these 2,699 rows: they are scored too" in capsys.readouterr().err


@pytest.mark.slow
def test_a_copy_with_another_prompt_holds_out_no_row_that_sft_had(sft_run, names, capsys):
    copy = Path("grpo_mine.py").resolve()
    copy.write_text((ROOT / GRPO).read_text().replace("Reverse the name", "Spell backwards"))
    run_script(
        copy, "--sft_model_path", sft_run, "--max_steps 1 --output_dir run --data", names, QUIET
    )
    assert "dev and test rows are left out" in capsys.readouterr().err
    run_script("eval.py", "run --task grpo_mine.py --num_samples 0 --items items.jsonl")
    trained = trierl.load_splits(trierl.load_task("name_reversal"), names).train
    scored = [item["row"] for item in read_jsonl("items.jsonl")]
    assert scored and not [row for row in scored if row in trained]


@pytest.mark.parametrize("absolute", [True, False])
def test_code_inside_a_checkpoint_is_not_run_unasked(sft_run, capsys, absolute):
    shutil.copytree(sft_run, "download")
    task = Path("download/task.py")
    task.write_text("open('code-ran', 'w')")
    named = task.resolve() if absolute else task
    Path("download/best/trierl.json").write_text(json.dumps({"task": str(named)}))
    for checkpoint in ("download", "download/best"):
        assert "pass it as --task" in error_of(capsys, "eval.py", checkpoint)
    assert not Path("code-ran").exists()


def test_an_interval_for_a_mean_is_given_only_where_it_means_something():
    mean, interval = mean_interval([0.0, 1.0] * 50)
    assert (mean, *interval) == pytest.approx((0.5, 0.401508, 0.598492), abs=1e-6)
    assert mean_interval([0.0, 1.0])[1] is mean_interval([0.0] * 100)[1] is None


def test_the_limit_is_the_one_that_the_run_had():
    flags = "--model_name gpt-nano --max_steps 1 --batch_size 1 --eval_interval 0"
    run_script(GRPO, flags, "--max_new_tokens 2 --output_dir run", QUIET)
    run_script("eval.py", "run --limit 4 --items items.jsonl")
    assert (
        max(
            len(re.sub(r"<\|\w+\|>", "x", item["completion"])) for item in read_jsonl("items.jsonl")
        )
        == 2
    )
