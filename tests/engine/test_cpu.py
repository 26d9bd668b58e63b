import json
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import trierl
from tests.helpers import (
    GRPO,
    QUIET,
    ROOT,
    Operations,
    assert_matches_stock,
    assert_same_run,
    fixed_policy,
    packed_logprobs,
    run_script,
    stock_logprobs,
    tiny_model,
    values_and_gradient,
    write_noisy_task,
)
from trierl.engine import cpu_linear
from trierl.model import lora
from trierl.model.presets import character_tokenizer


@pytest.mark.skipif(not cpu_linear.IS_AVAILABLE, reason="it applies to x86 alone")
@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("adapter", [False, True])
def test_large_layers_through_onednn_match_the_stock_model(adapter, recomputes):

    model = tiny_model("llama", mlp_bias=True, **LARGE)
    torch.nn.init.normal_(model.model.layers[0].mlp.up_proj.bias, std=0.1)
    policy = trierl.Policy(model, character_tokenizer(), gradient_checkpointing=recomputes)
    if adapter:
        lora.add_lora(model, 2, 4, [], 0)
    with Operations() as operations:
        drawn = trierl.sample(policy.frozen_copy(), ["ab"], max_new_tokens=5, samples_per_prompt=3)
        assert_matches_stock(policy, drawn)
    assert "_linear_pointwise" in operations.names
    for sample in drawn:
        assert sample.logprobs == pytest.approx(stock_logprobs(model, sample).tolist(), abs=2e-5)


PAGE_FAULTS = """
import resource, runpy, torch
runpy.run_path({!r})["keep_freed_memory"]()
def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.ones(2**24)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
print(faults(), min(faults() for _ in range(20)))
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it applies to glibc alone")
@pytest.mark.parametrize("own_setting", [False, True])
def test_freed_memory_is_used_again_unless_the_allocator_is_tuned(own_setting, monkeypatch):
    if own_setting:
        monkeypatch.setenv("MALLOC_ARENA_MAX", "2")
    code = PAGE_FAULTS.format(str(ROOT / "trierl/model/cpu.py"))
    first, later = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert (later < first / 20) != own_setting


needs_bf16 = pytest.mark.skipif(not cpu_linear.has_bf16(), reason="this CPU has no bf16")
LARGE = {"intermediate_size": 2048, "vocab_size": 2048, "initializer_range": 0.05}


def relative_error(ours, exact):
    return ((ours.float() - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("kind", ["llama", "qwen2", "mistral", "gemma2"])
@pytest.mark.parametrize("adapter", [False, True])
def test_bf16_matches_the_stock_model_in_fp32(kind, adapter, monkeypatch):
    monkeypatch.setattr("trierl.engine.limits.logits_per_chunk", lambda budget: 2048 * 20)
    model = tiny_model(kind, mlp_bias=True, **LARGE)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.3)
    policy = trierl.Policy(model, character_tokenizer(), precision="bf16")
    if adapter:
        lora.add_lora(model, 2, 4, [], 0)
    with Operations() as operations:
        drawn = trierl.sample(policy, ["ab", "abcdefg"], max_new_tokens=16, samples_per_prompt=3)
    assert ("_reorder_linear_weight" in operations.names) == cpu_linear.has_bf16()
    exact = values_and_gradient(policy, torch.cat([stock_logprobs(model, x) for x in drawn]))
    logprobs, gradient = values_and_gradient(policy, packed_logprobs(policy, drawn))
    sampled = torch.tensor([x for sample in drawn for x in sample.logprobs])
    torch.testing.assert_close((logprobs, sampled), (exact[0], exact[0]), atol=0.01, rtol=0)
    assert relative_error(gradient, exact[1]) < 0.02


@needs_bf16
def test_packed_weights_follow_an_update_and_may_cover_only_some_layers(monkeypatch):
    monkeypatch.setattr(cpu_linear, "PACKED_BYTES", 2 * 2 * 32 * 2048)
    model = tiny_model("llama", **LARGE)
    policy = trierl.Policy(model, character_tokenizer(), precision="bf16")
    for _ in range(2):
        with Operations() as operations:
            (drawn,) = trierl.sample(policy, ["ab"], max_new_tokens=8)
        assert operations.names.count("_reorder_linear_weight") == 3  # with the output layer
        assert drawn.logprobs == pytest.approx(stock_logprobs(model, drawn).tolist(), abs=0.01)
        model.model.layers[0].mlp.up_proj.weight.data.neg_()


def test_bf16_does_not_round_large_logits():
    policy = fixed_policy({1: -100.0, 2: -100.2}, precision="bf16")  # bf16 steps by 0.5 there
    drawn = trierl.sample(policy, ["a"], max_new_tokens=1, samples_per_prompt=16)
    exact = torch.cat([stock_logprobs(policy.model, x) for x in drawn])
    assert [x.logprobs[0] for x in drawn] == pytest.approx(exact.tolist(), abs=1e-4)
    torch.testing.assert_close(packed_logprobs(policy, drawn), exact, atol=1e-4, rtol=0)


def save_model_for_bf16(monkeypatch):
    """`model`, which counts as large enough for bf16, on a CPU that is said to have it."""
    monkeypatch.setattr("trierl.model.building.has_bf16", lambda: True)
    monkeypatch.setattr("trierl.model.building.CPU_BF16_WEIGHTS", 2**18)
    tiny_model("llama", **LARGE).save_pretrained("model")
    character_tokenizer().save_pretrained("model")
    write_noisy_task()
    return f"--task task.py --batch_size 2 --max_new_tokens 4 --eval_limit 2 {QUIET}"


def recorded_precision(run):
    return json.loads(Path(run, "run.json").read_text())["flags"]["precision"]


@pytest.mark.skipif(not cpu_linear.IS_AVAILABLE, reason="it applies to x86 alone")
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--model_name model", "bf16"),
        ("--model_name model --precision fp32", "fp32"),
        ("--model_name model --packing none", "fp32"),
        ("--model_name gpt-nano", "fp32"),
    ],
)
def test_auto_is_bf16_only_on_the_tuned_path(flags, expected, monkeypatch, capsys):
    run_script(GRPO, save_model_for_bf16(monkeypatch), flags, "--max_steps 1 --output_dir run")
    assert f"(cpu, {expected}," in capsys.readouterr().err
    assert recorded_precision("run") == expected


@pytest.mark.skipif(not cpu_linear.IS_AVAILABLE, reason="it applies to x86 alone")
def test_a_resume_keeps_bf16_on_another_cpu_and_is_exact(monkeypatch):
    flags = save_model_for_bf16(monkeypatch), "--model_name model --lr_schedule constant"
    run_script(GRPO, *flags, "--max_steps 2 --eval_interval 1 --output_dir whole")
    run_script(GRPO, *flags, "--max_steps 1 --eval_interval 1 --output_dir run")
    monkeypatch.setattr("trierl.model.building.has_bf16", lambda: False)
    run_script(GRPO, "--resume --max_steps 2 --output_dir run")
    assert recorded_precision("run") == "bf16"
    assert_same_run(Path("whole"), Path("run"))


def test_a_run_that_recorded_auto_goes_on_in_fp32(monkeypatch, capsys):
    flags = save_model_for_bf16(monkeypatch), "--model_name model --output_dir run"
    run_script(GRPO, *flags, "--max_steps 1 --precision fp32")
    record = Path("run/run.json")
    stored = json.loads(record.read_text())
    stored["flags"]["precision"] = "auto"
    record.write_text(json.dumps({**stored, "format_version": 2}))
    assert recorded_precision("run") == "auto"
    run_script(GRPO, "--resume --max_steps 2 --output_dir run")
    assert recorded_precision("run") == "fp32"
    assert "--precision was" not in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_an_update_below_the_rounding_step_reaches_the_rounded_weights(precision):
    model = tiny_model("llama", **LARGE).bfloat16().float()  # as most checkpoints are saved
    policy = trierl.Policy(model, character_tokenizer(), precision=precision)
    optimizer = trierl.Optimizer(policy, grad_clip=0, weight_decay=0)
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.data.copy_((weight.sign() * 0.25 + weight).bfloat16())[0] = 0
    before, embeddings = weight.detach().clone(), model.lm_head.weight.detach().clone()
    optimizer.step(0.0)
    assert torch.equal(weight.to(policy.dtype).float(), before)
    assert torch.equal(model.lm_head.weight, embeddings)
    assert not weight[0].any()

    weight.grad = torch.ones_like(weight)
    start = weight.detach().clone()
    optimizer.step(1e-4)  # the step of bf16 is 2e-3 here, and that of fp16 2.4e-4
    exact, rounded = (weight - start).mean(), (weight.to(policy.dtype).float() - before).mean()
    assert exact < -5e-5
    assert rounded.item() == pytest.approx(exact.item(), rel=0.1)


@pytest.mark.parametrize(
    ("stored", "precision"),
    [(torch.bfloat16, "bf16"), (torch.bfloat16, "fp16"), (torch.float16, "fp16")],
)
def test_every_matrix_is_dithered_though_it_has_tiny_weights(stored, precision):
    model = tiny_model("llama")
    matrices = [weight for weight in model.model.layers.parameters() if weight.dim() == 2]
    for weight in matrices:
        weight.data[0] = torch.logspace(-10, -4, weight.shape[1])  # some are too fine for fp16
        weight.data.copy_(weight.to(stored))
    before = [weight.detach().clone() for weight in matrices]
    policy = trierl.Policy(model, character_tokenizer(), precision=precision)
    trierl.Optimizer(policy, grad_clip=0, weight_decay=0).step(0.0)
    for weight, start in zip(matrices, before, strict=True):
        assert (weight != start).float().mean() > 0.9
        assert torch.equal(weight.to(policy.dtype), start.to(policy.dtype))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_weights_off_the_grid_are_not_dithered(precision):
    policy = trierl.Policy(tiny_model("llama"), character_tokenizer(), precision=precision)
    before = {name: x.clone() for name, x in policy.model.state_dict().items()}
    trierl.Optimizer(policy, grad_clip=0, weight_decay=0).step(0.0)
    torch.testing.assert_close(policy.model.state_dict(), before, rtol=0, atol=0)


def test_fp32_weights_are_not_dithered():
    policy = trierl.Policy(tiny_model("llama").bfloat16().float(), character_tokenizer())
    before = {name: x.clone() for name, x in policy.model.state_dict().items()}
    trierl.Optimizer(policy, grad_clip=0, weight_decay=0).step(0.0)
    torch.testing.assert_close(policy.model.state_dict(), before, rtol=0, atol=0)
