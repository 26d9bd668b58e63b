"""What scripts get from trajectories and micro-batches, whatever the kind of interaction."""

import math
from dataclasses import replace

import pytest
import torch

import trierl
from tests.every_script import flags_of, train, write_model, write_task
from tests.helpers import COUNTDOWN, GAME, GRPO, TAXI, WORD, run_script, tiny_policy, weights_of
from trierl import Sample, Trajectories, Trajectory
from trierl.config import RLConfig
from trierl.core.trajectory import Turn
from trierl.rollouts.player import RolloutOptions
from trierl.rollouts.rollout import player_of


def trajectory(reward, *lengths, stop="stop"):
    turns = [Turn(Sample((1,), (2,) * n, stop_reason=stop), "", "", 0.0) for n in lengths]
    turns[-1].reward = reward
    return Trajectory({"reward": reward}, turns)


def test_groups_lengths_and_truncation():
    made = [trajectory(1, 3), trajectory(0, 2, 5), trajectory(1, 4, stop="length")]
    made = Trajectories([*made, trajectory(math.nan, 1, 1, stop="length")], 2)
    made[1].stop_reason = "max_turns"
    assert made.lengths.tolist() == [[3, 7], [4, 2]]
    assert made.longest_turns.tolist() == [[3, 5], [4, 1]]
    assert made.turn_lengths.tolist() == [3, 2, 5, 4, 1, 1]
    # An environment goes on after an action that was cut off.
    assert made.truncated.tolist() == [[False, True], [True, False]]
    assert [group.has_signal for group in made.groups] == [True, False]
    swapped = Trajectories.of_groups(made.groups[::-1])
    assert swapped.lengths.tolist() == [[4, 2], [3, 7]]


@pytest.mark.parametrize("name", ["name_reversal", "taxi", "tools"])
def test_a_player_reads_back_what_it_stores(name):
    task = trierl.load_task(name)
    splits = trierl.load_splits(task, None, 0)
    policy = trierl.build_policy(RLConfig(device="cpu"), task, "gpt-nano")
    player, rows = player_of(task), splits.train[:2]
    made = player.play(policy, rows, player.prompts(rows), RolloutOptions(4, 3))
    read = player.from_records(rows, player.to_records(made))
    assert (read.rows, read.group_size, read.samples) == (rows, 3, made.samples)
    assert made.rewards.isnan().all() != player.scores_while_playing


def test_the_decoupled_loss_on_worked_values():
    policy = tiny_policy()
    behaviour = (*[math.log(0.1)] * 4, -200.0)
    samples = [Sample((1,), (2,) * 5, logprobs=behaviour, policy_version=-1)]
    (batch,) = policy.pack(samples)
    proximal = trierl.ProximalPolicy(policy, samples, cap=5.0)
    proximal.decouple(batch, torch.tensor([0.2, 0.2, 0.2, 0.6, 0.5]).log())
    policy.version += 1  # as an update does

    current = torch.tensor([0.22, 0.3, 0.3, 0.6, 0.5]).log().requires_grad_()
    batch = proximal.decouple(batch, current)
    advantage = torch.tensor([1.0, 1, -1, 1, 1])
    loss, _ = trierl.algorithms.ALGORITHMS["grpo"].loss(batch, current, advantage)
    loss = loss * batch.behaviour_weight
    loss.sum().backward()
    assert batch.behaviour_logprobs.tolist() == pytest.approx(behaviour)
    assert batch.behaviour_weight.tolist() == pytest.approx([2, 2, 2, 0, 0])
    assert loss.tolist() == pytest.approx([-2.2, -2.4, 3, 0, 0])
    assert current.grad.tolist() == pytest.approx([-2.2, 0, 3, 0, 0])


def test_countdown_gives_a_stale_token_its_behaviour_weight(monkeypatch):
    monkeypatch.setattr("trierl.core.algorithms.behaviour_weight", lambda near, *_: 0 * near)
    (step,) = train(COUNTDOWN, "--precision bf16")  # whose rounding is corrected in the same way
    assert (step["train/dropped_share"], step["train/grad_norm"]) == (1, 0)


@pytest.mark.parametrize("version", [0, -1])
def test_microbatches_apply_the_decoupled_loss_to_stale_samples_alone(version):
    policy, config = tiny_policy(token_budget=12), RLConfig(max_behaviour_weight=1.5)
    samples = trierl.sample(policy, ["ab", "cd"], max_new_tokens=5, samples_per_prompt=3)
    shifts = torch.linspace(-0.6, 0.6, len(samples)).tolist()
    samples = [
        replace(x, policy_version=version, logprobs=tuple(p + shift for p in x.logprobs))
        for x, shift in zip(samples, shifts, strict=True)
    ]
    advantages = torch.tensor([[1.0, -2.0, 0.0], [3.0, 0.5, -1.0]])
    batches = trierl.microbatches(config, policy, samples, advantages)
    assert {i for batch in batches for i in batch.sample_index.tolist()} == {0, 1, 3, 4, 5}

    weights = (-torch.tensor(shifts)).exp() if version else torch.ones(6)
    expected = advantages.flatten() * weights * (weights <= 1.5)
    for _ in range(2):  # a second epoch changes nothing more
        for batch in batches:
            logprobs = policy.logprobs(batch).detach()
            old = logprobs if version else logprobs + batch.per_token(torch.tensor(shifts))
            torch.testing.assert_close(batch.old_logprobs, old, atol=1e-4, rtol=0)
            as_sampled = logprobs + batch.per_token(torch.tensor(shifts))
            torch.testing.assert_close(batch.behaviour_logprobs, as_sampled, atol=1e-4, rtol=0)
            torch.testing.assert_close(
                batch.advantages, batch.per_token(expected), atol=1e-3, rtol=0
            )


@pytest.mark.parametrize("script", [GRPO, GAME, WORD])
def test_a_reward_may_decline_samples_in_a_script_whose_formula_has_no_nan(script):
    write_task(script, reward="None if len(row['name']) % 2 else sum(text.encode()) % 3")
    (step,) = train(script)
    assert 0 < step["train/unscored_share"] < 1
    assert 0 < step["train/grad_norm"] < math.inf


def test_an_environment_is_named_by_either_flag():
    write_task(TAXI)
    write_model()
    for flag in ("environment", "env"):
        common, *more = flags_of(TAXI, run=flag)
        run_script(TAXI, common.replace("--task", f"--{flag}"), *more)
    torch.testing.assert_close(weights_of("environment/final"), weights_of("env/final"))
