"""The scripts on real vLLM, under `make test-vllm`. Each run starts it, which takes a while."""

import os
import signal
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import trierl
from tests.engine.test_samplers import PROMPTS, SHAPE
from tests.every_script import flags_of, train, write_model, write_task
from tests.helpers import (
    CUSTOM,
    GRPO,
    HYBRID,
    LLAMA_SHAPE,
    QUIET,
    error_of,
    eval_json,
    read_jsonl,
    run_script,
    tiny_model,
)
from tests.run.test_ranks import run_on_two_ranks
from tests.scripts.test_tool_runs import CODE, ROWS, demonstration, write_jsonl
from trierl.config import RLConfig
from trierl.engine.vllm_sampler import VLLMClient
from trierl.model import vllm
from trierl.model.presets import character_tokenizer
from trierl.model.samplers import attach_sampler, closing_samplers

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
    step = VLLMClient.step

    def dies_after_a_step(client, *work):
        if Path("run/metrics.jsonl").is_file() and read_jsonl("run/metrics.jsonl"):
            os.kill(client._process._process.pid, signal.SIGKILL)
        return step(client, *work)

    with monkeypatch.context() as patch:
        patch.setattr(VLLMClient, "step", dies_after_a_step)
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


TEXT = {**LLAMA_SHAPE, **SHAPE, "vocab_size": 257, "eos_token_id": 256}
VISION = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 4}
MULTIMODAL = {
    "gemma3": {
        "text_config": {**TEXT, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": {
            **VISION,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 8,
        },
        "mm_tokens_per_image": 4,
    },
    "qwen3_5": {  # which is a hybrid too
        "text_config": {
            **HYBRID["qwen3_5_text"],
            **TEXT,
            "head_dim": 256,  # the published models' sizes, which vLLM's kernels take
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e7,
                "partial_rotary_factor": 0.25,
                "mrope_section": [11, 11, 10],
                "mrope_interleaved": True,
            },
        },
        "vision_config": {**VISION, "depth": 1, "num_heads": 2, "out_hidden_size": 128},
    },
}


def policy_of(family, **options):
    config = AutoConfig.for_model(family, **MULTIMODAL[family])
    model = AutoModelForImageTextToText.from_config(config)
    return trierl.Policy(model, character_tokenizer(), **options)


@pytest.mark.vllm
@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_multimodal_or_hybrid_model_is_served(family):
    pytest.importorskip("torchvision", reason="vLLM's multimodal models import it")
    policy = policy_of(family, precision="bf16" if family == "qwen3_5" else "fp32")
    with closing_samplers(), torch.no_grad():
        attach_sampler(RLConfig(sampler="vllm", device="cpu"), policy)
        for weight in policy.model.parameters():
            weight.add_(0.05 * torch.randn_like(weight))
        samples = trierl.sample(policy, PROMPTS, max_new_tokens=6)
        gaps = [policy.logprobs(batch) - batch.old_logprobs for batch in policy.pack(samples)]
    assert torch.cat(gaps).abs().mean() < (0.1 if policy.bf16 else 1e-3)


def test_a_hybrid_starts_again_with_as_many_sequences_as_fit(monkeypatch):
    """Only CUDA graphs raise this error, so it is vLLM's own text from a stand-in."""
    tries, policy = [], policy_of("qwen3_5")
    policy.processor_files = {"preprocessor_config.json": b"{}"}

    def start(config, dtype, settings, variables, files):
        tries.append((settings["max_num_seqs"], settings["language_model_only"], files))
        raise trierl.UserError(
            "max_num_seqs (256) exceeds available Mamba cache blocks (37). Each decode sequence"
        )

    monkeypatch.setattr(VLLMClient, "start", start)
    with pytest.raises(trierl.UserError, match="Mamba"):
        vllm.attach(RLConfig(sampler="vllm", device="cpu"), policy)
    assert tries == [(count, True, policy.processor_files) for count in (256, 37)]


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
