"""LoRA's base in bf16 or in 4 bits, and the merged copy that samples."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import trierl
from tests.every_script import SFT, flags_of, state_of, train, write_model, write_task
from tests.helpers import (
    CUSTOM,
    GAME,
    GRPO,
    assert_matches_stock,
    assert_same_samples,
    error_of,
    eval_json,
    packed_logprobs,
    random_samples,
    run_script,
    stock_logprobs,
    tiny_model,
    weights_of,
)
from tests.model.test_lora import adapted
from trierl.model import lora

LORA = "--lora_rank 2 --learning_rate 1e-2"
WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}  # 4-bit blocks have 64 weights


@pytest.fixture(autouse=True)
def far_from_other_tests(isolated, monkeypatch):
    """A lost base is looked for by content, two folders up, where other tests save the same one."""
    Path("far/away").mkdir(parents=True)
    monkeypatch.chdir("far/away")


@pytest.fixture
def trained(monkeypatch):
    """The policies that scripts have trained."""
    policies, init = [], trierl.Optimizer.__init__

    def watched(optimizer, policy, **options):
        policies.append(policy)
        init(optimizer, policy, **options)

    monkeypatch.setattr(trierl.Optimizer, "__init__", watched)
    return policies


@pytest.mark.parametrize("kind", ["gpt2", "qwen2"])
def test_a_merged_copy_samples_as_the_adapters_do_and_follows_them(kind):
    policy, how = adapted(kind), {"max_new_tokens": 6, "samples_per_prompt": 3}
    frozen, base = policy.frozen_copy(), dict(tiny_model(kind).state_dict())
    frozen.merges_lora = True
    for _ in range(2):
        frozen.copy_from(policy)
        samples = trierl.sample(frozen, ["ab", "c"], **how)
        assert_same_samples(samples, trierl.sample(policy, ["ab", "c"], **how))
        assert samples[0].policy_version == policy.version
        packed_logprobs(policy, samples).sum().backward()
        trierl.Optimizer(policy, grad_clip=1, weight_decay=0).step(0.05)
    policy.merges_lora = True
    merged = frozen.for_sampling().model
    assert merged is policy.for_sampling().model  # one copy serves both
    assert merged.state_dict().keys() == base.keys()
    assert merged.lm_head.weight is policy.model.lm_head.weight
    for name, weight in policy.model.state_dict().items():
        assert lora.is_adapter_weight(name) or weight.equal(base[name.replace(".base_layer", "")])


def test_the_base_is_bf16_and_the_adapters_and_the_saved_sum_are_fp32(trained):
    (line,) = train(GRPO, "--lora_rank 2 --learning_rate 1e-5 --precision bf16")
    assert line["train/sampler_gap"] < 0.05  # on so small a model, both may round alike
    (policy,) = trained
    assert policy.merges_lora
    for name, weight in policy.model.named_parameters():
        assert weight.dtype == (torch.float32 if ".lora_" in name else torch.bfloat16)
    layer, name = policy.model.transformer.h[0].mlp.c_fc, "transformer.h.0.mlp.c_fc.weight"
    learned = weights_of("run/final")[name] - weights_of("model")[name].bfloat16().float()
    assert 0 < learned.abs().max() < 1e-4  # far below bf16's step at these weights
    torch.testing.assert_close(learned, layer.get_delta_weight("default"), atol=1e-7, rtol=0)
    loaded = AutoModelForCausalLM.from_pretrained("run/final").state_dict()[name]
    assert loaded.equal(weights_of("run/final")[name])


def test_a_run_whose_base_was_fp32_resumes_in_bf16_and_still_knows_its_base(capsys):
    train(GRPO, LORA)
    state = state_of("run/checkpoint-1")
    del state["saved"]["adapter"]["bf16"]  # as a7691d6 wrote it, at any precision
    torch.save(state, "run/checkpoint-1/state.pt")
    shutil.copytree("run", "other")
    run_script(GRPO, "--resume --output_dir run --max_steps 2 --precision bf16")
    run_script(GRPO, "--resume --output_dir run --max_steps 3 --precision fp32")
    assert state_of("run/checkpoint-3")["policy_version"] == 3
    write_model(tiny_model("gpt2", initializer_range=0.2001))
    resume = "--resume --output_dir other --max_steps 2 --precision bf16"
    assert "no longer the model" in error_of(capsys, GRPO, resume)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "script", "more"),
    [
        ("llama", CUSTOM, "--kl_coef 0.1 --lora_targets q_proj"),
        ("llama", GAME, "--critic separate --gradient_checkpointing"),
        ("gpt2", GRPO, ""),
    ],
)
def test_a_4bit_run_resumes_exactly_and_saves_the_model_that_it_trained(
    kind, script, more, trained
):
    pytest.importorskip("bitsandbytes")
    write_model(tiny_model(kind, **(WIDE if kind == "llama" else {"hidden_size": 64})))
    flags = LORA, more, "--load_in_4bit --max_steps 2 --save_interval 1"
    assert all(line["train/sampler_gap"] < 1e-4 for line in train(script, *flags))
    policy, samples = trained[0], random_samples(0, count=3)
    stored = {
        w.dtype for name, w in policy.model.named_parameters() if "mlp" in name and w.dim() > 1
    }
    assert torch.uint8 in stored and policy.uses_trie
    assert_matches_stock(policy, samples)

    expected = stock_logprobs(policy.model, samples[0])
    again = trierl.load_policy("run/final", device="cpu", load_in_4bit=True)
    for model in (AutoModelForCausalLM.from_pretrained("run/final"), again.model):
        torch.testing.assert_close(stock_logprobs(model, samples[0]), expected, atol=1e-4, rtol=0)
    start = trierl.load_policy("model", device="cpu", load_in_4bit=True)
    assert (stock_logprobs(start.model, samples[0]) - expected).abs().max() > 0.01

    then = weights_of(shutil.move("run/final", "then"))
    shutil.rmtree("run/checkpoint-2")
    run_script(script, "--resume --output_dir run")
    torch.testing.assert_close(weights_of("run/final"), then, atol=0, rtol=0)


def test_rl_in_4_bits_goes_on_from_the_adapter_of_its_sft(capsys):
    pytest.importorskip("bitsandbytes")
    write_model(tiny_model("llama", **WIDE))
    train(SFT, LORA, "--load_in_4bit --max_steps 3", run="sft")
    flags = "--sft_model_path sft --load_in_4bit --learning_rate 1e-9"
    train(GRPO, flags, "--lora_rank 2")
    torch.testing.assert_close(weights_of("run/final"), weights_of("sft/final"), atol=1e-6, rtol=0)
    whole, small = (eval_json(capsys, "run --task task.py", x) for x in ("", "--load_in_4bit"))
    assert whole == small
    other = flags_of(GRPO, flags, "--lora_rank 4", run="other")
    assert "pass its --lora_rank 2" in error_of(capsys, GRPO, *other)
    resume = "--resume --output_dir run --no-load_in_4bit"
    assert "--load_in_4bit True, which cannot change" in error_of(capsys, GRPO, resume)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("", "also pass --lora_rank"), ("--lora_rank 2 --model_name gpt-nano", "folder or a hub id")],
)
def test_4_bits_where_they_cannot_work(flags, cause, capsys):
    write_task(GRPO)
    assert cause in error_of(capsys, GRPO, *flags_of(GRPO, "--load_in_4bit", flags))
    assert not Path("run").exists()


def test_a_4_bit_model_whose_values_stay_fp32_samples_in_bf16():
    write_model(tiny_model("gpt_neox", hidden_size=64, intermediate_size=128))
    policy = trierl.load_policy("model", load_in_4bit=True, precision="bf16", device="cpu")
    for layer in policy.model.gpt_neox.layers:  # CUDA's autocast runs LayerNorm in fp32
        layer.input_layernorm.register_forward_hook(lambda module, inputs, output: output.float())
    (sample,) = trierl.sample(policy, ["ab"], max_new_tokens=4)
    assert packed_logprobs(policy, [sample]).tolist() == pytest.approx(sample.logprobs, abs=0.1)


def test_an_adapter_whose_base_is_gone_says_so():
    train(GRPO, LORA)
    shutil.rmtree("model")
    with pytest.raises(trierl.UserError, match=r"the adapter \S+ needs its base model"):
        trierl.load_policy("run/final/adapter")
