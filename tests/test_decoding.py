"""The decoder's slots and rows, with steps of the needed shape and of a fixed one."""

from collections import Counter

import numpy as np
import pytest
import torch
from helpers import EXACT, fixed_policy, stock_logprobs, tiny_model, tiny_policy
from torch.utils._python_dispatch import TorchDispatchMode

import trierl
from trierl.model.presets import character_tokenizer
from trierl.model.stepping import FixedStepper, Stepper

both_shapes = pytest.mark.parametrize("fixed", [False, True])


def stopping_policy(kind="llama", fixed=False, every=20, **options):
    model = tiny_model(kind)
    model.generation_config.eos_token_id = list(range(0, 256, every))
    policy = trierl.Policy(model, character_tokenizer(), **options)
    policy.fixed_shapes = fixed
    return policy


def watch_steppers(monkeypatch):
    made, init = [], Stepper.__init__
    monkeypatch.setattr(Stepper, "__init__", lambda x, *args: made.append(x) or init(x, *args))
    return made


def watch_widths(policy):
    widths, embedding = [], policy.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: widths.append(inputs[0].numel()))
    return widths


@both_shapes
@pytest.mark.parametrize("kind", EXACT)
def test_refilled_slots_record_the_stock_logprobs(kind, fixed):
    policy = stopping_policy(kind, fixed, token_budget=16, temperature=0.8)
    prompts = ["a shared start", "a shared start, and more", "x", "yz"]
    samples = trierl.sample(policy, prompts, max_new_tokens=16, samples_per_prompt=5)
    assert {sample.stop_reason for sample in samples} == {"stop", "length"}
    for sample in samples:
        expected = stock_logprobs(policy.model, sample, 0.8).tolist()
        assert sample.logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seed", range(24))
def test_any_queue_gives_the_samples_of_generate(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.choice([1, 2, 5, 30, 150], size=rng.integers(1, 12))
    prompts = ["".join(rng.choice(["a", "b"], size=length)) for length in lengths]
    prompts += prompts[:1] * rng.integers(4)
    how = {
        "max_new_tokens": int(rng.choice([1, 2, 9, 70])),
        "samples_per_prompt": int(rng.integers(1, 7)),
        "top_k": int(rng.choice([0, 0, 4])),
        "greedy": seed % 6 == 5,
    }
    options = {"every": int(rng.choice([5, 40])), "temperature": float(rng.choice([0.1, 1]))}
    expected = trierl.sample(stopping_policy(packing="none", **options), prompts, **how)
    budget = int(rng.choice([1, 8, 30, 1000]))
    for fixed in (False, True):
        policy = stopping_policy(fixed=fixed, token_budget=budget, **options)
        for ours, plain in zip(trierl.sample(policy, prompts, **how), expected, strict=True):
            assert (ours.completion_ids, ours.text) == (plain.completion_ids, plain.text)
            assert ours.logprobs == pytest.approx(plain.logprobs, abs=1e-3)
            assert ours.entropy == pytest.approx(plain.entropy, abs=1e-2)
            np.testing.assert_array_equal(ours.candidates, plain.candidates)


@both_shapes
@pytest.mark.parametrize("prompts", [30, 300])
def test_the_cache_keeps_to_the_budget_for_any_batch(monkeypatch, prompts, fixed):
    made, policy = watch_steppers(monkeypatch), stopping_policy(fixed=fixed, token_budget=40)
    widths, texts = watch_widths(policy), [f"{number:03} and so on" for number in range(prompts)]
    assert len(trierl.sample(policy, texts, max_new_tokens=8, samples_per_prompt=4)) == 4 * prompts
    (stepper,) = made
    keys = [shelf.layers[0][0] for shelf in (stepper.prompts, stepper.completions)]
    assert 8 * 40 < sum(x.shape[0] * x.shape[2] for x in keys) <= 16 * 40
    assert max(widths) <= 4 * 40


def test_a_long_prompt_is_run_and_stored_once(monkeypatch):
    made, policy = watch_steppers(monkeypatch), tiny_policy(token_budget=200)
    widths = watch_widths(policy)
    assert len(trierl.sample(policy, ["a" * 398], max_new_tokens=2, samples_per_prompt=100)) == 100
    assert widths[0] == 398
    assert sum(widths[1:]) <= 100
    assert made[0].prompts.layers[0][0].shape == (1, 2, 398, 8)


def test_one_long_prompt_does_not_pad_the_others(monkeypatch):
    made = watch_steppers(monkeypatch)
    trierl.sample(tiny_policy(), [*"abcdefgh", "z" * 400], max_new_tokens=2)
    assert [(x.room.rows, x.room.prompt_length) for x in made] == [(8, 1), (1, 400)]


def test_waiting_samples_do_not_wait_for_the_longest(monkeypatch):
    made = watch_steppers(monkeypatch)
    policy = fixed_policy({**dict.fromkeys(range(30), 0.0), 256: 1.0}, token_budget=160)
    widths = watch_widths(policy)
    samples = trierl.sample(policy, [f"{n}" for n in range(400)], max_new_tokens=100)
    lengths, slots = [len(x.completion_ids) for x in samples], made[0].room.slots
    in_waves = sum(max(lengths[start : start + slots]) for start in range(0, 400, slots))
    assert slots < 30
    assert len(widths) < 0.5 * in_waves


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen, self.largest_made = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.seen.append((str(function), *(x.shape for x in args if torch.is_tensor(x))))
        if torch.is_tensor(result) and function._schema.returns[0].alias_info is None:
            self.largest_made = max(self.largest_made, result.numel())
        return result


def watch_steps(monkeypatch):
    steps, step = [], Stepper._step

    def watched(*args):
        with Operations() as operations:
            steps.append(operations)
            return step(*args)

    monkeypatch.setattr(Stepper, "_step", watched)
    return steps


@both_shapes
def test_no_step_copies_the_cache(monkeypatch, fixed):
    made, steps = watch_steppers(monkeypatch), watch_steps(monkeypatch)
    model = tiny_model("llama", head_dim=64, eos_token_id=999)
    policy = trierl.Policy(model, character_tokenizer())
    policy.fixed_shapes = fixed
    trierl.sample(policy, ["a" * 60, "b" * 60], max_new_tokens=40, samples_per_prompt=4)
    shelves = made[0].prompts, made[0].completions
    assert len(steps) >= 30
    assert max(x.largest_made for x in steps) < min(x.layers[0][0].numel() for x in shelves) / 3


def test_fixed_steps_are_all_alike_and_read_nothing_back(monkeypatch):
    steps, looks, advance = watch_steps(monkeypatch), [], FixedStepper.advance
    monkeypatch.setattr(FixedStepper, "advance", lambda *args: looks.append(1) or advance(*args))
    policy = stopping_policy(fixed=True, token_budget=40)
    trierl.sample(policy, ["ab", "cde", "f"], max_new_tokens=48, samples_per_prompt=9, top_k=50)
    assert len(steps) >= 3 * len(looks) > 10
    assert len({tuple(step.seen) for step in steps}) == 1
    names = Counter(name.split(".")[1] for name, *_ in steps[0].seen)
    assert names["bmm"] >= 8
    assert not names.keys() & {"_local_scalar_dense", "nonzero", "lift_fresh", "masked_select"}
