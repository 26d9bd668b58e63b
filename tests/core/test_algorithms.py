"""Each expected value here was worked out from the formula, apart from the code."""

import math
from dataclasses import replace

import pytest
import torch
from torch import tensor

from tests.helpers import tiny_policy
from trierl import Sample, UserError, algorithms
from trierl.core.algorithms import ALGORITHMS

NAN = math.nan


def advantages(name, rewards, lengths=None):
    rewards = tensor(rewards, dtype=torch.float64)
    lengths = torch.ones_like(rewards) if lengths is None else tensor(lengths)
    return ALGORITHMS[name].advantage(rewards, lengths).flatten().tolist()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("grpo", [0.57725, 0, -1.1545, 0.57725]),
        ("dr_grpo", [1 / 3, 0, -2 / 3, 1 / 3]),
        ("rloo", [0.5, 0, -1, 0.5]),
        ("maxrl", [0.5, 0, -1, 0.5]),
        ("reinforce_pp", [0.707107, 0, -1.414214, 0.707107]),
    ],
)
def test_a_reward_of_none_is_left_out_of_the_baseline(name, expected):
    assert advantages(name, [[1, NAN, 0, 1]]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1] * 7, [NAN] * 3, [NAN, 0.3, NAN]])
def test_no_differences_give_exactly_no_advantage(name, rewards):
    assert not any(advantages(name, [rewards, rewards]))


def test_maxrl_counts_a_rare_success_for_more_and_refuses_a_reward_below_zero():
    rewards = [[1, 0, 0, 0], [1, 1, 1, 0], [0, 0, 0, 0]]
    expected = [3, -1, -1, -1, 1 / 3, 1 / 3, 1 / 3, -1, 0, 0, 0, 0]
    assert advantages("maxrl", rewards) == pytest.approx(expected)
    with pytest.raises(UserError, match=r"maxrl .* one is -0\.5"):
        advantages("maxrl", [[1, -0.5]])


def test_reinforce_pp_whitens_over_tokens_across_prompts():
    whitened = advantages("reinforce_pp", [[1, 1], [0, 0]], [[1, 1], [3, 3]])
    assert whitened == pytest.approx([3**0.5] * 2 + [-(3**-0.5)] * 2)


def loss_of(name, lengths, advantage, log_ratio=0.0, masked=(), budget=100):
    """The step's loss, and its gradient by each token's log-prob."""
    algorithm = ALGORITHMS[name]
    samples = [Sample((i,), (1,) * n, logprobs=(-1.0,) * n) for i, n in enumerate(lengths)]
    logprobs = (torch.full((len(lengths), max(lengths)), -1.0) + tensor(log_ratio)).requires_grad_()
    weights = algorithm.mean(tensor([0 if i in masked else n for i, n in enumerate(lengths)]), 4)
    loss = 0
    for batch in tiny_policy(token_budget=budget).pack(samples):
        clips = algorithm.clip_low, algorithm.clip_high
        own = batch.select(logprobs), batch.per_token(tensor(advantage))
        loss += (algorithm.token_loss(batch, *own, *clips)[0] * batch.per_token(weights)).sum()
    loss.backward()
    return loss.item(), logprobs.grad.flatten().tolist()


@pytest.mark.parametrize("budget", [1, 100])
@pytest.mark.parametrize(
    ("name", "loss", "short", "long"),
    [
        ("grpo", 0, -1 / 2, 1 / 6),
        ("gspo", 0, -1 / 2, 1 / 6),
        ("maxrl", 0, -1 / 2, 1 / 6),
        ("rloo", 0, -1 / 2, 1 / 2),
        ("dapo", 0.5, -1 / 4, 1 / 4),
        ("reinforce_pp", 0.5, -1 / 4, 1 / 4),
        ("cispo", -0.5, -1 / 4, 1 / 4),
        ("dr_grpo", 0.25, -1 / 8, 1 / 8),
    ],
)
def test_each_mean_at_ratio_one(name, loss, short, long, budget):
    value, gradient = loss_of(name, [1, 3], [1, -1], budget=budget)
    assert value == pytest.approx(loss, abs=1e-6)
    assert gradient == pytest.approx([short, 0, 0, long, long, long])


def test_a_masked_sample_leaves_the_token_mean():
    assert loss_of("dapo", [2, 4], [1, 5], masked=[1])[0] == -1


@pytest.mark.parametrize("name", ALGORITHMS)
def test_all_masked_with_a_huge_ratio_is_zero(name):
    assert loss_of(name, [2, 2], [1, -1], log_ratio=200.0, masked=[0, 1]) == (0, [0] * 4)


def test_what_each_clip_does():
    log_ratio = [[math.log(1.25), math.log(8)]]
    assert loss_of("grpo", [2], [1], log_ratio) == (pytest.approx(-1.2), [0, 0])
    assert loss_of("dapo", [2], [1], log_ratio)[1] == pytest.approx([-0.625, 0])
    assert loss_of("cispo", [2], [1], log_ratio)[1] == pytest.approx([-0.625, -2.5])
    assert loss_of("gspo", [2], [1], log_ratio) == (pytest.approx(-1.0004), [0, 0])
    assert loss_of("gspo", [2], [-1], log_ratio)[0] == pytest.approx(10**0.5)
    assert loss_of("rloo", [2], [-1], log_ratio)[0] == pytest.approx(10)


def test_the_overlong_penalty():
    lengths = tensor([10, 16, 17, 20])
    assert algorithms.overlong_penalty(lengths, 20, 0.2).tolist() == [0, 0, 0.25, 1]
    assert not algorithms.overlong_penalty(lengths, 20, 0).any()


def test_the_kl_penalty_has_the_gradient_of_the_true_kl():
    logits, reference = tensor([0.0, 0.0], requires_grad=True), tensor([0.25, 0.75]).log()
    logprobs = logits.log_softmax(0)
    (batch,) = tiny_policy().pack([Sample((0,), (1, 1))])
    penalty = algorithms.kl_penalty(
        replace(batch, old_logprobs=logprobs.detach()), logprobs, reference
    )
    assert penalty[0].item() == pytest.approx(0.193147, abs=1e-6)
    true_kl = (logprobs.exp() * (logprobs - reference)).sum()
    gradients = [
        torch.autograd.grad(x, logits, retain_graph=True) for x in (penalty.mean(), true_kl)
    ]
    torch.testing.assert_close(*gradients)


def test_filling_unscored_rewards_changes_no_score_and_makes_no_signal():
    rewards = tensor([[0.1, NAN, 0.1, 0.1], [0, 1, NAN, NAN], [NAN] * 4], dtype=torch.float64)
    filled = algorithms.fill_unscored(rewards)
    assert filled[:2].tolist() == [[0.1] * 4, [0, 1, 0.5, 0.5]]
    assert filled[2].tolist() == pytest.approx([1.3 / 5] * 4)
    assert algorithms.fill_unscored(rewards[2:]).tolist() == [[0] * 4]
    assert torch.equal(algorithms.fill_unscored(filled), filled)
