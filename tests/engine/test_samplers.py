"""What every `Sampler` must do. vLLM's turn comes under `make test-vllm`."""

import copy
import random
from collections import Counter

import numpy as np
import pytest
import torch

import trierl
from tests.helpers import assert_same_samples, stock_outputs, tiny_model
from trierl import SamplingParams
from trierl.config import RLConfig
from trierl.model.completions import Request
from trierl.model.lora import checkpoint_weights
from trierl.model.presets import character_tokenizer
from trierl.model.samplers import attach_sampler, closing_samplers, connect_sampler, sampler_address
from trierl.model.sampling import complete, sampling_from

PROMPTS = ["Hello", "Hello there, this one is longer", "x" * 150]
SHAPE = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.1}  # as vLLM's kernels take


def random_state():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


class OwnSampler:
    """A user's class, with its own weights and only the two methods that `Sampler` needs."""

    def __init__(self, model):
        self._sampler = trierl.Policy(copy.deepcopy(model), character_tokenizer()).sampler()

    def generate(self, prompts, params, uniforms_of=None, *, choices=None, progress=None):
        return self._sampler.generate(prompts, params, uniforms_of, choices=choices)

    def load_weights(self, policy_weights, version):
        self._sampler.load_weights(policy_weights, version)


KINDS = ["builtin", "padded", "own", pytest.param("vllm", marks=pytest.mark.vllm)]
VLLM = RLConfig(sampler="vllm", device="cpu")


@pytest.fixture(scope="module", params=KINDS)
def policy(request):
    model = tiny_model("llama", **SHAPE, tie_word_embeddings=True)
    model.generation_config.update(top_k=2, repetition_penalty=5.0, do_sample=True)
    model.generation_config.eos_token_id = list(range(0, 256, 16))
    packing = "none" if request.param == "padded" else "trie"
    policy = trierl.Policy(model, character_tokenizer(), temperature=0.7, packing=packing)
    policy.kind = request.param
    with closing_samplers():
        if request.param == "own":
            policy.use_sampler(OwnSampler(model))
        if request.param == "vllm":
            before = random_state()
            attach_sampler(VLLM, policy)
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
        params = SamplingParams(1, policy.temperature)
        requests = [Request(prompts[i], params, np.float32([i / 8]), choices[i]) for i in range(8)]
        samples = complete(fast, requests)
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
        complete(fast, [Request((1,) * 510, SamplingParams(5))])


def test_more_prompt_tokens_than_one_prefill_takes(policy):
    samples = trierl.sample(policy, [f"{n} " * 110 for n in range(10, 30)], max_new_tokens=2)
    assert_stock_logprobs(policy, samples)


def step_to_the_end(sampler):
    """The samples by id, in the order that they ended."""
    ended = {}
    while sampler.unfinished:
        ended |= sampler.step().ended
    return ended


def test_requests_of_any_settings_and_arrival_get_the_samples_that_they_get_alone(policy):
    rng, requests = np.random.default_rng(0), []
    for _ in range(14):
        params = SamplingParams(
            int(rng.choice([1, 5, 40])),
            temperature=float(rng.choice([0.7, 0.7, 1.3])),
            top_k=int(rng.choice([0, 0, 5])),
            stop_token_ids=tuple(policy.stop_ids) if rng.random() < 0.5 else (),
            stop=[*"abcdefghij"] if rng.random() < 0.5 else (),
        )
        uniforms = rng.random(params.max_new_tokens, "f4") if rng.random() < 0.8 else None
        requests.append((policy.encode(PROMPTS)[rng.integers(3)], params, uniforms))
    with sampling_from(policy) as fast:
        sampler, ids, ended = fast.sampler(), [], {}
        for request in requests:
            ids.append(sampler.submit(*request))
            if rng.random() < 0.5:
                ended |= sampler.step().ended
        ended |= step_to_the_end(sampler)
        alone = [
            sampler.generate([prompt], params, None if uniforms is None else [uniforms].__getitem__)
            for prompt, params, uniforms in requests
        ]
    assert_same_samples([ended.pop(request_id) for request_id in ids], [x for (x,) in alone])
    assert not ended


def test_a_request_joins_the_running_batch_and_leaves_when_it_ends(policy):
    with sampling_from(policy) as fast:
        sampler, (first, second, _) = fast.sampler(), policy.encode(PROMPTS)
        long, ended = sampler.submit(first, SamplingParams(60)), sampler.step().ended
        short = sampler.submit(second, SamplingParams(3))
        ended |= step_to_the_end(sampler)
    runs_whole_batches = policy.kind in ("padded", "own")
    assert list(ended) == ([long, short] if runs_whole_batches else [short, long])
    assert [len(ended[x].completion_ids) for x in (long, short)] == [60, 3]


def test_sleep_cancels_what_is_unfinished_and_new_weights_wait_for_it(policy):
    sampler, prompts = policy.for_sampling().sampler(), policy.encode(PROMPTS)
    expected = sampler.generate(prompts, SamplingParams(4))
    sampler.submit(prompts[0], SamplingParams(30))
    sampler.submit(prompts[1], SamplingParams(40))
    sampler.step()
    with pytest.raises(trierl.UserError, match="load_weights needs an idle sampler"):
        sampler.load_weights([], 1)
    sampler.sleep()
    assert (sampler.unfinished, sampler.step().ended) == (0, {})
    sampler.wake()
    assert_same_samples(sampler.generate(prompts, SamplingParams(4)), expected)


@pytest.mark.parametrize("policy", KINDS[-1:], indirect=True)
def test_two_clients_of_one_server_each_sample_with_their_own_weights(policy):
    other = policy.trainable_copy()
    with torch.no_grad():
        for weight in other.model.parameters():
            weight.add_(0.05 * torch.randn_like(weight))
    connect_sampler(VLLM, other, torch.device("cpu"), sampler_address(VLLM, policy))
    samplers = [x.for_sampling().sampler() for x in (policy, other)]
    for sampler in samplers:
        sampler.submit(policy.encode(PROMPTS)[0], SamplingParams(40, temperature=0.7), np.ones(40))
        assert not sampler.step().ended
    for own, sampler in zip((policy, other), samplers, strict=True):
        (sample,) = step_to_the_end(sampler).values()
        assert_stock_logprobs(own, [sample])
    samplers[1].close()
    with pytest.raises(trierl.UserError, match="has been closed"):
        samplers[1].submit((1,), SamplingParams(1))


def test_a_checkpoints_buffers_are_among_the_weights_that_are_sent():
    model = tiny_model("llama")
    model.model.register_buffer("scale", torch.ones(1))
    assert dict(checkpoint_weights(model, torch.device("cpu"))).keys() == model.state_dict().keys()
