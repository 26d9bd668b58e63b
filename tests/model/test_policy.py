import pytest
import torch

import trierl
from tests.helpers import (
    EXACT,
    INEXACT,
    LLAMA_SHAPE,
    assert_logits_match_stock,
    assert_matches_stock,
    fixed_policy,
    packed_logprobs,
    random_samples,
    stock_logprobs,
    tiny_model,
    tiny_policy,
)
from trierl.engine.logprobs import OutputLayer
from trierl.engine.trie_attention import cut_blocks
from trierl.model.optimizer import cosine_schedule
from trierl.model.presets import character_tokenizer


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("packing", ["trie", "none"])
@pytest.mark.parametrize("kind", EXACT)
def test_both_paths_match_the_stock_model_in_values_and_gradients(kind, packing, seed):
    policy = tiny_policy(kind, packing=packing, temperature=[1.0, 0.7, 1.5][seed])
    assert policy.uses_trie == (packing == "trie")
    assert_matches_stock(policy, random_samples(seed))


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen3", "mistral", "gemma2"])
def test_tries_of_several_attention_blocks(kind):
    policy, samples = tiny_policy(kind, token_budget=5000), random_samples(7, 16, longest=200)
    (batch,) = policy.pack(samples)
    assert len(cut_blocks(batch.trie)[0]) > 1
    assert_matches_stock(policy, samples)


@pytest.mark.parametrize("packing", ["trie", "none"])
@pytest.mark.parametrize("budget", [1, 40, 100])
def test_any_token_budget_gives_the_same_gradient(budget, packing):
    policy, samples = tiny_policy(packing=packing, token_budget=budget), random_samples(3)
    assert len(policy.pack(samples)) > 1
    assert_matches_stock(policy, samples)


def test_logits_are_computed_in_chunks_and_only_where_needed(monkeypatch):
    monkeypatch.setattr("trierl.engine.limits.logits_per_chunk", lambda budget: 257 * 7)
    policy, samples = tiny_policy("gemma2"), random_samples(4)
    assert_matches_stock(policy, samples)
    rows, linear = [], OutputLayer.linear
    monkeypatch.setattr(OutputLayer, "linear", lambda x, h: rows.append(len(h)) or linear(x, h))
    packed_logprobs(policy, samples)
    predicting = {
        s.prompt_ids + s.completion_ids[:i] for s in samples for i in range(len(s.completion_ids))
    }
    assert (max(rows), sum(rows)) == (7, len(predicting))


@pytest.mark.parametrize("kind", INEXACT)
def test_models_that_a_trie_gets_wrong_fall_back_and_say_so(kind, capsys):
    policy = tiny_policy(kind)
    assert not policy.uses_trie
    assert "falls back to the slower --packing none" in capsys.readouterr().err
    assert_matches_stock(policy, random_samples(0, count=6))


@pytest.mark.parametrize("kind", [*EXACT, *INEXACT])
def test_bf16_weights_take_the_path_that_fp32_weights_take(kind):
    policy = trierl.Policy(tiny_model(kind).bfloat16(), character_tokenizer(), bf16=True)
    assert policy.uses_trie == (kind in EXACT)


def test_an_output_layer_with_a_bias_gets_its_gradient():
    policy = tiny_policy("phi")
    torch.nn.init.normal_(policy.model.lm_head.bias)
    assert policy.uses_trie
    assert_matches_stock(policy, random_samples(0))


@pytest.mark.parametrize("packing", ["trie", "none"])
@pytest.mark.parametrize("kind", ["phi", "gemma2", "granite"], ids=["bias", "softcap", "scale"])
def test_logits_that_are_asked_for_are_the_stock_models(kind, packing):
    policy, samples = tiny_policy(kind, packing=packing, temperature=0.7), random_samples(0, 6)
    if kind == "phi":
        torch.nn.init.normal_(policy.model.lm_head.bias)
    assert_logits_match_stock(policy, samples)


def test_logits_are_not_rounded_to_bf16():
    """Both are -100 in bf16, and they are the sum of two numbers that bf16 holds exactly."""
    policy = fixed_policy({1: -100.0, 2: -100.0}, bf16=True)
    with torch.no_grad():
        policy.model.transformer.ln_f.bias[1] = 1
        policy.model.lm_head.weight[:, 1] = 0
        policy.model.lm_head.weight[2, 1] = 0.125
    (sample,) = trierl.sample(policy.frozen_copy(), ["a"], max_new_tokens=1, greedy=True)
    assert (sample.completion_ids, sample.logprobs) == ((2,), pytest.approx([-0.632599], abs=1e-5))
    assert policy.logprobs(policy.pack([sample])[0]).item() == pytest.approx(-0.632599, abs=1e-5)


def test_a_window_that_only_the_stock_mask_applies_is_not_lost():
    model = tiny_model("phimoe", sliding_window=9, num_local_experts=3)
    policy, samples = trierl.Policy(model, character_tokenizer()), random_samples(0)
    expected = torch.cat([stock_logprobs(model, sample) for sample in samples])
    torch.testing.assert_close(packed_logprobs(policy, samples), expected, atol=2e-5, rtol=1e-4)


def test_longrope_is_kept_below_its_threshold():
    half = LLAMA_SHAPE["head_dim"] // 2
    rope = {"rope_type": "longrope", "short_factor": [1.0] * half, "long_factor": [4.0] * half}
    model = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=32)
    policy = trierl.Policy(model, character_tokenizer())
    assert_matches_stock(policy, random_samples(0))
    with pytest.raises(trierl.UserError, match="context of 32"):
        trierl.sample(policy, ["a" * 30], max_new_tokens=5)


def test_the_end_token_is_trained_when_it_is_also_the_pad_token():
    policy = tiny_policy("gpt2", packing="none")
    assert policy.model.generation_config.pad_token_id == 256
    (batch,) = policy.pack(policy.written_samples(["p", "a longer prompt"], ["ab", "c"]))
    assert batch.targets[batch.sample_index == 0].tolist() == [*policy.encode(["ab"])[0], 256]


def test_the_frozen_copy_follows_only_when_told():
    policy, samples = tiny_policy("gpt2"), random_samples(0)
    frozen, before = policy.frozen_copy(), packed_logprobs(policy, samples)
    before.sum().backward()
    trierl.Optimizer(policy, grad_clip=1, weight_decay=0).step(0.01)
    assert torch.equal(packed_logprobs(frozen, samples), before)
    assert not packed_logprobs(frozen, samples).requires_grad
    frozen.copy_from(policy)
    assert torch.equal(packed_logprobs(frozen, samples), packed_logprobs(policy, samples))
    assert frozen.version == 1


def test_bf16_keeps_fp32_master_weights_and_rotary_frequencies():
    policy = tiny_policy(bf16=True)
    frozen = policy.frozen_copy()
    assert {weight.dtype for weight in frozen.model.parameters()} == {torch.bfloat16}
    assert frozen.model.model.rotary_emb.inv_freq.dtype == torch.float32
    weight = policy.model.model.norm.weight
    weight.data.fill_(0.02)
    optimizer = trierl.Optimizer(policy, grad_clip=0, weight_decay=0)
    for _ in range(100):
        weight.sum().backward()
        optimizer.step(1e-5)
    assert weight[0].item() == pytest.approx(0.019, abs=1e-6)
    assert optimizer.adamw.state[weight]["exp_avg"].dtype == torch.float32


def test_optimizer_matches_adamw_with_clipping_also_on_a_step_with_no_gradient():
    policy, plain, sample = tiny_policy(), tiny_model("llama"), random_samples(0)[0]
    optimizer = trierl.Optimizer(policy, grad_clip=0.5, weight_decay=0.1)
    adamw = torch.optim.AdamW(plain.parameters(), lr=1e-3, weight_decay=0.1)
    for scale in (1.0, 0.0, 1e-3):
        if scale:
            (scale * stock_logprobs(policy.model, sample).sum()).backward()
        (scale * stock_logprobs(plain, sample).sum()).backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        adamw.step()
        adamw.zero_grad()
        assert optimizer.step(1e-3) == pytest.approx(norm.item(), rel=1e-4)
    torch.testing.assert_close(policy.model.state_dict(), plain.state_dict())


def test_a_gradient_that_is_not_finite_is_never_applied():
    policy = tiny_policy()
    (policy.model.lm_head.weight.sum() * float("nan")).backward()
    with pytest.raises(trierl.UserError, match="not finite"):
        trierl.Optimizer(policy, grad_clip=1, weight_decay=0).step(1e-3)
    assert policy.model.lm_head.weight.isfinite().all()


def test_cosine_schedule():
    assert [cosine_schedule(step, 3) for step in (1, 2, 3)] == pytest.approx([1, 0.75, 0.25])
    assert [cosine_schedule(step, 4, 2) for step in (1, 2, 3, 4)] == pytest.approx([0.5, 1, 1, 0.5])
