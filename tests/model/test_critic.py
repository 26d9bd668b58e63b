"""Values, entropy and top-k on both paths, against one unpadded row through the stock model."""

import math
from collections import Counter

import pytest
import torch

import trierl
from tests.helpers import (
    EXACT,
    INEXACT,
    fixed_policy,
    packed_logprobs,
    random_samples,
    stock_outputs,
    tiny_model,
    tiny_policy,
)
from trierl.model.presets import character_tokenizer

PROMPTS = ["ab", "abc", "a longer prompt"]


def assert_ppo_outputs_match_stock(policy, samples, mode):
    critic = trierl.Critic(policy, mode)
    with torch.no_grad():
        for weight in critic.parameters():  # a separate body then differs from the policy
            weight += 0.1 * torch.randn_like(weight)

    def packed(batch):
        output = policy.outputs(batch, entropy=True)
        values = critic(batch, output.hidden), critic(batch)
        return torch.stack([output.logprobs, output.entropy, *values], dim=1)

    def stock(sample):
        logprobs, entropy, hidden = stock_outputs(policy.model, sample, policy.temperature)
        if mode == "separate":
            ids = torch.tensor([sample.input_ids], device=policy.device)
            hidden = critic.body(input_ids=ids).last_hidden_state[0, -len(logprobs) :]
        values = hidden @ critic.weight + critic.bias
        return torch.stack([logprobs, entropy, values, values], dim=1)

    tables = packed_logprobs(policy, samples, packed), torch.cat([stock(s) for s in samples])
    weights, mix = [*policy.model.parameters(), *critic.parameters()], torch.randn_like(tables[0])
    actual, expected = (
        (table, torch.autograd.grad((table * mix).mean(), weights, materialize_grads=True))
        for table in tables
    )
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("packing", ["trie", "none"])
@pytest.mark.parametrize("kind", EXACT)
def test_a_shared_critic_and_entropy_match_the_stock_model(kind, packing):
    policy = tiny_policy(kind, packing=packing, temperature=0.7, token_budget=100)
    assert_ppo_outputs_match_stock(policy, random_samples(0, count=10), "shared")


@pytest.mark.parametrize("kind", INEXACT)
def test_a_critic_works_on_models_that_fall_back(kind):
    assert_ppo_outputs_match_stock(tiny_policy(kind), random_samples(0, count=3), "shared")


@pytest.mark.parametrize("mode", ["shared", "separate"])
@pytest.mark.parametrize("top_k", [0, 5])
@pytest.mark.parametrize("packing", ["trie", "none"])
def test_sampled_tokens_match_the_stock_model_in_chunks(packing, top_k, mode, monkeypatch):
    monkeypatch.setattr("trierl.engine.limits.logits_per_chunk", lambda budget: 257 * 7)
    policy = tiny_policy("gpt2", packing=packing, temperature=1.3)
    samples = trierl.sample(policy, PROMPTS, max_new_tokens=5, samples_per_prompt=4, top_k=top_k)
    assert_ppo_outputs_match_stock(policy, samples, mode)
    (batch,) = policy.pack(samples)
    torch.testing.assert_close(policy.logprobs(batch), batch.old_logprobs, atol=2e-5, rtol=0)


def test_top_k_draws_and_scores_from_one_distribution():
    policy = fixed_policy({1: 1.0, 2: 0.0, 3: -0.1}, temperature=0.5)
    samples = trierl.sample(policy, ["a"], max_new_tokens=1, samples_per_prompt=2000, top_k=2)
    counts = Counter(sample.completion_ids[0] for sample in samples)
    assert counts.keys() == {1, 2}
    assert counts[1] / 2000 == pytest.approx(math.exp(-0.126928), abs=0.025)
    expected = tensor_of(samples, {1: -0.126928, 2: -2.126928})
    torch.testing.assert_close(torch.tensor([s.logprobs[0] for s in samples]), expected)
    torch.testing.assert_close(packed_logprobs(policy, samples[:50]), expected[:50])

    # Token 2 has now left the top two, and its ratio is still finite.
    moved = fixed_policy({1: 1.0, 2: -5.0, 3: 9.0}, temperature=0.5)
    expected = tensor_of(samples[:50], {1: -6.1e-6, 2: -12.000006})
    torch.testing.assert_close(packed_logprobs(moved, samples[:50]), expected)


def tensor_of(samples, by_token):
    return torch.tensor([by_token[sample.completion_ids[0]] for sample in samples])


def test_top_k_gives_the_same_samples_on_both_paths_and_a_huge_k_is_none():
    def draw(packing, top_k):
        policy = tiny_policy(packing=packing)
        samples = trierl.sample(policy, PROMPTS, max_new_tokens=6, top_k=top_k)
        return [sample.completion_ids for sample in samples]

    assert draw("trie", 4) == draw("none", 4) != draw("trie", 0) == draw("trie", 10**6)


def test_an_impossible_token_adds_no_entropy():
    policy = fixed_policy({1: 0.0, 2: 0.0})
    hook = torch.zeros(257).index_fill(0, torch.tensor(3), -math.inf)
    policy.model.lm_head.register_forward_hook(lambda _, __, logits: logits + hook)
    (batch,) = policy.pack([trierl.Sample((5,), (1,))])
    entropy = policy.outputs(batch, entropy=True).entropy
    entropy.sum().backward()
    assert entropy.item() == pytest.approx(math.log(2))
    assert policy.model.lm_head.weight.grad.isfinite().all()


def test_a_rollout_has_each_samples_kl_and_values_in_its_own_row():
    policy, reference = tiny_policy("gpt2"), tiny_policy("llama", token_budget=12).frozen_copy()
    policy.stop_ids = list(range(60))  # so that lengths differ
    critic = trierl.Critic(policy, "shared")
    critic.weight.data.normal_()
    samples = trierl.sample(policy, PROMPTS, max_new_tokens=6, samples_per_prompt=3)
    rollout = trierl.measure_rollout(samples, reference, critic)
    assert not rollout.mask.all()
    assert not rollout.kl[~rollout.mask].any()
    for row, sample in enumerate(samples):
        logprobs, _, hidden = stock_outputs(policy.model, sample)
        expected = logprobs - stock_outputs(reference.model, sample)[0], hidden @ critic.weight
        actual = rollout.kl[row, rollout.mask[row]], rollout.values[row, rollout.mask[row]]
        torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("mode", ["shared", "separate"])
def test_the_value_loss_moves_the_policy_only_when_the_critic_is_shared(mode):
    policy = tiny_policy()
    critic, before = trierl.Critic(policy, mode), policy.frozen_copy()
    optimizer = trierl.Optimizer(
        policy, critic=critic, grad_clip=1, weight_decay=0, value_head_lr_scale=10
    )
    (batch,) = policy.pack(random_samples(0))
    for step in range(2):
        (critic(batch, policy.outputs(batch).hidden) - 1).square().mean().backward()
        optimizer.step(1e-3)
        assert step or critic.bias.item() == pytest.approx(1e-2)
    start = before.model.model.norm.weight
    assert torch.equal(policy.model.model.norm.weight, start) == (mode == "separate")
    assert mode == "shared" or not torch.equal(critic.body.norm.weight, start)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("mode", ["shared", "separate"])
def test_ppo_outputs_on_a_gpu(mode):
    policy = trierl.Policy(tiny_model("gpt2").cuda(), character_tokenizer())
    samples = trierl.sample(policy, PROMPTS, max_new_tokens=9, samples_per_prompt=4, top_k=20)
    assert_ppo_outputs_match_stock(policy, samples, mode)
