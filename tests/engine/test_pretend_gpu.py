"""Every script's CUDA branches, on a pretend T4 and a pretend A100."""

import json
from pathlib import Path

import pytest
import torch
from transformers import PreTrainedModel

import trierl
from tests.every_script import SFT, TRAINING, flags_of, train, write_model, write_task
from tests.helpers import (
    CUSTOM,
    GAME,
    GRPO,
    ROOT,
    error_of,
    read_jsonl,
    run_script,
    stock_logprobs,
    tiny_model,
    weights_of,
)
from tests.pretend_gpu import A100, T4, pretend_gpu
from trierl.core.batch import Batch
from trierl.engine import graphs
from trierl.engine.kernels import COMPILE, DRAW, GRAPHS, TRIE
from trierl.model.presets import character_tokenizer

on_each_card = pytest.mark.parametrize("card", [T4, A100], ids=["T4", "A100"])
CUDA = "--device cuda --max_new_tokens 3 --batch_size 2 --learning_rate 1e-3"


@pytest.fixture(autouse=True)
def model():
    model = tiny_model("qwen2", num_hidden_layers=1, tie_word_embeddings=True)
    write_model(model)
    return model


def assert_ran_well(card, metrics, said):
    assert "going on with" not in said and "falls back" not in said
    assert f"(cuda:0, {'fp16' if card is T4 else 'bf16'}, trie" in said
    assert DRAW in said and GRAPHS in said
    assert (TRIE in said) == (card is A100)
    for line in metrics:
        assert line["train/grad_norm"] > 0
        assert line.get("train/sampler_gap", 0) < (0.005 if card is T4 else 0.04)
        assert ("train/loss_scale" in line) == (card is T4)


@pytest.mark.slow
@on_each_card
@pytest.mark.parametrize("script", TRAINING)
def test_a_script_trains(script, card, capsys):
    with pretend_gpu(card) as gpu:
        metrics = train(script, CUDA, "--max_steps 2")
    assert_ran_well(card, metrics, capsys.readouterr().err)
    assert script == SFT or gpu.operations["replay"]
    start, final = weights_of("model"), weights_of("run/final")
    assert all(x.dtype == torch.float32 and not x.equal(start[k]) for k, x in final.items())


@on_each_card
def test_the_script_for_tools_trains(card, capsys):
    Path("rows.jsonl").write_text("\n".join(json.dumps({"prompt": f"{n}?"}) for n in range(20)))
    Path("noise.py").write_text(
        "def reward(completions, **columns):\n"
        "    return [sum(str(x).encode()) % 3 for x in completions]\n"
    )
    code = f"--tools {ROOT}/examples/counter_tools.py:multiply --reward noise.py:reward"
    flags = "--model_name gpt-nano --data rows.jsonl --max_steps 1 --num_samples_per_prompt 4"
    quiet = "--eval_interval 0 --test_limit 0 --report_to none --output_dir run"
    with pretend_gpu(card):
        run_script("grpo_tools.py", code, flags, CUDA, quiet)
    assert_ran_well(card, read_jsonl("run/metrics.jsonl"), capsys.readouterr().err)


@pytest.mark.slow
@on_each_card
@pytest.mark.parametrize(
    ("script", "own"),
    [
        (GRPO, "--top_p 0.9 --gradient_checkpointing"),
        (GAME, "--lora_rank 2 --critic separate --top_k 20"),
    ],
    ids=["all weights", "lora"],
)
def test_a_run_resumes_exactly_and_is_scored_as_on_a_cpu(script, own, card, capsys):
    pytest.importorskip("peft")
    own += " --lr_schedule constant --eval_interval 2 --eval_limit 1"
    scoring = "run/final --task task.py --num_samples 1 --limit 2 --reference model --items"
    with pretend_gpu(card):
        train(script, CUDA, own, "--max_steps 2", run="whole")
        train(script, CUDA, own)
        run_script(script, "--resume --output_dir run --max_steps 2")
        run_script("eval.py", scoring, "rounded.jsonl --device cuda")
        run_script("eval.py", scoring, "gpu.jsonl --device cuda --precision fp32")
    assert_ran_well(card, read_jsonl("run/metrics.jsonl"), capsys.readouterr().err)
    torch.testing.assert_close(weights_of("run/final"), weights_of("whole/final"), rtol=0, atol=0)
    run_script("eval.py", scoring, "cpu.jsonl --device cpu")
    on_gpu, on_cpu = ([x["completion"] for x in read_jsonl(f"{x}.jsonl")] for x in ("gpu", "cpu"))
    assert on_gpu == on_cpu
    assert [0 < abs(item["kl"]) < 1 for item in read_jsonl("rounded.jsonl")] == [True] * 2


def test_the_padded_path_trains_on_a_t4():
    with pretend_gpu(T4):
        (line,) = train(CUSTOM, CUDA, "--packing none --kl_coef 0.1")
    assert line["train/grad_norm"] > 0 and line["train/sampler_gap"] < 0.005


def test_a_t4_refuses_bf16_and_resumes_a_lora_run_that_had_it(capsys):
    pytest.importorskip("peft")
    write_task(SFT)
    train(SFT, "--precision bf16 --lora_rank 2")
    with pretend_gpu(T4):
        message = error_of(capsys, SFT, *flags_of(SFT, CUDA, "--precision bf16", run="other"))
        run_script(SFT, "--resume --output_dir run --max_steps 2 --device cuda --precision auto")
    assert "Tesla T4) has no bf16; use fp16" in message
    assert "train/loss_scale" in read_jsonl("run/metrics.jsonl")[1]


def test_weights_go_straight_to_the_gpu_and_new_tokens_are_those_of_a_cpu(monkeypatch):
    arrivals, read = [], PreTrainedModel.from_pretrained.__func__

    def watched(*args, **options):
        model, report = read(*args, **options)
        arrivals.append({weight.device.type for weight in model.parameters()})
        return model, report

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", classmethod(watched))
    how = {"special_tokens": {"sep_token": "<|sep|>"}, "kernels": "plain"}
    expected = trierl.load_policy("model", device="cpu", **how).model.state_dict()
    with pretend_gpu(T4):
        model = trierl.load_policy("model", device="cuda", **how).model
        assert all(weight.is_cuda for weight in model.parameters())
    assert arrivals == [{"cpu"}, {"cuda"}]
    assert model.lm_head.weight is model.get_input_embeddings().weight
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def gpu_policy(model, **options):
    model.generation_config.eos_token_id = 999
    policy = trierl.Policy(model.to("cuda"), character_tokenizer(), **options)
    policy.kernels.parts.remove(COMPILE)  # or each call would sample from a new copy
    return policy


def sampling_error(policy, **how):
    """How far the recorded log-probs are from those of the stock model as it is now."""
    (sample,) = trierl.sample(policy, ["ab"], max_new_tokens=4, **how)
    with torch.no_grad():
        expected = stock_logprobs(policy.model, sample, policy.temperature).cpu()
    return (torch.tensor(sample.logprobs) - expected).abs().max().item()


def test_a_token_is_drawn_inside_the_graph(model):
    with pretend_gpu(T4) as gpu:
        policy = gpu_policy(model, precision="fp16").frozen_copy()
        counts = []
        for tokens in (17, 2, 17):  # the first captures
            gpu.operations.clear()
            waits = gpu.waits
            trierl.sample(policy, ["ab"], max_new_tokens=tokens, samples_per_prompt=3)
            counts.append((gpu.operations.copy(), gpu.waits - waits))
    (short, short_waits), (long, long_waits) = counts[1:]
    per_token = {name: count / 15 for name, count in (long - short).items()}
    assert per_token == {"replay": 1, "copy_": 3, "add_": 1, "clone": 4}
    assert long_waits == short_waits


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_replays_follow_the_weights_and_the_temperature(model, precision):
    with pretend_gpu(T4):
        policy = gpu_policy(model, precision=precision)
        errors = [sampling_error(policy)]
        policy.model.lm_head.weight.data.mul_(1.5)
        errors.append(sampling_error(policy))
        policy.temperature = 0.5
        errors.append(sampling_error(policy))
        for weight in policy.model.parameters():
            weight.data = weight.data / 1.5
        errors.append(sampling_error(policy, greedy=True))
    assert max(errors) < 0.05 and GRAPHS in policy.kernels


# Planted faults, which show that the tests above can fail.


def test_it_finds_a_tensor_that_was_left_on_the_cpu(monkeypatch):
    monkeypatch.setattr(Batch, "per_token", lambda batch, x: x.flatten()[batch.sample_index.cpu()])
    with pytest.raises(AssertionError, match=f"mixed devices in mul, at .*{GRPO}"), pretend_gpu(T4):
        train(GRPO, CUDA)


def test_it_finds_bf16_on_a_t4(monkeypatch):
    monkeypatch.setattr("trierl.engine.precision.is_before_ampere", lambda device: False)
    with pytest.raises(AssertionError, match="bf16 in"), pretend_gpu(T4):
        train(SFT, CUDA, "--precision bf16")


def test_it_finds_a_wait_for_the_host_in_a_graph(model, capsys):
    model.model.norm.register_forward_hook(
        lambda _, inputs, output: output * (output.sum().item() != 0)
    )
    with pretend_gpu(A100):
        assert sampling_error(gpu_policy(model)) < 1e-4
    assert (
        "without CUDA graphs, and so more slowly: RuntimeError: called a sync"
        in capsys.readouterr().err
    )


def test_it_finds_a_graph_that_reads_old_weights(model, monkeypatch):
    prepare, first = graphs.DecodeGraphs.prepare, []

    def blind_to_new_weights(self, rows, width, kv_cache, weights, dtype):
        first.append(weights)
        prepare(self, rows, width, kv_cache, first[0], dtype)

    monkeypatch.setattr(graphs.DecodeGraphs, "prepare", blind_to_new_weights)
    with pretend_gpu(A100):
        policy = gpu_policy(model)
        assert sampling_error(policy) < 1e-4
        weight = policy.model.model.norm.weight
        weight.data = weight.data * 2
        assert sampling_error(policy) > 0.1
