"""What every `Sampler` must do. vLLM's turn comes under `make test-vllm`."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import stock_outputs, tiny_model

import trierl
from trierl.config import RLConfig
from trierl.model.lora import checkpoint_weights
from trierl.model.presets import character_tokenizer
from trierl.model.sampling import complete, sampling_from
from trierl.model.vllm import attach_vllm, ending_vllm

PROMPTS = ["Hello", "Hello there, this one is longer", "x" * 150]
SHAPE = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.1}  # as vLLM's kernels take


def random_state():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@pytest.fixture(scope="module", params=["builtin", pytest.param("vllm", marks=pytest.mark.vllm)])
def policy(request):
    model = tiny_model("llama", **SHAPE, tie_word_embeddings=True)
    model.generation_config.update(top_k=2, repetition_penalty=5.0, do_sample=True)
    model.generation_config.eos_token_id = list(range(0, 256, 16))
    policy = trierl.Policy(model, character_tokenizer(), temperature=0.7)
    with ending_vllm():
        if request.param == "vllm":
            before = random_state()
            attach_vllm(RLConfig(sampler="vllm", device="cpu"), policy)
            assert random_state() == before
        yield policy


def assert_stock_logprobs(policy, samples):
    for sample in samples:
        expected = stock_outputs(policy.model, sample, policy.temperature)[0]
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("top_k", [0, 5])
def test_log_probs_are_those_of_the_distribution_that_was_sampled(policy, top_k):
    samples = trierl.sample(policy, PROMPTS, max_new_tokens=9, samples_per_prompt=6, top_k=top_k)
    assert [x.prompt_ids for x in samples[::6]] == policy.encode(PROMPTS)
    assert all(x.candidates is None or x.candidates.shape[1] == 5 for x in samples)
    assert_stock_logprobs(policy, samples)
    assert {x.stop_reason for x in samples} == {"stop", "length"}
    for sample in samples:
        *written, last = sample.completion_ids
        assert (last in policy.stop_ids) == (sample.stop_reason == "stop")
        assert not {*written} & {*policy.stop_ids} and len(written) < 9


def test_greedy_takes_the_likeliest_token_and_a_stop_string_ends_it(policy):
    (sample,) = trierl.sample(policy, PROMPTS[:1], max_new_tokens=5, greedy=True)
    logits = policy.model(torch.tensor([sample.input_ids])).logits[0, len(sample.prompt_ids) - 1 :]
    assert tuple(logits.argmax(1).tolist()) == sample.completion_ids
    stopped = trierl.sample(
        policy, PROMPTS, max_new_tokens=30, samples_per_prompt=9, stop=[*"abcde"]
    )
    assert not any({*"abcde"} & {*x.text[:-1]} for x in stopped)
    assert any(x.text.endswith((*"abcde",)) and x.stop_reason == "stop" for x in stopped)


def test_draws_follow_our_seed_and_index_alone_and_have_the_right_frequencies(policy):
    def draw(count, **how):
        samples = trierl.sample(policy, ["a"], max_new_tokens=4, samples_per_prompt=count, **how)
        return [x.completion_ids for x in samples]

    before, first = random_state(), draw(400, top_k=3)
    assert random_state() == before
    assert draw(3, top_k=3, first_index=5) == first[5:8] != draw(8, top_k=3, seed=1)[5:]
    top = policy.model(torch.tensor(policy.encode(["a"]))).logits[0, -1].topk(3)
    counts = Counter(ids[0] for ids in first)
    shares = [counts[token] / 400 for token in top.indices.tolist()]
    assert shares == pytest.approx((top.values / 0.7).softmax(0).tolist(), abs=0.08)
    assert {ids[0] for ids in draw(20, top_p=1e-3)} == {top.indices[0].item()}


def test_a_menu_limits_the_token(policy):
    choices = np.array([[5, 9, 40], [70, 3, -1]] * 4)
    with sampling_from(policy) as fast:
        prompts = policy.encode(["Pick"] * 8)
        samples = complete(fast, prompts, 1, lambda i: np.float32([i / 8]), choices=choices)
    for sample, menu in zip(samples, choices, strict=True):
        valid = menu[menu >= 0].tolist()
        logits = policy.model(torch.tensor([sample.prompt_ids])).logits[0, -1, valid] / 0.7
        expected = logits.log_softmax(0)[valid.index(sample.completion_ids[0])].item()
        assert sample.logprobs == pytest.approx([expected], abs=1e-3)
        assert sample.candidates.tolist() == [menu.tolist()] and sample.stop_reason == "stop"


def test_new_weights_take_effect_and_no_old_prefix_is_used(policy):
    trierl.sample(policy, PROMPTS, max_new_tokens=2)
    with torch.no_grad():
        for weight in policy.model.parameters():
            weight.add_(0.05 * torch.randn_like(weight))
    policy.version += 1
    samples = trierl.sample(policy, PROMPTS, max_new_tokens=4)
    assert_stock_logprobs(policy, samples)
    assert {x.policy_version for x in samples} == {policy.version}


def test_a_prompt_past_the_context_is_refused(policy):
    with sampling_from(policy) as fast, pytest.raises(trierl.UserError, match="context of 512"):
        complete(fast, [(1,) * 510], 5)


def test_more_prompt_tokens_than_one_prefill_takes(policy):
    samples = trierl.sample(policy, [f"{n} " * 110 for n in range(10, 30)], max_new_tokens=2)
    assert_stock_logprobs(policy, samples)


def test_a_checkpoints_buffers_are_among_the_weights_that_are_sent():
    model = tiny_model("llama")
    model.model.register_buffer("scale", torch.ones(1))
    assert dict(checkpoint_weights(model, torch.device("cpu"))).keys() == model.state_dict().keys()
