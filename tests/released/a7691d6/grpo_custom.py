"""RL on your own data and reward, ending in a before/after score on held-out rows.

    python grpo_custom.py --data my.csv --reward exact --check
    python grpo_custom.py --data my.csv --reward number my_rewards.py:polite --lora_rank 16
    python grpo_custom.py --task examples/gsm8k.py --algorithm dapo
    python eval.py checkpoints/grpo_custom --report report.html

Each --algorithm is an advantage, a token loss and a mean, a few lines each in
trierl/core/algorithms.py. docs/custom.md is the guide, and docs/algorithms.md has the formulas.
"""

from argparse import BooleanOptionalAction, Namespace
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import trierl
from trierl import Policy, Row, Run, Sample, Scores, algorithms, flags, ppo

TASK = trierl.custom_task(__file__)
SETTINGS = ("clip_low", "clip_high", "resample_rounds", "overlong_share", "mask_truncated")


def parse_flags() -> Namespace:
    parser = flags.Parser(__doc__)
    flags.add_task(parser)
    flags.add_data(parser)
    flags.add_custom_task(parser)
    flags.add_grpo(parser, ppo_epochs=1, clip=None)
    add = parser.add_argument_group("algorithm").add_argument
    add("--algorithm", choices=algorithms.ALGORITHMS, default="grpo", help="see docs/algorithms.md")
    add("--kl_coef", type=flags.non_negative, default=0.0, help="of a loss term: KL from the start")
    add = parser.add_argument_group("parts of the algorithm (None is its own setting)").add_argument
    add("--clip_low", type=flags.fraction, help="the ratio is clipped at 1 - this")
    add("--clip_high", type=flags.non_negative, help="and at 1 + this")
    add("--resample_rounds", type=flags.at_least(0), help="tries to replace groups with no signal")
    add("--overlong_share", type=flags.fraction, help="penalise this last part of the length limit")
    add("--mask_truncated", action=BooleanOptionalAction, help="do not train on cut-off samples")
    add = parser.add_argument_group("before and after").add_argument
    add("--check", action="store_true", help="run the preflight, and stop")
    add("--test_limit", type=flags.at_least(0), default=500, help="test rows in the final score")
    flags.add_sampling(parser)
    flags.add_rollouts(parser, max_staleness=0)
    flags.add_reward_calls(parser)
    flags.add_optimizer(
        parser, batch_size=8, learning_rate=1e-5, max_steps=100, lr_schedule="cosine"
    )
    flags.add_model(parser, model_name="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags.add_memory(parser, lora_learning_rate=3e-4)
    flags.add_run(parser, wandb_project="grpo-custom", interval=25)
    return flags.parse_training(parser, needs_sft=False)


def collect(
    args: Namespace,
    run: Run,
    old_policy: Policy,
    rows: list[Row],
    resample_rounds: int,
    first: tuple[list[Sample], Scores] | None = None,
) -> tuple[list[Sample], Tensor]:
    """A step's samples, and their [prompts, group] rewards.

    With dynamic sampling, groups whose rewards are all equal make way for those of other prompts.
    `first` is the samples and scores of `rows`, if they have been made already.
    """
    size, groups = args.num_samples_per_prompt, []

    def roll_out(attempt: int) -> tuple[list[Sample], Scores]:
        asked = run.extra_rows(attempt) if attempt else rows
        with run.timer("sample"):
            samples = trierl.sample(
                old_policy,
                run.task.prompts(asked),
                samples_per_prompt=size,
                max_new_tokens=args.max_new_tokens,
                seed=args.seed,
                step=run.step + 1,
                first_index=attempt * len(rows) * size,
            )
        with run.timer("reward"):
            return samples, run.task.assess(asked, samples)

    for attempt in range(resample_rounds + 1):
        samples, scores = first if first and attempt == 0 else roll_out(attempt)
        if attempt == 0:  # the logs show the model as it is, before any filtering
            run.log_rollouts(rows, samples, scores)
            if not resample_rounds:
                return samples, scores.rewards
        for i in algorithms.has_signal(scores.rewards).nonzero()[:, 0].tolist():
            groups.append((samples[i * size : (i + 1) * size], scores.rewards[i]))
        if len(groups) >= len(rows):
            break
    if not groups:  # they may still differ in length, or in KL
        return samples, scores.rewards
    kept, rewards = zip(*groups[: len(rows)], strict=True)
    return [sample for group in kept for sample in group], torch.stack(rewards)


def weigh(
    algorithm: algorithms.Algorithm, samples: list[Sample], rewards: Tensor, limit: int
) -> tuple[Tensor, Tensor]:
    """[prompts, group] advantages, and the weight in the loss of each of a sample's tokens."""
    lengths = torch.tensor([len(s.completion_ids) for s in samples]).view_as(rewards)
    is_cut_off = torch.tensor([s.stop_reason == "length" for s in samples]).view_as(rewards)
    rewards = rewards - algorithms.overlong_penalty(lengths, limit, algorithm.overlong_share)
    trained_lengths = lengths * ~is_cut_off if algorithm.mask_truncated else lengths
    return algorithm.advantage(rewards, trained_lengths), algorithm.mean(trained_lengths, limit)


def train(args: Namespace, task: trierl.Task, splits: trierl.Splits, policy: Policy) -> None:
    given = {name: getattr(args, name) for name in SETTINGS if getattr(args, name) is not None}
    algorithm = replace(algorithms.ALGORITHMS[args.algorithm], **given)
    decouple = partial(algorithms.decouple, cap=args.max_behaviour_weight, bf16=policy.bf16)
    rollouts = trierl.Rollouts(args, task, policy)  # from a frozen old policy
    reference = trierl.Reference(args, task, policy) if args.kl_coef else None
    optimizer = trierl.Optimizer(policy, grad_clip=args.grad_clip, weight_decay=args.weight_decay)
    saved = {"rollouts": rollouts, **({"reference": reference} if reference else {})}

    with rollouts, Run(args, task, splits, optimizer, saved, full_batches=True) as run:
        for _, rows in run.steps():
            first, rounds = rollouts.take(run), algorithm.resample_rounds
            samples, rewards = collect(args, run, rollouts.sampler, rows, rounds, first)

            with run.timer("update"):
                advantages, weights = weigh(algorithm, samples, rewards, args.max_new_tokens)
                # With no KL term, a sample with no advantage has no gradient, and is not run.
                has_gradient = (weights if reference else weights * advantages) != 0
                batches = policy.pack(samples, keep=has_gradient)
                ref_logprobs = [reference.policy.logprobs(b) for b in batches] if reference else []
                run.log_sum(loss=0.0)  # logged even when no sample is run
                decoupled = []
                for epoch in range(args.ppo_epochs):
                    for number, batch in enumerate(batches):  # their gradients add up
                        logprobs, advantage = policy.logprobs(batch), batch.per_token(advantages)
                        if epoch == 0:  # a stale token's ratio is to the policy as the step began
                            decoupled.append(decouple(batch, logprobs, policy.version))
                        proximal, behaviour_weight = decoupled[number]  # 1 for a fresh token
                        token_loss, is_clipped = algorithm.token_loss(
                            proximal, logprobs, advantage, algorithm.clip_low, algorithm.clip_high
                        )
                        if reference:
                            penalty = algorithms.kl_penalty(
                                proximal, logprobs, ref_logprobs[number]
                            )
                            token_loss = token_loss + args.kl_coef * penalty
                            run.log(reference_token_kl=penalty)
                        loss = (behaviour_weight * token_loss * batch.per_token(weights)).sum()
                        loss.backward()

                        run.log_sum(loss=loss / args.ppo_epochs)
                        run.log(kl=ppo.kl_estimate(logprobs - batch.old_logprobs))
                        run.log(clip_fraction=is_clipped, dropped_share=behaviour_weight == 0)
                    run.log(grad_norm=optimizer.step(run.learning_rate))


def main() -> None:
    args = parse_flags()
    task = trierl.configure_task(args, trierl.load_task(args.task) if args.task else TASK)
    splits, policy = trierl.prepare(args, task)
    if args.check or not args.resume:
        trierl.preflight(args, task, splits, policy)
    if not args.check:
        train(args, task, splits, policy)
        del policy  # makes room for the two models that are scored
        trierl.report_before_after(args, task, splits)


if __name__ == "__main__":
    trierl.run_script(main)
