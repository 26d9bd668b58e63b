"""RL on your own data and reward, ending in a before/after score on held-out rows.

    python grpo_custom.py --data my.csv --reward exact --check
    python grpo_custom.py --data my.csv --reward number my_rewards.py:polite --lora_rank 16
    python grpo_custom.py --task examples/gsm8k.py --algorithm dapo
    python eval.py checkpoints/grpo_custom --report report.html

Each --algorithm is an advantage, a token loss and a mean, a few lines each in
trierl/core/algorithms.py. docs/custom.md is the guide, and docs/algorithms.md has the formulas.
"""

from dataclasses import dataclass

from torch import Tensor

import trierl
from trierl import Policy, Trajectories, algorithms
from trierl.config import (
    AlgorithmConfig,
    CustomTaskConfig,
    GRPOConfig,
    SignalConfig,
    at_least,
    flag,
)

TASK = trierl.custom_task()  # its columns and rewards come from the flags


@dataclass(frozen=True)
class Config(GRPOConfig, SignalConfig, AlgorithmConfig, CustomTaskConfig):
    """Every field is a flag, the inherited ones too. A plain value restates a default."""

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


def weigh(
    algorithm: algorithms.Algorithm, groups: Trajectories, limit: int
) -> tuple[Tensor, Tensor]:
    """[prompts, group] advantages, and the weight in the loss of each of a sample's tokens."""
    lengths = groups.lengths
    penalty = algorithms.overlong_penalty(lengths, limit, algorithm.overlong_share)
    if algorithm.mask_truncated:
        lengths = lengths.masked_fill(groups.truncated, 0)
    advantages = algorithm.advantage(groups.rewards - penalty, lengths)
    weights = algorithm.mean(lengths, limit)
    return advantages, weights


def train(args: Config, task: trierl.Task, splits: trierl.Splits, policy: Policy) -> None:
    algorithm = args.chosen_algorithm()
    collector = trierl.Collector(args, task, policy, allow_unscored=True)  # a reward may be None
    reference = trierl.ReferenceModel(args, task, policy) if args.kl_coef else None
    optimizer = trierl.Optimizer.from_config(args, policy)
    saved: dict[str, object] = {"rollouts": collector}  # what checkpoints hold beside the model
    if reference:
        saved["reference"] = reference
    # With `full_batches`, an epoch's last batch is filled up from the next epoch.
    run = trierl.TrainingRun(args, task, splits, optimizer, saved, full_batches=True)

    with collector, run:
        while not run.is_finished:
            groups = collector.collect(run)  # sampled by a frozen old policy, and scored
            run.log_trajectories(groups)
            if args.choose_by_signal:  # rows whose rewards were all equal come back less often
                run.choose_rows_by(algorithms.has_signal(groups.rewards))
            # DAPO's dynamic sampling: new rows replace the groups whose rewards are all equal.
            groups = trierl.refill_groups(args, run, collector, groups, algorithm.resample_rounds)
            samples = groups.samples
            advantages, weights = weigh(algorithm, groups, args.token_limit)
            run.log_advantages(samples, advantages, keep=weights != 0)
            # With no KL term, a sample with no advantage has no gradient, and is not run.
            has_gradient = weights != 0 if reference else weights * advantages != 0

            with run.timer("update"):
                batches = policy.pack(samples, keep=has_gradient)  # micro-batches of T tokens
                ref_logprobs = [reference.policy.logprobs(x) for x in batches] if reference else []
                proximal = trierl.ProximalPolicy(policy, samples, args.max_behaviour_weight)
                run.log_sum(loss=0.0)  # logged even when no sample is run
                for _ in range(args.ppo_epochs):
                    for number, batch in enumerate(batches):
                        logprobs = policy.logprobs(batch)  # [T]
                        batch = proximal.decouple(batch, logprobs)  # corrects for stale samples
                        advantage = batch.per_token(advantages)
                        token_loss, is_clipped = algorithm.loss(batch, logprobs, advantage)
                        if reference:
                            penalty = algorithms.kl_penalty(batch, logprobs, ref_logprobs[number])
                            token_loss = token_loss + args.kl_coef * penalty
                            run.log(reference_token_kl=penalty)
                        loss = (token_loss * batch.behaviour_weight) @ batch.per_token(weights)
                        loss.backward()  # the batches' gradients add up
                        run.log_update(loss, logprobs - batch.behaviour_logprobs, is_clipped)
                        run.log(dropped_share=batch.behaviour_weight == 0)
                    run.log(grad_norm=optimizer.step(run.learning_rate))
            run.end_step()  # logs, and when due evaluates and saves


def main(args: Config | None = None) -> None:
    args = args or parse_flags()
    task = trierl.choose_task(args, TASK)
    args, splits, policy = trierl.setup(args, task, preflight=True)
    if args.check:
        return
    train(args, task, splits, policy)
    del policy  # makes room for the two models that are scored
    trierl.score_before_after(args, task, splits.test[: args.test_limit])


if __name__ == "__main__":
    trierl.run_script(main)
