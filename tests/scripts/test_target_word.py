import json
import os
import runpy
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch

import trierl
from tests.helpers import (
    QUIET,
    ROOT,
    WORD,
    command,
    error_of,
    eval_json,
    read_jsonl,
    run_script,
    tiny_policy,
)

script = runpy.run_path(str(ROOT / WORD))
make_task = script["make_task"]
TINY = "--model_name gpt-nano --max_steps 2 --batch_size 4 --max_new_tokens 3 --output_dir run"


@pytest.mark.parametrize(
    ("options", "completion", "expected"),
    [
        ({}, " and IT was", 10),
        ({}, " it's", 10),
        ({}, " with a bit of wit, its", 0),
        ({}, "", 0),
        ({"target_word": "C++"}, " in c++, yes", 10),
        ({"target_word": "C++"}, " in c", 0),
        ({"target_word": "a.m"}, " an arm", 0),
        ({"target_word": "café"}, " CAFÉ.", 10),
        ({"target_regex": r"[0-9]+/10"}, " a solid 7/10", 10),
        ({"target_regex": r"Good"}, " it is good", 0),
    ],
)
def test_reward(options, completion, expected):
    assert make_task(**options).reward({"text": "I saw it"}, completion) == expected


def test_a_prompt_is_the_first_words_and_marks():
    row = {"text": "I didn't like Rashomon, but  you may."}
    assert make_task(prompt_length=6).prompt(row) == "I didn't like Rashomon,"
    assert make_task().prompt(row) == row["text"]


def test_reviews_that_open_alike_stay_on_one_side_and_short_ones_are_counted(capsys):
    reviews = [f"Film {n} was fine, {ending}" for n in range(30) for ending in ("yes", "no")]
    Path("reviews.txt").write_text("\n".join([*reviews, "Short"]))
    task = make_task(prompt_length=4, min_chars=5)
    splits = trierl.load_splits(task, "reviews.txt")
    assert [len(set(task.prompts(x))) for x in (splits.train, splits.dev, splits.test)] == [
        24,
        3,
        3,
    ]
    assert "1 rows that the task filters left out" in capsys.readouterr().err


def test_a_value_that_is_not_text_never_becomes_a_prompt():
    Path("chat.jsonl").write_text('{"prompt": [{"role": "user", "content": "Hi"}]}')
    with pytest.raises(trierl.UserError, match="line 1: expected text"):
        trierl.load_splits(make_task(), "chat.jsonl")


def test_baseline_weights_follow_the_score():
    (batch,) = tiny_policy().pack([trierl.Sample((1,), (2,))] * 3)
    scales = Namespace(correct_scale=2.2, incorrect_scale=-0.01)
    objective = script["baseline_objective"](scales, torch.tensor([10.0, 0, 5]))
    loss, _ = objective(batch, trierl.Outputs(torch.full((3,), -2.0), None, None))
    assert loss.tolist() == pytest.approx([4.4, -0.02, 2.2])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target_regex (", "--target_regex '(': missing )"),
        ("--target_regex x*", "--target_regex matches empty text"),
        ("--target_word film --target_regex zz", "--target_word film would be ignored"),
        ("--target_word=", "--target_word matches empty text"),
        ("--min_chars 500", "keeps none of its 164 rows"),
        ("--top_k 1", "one candidate gives no gradient"),
        ("--batch_size 1", "--no-whiten"),
        ("--kl_target 0", "--kl_target"),
        ("--correct_scale nan", "--correct_scale"),
    ],
)
def test_bad_flags(capsys, flags, message):
    assert message in error_of(capsys, WORD, TINY, QUIET, flags)
    assert not Path("run").exists()


def test_eval_and_later_runs_use_the_word_that_was_trained(capsys):
    run_script(WORD, TINY, QUIET, "--target_regex . --prompt_length 2")
    assert "raise --max_new_tokens" not in capsys.readouterr().err
    (answer,) = eval_json(capsys, "run --ask One,two,three")
    assert (answer["prompt"], answer["reward"]) == ("One,", 10)
    options = "--task_option target_regex=10 --task_option prompt_length=3"
    (answer,) = eval_json(capsys, "run --ask One,two,three", options)
    assert (answer["prompt"], answer["reward"]) == ("One,two", 0)

    run_script(WORD, TINY, QUIET, "--sft_model_path run --prompt_length 3 --output_dir later")
    (answer,) = eval_json(capsys, "later --ask One,two,three")
    assert (answer["prompt"], answer["reward"]) == ("One,two", 10)

    run_script(WORD, TINY, QUIET, "--output_dir other")
    assert "--task_option target_regex=VALUE" in error_of(capsys, "eval.py", "run other")
    assert "target_word" in error_of(capsys, "eval.py", "run --task_option word=a")
    assert "a value like 16" in error_of(capsys, "eval.py", "run --task_option prompt_length=a")


def test_epochs_that_are_given_outrank_the_default_steps():
    run_script(
        WORD, "--model_name gpt-nano --num_epochs 1 --max_new_tokens 1 --prompt_length 1", QUIET
    )
    assert len(read_jsonl("checkpoints/ppo_target_word/metrics.jsonl")) == 2
    run_script(WORD, TINY, QUIET)
    run_script(WORD, "--resume --output_dir run --num_epochs 1 --batch_size 40")
    assert len(read_jsonl("run/metrics.jsonl")) == 4


def test_a_datasets_data_set(capsys, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").resolve())
    Path("reviews").mkdir()
    texts = [f"Film {n} " + "and so on " * n for n in range(40)]
    for split, rows in [("train", texts), ("test", ["", *texts[-10:]])]:
        lines = (json.dumps({"review": text, "label": 1}) for text in rows)
        Path(f"reviews/{split}.jsonl").write_text("\n".join(lines))
    run_script(WORD, TINY, QUIET, "--data hf:reviews")
    assert "(16 train, 2 dev, 2 test; 20 rows" in capsys.readouterr().err
    assert len(trierl.load_splits(make_task(), "hf:reviews@test").all) == 10
    assert "1 of 11 rows have an empty field" in capsys.readouterr().err
    assert "could not be loaded" in error_of(capsys, "eval.py", "run --data hf:reviews@nope")

    monkeypatch.chdir("run")
    assert eval_json(capsys, "final --split all")[0]["n"] == 20
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert 'pip install "datasets>=' in error_of(capsys, "eval.py", "final")


@pytest.mark.slow
def test_wandb_gets_the_published_scripts_logs():
    done = subprocess.run(
        [sys.executable, *command(WORD, TINY, "--num_samples_per_prompt 2 --eval_interval 0")],
        env={**os.environ, "WANDB_MODE": "offline"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "wandb failed" not in done.stderr
    assert done.stderr.count("(reward ") == 2
    (log,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    names = "get_response get_rewards optimization reward_mean reward_std reward_dist game_log"
    assert all(name.encode() in log.read_bytes() for name in names.split())
    path, _ = sorted(Path("run/wandb").glob("offline-run-*/files/media/table/game_log_*.json"))
    table = json.loads(path.read_text())
    assert (table["columns"], len(table["data"])) == (["query", "response", "reward"], 8)
    shown = [line for line in read_jsonl("run/samples.jsonl") if line["step"] == 1]
    assert table["data"][:2] == [[x["prompt"], x["completion"], x["reward"]] for x in shown]
