"""PPO on the 24 game: "[4, 8, 9, 3]: " becomes "8 + 4 = 12, 9 + 3 = 12, 12 + 12 = 24".

    python sft_train.py --task 24game --output_dir checkpoints/24_sft
    python ppo_24game.py --sft_model_path checkpoints/24_sft --output_dir checkpoints/24_ppo \\
        --max_steps 600 --ppo_epochs 1 --learning_rate 2e-4 --warmup_steps 10 \\
        --value_head_lr_scale 2
    python eval.py checkpoints/24_sft checkpoints/24_ppo
    python eval.py checkpoints/24_ppo --ask "4 8 9 3"

Unlike the published script that this replaces (see docs/tasks.md), it checks answers by
arithmetic and chooses best/ on dev hands. It trains on hands up to 20, with a token per number,
as a small model learns a few hundred hands by heart.
"""

from argparse import Namespace
from collections import Counter
from dataclasses import replace
from itertools import combinations_with_replacement, permutations

import torch
from torch import Tensor

import trierl
from trierl import Row, arithmetic, flags, ppo, ranks

LARGEST_NUMBER = 20
TEST_HANDS, DEV_HANDS = 80, 60  # of the 404 solvable hands of 1 to 9
NUMBER_TOKENS = [f"{before}{n}" for before in ("", ", ", " = ") for n in range(100)]


def generate(split_seed: int) -> dict[str, list[Row]]:
    held_out: list[Row] = []
    train: list[Row] = []
    hands = map(list, combinations_with_replacement(range(LARGEST_NUMBER + 1), 4))
    for hand in sorted(hands, key=lambda hand: trierl.shuffle_key(split_seed, hand)):
        is_classic = min(hand) >= 1 and max(hand) <= 9
        if arithmetic.solve(hand, 24, fractions=is_classic):
            is_held_out = is_classic and len(held_out) < TEST_HANDS + DEV_HANDS
            (held_out if is_held_out else train).append({"numbers": hand})
    return {"train": train, "dev": held_out[TEST_HANDS:], "test": held_out[:TEST_HANDS]}


def parse(row: Row) -> Row:
    """A hand is a list, or text such as "4 8 9 3" or "[4, 8, 9, 3]"."""
    return {
        **row,
        "numbers": arithmetic.whole_numbers(row["numbers"], "four whole numbers", counts=[4]),
    }


def plain_reward(row: Row, completion: str) -> float:
    return float(arithmetic.reaches(row["numbers"], 24, completion))


def shaped_reward(row: Row, completion: str) -> float:
    """1 when right. A wrong answer gets up to 0.6, for its form and for using the hand."""
    if plain_reward(row, completion):
        return 1.0
    equations = completion.split(",")
    steps = [readings[0] for readings in map(arithmetic.read_step, equations) if readings]
    used = Counter(number for step in steps for number in (step.left, step.right))
    used -= Counter(step.result for step in steps[:-1])  # results that were carried on
    given: Counter[int] = Counter(row["numbers"])
    used_once = sum(used[n] for n in given if used[n] <= given[n])
    is_wrong_length, malformed = len(equations) != 3, len(equations) - len(steps)
    return -1 - is_wrong_length - 0.2 * malformed + 0.4 * used_once


TASK = trierl.Task(
    source=__file__,
    fields=("numbers",),
    aliases={"numbers": ("nums", "puzzles", "puzzle", "hand")},
    parse=parse,
    generate=generate,
    variants=lambda row: [{**row, "numbers": list(x)} for x in permutations(row["numbers"])],
    prompt=lambda row: f"{row['numbers']}: ",
    solution=lambda row: arithmetic.solve(row["numbers"], 24),
    reward=shaped_reward,
    max_new_tokens=16,
    vocabulary=[*NUMBER_TOKENS, " + ", " - ", " * ", " / ", "]: "],
    sft_defaults={
        "model_name": "gpt-micro",
        "num_epochs": 75,
        "batch_size": 64,
        "learning_rate": 2e-3,
        "warmup_steps": 200,
        "weight_decay": 0.1,
        "token_budget": 4096,
    },
)


def parse_flags() -> Namespace:
    parser = flags.Parser(__doc__)
    add = parser.add_argument_group("24 game").add_argument
    add("--reward", choices=["shaped", "plain"], default="shaped", help="plain is 1 or 0")
    flags.add_ppo(parser, minibatch_size=128, ppo_epochs=3, value_coef=1.0, kl_coef=0.03)
    flags.add_sampling(parser, top_k=0)
    flags.add_optimizer(
        parser, batch_size=256, learning_rate=1e-5, num_epochs=20, lr_schedule="cosine", seed=3407
    )
    flags.add_model(parser, model_name="gpt-mini", token_budget=4096)
    flags.add_memory(parser, lora_learning_rate=1e-4)
    flags.add_task(parser)
    flags.add_data(parser)
    flags.add_run(parser, wandb_project="24game-ppo", interval=25, report_to="tensorboard")
    return flags.parse_training(parser)


def estimate_advantages(
    args: Namespace, run: trierl.Run, scores: Tensor, rollout: trierl.Rollout, kl_coef: float
) -> tuple[Tensor, Tensor]:
    """[samples, tokens] advantages, and returns for the critic."""
    mask, values = rollout.mask, rollout.values
    rewards = ppo.token_rewards(scores, kl_coef * rollout.kl, mask)
    lam = 1.0 if args.critic == "off" else args.gae_lambda  # below 1, GAE leans on the values
    advantages, returns = ppo.gae(rewards, values, mask, args.gamma, lam)
    explained = ppo.explained_variance(rewards, values, mask, args.gamma)
    run.log(kl_coef=kl_coef, explained_variance=explained)
    advantages = ppo.whiten(advantages, mask) if args.whiten else advantages
    return advantages, returns


def main() -> None:
    args = parse_flags()
    task = replace(TASK, reward=plain_reward) if args.reward == "plain" else TASK
    if args.task and args.reward == "plain":
        trierl.note("warning: --reward does not apply, as --task brings its own")
    task = trierl.chosen_task(args, task)
    splits, policy = trierl.prepare(args, task)
    old_policy, reference = policy.frozen_copy(), trierl.Reference(args, task, policy)
    critic = trierl.Critic(policy, args.critic)
    optimizer = trierl.Optimizer.from_flags(args, policy, critic)
    kl_control = ppo.KLController.from_flags(args)
    saved = {"reference": reference, "critic": critic, "kl_control": kl_control}

    with trierl.Run(args, task, splits, optimizer, saved, full_batches=True) as run:
        for step, rows in run.steps():
            with run.timer("sample"):
                old_policy.copy_from(policy)
                samples = trierl.sample(
                    old_policy,
                    task.prompts(rows),
                    samples_per_prompt=args.num_samples_per_prompt,
                    max_new_tokens=args.max_new_tokens,
                    top_k=args.top_k,
                    seed=args.seed,
                    step=step,
                )

            with run.timer("reward"):
                scores = task.score(rows, samples)  # [prompts, samples of each]
                run.log_rollouts(rows, samples, scores)

            with run.timer("advantage"):
                rollout = trierl.measure_rollout(samples, reference.policy, critic)
                kl_coef = kl_control.coefficient
                advantages, returns = estimate_advantages(args, run, scores, rollout, kl_coef)
                run.log(reference_kl=rollout.mean_kl)

            with run.timer("update"):
                minibatches = trierl.minibatches(
                    len(samples), args.minibatch_size, args.ppo_epochs, args.seed, step
                )
                for updates, chosen in enumerate(minibatches):
                    tokens, drift = int(rollout.mask[chosen].sum()), torch.zeros(())
                    for batch in policy.pack(samples, keep=chosen):  # their gradients add up
                        output = policy.outputs(batch, entropy=args.entropy_coef > 0)
                        log_ratio = output.logprobs - batch.old_logprobs  # [T] tokens
                        loss, is_clipped = ppo.policy_loss(
                            log_ratio, batch.select(advantages), args.clip_low, args.clip_high
                        )
                        run.log(policy_loss=loss, clip_fraction=is_clipped)
                        if critic.mode != "off":
                            values, old = critic(batch, output.hidden), batch.select(rollout.values)
                            goals = batch.select(returns)
                            error = ppo.value_loss(values, old, goals, args.value_clip)
                            loss = loss + args.value_coef * error
                            run.log(value_loss=error)
                        loss = loss - args.entropy_coef * output.entropy
                        (loss.sum() / tokens).backward()
                        kl = ppo.kl_estimate(log_ratio.detach())  # from the old policy
                        drift = drift + kl.sum() / tokens
                        run.log(loss=loss, kl=kl)
                    if updates > 0 and args.stop_kl and ranks.total(drift) > args.stop_kl:
                        optimizer.discard()
                        break
                    run.log(grad_norm=optimizer.step(run.learning_rate))
                    run.count("updates")
                kl_control.update(rollout.mean_kl, len(samples))


if __name__ == "__main__":
    trierl.run_script(main)
