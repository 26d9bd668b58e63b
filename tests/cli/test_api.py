"""`trierl.train` and `trierl.evaluate`."""

import asyncio
import json
import os
import signal
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import trierl
from tests.every_script import write_model
from tests.helpers import (
    CUSTOM,
    assert_same_run,
    error_of,
    eval_json,
    read_jsonl,
    run_script,
    tiny_model,
    weights_of,
)
from trierl.model.presets import character_tokenizer

ROWS = [{"prompt": f"Say {n}:", "answer": str(n)} for n in range(30)]
SMALL = {
    "model_name": "gpt-nano",
    "max_steps": 2,
    "batch_size": 2,
    "num_samples_per_prompt": 4,
    "max_new_tokens": 4,
    "learning_rate": 1e-3,
    "device": "cpu",
    "report_to": "none",
}


def noisy(row, completion):
    return sum(completion.encode()) % 3


def train(**flags):
    return trierl.train(**{**SMALL, "data": ROWS, "reward": noisy, "output_dir": "run", **flags})


def rewards_of(result, name="train/reward"):
    return [line[name] for line in result.metrics]


def test_python_and_the_command_line_give_the_same_run_and_scores(capsys):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    Path("mine.py").write_text("def noisy(row, text):\n    return sum(text.encode()) % 3")
    words = " ".join(f"--{flag} {value}" for flag, value in SMALL.items())
    run_script(CUSTOM, words, "--data rows.jsonl --reward mine.py:noisy --output_dir typed")
    result = train()
    assert (result.output_dir, result.metrics) == (Path("run"), read_jsonl("run/metrics.jsonl"))
    assert_same_run(Path("typed"), result.output_dir)
    assert all(rewards_of(result, "train/grad_norm"))

    (printed,) = eval_json(capsys, "typed --limit 2")
    scores = trierl.evaluate(result.output_dir, data=ROWS, reward=noisy, limit=2, device="cpu")
    assert scores == {**printed, "checkpoint": "run", "model": "run/best"}
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("kind", ["pandas", "datasets", "generator", "numpy"])
def test_any_table_gives_the_rows_that_its_file_would(kind):
    import datasets
    import pandas

    rows = [{**row, "tags": [n, 1], "note": "x" if n % 2 else None} for n, row in enumerate(ROWS)]
    data = {
        "pandas": lambda: pandas.DataFrame(rows),
        "datasets": lambda: datasets.Dataset.from_list(rows),
        "generator": lambda: iter(rows),
        "numpy": lambda: [{**row, "tags": np.array(row["tags"])} for row in rows],
    }[kind]()
    seen = []
    train(data=data, reward=lambda row, text: seen.append(row) or 0, check=True)
    assert len(seen) > 20 and all(row in rows for row in seen)


def paying(amount):
    return lambda row, completion: amount


@pytest.mark.slow
def test_closures_pay_their_own_rewards_beside_a_worker():
    result = train(reward=[paying(0.5), paying(1.0)], reward_weights=[1, 10], max_staleness=1)
    assert rewards_of(result, "train/staleness") == [0, 1]
    assert rewards_of(result, "reward/lambda") == [0.5, 0.5]
    assert rewards_of(result, "reward/lambda_2") == [1, 1]
    assert rewards_of(result) == [10.5, 10.5]


def test_every_kind_of_reward_works_inside_a_running_event_loop():
    waiting, most = set(), []

    async def each(row, completion):
        waiting.add(mark := object())
        await asyncio.sleep(0)
        most.append(len(waiting))
        waiting.remove(mark)
        return 1

    async def together(completions, answer, **kwargs):
        await asyncio.sleep(0)
        return [10] * len(answer)

    class Judge:
        async def __call__(self, row, completion):
            return 100

    async def notebook():
        scaled = partial(lambda row, completion, size: size, size=1000)
        return train(reward=[each, together, Judge(), scaled, "regex:^NEVER$"])

    assert rewards_of(asyncio.run(notebook())) == [1111, 1111]
    assert max(most) >= 8  # a step's calls wait together


def test_an_async_reward_that_fails_or_hangs_is_named_with_its_row():
    async def broken(row, completion):
        return 1 / 0

    async def hung(row, completion):
        await asyncio.sleep(60)

    with pytest.raises(trierl.UserError, match=r"Say \d+.*`broken` raised ZeroDivisionError"):
        train(reward=broken)
    with pytest.raises(trierl.UserError, match=r"Say \d+.*`hung` took over 0.2 s"):
        train(reward=hung, reward_timeout=0.2)


def test_a_loaded_model_is_trained_as_its_folder_would_be_and_is_left_as_it_was():
    model, tokenizer = tiny_model("llama"), character_tokenizer()
    model.save_pretrained("model"), tokenizer.save_pretrained("model")
    train(model_name="model", output_dir="named")
    train(model_name=model, tokenizer=tokenizer)
    assert_same_run(Path("named"), Path("run"))
    torch.testing.assert_close(dict(model.state_dict()), weights_of("model"), atol=0, rtol=0)
    assert model.training

    with pytest.raises(trierl.UserError, match="already holds a run"):
        train(model_name=tiny_model("gpt2"), tokenizer=tokenizer)
    assert weights_of("run/start").keys() == weights_of("model").keys()
    both = trierl.evaluate(
        model, "run", tokenizer=tokenizer, data=ROWS, reward=noisy, max_new_tokens=4
    )
    result = json.loads(Path("run/result.json").read_text())
    assert [x["reward"] for x in both] == [result["before"]["reward"], result["after"]["reward"]]


def test_an_interrupt_saves_and_a_resume_asks_for_what_it_cannot_find(capsys):
    def interrupting(row, completion):
        if Path("run/metrics.jsonl").exists() and not Path("sent").exists():
            Path("sent").touch()
            signal.raise_signal(signal.SIGINT)
        return noisy(row, completion)

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    straight = train(output_dir="straight")
    with pytest.raises(KeyboardInterrupt):
        train(reward=interrupting, eval_interval=0)
    assert Path("run/checkpoint-1/state.pt").is_file()
    resume = partial(trierl.train, resume=True, output_dir="run")
    for call, given, missing in [
        (resume, {"data": ROWS}, "reward"),
        (resume, {"reward": noisy}, "data"),
        (partial(trierl.evaluate, "run"), {"data": ROWS}, "reward"),
    ]:
        with pytest.raises(trierl.UserError, match=rf"give it as {missing}=\.\.\."):
            call(**given)
    assert "--reward" in error_of(capsys, "eval.py", "run")
    assert rewards_of(resume(data=ROWS, reward=noisy)) == rewards_of(straight)
    torch.testing.assert_close(
        weights_of("run/final"), weights_of("straight/final"), atol=0, rtol=0
    )


def test_a_second_call_repeats_the_first_and_no_state_is_left_behind():
    def state():
        bars = transformers.logging.is_progress_bar_enabled()
        process = sys.path[:], sys.argv[:], dict(os.environ), signal.getsignal(signal.SIGINT)
        return *process, bars, torch.get_num_threads(), torch.random.get_rng_state().tolist()

    train(output_dir="first")  # imports may set variables
    before = state()
    train(output_dir="second")
    assert state() == before
    assert_same_run(Path("first"), Path("second"))


def test_other_scripts_take_a_task_of_four_lines():
    task = trierl.Task(
        rows=ROWS,
        prompt=lambda row: row["prompt"],
        reward=noisy,
        solution=lambda row: row["answer"],
    )
    quiet = {"task": task, "max_steps": 1, "batch_size": 2, "report_to": "none", "eval_interval": 0}
    sft = trierl.train(script="sft_train", model_name="gpt-nano", **quiet)
    rl = trierl.train(script="ppo_24game.py", sft_model_path=sft.output_dir, whiten=False, **quiet)
    assert [sft.output_dir.name, rl.output_dir.name] == ["sft_train", "ppo_24game"]
    record = json.loads((rl.output_dir / "run.json").read_text())
    assert (record["script"], record["flags"]["whiten"]) == ("ppo_24game.py", False)
    assert trierl.evaluate(rl.output_dir, task=task)["n"] == 3
    with pytest.raises(trierl.UserError, match="give it as task="):
        trierl.evaluate(rl.output_dir)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"max_step": 3}, "did you mean max_steps"),
        ({"batch_size": 0}, "--batch_size: expected a whole number of at least 1"),
        ({"batch_size": [1, 2]}, "batch_size: cannot take"),
        ({"overwrite": "no"}, "True or False"),
        ({"algorithm": "ppo"}, "invalid choice"),
        ({"reward": []}, "empty"),
        ({"reward": lambda completion, answer: 1}, r"f\(row, completion\)"),
        ({"data": []}, "no rows"),
        ({"data": {"prompt": "a"}}, "expected a list of rows"),
        ({"data": [{"prompt": "a"}, {"other": "b"}]}, "data, row 2: no prompt"),
        ({"script": "grpo_costum"}, "did you mean grpo_custom"),
        ({"script": "eval"}, "trierl.evaluate"),
        ({"tokenizer": object()}, "loaded model"),
    ],
)
def test_a_mistake_is_raised_and_leaves_nothing(flags, cause):
    with pytest.raises(trierl.UserError, match=cause):
        train(**flags)
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_an_adapter_folder_remembers_its_run_and_a_report_has_the_start(capsys):
    pytest.importorskip("peft")
    write_model()
    rows = [{"prompt": f"{n}+1", "answer": str(n + 1)} for n in range(40)]
    Path("rows.json").write_text(json.dumps(rows))
    how = {"lora_rank": 2, "max_steps": 1, "batch_size": 2, "report_to": "none", "test_limit": 0}
    own = {"data": "rows.json", "split_seed": 7, "system_prompt": "Add."}
    variables = {"chat_template_kwargs": {"enable_thinkng": False}}
    trierl.train(model_name="model", output_dir="first", **own, **how, **variables)
    assert "has no variable 'enable_thinkng'" in capsys.readouterr().err
    trierl.train(model_name="first/final/adapter", output_dir="second", **how)
    flags = json.loads(Path("second/run.json").read_text())["flags"]
    assert (flags["split_seed"], flags["system_prompt"]) == (7, "Add.")
    Path("first/final/adapter/trierl.json").unlink()  # as in format 1
    assert trierl.evaluate("first/final/adapter", num_samples=0)["task"] == "custom"

    assert trierl.evaluate("first", num_samples=0, report="page.html")["checkpoint"] == "first"
    assert "Before and after" in Path("page.html").read_text()
    scores = trierl.evaluate(["model", "gpt-nano"], data=rows, reward="number", num_samples=0)
    assert [score["task"] for score in scores] == ["custom", "custom"]
    with pytest.raises(trierl.UserError, match="unquoted"):
        trierl.evaluate("first", chat_template_kwargs={"enable_thinking": "false"})


def test_a_list_of_files_is_a_mixture_of_them():
    Path("a.jsonl").write_text('{"prompt": "1+1", "answer": "2"}')
    Path("b.csv").write_text("question,answer\n2+2,4\n3+3,6\n")
    train(data=["a.jsonl", Path("b.csv")], check=True)
    found = json.loads(Path("run/preflight.json").read_text())["sources"]
    assert {name: own["rows"] for name, own in found.items()} == {"a": 1, "b": 2}
