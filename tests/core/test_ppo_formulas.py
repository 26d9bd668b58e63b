"""Each expected value here was worked out from the formula, apart from the code."""

import math

import pytest
import torch
from torch import tensor

import trierl
from tests.helpers import full_rows_for_step
from trierl import ppo


def test_gae():
    rewards, values, mask = tensor([[0, 0, 1.0]]), tensor([[0.5, 0.6, 0.7]]), torch.ones(1, 3) > 0
    advantages, returns = ppo.gae(rewards, values, mask, gamma=1, lam=0.95)
    assert advantages[0].tolist() == pytest.approx([0.46575, 0.385, 0.3])
    assert returns[0].tolist() == pytest.approx([0.96575, 0.985, 1])
    # Surprises 0.04, 0.03 and 0.3, each passed back at 0.45.
    discounted, _ = ppo.gae(rewards, values, mask, gamma=0.9, lam=0.5)
    assert discounted[0].tolist() == pytest.approx([0.11425, 0.165, 0.3])


def test_gae_passes_over_untrained_tokens():
    mask = tensor([[1, 0, 1, 0, 0, 1, 0]]) > 0
    values = tensor([[0.5, 9, 0.6, math.nan, 9, 0.7, 9]])
    rewards = ppo.token_rewards(tensor([1.0]), torch.zeros(1, 7), mask)
    advantages, returns = ppo.gae(rewards, values, mask, gamma=1, lam=0.95)
    assert advantages[0].tolist() == pytest.approx([0.46575, 0, 0.385, 0, 0, 0.3, 0])
    assert returns.isfinite().all()


@pytest.mark.parametrize("seed", range(5))
def test_gae_is_the_weighted_sum_of_surprises(seed):
    torch.manual_seed(seed)
    rewards, values, mask = torch.randn(6, 9), torch.randn(6, 9), torch.rand(6, 9) < 0.7
    advantages, _ = ppo.gae(rewards, values, mask, gamma=0.9, lam=0.8)
    for r, v, trained, actual in zip(rewards, values, mask, advantages, strict=True):
        surprises = r[trained] + 0.9 * torch.cat([v[trained][1:], tensor([0.0])]) - v[trained]
        expected = [
            sum(0.72**k * x for k, x in enumerate(surprises[t:].tolist()))
            for t in range(len(surprises))
        ]
        assert actual[trained].tolist() == pytest.approx(expected, abs=1e-5)


def test_the_score_lands_on_each_samples_own_last_token():
    mask = tensor([[1, 1, 1], [1, 0, 0]]) > 0
    rewards = ppo.token_rewards(tensor([[10.0], [-1]]).double(), torch.full((2, 3), 0.5), mask)
    assert rewards.tolist() == [[-0.5, -0.5, 9.5], [-1.5, 0, 0]]


def test_whitening_counts_trained_tokens_only():
    mask = tensor([[1, 1], [1, 0]]) > 0
    whitened = ppo.whiten(tensor([[1.0, 2], [3, 100]]), mask)
    assert whitened.flatten().tolist() == pytest.approx([-1.224745, 0, 1.224745, 0])
    assert not ppo.whiten(torch.full((7, 9), 0.35), torch.ones(7, 9) > 0).any()
    assert ppo.whiten(tensor([[3.0]]), tensor([[True]])).item() == 0


def test_the_policy_clip():
    log_ratio = tensor([0.5, 1.1, 1.5, 0.5, 1.1, 1.5]).log().requires_grad_()
    loss, is_clipped = ppo.policy_loss(log_ratio, tensor([2.0, 2, 2, -2, -2, -2]), 0.2, 0.3)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-1, -2.2, -2.6, 1.6, 2.2, 3])
    assert log_ratio.grad.tolist() == pytest.approx([-1, -2.2, 0, 0, 2.2, 3])
    assert is_clipped.tolist() == [False, False, True, True, False, False]


def test_a_huge_ratio_stays_finite():
    log_ratio = tensor([200.0, 200, -200], requires_grad=True)
    loss, _ = ppo.policy_loss(log_ratio, tensor([0.0, -1, 1]), 0.2, 0.2)
    loss.sum().backward()
    assert torch.cat([loss, log_ratio.grad, ppo.kl_estimate(log_ratio)]).isfinite().all()


@pytest.mark.parametrize(
    ("clip", "expected", "gradient"),
    [
        # Inside the clip; past it towards the return; past it away; far beyond the return.
        (0.2, [0.08, 0.045, 0.405, 0.5], [-0.4, 0, -0.9, 1]),
        (0, [0.08, 0.005, 0.405, 0.5], [-0.4, -0.1, -0.9, 1]),
    ],
)
def test_the_value_clip(clip, expected, gradient):
    values = tensor([0.6, 0.9, 0.1, 2.0], requires_grad=True)
    loss = ppo.value_loss(values, torch.full((4,), 0.5), torch.ones(4), clip)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx(expected, abs=1e-6)
    assert values.grad.tolist() == pytest.approx(gradient)


def test_k3():
    assert ppo.kl_estimate(tensor(0.25 / 0.5).log()).item() == pytest.approx(0.193147, abs=1e-6)


@pytest.mark.parametrize(
    ("kl", "expected"), [(12, 0.401024), (0, 0.398976), (6.6, 0.400512), (6, 0.4), (-3, 0.398976)]
)
def test_the_kl_controller(kl, expected):
    adaptive, fixed = (ppo.KLController(0.4, 6, 10_000, adaptive=x) for x in (True, False))
    adaptive.update(kl, 128)
    fixed.update(kl, 128)
    assert (adaptive.coefficient, fixed.coefficient) == pytest.approx((expected, 0.4))
    fixed.load_state_dict(adaptive.state_dict())
    assert fixed.coefficient == 0.4


def test_a_short_horizon_cannot_turn_the_penalty_into_a_bonus():
    controller = ppo.KLController(0.4, 6, horizon=10, adaptive=True)
    controller.update(0, 128)
    assert controller.coefficient == pytest.approx(0.32)


def test_explained_variance_is_of_the_rewards_that_followed():
    rewards, mask = tensor([[0, 1.0], [0, 0]]), torch.ones(2, 2) > 0

    def explained(values):
        return ppo.explained_variance(rewards, tensor(values), mask, gamma=1)

    assert explained([[1.0, 1], [0, 0]]) == 1
    assert explained([[0.0, 0], [0, 0]]) == 0
    assert explained([[0.5, 1], [0.5, 0]]) == pytest.approx(0.5)
    assert explained([[0.0, 0], [1, 1]]) == pytest.approx(-3)
    assert ppo.explained_variance(torch.zeros(2, 2), torch.rand(2, 2), mask, gamma=1) == 0


def test_each_pass_of_minibatches_covers_every_sample_once_in_a_new_order():
    masks = torch.stack(list(trierl.minibatches(17, 8, passes=2, seed=0, step=1)))
    assert masks.sum(1).tolist() == [6, 6, 5] * 2
    assert (masks.view(2, 3, 17).sum(1) == 1).all()
    assert not torch.equal(masks[:3], masks[3:])
    assert not torch.equal(masks[0], next(trierl.minibatches(17, 8, 2, seed=0, step=2)))


@pytest.mark.parametrize("size", [3, 16])
def test_full_batches_still_visit_every_row_once_an_epoch(size):
    batches = [full_rows_for_step(range(10), size, seed=0, step=step) for step in range(1, 11)]
    assert {len(batch) for batch in batches} == {size}
    assert (tensor(batches).view(size, 10).sort().values == torch.arange(10)).all()
