"""The scripts on real vLLM, under `make test-vllm`. Each run starts it, which takes a while."""

import os
import signal
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from every_script import flags_of, train, write_model, write_task
from helpers import (
    CUSTOM,
    GRPO,
    QUIET,
    error_of,
    eval_json,
    read_jsonl,
    run_script,
    tiny_model,
)
from test_ranks import run_on_two_ranks
from test_samplers import SHAPE
from test_tool_runs import CODE, ROWS, demonstration, write_jsonl

from trierl.engine.vllm_sampler import VLLMClient

VLLM = "--sampler vllm --max_steps 3 --learning_rate 3e-3 --lr_schedule constant"


@pytest.fixture(autouse=True)
def model():
    write_model(tiny_model("llama", **SHAPE, tie_word_embeddings=True))
    write_task(GRPO)
    yield
    assert not [x for x in psutil.Process().children() if "vllm" in " ".join(x.cmdline()[3:5])]


def assert_close_while_moving(steps):
    assert all(x["train/sampler_gap"] < 1e-3 and x["train/grad_norm"] > 0 for x in steps)


@pytest.mark.vllm
@pytest.mark.parametrize("lora", ["", "--lora_rank 4"])
@pytest.mark.parametrize("worker", ["", "--rollout_device cpu"])
def test_the_gap_stays_small_while_the_weights_move(lora, worker):
    assert_close_while_moving(train(GRPO, VLLM, lora, worker, "--eval_interval 2 --eval_limit 2"))


@pytest.mark.vllm
def test_without_the_weight_update_the_run_stops(monkeypatch, capsys):
    write = VLLMClient.write_weights
    monkeypatch.setattr(VLLMClient, "write_weights", lambda x, new: x._weights or write(x, new))
    said = error_of(capsys, GRPO, *flags_of(GRPO, VLLM))
    assert "train/sampler_gap is" in said and "at step 2" in said and "did not reach it" in said


@pytest.mark.vllm
def test_when_vllm_dies_the_last_step_is_saved_and_resumes(monkeypatch, capsys):
    generate = VLLMClient.generate

    def dies_after_a_step(client, *work):
        if Path("run/metrics.jsonl").is_file() and read_jsonl("run/metrics.jsonl"):
            os.kill(client._process._process.pid, signal.SIGKILL)
        return generate(client, *work)

    with monkeypatch.context() as patch:
        patch.setattr(VLLMClient, "generate", dies_after_a_step)
        assert "vLLM died (it was killed" in error_of(capsys, CUSTOM, *flags_of(CUSTOM, VLLM))
    assert Path("run/checkpoint-1").is_dir()
    capsys.readouterr()
    run_script(CUSTOM, "--resume --output_dir run")
    assert_close_while_moving(steps := read_jsonl("run/metrics.jsonl"))
    assert len(steps) == 3 and capsys.readouterr().err.count("starting vLLM") == 1


@pytest.mark.vllm
def test_tool_episodes_with_stale_samples_and_eval(capsys):
    write_jsonl("demos.jsonl", map(demonstration, range(60)))
    write_jsonl("rows.jsonl", ROWS)
    sft = "--task custom --data demos.jsonl --model_name gpt-micro --max_steps 80 --batch_size 8"
    run_script(
        "sft_train.py", sft, CODE, "--learning_rate 2e-3 --eval_interval 0 --output_dir sft", QUIET
    )
    size = "--batch_size 3 --max_new_tokens 12 --test_limit 0 --eval_interval 0 --max_turns 4"
    start = "--sft_model_path sft --data rows.jsonl --output_dir run --max_staleness 1"
    run_script("grpo_tools.py", start, size, VLLM, "--learning_rate 1e-4", QUIET)
    steps = read_jsonl("run/metrics.jsonl")
    assert steps[0]["train/sampler_gap"] < 1e-3 and steps[-1]["train/staleness"] == 1
    assert all(x["calls/ok"] > 0.5 for x in steps)
    ours, theirs = (
        eval_json(
            capsys, "sft run --data rows.jsonl --split all --num_samples 0 --max_turns 4", sampler
        )
        for sampler in ("", "--sampler vllm")
    )
    assert ours == theirs


@pytest.mark.vllm
def test_one_split_vllm_serves_two_sharded_ranks():
    more = "--fsdp --lora_rank 4 --rollout_device cpu --sampler_gpus 2 --eval_interval 2"
    run_on_two_ranks({"run": (CUSTOM, " ".join(flags_of(CUSTOM, VLLM, more)))})
    assert_close_while_moving(steps := read_jsonl("run/metrics.jsonl"))
    assert len(steps) == 3 and Path("run/result.json").is_file()


@pytest.mark.vllm
def test_a_model_that_it_cannot_serve_is_refused_before_a_run_is_made(capsys):
    write_model(tiny_model("gpt_neo"))
    assert "vLLM failed to start" in error_of(capsys, GRPO, *flags_of(GRPO, VLLM))
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--sampler vllm --top_p 0.9", "use --top_k"),
        ("--sampler vllm --temperature 0.001", "--temperature of 0.01"),
        ("--sampler vllm --lora_rank 2 --load_in_4bit", "--load_in_4bit"),
        ("--sampler vllm --sampler_gpus 2", "--rollout_device"),
        ("--sampler_gpus 2", "needs --sampler vllm"),
        *([] if find_spec("vllm") else [("--sampler vllm", 'pip install "vllm>=')]),
    ],
)
def test_a_setting_that_it_cannot_serve_is_refused(flags, said, capsys):
    assert said in error_of(capsys, GRPO, *flags_of(GRPO, flags))
