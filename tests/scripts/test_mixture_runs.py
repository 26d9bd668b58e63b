"""Training on mixtures, from files and from Python, and scoring what comes of it."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import trierl
from tests.helpers import (
    CUSTOM,
    QUIET,
    assert_same_run,
    error_of,
    eval_json,
    read_jsonl,
    run_script,
    tiny_model,
    weights_of,
)
from tests.run.test_ranks import assert_same_update, run_on_two_ranks
from trierl.model.presets import character_tokenizer

pytestmark = pytest.mark.slow

TINY = f"{QUIET} --model_name gpt-nano --batch_size 4 --learning_rate 1e-3 --eval_limit 4"
RL = f"{TINY} --num_samples_per_prompt 3 --max_steps 4 --save_interval 2 --eval_interval 2"
MIXTURE = """
import trierl

def source(letter, scale, limit, **more):
    return trierl.Task(
        rows=[{"word": f"{letter}{n}"} for n in range(30)],
        prompt=lambda row: f"Say {row['word']}: ",
        solution=lambda row: row["word"],
        reward=lambda row, text: scale * (1 + sum(text.encode()) % 3),
        max_new_tokens=limit,
        **more,
    )

def look(word: str) -> str:
    '''Look a word up.

    Args:
        word: any word
    '''
    return word

TASK = trierl.mixture(
    {"short": source("s", 1, 4), "long": source("l", 100, 9, MORE)},
    weights={"short": 3, "long": 1},
)
"""


def write_mixture(more=""):
    Path("mix.py").write_text(MIXTURE.replace("MORE", more))


def write_files():
    """With different columns."""
    Path("sums.csv").write_text(
        "question,answer\n" + "".join(f"{n}+1,{n + 1}\n" for n in range(30))
    )
    rows = ({"instruction": f"Say w{n}", "output": f"w{n}" * 8} for n in range(20))
    Path("words.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("noise.py").write_text(
        "def noise(row, completion):\n    return sum(completion.encode()) % 3"
    )


def assert_resumes_exactly(script, flags, checkpoints_lost=1):
    run_script(script, flags, "--output_dir whole")
    shutil.copytree("whole", "resumed")
    lost = ["checkpoint-4", "checkpoint-2"][:checkpoints_lost]
    for folder in [*lost, "final", "best"]:
        shutil.rmtree(f"resumed/{folder}")
    run_script(script, "--resume --output_dir resumed")
    for name in ("metrics.jsonl", "samples.jsonl"):
        assert read_jsonl(f"resumed/{name}")[-1]["step"] == 4
    shutil.rmtree("resumed/best")  # which may be from before the checkpoint
    shutil.copytree("whole/best", "resumed/best")
    assert_same_run(Path("whole"), Path("resumed"))


def test_a_task_file_trains_logs_and_scores_by_source(capsys):
    write_mixture()
    run_script(CUSTOM, RL, "--task mix.py --log_samples all --output_dir run")
    assert "long    after" in capsys.readouterr().out
    samples = read_jsonl("run/samples.jsonl")
    for step in read_jsonl("run/metrics.jsonl"):
        own = [x for x in samples if x["step"] == step["step"]]
        groups = [f"{x['source']} {x['group']}" for x in own[::3]]
        assert groups == ["short 0", "short 1", "short 2", "long 3"]
        for suffix, part in [("", own), ("/source/short", own[:9]), ("/source/long", own[9:])]:
            mean = sum(x["reward"] for x in part) / len(part)
            assert step[f"train/reward{suffix}"] == pytest.approx(mean)
        assert step["train/reward/source/short"] <= 3 < 100 <= step["train/reward/source/long"]
        assert step["train/completion_length/source/short"] <= 4
        assert 4 < step["train/completion_length/source/long"] <= 9
    assert step["dev/reward/source/short"] <= 3 < 100 <= step["dev/reward/source/long"]

    after = json.loads(Path("run/result.json").read_text())["after"]["sources"]
    (scored,) = eval_json(capsys, "run --task mix.py --items items.jsonl --report page.html")
    for name in ("short", "long"):
        assert scored["sources"][name]["reward"] == after[name]["reward"]
    assert {x["source"] for x in read_jsonl("items.jsonl")} == {"short", "long"}
    assert "long" in Path("page.html").read_text()

    (answer,) = eval_json(capsys, "run --task mix.py --ask", Path('{"source":"long","word":"x"}'))
    assert (answer["prompt"], answer["reward"] >= 100) == ("Say x: ", True)
    assert "`source`: short or long" in error_of(capsys, "eval.py", "run --task mix.py --ask x")
    Path("made.csv").write_text("source,word,completion\nshort,x,c\nlong,y,d\n")
    (judged,) = eval_json(capsys, "--task mix.py --completions made.csv")
    assert [x["reward"] for x in judged["sources"].values()] == [1, 200]


@pytest.mark.parametrize(
    ("script", "flags", "checkpoints_lost"),
    [
        (CUSTOM, "--task mix.py", 2),
        (CUSTOM, "--task mix.py --max_staleness 1", 1),
        (CUSTOM, "--data sums.csv words.jsonl --data_weights 1 2 --reward noise.py:noise", 1),
    ],
)
def test_a_resume_is_exact(script, flags, checkpoints_lost):
    write_mixture()
    write_files()
    assert_resumes_exactly(script, f"{RL} {flags}", checkpoints_lost)


def test_two_ranks_and_their_workers_make_the_update_that_one_does():
    write_mixture()
    flags = f"{RL} --task mix.py --max_steps 2 --max_staleness 1 --learning_rate 1e-4"
    run_script(CUSTOM, flags, "--output_dir alone")
    run_on_two_ranks({"shared": (CUSTOM, f"{flags} --output_dir shared")})
    assert_same_update("alone", "shared")


def test_a_source_may_have_tools(capsys):
    write_mixture("tools=[look]")
    assert "source long: the task" in error_of(capsys, CUSTOM, RL, "--task mix.py")
    flags = f"{RL} --task mix.py --max_turns 2 --max_staleness 1"
    assert_resumes_exactly("grpo_tools.py", flags)
    step = read_jsonl("whole/metrics.jsonl")[-1]
    assert "train/tool_calls/source/long" in step and "train/tool_calls/source/short" not in step
    assert step["train/reward/source/short"] <= 3 < 100 <= step["train/reward/source/long"]
    shown = {(x["source"], "messages" in x) for x in read_jsonl("whole/samples.jsonl")}
    assert shown == {("short", False), ("long", True)}


def test_a_mixture_from_python_gives_the_same_run_with_a_worker_that_cannot_load_it():
    write_mixture()
    task = trierl.mixture(trierl.load_task("mix.py").sources, weights={"short": 1, "long": 1})
    flags = {"model_name": "gpt-nano", "batch_size": 4, "max_steps": 2, "report_to": "none"}
    flags |= {"task": task, "learning_rate": 1e-3, "device": "cpu"}
    trierl.train(**flags, output_dir="here")
    trierl.train(**flags, output_dir="worker", rollout_device="cpu")
    assert read_jsonl("here/samples.jsonl") == read_jsonl("worker/samples.jsonl")
    torch.testing.assert_close(weights_of("here/final"), weights_of("worker/final"))
    whole = trierl.evaluate("here", task=task)
    alone = trierl.evaluate("here", task=task.sources["long"])
    assert whole["sources"]["long"].items() <= alone.items()


def test_sft_and_then_rl_and_eval_find_the_files_again(capsys, monkeypatch):
    write_files()
    flags = {"model_name": "gpt-nano", "batch_size": 8, "learning_rate": 3e-3, "report_to": "none"}
    files = ["sums.csv", Path("words.jsonl")]
    sft = trierl.train(script="sft_train", task="custom", data=files, output_dir="sft", **flags)
    assert len(sft.metrics) == (24 + 16) / 8
    assert {"dev/accuracy/source/sums", "dev/accuracy/source/words"} <= sft.metrics[-1].keys()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    run_script(CUSTOM, QUIET, "--sft_model_path ../sft --max_steps 1 --output_dir rl")
    assert json.loads(Path("rl/run.json").read_text())["sources"] == {
        "sums": {"share": 0.6, "max_new_tokens": 16},
        "words": {"share": 0.4, "max_new_tokens": 25},
    }
    (scored,) = eval_json(capsys, "rl")
    assert {name: x["n"] for name, x in scored["sources"].items()} == {"sums": 3, "words": 2}
    run_script("eval.py", "--data ../sums.csv rl --split all --device cpu")
    assert "trained on 24 of these 30 rows" in capsys.readouterr().err


def test_a_resume_accepts_a_renamed_file_and_refuses_other_rows(capsys):
    write_files()
    flags = f"{RL} --data sums.csv words.jsonl --reward noise.py:noise --max_new_tokens 4"
    run_script(CUSTOM, flags, "--test_limit 0 --data_weights 3 1 --output_dir whole")
    shutil.copytree("whole", "run", ignore=shutil.ignore_patterns("checkpoint-4", "final"))
    Path("sums.csv").rename("adding.csv")
    resume = "--resume --output_dir run --data"
    error_of(capsys, CUSTOM, resume, "words.jsonl adding.csv")
    run_script(CUSTOM, resume, "adding.csv words.jsonl")
    assert_same_run(Path("whole"), Path("run"))
    (scored,) = eval_json(capsys, "run --num_samples 0")
    assert {name: x["n"] for name, x in scored["sources"].items()} == {"sums": 3, "words": 2}


def test_a_source_of_weight_0_is_scored_and_not_trained_on():
    write_mixture()
    flags = "--task mix.py --data_weights 1 0 --max_new_tokens 5 --best_metric reward/source/long"
    run_script(CUSTOM, RL, flags, "--algorithm dapo --output_dir run")
    assert {x["source"] for x in read_jsonl("run/samples.jsonl")} == {"short"}
    steps = read_jsonl("run/metrics.jsonl")
    assert 4 < steps[0]["train/completion_length"] <= 5
    best = max([steps[3], steps[1]], key=lambda step: step["dev/reward/source/long"])
    assert trierl.evaluation.read_origin("run").step == best["step"]


def test_a_limit_that_nobody_chose_is_measured_for_its_source():
    model = tiny_model("llama", max_position_embeddings=96)
    model.generation_config.eos_token_id = [256]
    model.save_pretrained("model")
    character_tokenizer().save_pretrained("model")
    write_mixture()
    Path("mix.py").write_text(
        Path("mix.py").read_text().replace("9, )", "trierl.Task.max_new_tokens)")
    )
    run_script(CUSTOM, QUIET, "--model_name model --task mix.py --check --output_dir run")
    found = json.loads(Path("run/preflight.json").read_text())["sources"]
    assert (found["short"]["max_new_tokens"], found["short"]["limit_reason"]) == (4, None)
    assert found["long"]["max_new_tokens"] == 96 - len("Say l10: ")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--task mix.py --algorithm dapo", "the sources have several (short 4, long 9)"),
        ("--task mix.py --data_weights 1", "needs 2 numbers, for short, long"),
        ("--task mix.py --train_limit 1", "the source long has no train rows"),
        ("--data sums.csv --data_weights 1", "needs several files"),
        ("--data sums.csv gone.csv", "source gone: gone.csv"),
    ],
)
def test_a_mistake_gets_one_line(flags, said, capsys):
    write_mixture()
    write_files()
    assert said in error_of(capsys, CUSTOM, RL, flags)
