"""grpo_tools.py with an agent: its gradient, its flags, evaluation and resume."""

import json
import runpy
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import trierl
from tests.chat.templates import TOOL_TEMPLATES
from tests.engine.test_samplers import SHAPE
from tests.helpers import (
    QUIET,
    ROOT,
    assert_same_run,
    assert_same_samples,
    command,
    error_of,
    eval_json,
    read_jsonl,
    run_script,
    tiny_model,
    wait_for_steps,
)
from tests.rollouts.agent_helpers import ask, play
from tests.rollouts.test_tool_episodes import policy_with
from tests.run.test_ranks import run_on_two_ranks
from tests.scripts.test_tool_runs import first_gradient

TOOLS = "grpo_tools.py"
ROWS = [{"question": f"Say {n}.", "answer": str(n)} for n in range(30)]
SIZE = f"--max_steps 2 --batch_size 2 --num_samples_per_prompt 4 --max_new_tokens 4 {QUIET}"
RUN = f"--model_name model --data rows.jsonl --eval_limit 2 --test_limit 2 {SIZE}"
AGENTS = """
import os, signal
from pathlib import Path

import trierl.rollouts.driver

trierl.rollouts.driver.BATCH_WAIT = 30  # so that a run repeats, however busy the machine

async def text(client, row, **fields):
    messages = [{"role": "user", "content": row["question"]}]
    for _ in range(2):
        reply = await client.chat.completions.create(model="policy", messages=messages, **fields)
        messages += [reply.choices[0].message, {"role": "user", "content": "Again."}]
    return reply.choices[0].message.content

def judge(row, completion):
    return float(sum(completion.encode()) % 3)

async def paid(client, row):
    return judge(row, await text(client, row))

async def flaky(client, row):
    if int(row["answer"]) % 3 == 0:
        raise ValueError("before the model")
    return 1 / await paid(client, row)

async def typo(client, row):
    return row["qestion"]

async def forgetful(client, row):
    await text(client, row)

async def silent(client, row):
    return 1

async def nucleus(client, row):
    return await text(client, row, top_p=0.9)
"""
WITH_NOISE = """
from dataclasses import replace
import trierl

def noise(prompts, completion_ids):
    return [sum(ids) % 3 for ids in completion_ids]

TASK = replace(trierl.load_task(NAME), reward=noise, source="")
"""


@pytest.fixture
def files():
    policy = policy_with(TOOL_TEMPLATES["hermes"])
    policy.model.save_pretrained("model")
    policy.tokenizer.save_pretrained("model")
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    Path("own.py").write_text(AGENTS)
    with patch("trierl.rollouts.driver.BATCH_WAIT", 30):
        yield


@pytest.mark.slow
def test_the_bundled_task_as_an_agent_has_the_gradient_of_the_built_in_loop():
    sft = "--task tools --max_steps 250 --batch_size 4 --eval_interval 0 --output_dir sft"
    run_script("sft_train.py", sft, QUIET)

    def first_step(name):
        Path("task.py").write_text(WITH_NOISE.replace("NAME", repr(name)))
        size = "--batch_size 6 --max_new_tokens 14 --max_turns 4 --temperature 0.6"
        rest = "--eval_interval 0 --test_limit 0 --overwrite"
        return first_gradient("--task task.py --sft_model_path sft", size, rest, QUIET)

    built_in, expected = first_step("tools")
    played, gradient = first_step(str(ROOT / "examples/openai_agent.py"))
    outcomes = {outcome for episode in built_in for outcome in episode.call_outcomes}
    assert {"ok", "exception", "malformed"} <= outcomes and len(built_in.samples) > 2 * 48
    assert [x.prompt_ids for x in played.samples] == [x.prompt_ids for x in built_in.samples]
    assert_same_samples(played.samples, built_in.samples)
    assert [x.stop_reason for x in played] == [x.stop_reason for x in built_in]
    assert max(x.abs().max() for x in expected) > 1e-2
    torch.testing.assert_close(gradient, expected, atol=1e-5, rtol=1e-4)


def test_a_function_trains_from_python(files):
    agent = runpy.run_path("own.py")["paid"]
    size = {"max_steps": 1, "max_new_tokens": 4, "batch_size": 2, "eval_interval": 0}
    run = trierl.train(model_name="model", data=ROWS, agent=agent, report_to="none", **size)
    (step,) = run.metrics
    assert step["train/turns"] == 2 and step["train/grad_norm"] > 0
    assert step["train/sampler_gap"] < 1e-5 and step["reward/agent"] == step["train/reward"]
    with pytest.raises(trierl.UserError, match="agent was a Python object"):
        trierl.evaluate(run.output_dir, data=ROWS)
    assert trierl.evaluate(run.output_dir, data=ROWS, agent=agent, num_samples=0)["n"] == 3


@pytest.mark.slow
def test_a_checkpoint_records_its_agent_for_eval_and_the_report(files, capsys):
    run_script(TOOLS, RUN, "--agent own.py:text --reward own.py:judge --output_dir run")
    assert "dev/reward" in read_jsonl("run/metrics.jsonl")[-1]
    assert json.loads(Path("run/result.json").read_text())["after"]["failed_share"] == 0
    (summary,) = eval_json(capsys, "run --num_samples 2 --items items.jsonl")
    assert (summary["n"], summary["stop_reasons"]) == (3, {"length": 3})
    for item in read_jsonl("items.jsonl"):
        assert [x["role"] for x in item["messages"]] == ["assistant", "user", "assistant"]
        assert item["reward"] == sum(item["messages"][-1]["content"].encode()) % 3
    run_script("eval.py", "run --report report.html --device cpu")
    assert "user: Again." in Path("report.html").read_text()
    assert "give its JSON" in error_of(capsys, "eval.py", "run --ask why")
    (answer,) = eval_json(capsys, "run --ask", Path(json.dumps(ROWS[0])))
    assert answer["prompt"] == "Say 0." and len(answer["messages"]) == 3


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["grpo", "rloo", "dapo"])
def test_failures_are_counted_and_the_rest_is_trained(files, capsys, algorithm):
    more = "--batch_size 8 --log_samples all --output_dir run --algorithm", algorithm
    run_script(TOOLS, RUN, "--agent own.py:flaky", *more)
    step, episodes = read_jsonl("run/metrics.jsonl")[0], read_jsonl("run/samples.jsonl")[:32]
    errors = [x.get("extra", {}).get("error", "") for x in episodes]
    unplayed, raised = (sum(x in error for error in errors) for x in ("before the", "ZeroDivision"))
    assert unplayed and raised and 0 < step["train/grad_norm"] < float("inf")
    assert step["train/failed_share"] == step["stop/agent_error"] == (unplayed + raised) / 32
    assert step["train/unscored_share"] == unplayed / 32
    assert capsys.readouterr().err.count("counted as agent_error") == 1


@pytest.mark.slow
def test_an_agent_that_never_calls_the_model_ends_the_run(files, capsys):
    with pytest.raises(SystemExit, match=r"for 10 steps.*unscored"):
        run_script(TOOLS, RUN, "--agent own.py:silent --max_steps 12")
    assert "got no reply from the model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--agent own.py:text", "give a --reward"),
        ("--agent own.py:paid --reward exact", "give no --reward"),
        ("--agent own.py:nucleus --reward exact", "`top_p` is 0.9"),
        ("--agent own.py:paid --system_prompt Hi", "drop --system_prompt"),
        ("--agent own.py:paid --max_result_characters 9", "is for --tools"),
        ("--agent own.py:paid --max_episode_tokens 4", "no room for a prompt"),
        ("--agent own.py:typo --check", "KeyError"),
        ("--agent own.py:missing", "no such function"),
    ],
)
def test_a_mistake_is_one_error_before_training(files, capsys, flags, said):
    assert said in error_of(capsys, TOOLS, RUN, flags)


def test_the_answer_that_is_shown_is_the_one_that_was_judged(files, capsys):
    run_script(TOOLS, RUN, "--agent own.py:forgetful --reward contains --check")
    said = capsys.readouterr().err
    assert "answer:  ''" in said and "returned None, which is judged as an empty answer" in said


def test_sft_and_a_missing_package_are_refused(files, capsys):
    sft = "--task custom --model_name model --data rows.jsonl --agent own.py:paid"
    assert "by RL alone" in error_of(capsys, "sft_train.py", sft)
    with patch("trierl.core.extras.find_spec", lambda name: None):
        error = error_of(capsys, TOOLS, RUN, "--agent own.py:paid")
    assert 'pip install "openai>=2.54,<4" "aiohttp>=3.12,<4"' in error


@pytest.mark.vllm
def test_an_agent_trains_on_vllm(files):
    model = tiny_model("llama", **SHAPE, vocab_size=259, eos_token_id=257)
    model.save_pretrained("model")
    run_script(TOOLS, RUN, "--agent own.py:paid --sampler vllm --test_limit 0 --output_dir run")
    for step in read_jsonl("run/metrics.jsonl"):
        assert step["train/turns"] == 2 and step["train/grad_norm"] > 0
        assert step["train/sampler_gap"] < 1e-3


def test_a_sampler_that_takes_whole_batches_serves_the_same_replies():
    async def agent(client, row):
        await ask(client, max_tokens=3 + row["n"])
        return len((await ask(client)).choices)

    class Own:
        def generate(self, *arguments, **options):
            return inner.sampler().generate(*arguments, **options)

        def load_weights(self, weights, version):
            pass

    inner, outer = (policy_with(TOOL_TEMPLATES["hermes"]) for _ in range(2))
    outer.use_sampler(Own())
    assert_same_samples(play(agent, 3, outer).samples, play(agent, 3, inner).samples)


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", "--max_staleness 1"])
def test_a_killed_run_resumes_exactly(files, more):
    flags = f"{RUN} --agent own.py:paid --max_steps 6 --save_interval 1 --test_limit 0 {more}"
    run_script(TOOLS, flags, "--output_dir whole")
    with subprocess.Popen([sys.executable, *command(TOOLS, flags, "--output_dir run")]) as process:
        wait_for_steps(process, 3)
        process.kill()
    assert not Path("run/final").exists()
    run_script(TOOLS, flags, "--output_dir run --resume")
    assert_same_run(Path("whole"), Path("run"))


@pytest.mark.slow
def test_two_ranks_play_the_episodes_of_one(files):
    flags = f"{RUN} --agent own.py:flaky --batch_size 3 --max_steps 1 --log_samples all"
    run_script(TOOLS, flags, "--output_dir one")
    run_on_two_ranks({"two": [TOOLS, f"{flags} --output_dir two"]})
    assert read_jsonl("one/samples.jsonl") == read_jsonl("two/samples.jsonl")
    one, two = (read_jsonl(f"{name}/metrics.jsonl")[0] for name in ("one", "two"))
    assert two["train/grad_norm"] == pytest.approx(one["train/grad_norm"], rel=1e-4)


MIXED = """
import trierl
from own import flaky, judge, text

rows = [{"question": f"Say {n}.", "answer": str(n)} for n in range(30)]
others = [{**row, "question": "Now " + row["question"]} for row in rows]
TASK = trierl.mixture({
    "paid": trierl.agent_task(flaky, rows=rows),
    "plain": trierl.Task(rows=rows, prompt=lambda row: row["answer"] + "?", reward=judge),
    "judged": trierl.agent_task(text, rows=others, reward=judge),
})
"""


@pytest.mark.slow
def test_agents_are_mixed_with_other_tasks(files, capsys):
    Path("mixed.py").write_text(MIXED)
    size = "--batch_size 6 --eval_limit 6 --test_limit 6 --log_samples all --output_dir run"
    run_script(TOOLS, "--task mixed.py --model_name model", SIZE, size)
    last = read_jsonl("run/metrics.jsonl")[-1]
    assert last["train/turns/source/judged"] == 2 and "train/turns/source/plain" not in last
    assert last["train/failed_share/source/paid"] > last["train/failed_share/source/judged"] == 0
    assert last["train/grad_norm"] > 0 and last["train/sampler_gap"] < 1e-5
    for episode in read_jsonl("run/samples.jsonl"):
        if episode["source"] == "judged":
            assert episode["reward"] == sum(episode["messages"][-1]["content"].encode()) % 3
    (summary,) = eval_json(capsys, "run --num_samples 2 --report report.html")
    assert [own["n"] for own in summary["sources"].values()] == [3, 3, 3]
    assert summary["sources"]["judged"]["failed_share"] == 0


@pytest.mark.slow
def test_one_agent_plays_several_files(files):
    Path("more.jsonl").write_text("\n".join(json.dumps({**x, "id": 1}) for x in ROWS))
    data = "--data rows.jsonl more.jsonl --agent own.py:paid --eval_limit 2 --test_limit 2"
    run_script(TOOLS, "--model_name model --output_dir run", SIZE, data)
    last = read_jsonl("run/metrics.jsonl")[-1]
    assert last["train/turns/source/rows"] == last["train/turns/source/more"] == 2
