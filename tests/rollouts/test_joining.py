"""Turns of tool episodes join the running batch. A random model sets each turn's length."""

import random
import time
from dataclasses import replace

import pytest
import torch

import trierl
from tests.chat.templates import TOOL_TEMPLATES
from tests.helpers import assert_same_samples, stock_logprobs, tiny_model
from tests.pretend_gpu import T4, pretend_gpu
from tests.rollouts.test_tool_episodes import call, policy_with, task_with, tool
from trierl.engine.builtin import BuiltinSampler
from trierl.engine.kernels import COMPILE, GRAPHS
from trierl.engine.paged_attention import SparseLayout
from trierl.model.completions import Completions
from trierl.model.presets import character_tokenizer
from trierl.rollouts import driver

TURNS = 3


@pytest.fixture
def play(monkeypatch):
    """Returns the samples as drawn, and how many requests were running when each was submitted.

    The episodes read each sample as a call, whose argument depends on the drawn tokens.
    """
    policy, step = policy_with(TOOL_TEMPLATES["hermes"]), BuiltinSampler.step
    policy.stop_ids += range(0, 256, 32)
    submit, drawn, running = BuiltinSampler.submit, {}, []

    def as_call(sample):
        text = call("act", text=str(sum(sample.completion_ids)))
        ids = (*policy.encode([text])[0], policy.stop_ids[0])
        written = replace(sample, completion_ids=ids, text=text, plain_text=None)
        drawn[written.logprobs] = sample
        return replace(written, stop_reason="stop")

    def calling_step(sampler):
        done = step(sampler)
        return done._replace(ended={key: as_call(x) for key, x in done.ended.items()})

    def watched_submit(sampler, *request, **how):
        running.append(len(sampler._scheduler.running) if sampler._scheduler else 0)
        return submit(sampler, *request, **how)

    monkeypatch.setattr(BuiltinSampler, "step", calling_step)
    monkeypatch.setattr(BuiltinSampler, "submit", watched_submit)

    def run(act=lambda text: text, limit=100, policy=policy, **limits):
        running.clear()
        task = task_with(trierl.Tools([tool(act)], max_turns=TURNS, **limits))
        rows, how = [{"q": "a"}, {"q": "b"}], {"samples_per_prompt": 4, "max_new_tokens": limit}
        samples = trierl.roll_out(policy, task, rows, **how).samples
        assert len(samples) == 8 * TURNS
        return [drawn[x.logprobs] for x in samples], running[:]

    run.policy = policy
    return run


def in_whole_batches(play, monkeypatch, **how):
    """Each turn waits for the longest, as when every batch is one call to `generate`."""
    with monkeypatch.context() as patch:
        patch.setattr(driver, "ROUND_TOKENS", 10**9)
        samples, running = play(**how)
    assert not any(running)
    return samples


def test_turns_join_the_running_batch_and_draw_the_same_tokens(play, monkeypatch):
    samples, running = play()
    assert any(running)
    assert_same_samples(samples, in_whole_batches(play, monkeypatch))
    padded = trierl.Policy(play.policy.model, play.policy.tokenizer, packing="none")
    padded.stop_ids = play.policy.stop_ids
    assert_same_samples(samples, play(policy=padded)[0])


@pytest.mark.parametrize("cache_tokens", [None, 1])
def test_turns_of_up_to_48_tokens_run_in_whole_batches_bit_for_bit(play, monkeypatch, cache_tokens):
    play.policy.cache_tokens = cache_tokens  # with 1, most of them wait for room
    samples, running = play(limit=48)
    assert not any(running) and {x.stop_reason for x in samples} == {"stop", "length"}
    whole = in_whole_batches(play, monkeypatch, limit=48)
    assert [x.logprobs for x in samples] == [x.logprobs for x in whole]


def test_the_timing_of_quick_tools_changes_no_bit(play, monkeypatch):
    monkeypatch.setattr(driver, "BATCH_WAIT", 30)  # so that they are quick on a busy machine
    expected, expected_running = play(tool_workers=0)
    samples, running = play(lambda text: time.sleep(random.random() / 20) or text)
    assert running == expected_running
    assert [x.logprobs for x in samples] == [x.logprobs for x in expected]


def test_quick_calls_that_queue_for_one_worker_take_their_turns_in_one_batch(play, monkeypatch):
    """Each call takes a fifth of BATCH_WAIT, and the eight of a batch take longer than that."""
    sizes, run = [], Completions.run
    monkeypatch.setattr(Completions, "run", lambda x, n: sizes.append(x.unfinished) or run(x, n))
    play(lambda text: time.sleep(0.06) or text, limit=8, tool_workers=1)
    assert sizes == [8] * TURNS


def test_running_out_of_memory_in_a_later_turn_changes_no_sample_and_repeats_no_call(
    play, monkeypatch, capsys
):
    (expected, _), attend, budget = play(), SparseLayout.attend, play.policy.token_budget
    calls = []

    def limited(*args):
        if len(calls) > 4 and play.policy.token_budget > budget // 4:
            raise torch.OutOfMemoryError
        return attend(*args)

    monkeypatch.setattr(SparseLayout, "attend", limited)
    samples, _ = play(lambda text: calls.append(text) or text, tool_workers=0)
    assert_same_samples(samples, expected)
    assert len(calls) == 8 * (TURNS - 1) and play.policy.token_budget == budget // 4
    assert "out of memory" in capsys.readouterr().err


def test_requests_join_under_cuda_graphs_while_another_sampler_uses_the_model():
    """The later prompt is longer, so the cache and the graphs' block table grow mid-batch."""
    with pretend_gpu(T4), torch.no_grad():
        model = tiny_model("qwen2", num_hidden_layers=1).to("cuda")
        policy = trierl.Policy(model, character_tokenizer(), precision="fp32")
        policy.kernels.parts.remove(COMPILE)
        samplers, ended = [policy.sampler(), policy.sampler()], {}
        for length, limit in [(3, 40), (70, 20)]:
            for token, sampler in enumerate(samplers):
                sampler.submit((token,) * length, trierl.SamplingParams(limit))
            for sampler in samplers * 2:
                ended |= sampler.step().ended
        while any(sampler.unfinished for sampler in samplers):
            for sampler in samplers:
                ended |= sampler.step().ended
        assert len(ended) == 4 and GRAPHS in policy.kernels
        for sample in ended.values():
            expected = stock_logprobs(model, sample).tolist()
            assert sample.logprobs == pytest.approx(expected, abs=1e-3)
