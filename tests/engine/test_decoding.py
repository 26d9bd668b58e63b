"""The scheduler and the paged KV cache, on the plain kernels."""

import numpy as np
import pytest
import torch

import trierl
from tests.helpers import (
    EXACT,
    Operations,
    assert_same_samples,
    fixed_policy,
    stock_logprobs,
    stopping_policy,
    tiny_model,
    tiny_policy,
    watch_preemptions,
    watch_widths,
)
from trierl import SamplingParams
from trierl.engine import builtin, model_runner
from trierl.engine.block_manager import BlockManager
from trierl.engine.builtin import BuiltinSampler
from trierl.engine.kv_cache import KVCache
from trierl.engine.paged_attention import GatherLayout
from trierl.engine.scheduler import Scheduler
from trierl.model.presets import character_tokenizer


def as_on_a_gpu(monkeypatch):
    """What --kernels plain does off a CPU: several tokens at a time, and gathered keys."""

    def gather(table, positions, *unused):
        return GatherLayout(torch.from_numpy(table), torch.from_numpy(positions))

    monkeypatch.setattr(builtin, "Scheduler", lambda *x, **y: Scheduler(*x, **y | {"lookahead": 5}))
    monkeypatch.setattr(model_runner, "sparse_layout", gather)
    monkeypatch.setattr("trierl.engine.paged_attention.GATHERED_ELEMENTS", 2000)


@pytest.fixture(params=["cpu", "gpu"])
def either_schedule(request, monkeypatch):
    if request.param == "gpu":
        as_on_a_gpu(monkeypatch)


def watch_capacities(monkeypatch):
    sizes, grow = [], BlockManager.grow
    monkeypatch.setattr(BlockManager, "grow", lambda x, size: sizes.append(size) or grow(x, size))
    return sizes


@pytest.mark.parametrize("kind", EXACT)
def test_refilled_slots_record_the_stock_logprobs(kind, either_schedule):
    policy = stopping_policy(kind, token_budget=16, temperature=0.8)
    prompts = ["a shared start", "a shared start, and more", "x", "yz"]
    samples = trierl.sample(policy, prompts, max_new_tokens=16, samples_per_prompt=5)
    assert {sample.stop_reason for sample in samples} == {"stop", "length"}
    for sample in samples:
        expected = stock_logprobs(policy.model, sample, 0.8).tolist()
        assert sample.logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seed", range(24))
def test_any_queue_gives_the_samples_of_generate(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    lengths = rng.choice([1, 2, 5, 30, 150], size=rng.integers(1, 12))
    prompts = ["".join(rng.choice(["a", "b"], size=length)) for length in lengths]
    prompts += prompts[:1] * rng.integers(4)
    how = {
        "max_new_tokens": int(rng.choice([1, 2, 9, 70])),
        "samples_per_prompt": int(rng.integers(1, 7)),
        "top_k": int(rng.choice([0, 0, 4])),
        "greedy": seed % 6 == 5,
        "top_p": 0.8 if seed % 4 == 1 else 1,
        "stop": ["e", "T"] if seed % 3 == 1 else [],
    }
    options = {"every": int(rng.choice([5, 40])), "temperature": float(rng.choice([0.1, 1]))}
    expected = trierl.sample(stopping_policy(packing="none", **options), prompts, **how)
    policy = stopping_policy(token_budget=int(rng.choice([1, 8, 30, 1000])), **options)
    assert_same_samples(trierl.sample(policy, prompts, **how), expected)
    as_on_a_gpu(monkeypatch)
    assert_same_samples(trierl.sample(policy, prompts, **how), expected)


@pytest.mark.parametrize("seed", range(4))
def test_preemption_changes_no_sample(seed, either_schedule, monkeypatch):
    preempted, policy = watch_preemptions(monkeypatch), stopping_policy("mistral", every=12)
    prompts, how = ["shared a", "shared b", "c"], {"max_new_tokens": 60, "samples_per_prompt": 20}
    expected = trierl.sample(policy, prompts, seed=seed, top_k=99, **how)
    assert not any(preempted)
    policy.cache_tokens = 75
    assert_same_samples(trierl.sample(policy, prompts, seed=seed, top_k=99, **how), expected)
    assert any(preempted)


def test_the_first_samples_are_each_left_room_for_half_their_limit():
    policy = tiny_policy()
    policy.cache_tokens, widths = 10 * (1 + 20), watch_widths(policy)
    sampler = policy.sampler()
    for token in range(30):
        sampler.submit((token,), SamplingParams(40))
    sampler.step()
    assert widths == [10]


@pytest.mark.parametrize("seed", range(8))
def test_a_kept_cache_gives_the_samples_of_an_empty_one_and_leaks_no_slot(seed, either_schedule):
    """Turns extend, cut and repeat earlier ones, in a cache that grows and has to evict."""
    rng, policy, cache = np.random.default_rng(seed), stopping_policy(every=9), KVCache()
    policy.cache_tokens, known = int(rng.choice([1, 60, 5000])), [(1,)]
    params = SamplingParams(6, stop_token_ids=tuple(policy.stop_ids))
    for _ in range(6):
        stems = [known[i] for i in rng.integers(len(known), size=rng.integers(1, 9))]
        stems = [x[: rng.integers(1, 2 * len(x) + 1)] for x in stems]
        prompts = [x + tuple(rng.integers(3, size=rng.integers(4)).tolist()) for x in stems]
        uniforms = rng.random((len(prompts), 6), "f4").__getitem__
        samples = policy.sampler(cache).generate(prompts, params, uniforms)
        assert_same_samples(samples, policy.sampler().generate(prompts, params, uniforms))
        assert cache.blocks.available == cache.blocks.capacity > 0
        known += [x.prompt_ids + x.completion_ids for x in samples]


@pytest.mark.parametrize("seed", range(6))
def test_requests_that_join_at_any_step_get_their_own_samples_and_leak_no_slot(
    seed, either_schedule
):
    """Their limits differ, and the cache grows, evicts and pre-empts under them."""
    rng, policy, cache = np.random.default_rng(seed), stopping_policy(every=25), KVCache()
    policy.cache_tokens, known = [1, 70, 5000][seed % 3], [(1,)]
    sampler, alone, ended = policy.sampler(cache), {}, {}
    while len(alone) < 16 or sampler.unfinished:
        if len(alone) < 16 and rng.random() < 0.4:
            prompt = known[rng.integers(len(known))] + tuple(rng.integers(3, size=2).tolist())
            params = SamplingParams(int(rng.integers(1, 25)), stop_token_ids=tuple(policy.stop_ids))
            uniforms = rng.random((1, params.max_new_tokens), "f4")
            (sample,) = policy.sampler().generate([prompt], params, uniforms.__getitem__)
            alone[sampler.submit(prompt, params, uniforms[0])] = sample
            known.append(sample.input_ids)
        else:
            ended |= sampler.step().ended
    assert_same_samples([ended[x] for x in alone], alone.values())
    assert cache.blocks.available == cache.blocks.capacity > 0


def test_the_model_is_stock_between_steps_and_closing_frees_a_kept_cache():
    policy, cache = tiny_policy(), KVCache()
    sampler, attention = policy.sampler(cache), policy.model.config._attn_implementation
    sampler.submit((1, 2, 3), SamplingParams(5))
    sampler.step()
    assert policy.model.config._attn_implementation == attention and torch.is_grad_enabled()
    with pytest.raises(trierl.UserError, match="generate needs an idle sampler"):
        sampler.generate([(1,)], SamplingParams(1))
    assert sampler.unfinished == 1 and cache.nbytes
    sampler.close()
    assert not cache.nbytes
    with pytest.raises(trierl.UserError, match="has been closed"):
        sampler.submit((1,), SamplingParams(1))


def test_a_later_turn_runs_only_its_new_tokens_until_the_weights_change():
    policy, params = tiny_policy(), SamplingParams(4)
    sampler, widths = policy.sampler(KVCache()), watch_widths(policy)
    (first,) = sampler.generate([(5,) * 50], params)
    turn, widths[:] = first.prompt_ids + first.completion_ids + (7, 8), []
    sampler.generate([turn], params)
    assert widths == [3, 1, 1, 1]

    other = tiny_model("llama", initializer_range=0.3)
    sampler.load_weights(other.named_parameters(), version=9)
    (sample,) = sampler.generate([turn], params)
    assert (widths[4], sample.policy_version) == (56, 9)
    assert sample.logprobs == pytest.approx(stock_logprobs(other, sample).tolist(), abs=1e-4)


def test_the_cache_is_given_back_after_sampling(monkeypatch):
    sampler, sizes = tiny_policy().sampler(), watch_capacities(monkeypatch)
    sampler.generate([(1, 2, 3)] * 4, SamplingParams(5))
    assert (sizes, sampler._kv_cache.nbytes) == ([3 + 4 * 5], 0)


@pytest.mark.parametrize("prompts", [30, 300])
def test_the_cache_keeps_to_the_budget_for_any_batch(monkeypatch, prompts, either_schedule):
    sizes, policy = watch_capacities(monkeypatch), stopping_policy(token_budget=40)
    widths, texts = watch_widths(policy), [f"{number:03} and so on" for number in range(prompts)]
    assert len(trierl.sample(policy, texts, max_new_tokens=8, samples_per_prompt=4)) == 4 * prompts
    assert 8 * 40 < sum(sizes) <= 16 * 40
    assert max(widths) <= 4 * 40


@pytest.mark.parametrize("budget", [200, 10])
def test_a_long_prompt_is_run_and_stored_once(monkeypatch, budget):
    sizes, policy = watch_capacities(monkeypatch), tiny_policy(token_budget=budget)
    widths = watch_widths(policy)
    assert len(trierl.sample(policy, ["a" * 398], max_new_tokens=2, samples_per_prompt=100)) == 100
    assert widths[0] == 398
    assert sum(widths[1:]) <= 100 + 100 // budget  # each refill runs the prompt's last token
    assert sum(sizes) <= 398 + 2 * 100


def test_waiting_samples_do_not_wait_for_the_longest():
    policy = fixed_policy({**dict.fromkeys(range(30), 0.0), 256: 1.0}, token_budget=160)
    widths, room = watch_widths(policy), 16 * 160 // 103  # for samples at their limit
    samples = trierl.sample(policy, [f"{n}" for n in range(400)], max_new_tokens=100)
    lengths = [len(x.completion_ids) for x in samples]
    in_waves = sum(max(lengths[start : start + room]) for start in range(0, 400, room))
    assert len(widths) < 0.5 * in_waves


def test_blocks_are_taken_as_tokens_come():
    """The cache has room for 4 samples at their limit, and they are mostly much shorter."""
    policy = fixed_policy({**dict.fromkeys(range(30), 0.0), 256: 1.0})
    policy.cache_tokens, widths = 2000, watch_widths(policy)
    trierl.sample(policy, ["a"], max_new_tokens=490, samples_per_prompt=400)
    assert max(widths) > 60


def watch_steps(monkeypatch):
    steps, decode = [], BuiltinSampler._decode

    def watched(*args):
        with Operations() as operations:
            steps.append(operations)
            return decode(*args)

    monkeypatch.setattr(BuiltinSampler, "_decode", watched)
    return steps


def test_no_step_on_a_cpu_copies_the_cache(monkeypatch):
    sizes, steps = watch_capacities(monkeypatch), watch_steps(monkeypatch)
    model = tiny_model("llama", head_dim=64, eos_token_id=999)
    policy = trierl.Policy(model, character_tokenizer())
    trierl.sample(policy, ["a" * 60, "b" * 60], max_new_tokens=40, samples_per_prompt=4)
    assert len(steps) >= 30
    assert max(x.largest_made for x in steps) < sizes[0] * 2 * 64 / 10  # one layer's keys


def test_one_long_prompt_does_not_pad_the_others(monkeypatch):
    steps = watch_steps(monkeypatch)
    trierl.sample(tiny_policy(), [*"abcdefgh", "z" * 500], max_new_tokens=2)
    assert max(x.largest_made for x in steps) < 9 * 4 * 500 / 3  # padded scores


@pytest.mark.parametrize(
    ("prompt", "cause"), [("abc", "token ids"), ((), "token ids"), ((1,) * 510, "context of 512")]
)
def test_the_sampler_refuses_a_prompt_that_it_cannot_run(prompt, cause):
    with pytest.raises(trierl.UserError, match=cause):
        tiny_policy().sampler().generate([(1,), prompt], trierl.SamplingParams(3))


def test_one_string_is_not_taken_for_a_list_of_prompts():
    with pytest.raises(trierl.UserError, match="list of strings"):
        trierl.sample(tiny_policy(), "abc", max_new_tokens=1)


def test_fused_kernels_on_padded_batches_say_that_they_are_off(capsys):
    assert not tiny_policy(packing="none", kernels="fused").kernels.parts
    assert "--packing none" in capsys.readouterr().err
