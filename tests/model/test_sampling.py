import math
from collections import Counter
from itertools import product

import pytest
import torch

import trierl
from tests.helpers import EXACT, INEXACT, fixed_policy, stock_logprobs, tiny_model, tiny_policy
from trierl.engine.draws import draw
from trierl.model.presets import character_tokenizer

PROMPTS = ["shared start, one", "shared start, another", "x", "shared", "x"]
both_paths = pytest.mark.parametrize("packing", ["trie", "none"])


@pytest.mark.parametrize("kind", [*EXACT, *INEXACT])
def test_recorded_logprobs_are_the_stock_models_so_the_first_ratio_is_one(kind):
    model = tiny_model(kind)
    model.generation_config.eos_token_id = list(range(0, 256, 25))  # samples end at many lengths
    policy = trierl.Policy(model, character_tokenizer(), temperature=0.8)
    samples = trierl.sample(policy.frozen_copy(), PROMPTS, max_new_tokens=14, samples_per_prompt=3)
    assert {sample.stop_reason for sample in samples} == {"stop", "length"}
    for sample in samples:
        expected = stock_logprobs(model, sample, 0.8).tolist()
        assert sample.logprobs == pytest.approx(expected, abs=1e-4)
    for batch in policy.pack(samples):
        torch.testing.assert_close(policy.logprobs(batch), batch.old_logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("greedy", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral"])
def test_packing_and_budget_do_not_change_the_samples(kind, greedy):
    prompts = PROMPTS + [f"{letter} long prompt " * 6 for letter in "abcd"]

    def completions(**options):
        policy = tiny_policy(kind, temperature=0.3, **options)
        drawn = trierl.sample(
            policy, prompts, max_new_tokens=8, samples_per_prompt=4, greedy=greedy
        )
        return [sample.completion_ids for sample in drawn]

    assert completions() == completions(packing="none") == completions(token_budget=12)


def test_each_seed_and_step_has_its_own_samples():
    policy = tiny_policy()
    drawn = [
        trierl.sample(policy, ["a"], max_new_tokens=8, seed=seed, step=step)[0].completion_ids
        for seed, step in [(0, 0), (0, 1), (1, 0), (0, 0)]
    ]
    assert len(set(drawn)) == 3
    assert drawn[0] == drawn[3]


@both_paths
def test_frequencies_of_whole_completions_match_the_model(packing):
    model = tiny_model("llama", vocab_size=5, eos_token_id=4)
    tokenizer = character_tokenizer()
    tokenizer.eos_token = None
    policy, draws = trierl.Policy(model, tokenizer, packing=packing, temperature=1.3), 12_000
    samples = trierl.sample(policy, ['!"#'], max_new_tokens=3, samples_per_prompt=draws)
    counts = Counter(sample.completion_ids for sample in samples)
    outcomes = {ids[: ids.index(4) + 1] if 4 in ids else ids for ids in product(range(5), repeat=3)}
    assert counts.keys() <= outcomes
    chi_square = 0
    for ids in outcomes:
        logprob = stock_logprobs(model, trierl.Sample((0, 1, 2), ids), 1.3).sum()
        expected = draws * logprob.exp().item()
        chi_square += (counts[ids] - expected) ** 2 / expected
    assert len(outcomes) == 85
    assert chi_square < 130  # the 99.9th percentile for 84 degrees of freedom


@both_paths
def test_temperature_applies_in_the_sampler_and_the_policy(packing):
    policy = fixed_policy({0: 1.0, 1: 0.0}, temperature=0.5, packing=packing)
    (sample,) = trierl.sample(policy.frozen_copy(), ["a"], max_new_tokens=1, greedy=True)
    assert sample.logprobs == pytest.approx([-0.126928], abs=1e-6)
    assert sample.entropy == pytest.approx(0.365334, abs=1e-6)
    assert policy.logprobs(policy.pack([sample])[0]).item() == pytest.approx(-0.126928, abs=1e-6)


@both_paths
def test_any_stop_id_finishes_a_sample_even_at_the_limit(packing):
    policy = fixed_policy({7: 0.0, 106: 0.0}, stop_ids=[1, 106], packing=packing)
    samples = trierl.sample(policy, ["a"], max_new_tokens=2, samples_per_prompt=40)
    outcomes = {(s.completion_ids, s.stop_reason, s.text) for s in samples}
    assert outcomes == {((106,), "stop", ""), ((7, 106), "stop", "("), ((7, 7), "length", "((")}


def test_shared_prefixes_run_once_and_finished_samples_leave():
    policy, positions = fixed_policy({7: 1.0, 8: 0.0, 256: 0.0}), []
    embedding = policy.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: positions.append(inputs[0].numel()))
    samples = trierl.sample(policy, PROMPTS, max_new_tokens=6, samples_per_prompt=8)
    prefixes = {s.input_ids[: i + 1] for s in samples for i in range(len(s.input_ids))}
    # "shared" is a prefix of other prompts, but none of its completions follows them.
    assert sum(positions) == len(prefixes)


@both_paths
def test_settings_saved_with_a_checkpoint_are_ignored(packing):
    model = tiny_model("llama")
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=9.0, min_length=30)
    model.save_pretrained("model")
    character_tokenizer().save_pretrained("model")
    loaded = trierl.load_policy("model", packing=packing, device="cpu")
    drawn = [
        trierl.sample(policy, PROMPTS, max_new_tokens=20, samples_per_prompt=2)
        for policy in (loaded, tiny_policy(packing=packing))
    ]
    assert drawn[0] == drawn[1]


def test_bf16_logits_reach_the_whole_of_a_large_vocabulary():
    policy = fixed_policy({}, vocab_size=150_000, bf16=True).frozen_copy()
    samples = trierl.sample(policy, ["a"], max_new_tokens=1, samples_per_prompt=3000)
    assert len({sample.completion_ids for sample in samples}) > 2900
    assert samples[0].logprobs[0] == pytest.approx(-math.log(150_000), abs=1e-4)


@both_paths
@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2"])
def test_the_bf16_sampler_stays_close_to_the_policy(kind, packing):
    policy = tiny_policy(kind, bf16=True, packing=packing)
    samples = trierl.sample(policy.frozen_copy(), PROMPTS, max_new_tokens=6, samples_per_prompt=2)
    (batch,) = policy.pack(samples)
    logprobs = policy.logprobs(batch)
    assert 0 < (logprobs - batch.old_logprobs).abs().mean() < 0.05
    logprobs.sum().backward()
    assert {weight.grad.dtype for weight in policy.model.parameters()} == {torch.float32}


@pytest.mark.parametrize(("prompt", "message"), [("", "empty"), ("a" * 510, "context of 512")])
def test_impossible_prompts(prompt, message):
    with pytest.raises(trierl.UserError, match=message):
        trierl.sample(tiny_policy(), ["fine", prompt], max_new_tokens=3)


@both_paths
def test_top_p_draws_from_the_nucleus_and_records_what_the_trainer_scores(packing):
    shares = {1: 0.5, 2: 0.3, 3: 0.15, 4: 0.05}
    policy = fixed_policy({token: math.log(x) for token, x in shares.items()}, packing=packing)
    samples = trierl.sample(policy, ["a"], max_new_tokens=1, samples_per_prompt=2000, top_p=0.7)
    counts = Counter(sample.completion_ids[0] for sample in samples)
    assert counts.keys() == {1, 2}
    assert counts[1] / 2000 == pytest.approx(0.625, abs=0.035)
    (batch,) = policy.pack(samples[:20])
    torch.testing.assert_close(policy.logprobs(batch), batch.old_logprobs)


@both_paths
@pytest.mark.parametrize("stop", ["ab", ["bb", "aba"], "é"])
def test_a_sample_ends_with_the_token_that_completes_a_stop_string(packing, stop):
    tokens = character_tokenizer()("abé", add_special_tokens=False)["input_ids"]  # é is two
    policy = fixed_policy(dict.fromkeys(tokens, 0.0), packing=packing)
    strings = [stop] if isinstance(stop, str) else stop
    how = {"max_new_tokens": 9, "samples_per_prompt": 60}
    samples, whole = (trierl.sample(policy, ["a"], **how, stop=x) for x in (stop, ()))
    assert {sample.stop_reason for sample in samples} == {"stop", "length"}
    for sample, ids in zip(samples, (x.completion_ids for x in whole), strict=True):
        texts = (policy.tokenizer.decode(ids[:end]) for end in range(1, 10))
        end = next((n for n, text in enumerate(texts, 1) if any(x in text for x in strings)), None)
        assert (sample.completion_ids, sample.stop_reason) == (
            ids[:end],
            "stop" if end else "length",
        )
        assert sample.text == policy.tokenizer.decode(ids[:end])
        assert sample.entropy == pytest.approx(len(sample.logprobs) * math.log(4), abs=1e-4)


@pytest.mark.parametrize("vocabulary", [5, 513, 1024, 50_257])
def test_draws_invert_the_cdf_and_never_give_an_impossible_token(vocabulary):
    logits = 3 * torch.randn(1, vocabulary)
    logits[0, ::2] = logits[0, -1] = -torch.inf
    uniforms = torch.cat([torch.tensor([0, 1 - 2**-24]), torch.rand(3000)])
    rows = torch.zeros(len(uniforms), dtype=torch.long)
    tokens = draw(logits, rows, trierl.SamplingParams(1), uniforms).tokens
    shares = logits[0].double().softmax(0)
    assert (shares[tokens] > 0).all()
    assert (shares.cumsum(0)[tokens] > uniforms - 1e-5).all()
    assert ((shares.cumsum(0) - shares)[tokens] < uniforms + 1e-5).all()


@pytest.mark.parametrize(
    "wrong", [{"max_new_tokens": 0}, {"top_p": 0}, {"top_p": 1.5}, {"top_k": -1}, {"stop": [""]}]
)
def test_impossible_sampling_params(wrong):
    with pytest.raises(trierl.UserError, match=f"{next(iter(wrong))} must be"):
        trierl.sample(tiny_policy(), ["a"], **{"max_new_tokens": 3, **wrong})
