"""What a pass costs and keeps, and what happens when memory runs out."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import trierl
from tests.helpers import (
    GRPO,
    QUIET,
    error_of,
    random_samples,
    read_jsonl,
    run_script,
    tiny_model,
    tiny_policy,
    weights_of,
)
from trierl import Sample
from trierl.core.trie import build_trie, cut_between_branches, shared_length
from trierl.engine.paged_attention import SparseLayout
from trierl.engine.trie_attention import TrieLayout, cut_blocks
from trierl.model.presets import character_tokenizer


@pytest.mark.parametrize(
    ("prompt", "completions"),
    [(100, [256] * 8), (512, [16] * 8), (10, [4096]), (5, [3000] + [20] * 300), (4000, [5] * 400)],
)
def test_attention_costs_what_the_branches_really_see(prompt, completions):
    trie = build_trie([(0,) * prompt + (i + 1,) * length for i, length in enumerate(completions)])
    stacks = list(zip(*cut_blocks(trie), strict=True))
    scored = sum(queries[0].size * keys.shape[2] for queries, keys in stacks)
    assert scored < 2 * (trie.positions + 1).sum() + 64 * len(trie)
    assert sum(keys[0].size for _, keys in stacks) < 6 * len(trie)


@pytest.mark.parametrize("seed", range(20))
def test_micro_batches_cover_everything_within_the_budget(seed):
    sequences, budget = [sample.input_ids for sample in random_samples(seed)], 1 + 7 * seed
    groups = cut_between_branches(sequences, budget)
    assert sorted(index for group in groups for index in group) == list(range(len(sequences)))
    for members in ([sequences[index] for index in group] for group in groups if len(group) > 1):
        shared = shared_length(*members[-2:])
        assert len(build_trie(members)) <= max(budget, shared + budget // 2)


@pytest.mark.parametrize(("prompt", "completion"), [(100, 64), (2000, 16)])
def test_a_group_stays_together_even_under_a_prompt_longer_than_the_budget(prompt, completion):
    samples = [Sample((p,) * prompt, (c,) * completion) for p in range(3) for c in range(8)]
    batches = tiny_policy(token_budget=1024).pack(samples)
    assert [batch.positions for batch in batches] == [prompt + 8 * (completion - 1)] * 3


@pytest.mark.parametrize("entropy", [False, True])
def test_no_logits_are_kept_for_the_backward_pass(entropy):
    policy = trierl.Policy(tiny_model("llama", vocab_size=4999), character_tokenizer())
    (batch,), saved = policy.pack(random_samples(0)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        outputs = policy.outputs(batch, entropy=entropy)
    assert outputs.logprobs.requires_grad
    assert saved
    assert all(x.numel() % 4999 or x.numel() == 4999 * 32 for x in saved)  # the output layer


def run_out_above(monkeypatch, nodes, when=lambda: True):
    """The backward pass of a larger trie runs out half-way, with some of its gradient added."""
    attend, calls = TrieLayout.attend, []

    def fail(_):
        torch.empty(2**60, dtype=torch.uint8)

    def limited(layout, spec, query, *rest):
        calls[:] = [*(x for x in calls if x is layout), layout]
        if len(query) > nodes and len(calls) == 2 and query.requires_grad and when():
            query.register_hook(fail)
        return attend(layout, spec, query, *rest)

    monkeypatch.setattr(TrieLayout, "attend", limited)


@pytest.mark.slow
@pytest.mark.parametrize("first_failing_update", [0, 4, 5])  # 5 is in the middle of a step
def test_running_out_in_training_shrinks_the_micro_batch_and_goes_on(
    sft_run, capsys, monkeypatch, first_failing_update
):
    flags = [QUIET, "--max_steps 4 --ppo_epochs 2 --eval_interval 0 --sft_model_path", sft_run]
    run_script(GRPO, *flags, "--output_dir straight")
    updates, step = [], trierl.Optimizer.step
    monkeypatch.setattr(trierl.Optimizer, "step", lambda *args: updates.append(1) or step(*args))
    run_out_above(monkeypatch, 100, lambda: len(updates) >= first_failing_update)
    run_script(GRPO, *flags, "--output_dir run --overwrite --save_interval 1")
    assert "out of memory: going on" in capsys.readouterr().err
    assert 40 < json.loads(Path("run/run.json").read_text())["flags"]["token_budget"] < 200
    torch.testing.assert_close(weights_of("run/final"), weights_of("straight/final"))
    for name in ("step", "train/reward", "train/grad_norm"):
        ours, plain = (
            [x[name] for x in read_jsonl(f"{run}/metrics.jsonl")] for run in ("run", "straight")
        )
        np.testing.assert_allclose(ours, plain, rtol=1e-4)


@pytest.mark.slow
def test_when_one_sample_is_too_much_the_error_says_what_else_helps(capsys, monkeypatch):
    run_out_above(monkeypatch, 0)
    flags = "--model_name gpt-nano --max_steps 1 --batch_size 2 --eval_interval 0 --output_dir run"
    assert "--gradient_checkpointing" in error_of(capsys, "sft_train.py", QUIET, flags)


def test_running_out_in_sampling_halves_the_cache_and_changes_no_sample(capsys, monkeypatch):
    policy, how = tiny_policy(), {"max_new_tokens": 9, "samples_per_prompt": 20}
    expected, attend = trierl.sample(policy, ["ab", "c"], **how), SparseLayout.attend

    def limited(layout, spec, query, key, value, kv_cache):
        if layout.new_slots.max() > 30 and len(kv_cache.keys) > 100:
            raise torch.OutOfMemoryError
        return attend(layout, spec, query, key, value, kv_cache)

    monkeypatch.setattr(SparseLayout, "attend", limited)
    samples = trierl.sample(policy, ["ab", "c"], **how)
    assert [x.completion_ids for x in samples] == [x.completion_ids for x in expected]
    assert capsys.readouterr().err.count("out of memory") == 1
    assert policy.token_budget < 16
