"""RL on your own data and reward, ending in a before/after score on held-out rows.

    python grpo_custom.py --data my.csv --reward exact --check
    python grpo_custom.py --data my.csv --reward number my_rewards.py:polite --lora_rank 16
    python grpo_custom.py --task examples/gsm8k.py --algorithm dapo
    python eval.py checkpoints/grpo_custom --report report.html

Each --algorithm is an advantage, a token loss and a mean, a few lines each in
trierl/core/algorithms.py. docs/custom.md is the guide, and docs/algorithms.md has the formulas.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

import trierl
from trierl import Policy, Row, Sample, TrainingRun, Trajectories, algorithms, ppo
from trierl.config import CustomTaskConfig, GRPOConfig, at_least, flag, fraction, non_negative

TASK = trierl.custom_task()  # its columns and rewards come from the flags
SETTINGS = ("clip_low", "clip_high", "resample_rounds", "overlong_share", "mask_truncated")
setting = partial(flag, None, unset="the algorithm's own")


@dataclass(frozen=True)
class Config(GRPOConfig, CustomTaskConfig):
    """Every field is a flag, the inherited ones too. A plain value restates a default."""

    algorithm: str = flag("grpo", "the advantage, loss and mean to use", algorithms.ALGORITHMS)
    kl_coef: float = flag(0.0, "weight of a KL penalty from the starting model", non_negative)
    clip_low: float | None = setting("the ratio's lower clip is 1 minus this", fraction)
    clip_high: float | None = setting("the ratio's upper clip is 1 plus this", non_negative)
    resample_rounds: int | None = setting("tries to replace groups of equal rewards", at_least(0))
    overlong_share: float | None = setting("last share of the length limit to penalise", fraction)
    mask_truncated: bool | None = setting("do not train on samples that the limit cut off")
    test_limit: int = flag(500, "test rows in the before/after score", at_least(0))
    model_name: str | None = "HuggingFaceTB/SmolLM2-135M-Instruct"
    batch_size: int = 8
    max_steps: int | None = 100
    best_metric: str = "reward"
    save_interval: int = 25
    eval_interval: int = 25
    wandb_project: str = "grpo-custom"
    lora_learning_rate = 3e-4  # no flag: the default of --learning_rate under LoRA
    needs_sft = False  # no flag: --model_name may be the start


def parse_flags(argv: list[str] | None = None) -> Config:
    return trierl.parse_config(Config, __doc__, argv)


def choose_algorithm(args: Config) -> algorithms.Algorithm:
    """That of --algorithm, with the settings that flags have changed."""
    flags = {name: getattr(args, name) for name in SETTINGS}
    changed = {name: value for name, value in flags.items() if value is not None}
    return replace(algorithms.ALGORITHMS[args.algorithm], **changed)


def collect(
    args: Config,
    run: TrainingRun,
    old_policy: Policy,
    rows: list[Row],
    resample_rounds: int,
    first: Trajectories | None = None,  # the groups of `rows`, if they have been sampled already
) -> tuple[list[Sample], Tensor]:
    """The samples to train on, and their [prompts, group] rewards.

    DAPO's dynamic sampling (Yu et al. 2025): drop each group whose rewards are all equal, and
    sample new prompts until the batch is full again. After `resample_rounds` tries, it stays short.
    """
    latest = first or trierl.sample_groups(args, run, old_policy, rows)
    if resample_rounds == 0:  # every group is kept
        return latest.samples, latest.rewards

    kept = [group for group in latest.groups if group.has_signal]  # its rewards differ
    for attempt in range(1, resample_rounds + 1):
        if len(kept) >= len(rows):
            break
        new_rows = run.extra_rows(attempt)  # a whole batch of them
        latest = trierl.sample_groups(args, run, old_policy, new_rows, attempt)
        kept += [group for group in latest.groups if group.has_signal]
    if not kept:  # a length or KL penalty may still give the last round a gradient
        return latest.samples, latest.rewards
    batch = Trajectories.of_groups(kept[: len(rows)])
    return batch.samples, batch.rewards


def weigh(
    algorithm: algorithms.Algorithm, samples: list[Sample], rewards: Tensor, limit: int
) -> tuple[Tensor, Tensor]:
    """[prompts, group] advantages, and the weight in the loss of each of a sample's tokens."""
    lengths = torch.tensor([len(sample.completion_ids) for sample in samples]).view_as(rewards)
    rewards = rewards - algorithms.overlong_penalty(lengths, limit, algorithm.overlong_share)
    if algorithm.mask_truncated:
        is_cut_off = torch.tensor([sample.stop_reason == "length" for sample in samples])
        lengths = lengths.masked_fill(is_cut_off.view_as(rewards), 0)
    advantages = algorithm.advantage(rewards, lengths)
    weights = algorithm.mean(lengths, limit)
    return advantages, weights


def update(
    args: Config,
    run: TrainingRun,
    algorithm: algorithms.Algorithm,
    reference: trierl.ReferenceModel | None,
    samples: list[Sample],
    advantages: Tensor,
    weights: Tensor,
) -> None:
    """One optimizer step for each of --ppo_epochs. Each sample has an advantage and a weight."""
    policy = run.policy
    # With no KL term, a sample with no advantage has no gradient, and is not run.
    has_gradient = weights != 0 if reference else weights * advantages != 0
    batches = policy.pack(samples, keep=has_gradient)
    ref_logprobs = [reference.policy.logprobs(batch) for batch in batches] if reference else []
    proximal = trierl.ProximalPolicy(policy, samples, args.max_behaviour_weight)
    lr = trierl.scheduled_lr(args, run.step + 1, run.total_steps)
    run.log_sum(loss=0.0)  # logged even when no sample is run

    for _ in range(args.ppo_epochs):
        for number, sampled in enumerate(batches):  # micro-batches, whose gradients add up
            logprobs = policy.logprobs(sampled)  # [T] completion tokens
            # Under --max_staleness, this corrects for the older weights that did the sampling.
            batch = proximal.decouple(sampled, logprobs)
            advantage = batch.per_token(advantages)
            token_loss, is_clipped = algorithm.token_loss(
                batch, logprobs, advantage, algorithm.clip_low, algorithm.clip_high
            )
            if reference:
                penalty = algorithms.kl_penalty(batch, logprobs, ref_logprobs[number])
                token_loss = token_loss + args.kl_coef * penalty
                run.log(reference_token_kl=penalty)
            token_loss = token_loss * batch.behaviour_weight  # 1 for fresh samples
            loss = token_loss @ batch.per_token(weights)  # the algorithm's mean
            loss.backward()

            run.log_sum(loss=loss / args.ppo_epochs)
            run.log(kl=ppo.kl_estimate(logprobs - sampled.old_logprobs))
            run.log(clip_fraction=is_clipped)
            run.log(dropped_share=batch.behaviour_weight == 0)
        run.log(grad_norm=run.optimizer.step(lr))


def train(args: Config, task: trierl.Task, splits: trierl.Splits, policy: Policy) -> None:
    algorithm = choose_algorithm(args)
    collector = trierl.Collector(args, task, policy, allow_unscored=True)  # a reward may be None
    reference = trierl.ReferenceModel(args, task, policy) if args.kl_coef else None
    optimizer = trierl.Optimizer.from_config(args, policy)
    saved: dict[str, object] = {"rollouts": collector}  # what checkpoints hold beside the model
    if reference:
        saved["reference"] = reference
    # With `full_batches`, an epoch's last batch is filled up from the next epoch.
    run = TrainingRun(args, task, splits, optimizer, saved, full_batches=True)

    with collector, run:
        while not run.is_finished:
            first = collector.collect(run)  # sampled by a frozen old policy, and scored
            run.log_trajectories(first)
            samples, rewards = collect(
                args, run, collector.old_policy, first.rows, algorithm.resample_rounds, first
            )
            with run.timer("update"):
                advantages, weights = weigh(algorithm, samples, rewards, args.token_limit)
                run.log_advantages(samples, advantages, keep=weights != 0)
                update(args, run, algorithm, reference, samples, advantages, weights)
            run.end_step()  # logs, and when due evaluates and saves


def main(args: Config | None = None) -> None:
    args = args or parse_flags()
    task = trierl.choose_task(args, TASK)
    args, splits, policy = trierl.setup(args, task, stop_on_check=False)
    if args.check or not args.resume:
        trierl.run_preflight(args, task, splits, policy)
    if not args.check:
        train(args, task, splits, policy)
        del policy  # makes room for the two models that are scored
        trierl.score_before_after(args, task, splits.test[: args.test_limit])


if __name__ == "__main__":
    trierl.run_script(main)
