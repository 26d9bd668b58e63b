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

from collections import Counter
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement, permutations

import torch
from torch import Tensor

import trierl
from trierl import Row, algorithms, arithmetic, ppo, ranks
from trierl.config import PPOConfig, flag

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
    numbers = arithmetic.whole_numbers(row["numbers"], "four whole numbers", counts=[4])
    return {**row, "numbers": numbers}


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
    is_wrong_length = len(equations) != 3
    malformed = len(equations) - len(steps)
    return -1 - is_wrong_length - 0.2 * malformed + 0.4 * used_once


TASK = trierl.Task(
    rows=generate,
    fields=("numbers",),
    aliases={"numbers": ("nums", "puzzles", "puzzle", "hand")},
    parse=parse,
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


@dataclass(frozen=True)
class Config(PPOConfig):
    reward: str = flag("shaped", "shaped pays partial credit; plain is 1 or 0", ["shaped", "plain"])
    model_name: str | None = "gpt-mini"
    batch_size: int = 256
    num_epochs: int | None = 20
    ppo_epochs: int = 3
    kl_coef: float = 0.03
    value_coef: float = 1.0
    clip_low: float = 0.2
    clip_high: float = 0.2
    gamma: float = 1.0
    gae_lambda: float = 0.95
    whiten: bool = True
    dev_decoding: str = "sampled"
    seed: int = 3407
    token_budget: int | None = 4096
    save_interval: int = 25
    eval_interval: int = 25
    report_to: str = "tensorboard"
    wandb_project: str = "24game-ppo"
    lora_learning_rate = 1e-4


def parse_flags(argv: list[str] | None = None) -> Config:
    return trierl.parse_config(Config, __doc__, argv)


def estimate_advantages(
    args: Config, run: trierl.TrainingRun, scores: Tensor, rollout: trierl.Rollout, kl_coef: float
) -> tuple[Tensor, Tensor]:
    """[samples, tokens] advantages, and returns for the critic."""
    mask, values = rollout.mask, rollout.values
    rewards = ppo.token_rewards(scores, kl_coef * rollout.kl, mask)
    lam = 1.0 if args.critic == "off" else args.gae_lambda  # below 1, GAE leans on the values
    advantages, returns = ppo.gae(rewards, values, mask, args.gamma, lam)
    explained = ppo.explained_variance(rewards, values, mask, args.gamma)
    run.log(kl_coef=kl_coef, explained_variance=explained, reference_kl=rollout.mean_kl)
    if args.whiten:
        advantages = ppo.whiten(advantages, mask)
    return advantages, returns


def update(
    args: Config,
    run: trierl.TrainingRun,
    critic: trierl.Critic,
    samples: list[trierl.Sample],
    rollout: trierl.Rollout,
    advantages: Tensor,
    returns: Tensor,
) -> None:
    """An optimizer step for each minibatch of each PPO epoch, unless --stop_kl ends them."""
    policy, optimizer = run.policy, run.optimizer
    proximal = trierl.ProximalPolicy(policy, samples, args.max_behaviour_weight, minibatches=True)
    minibatches = trierl.minibatches(
        len(samples), args.minibatch_size, args.ppo_epochs, args.seed, run.step + 1
    )
    for updates, chosen in enumerate(minibatches):
        tokens = int(rollout.mask[chosen].sum())
        drift = torch.zeros(())  # the minibatch's mean KL from the old policy
        for batch in policy.pack(samples, keep=chosen):  # micro-batches, whose gradients add up
            output = policy.outputs(batch, entropy=args.entropy_coef > 0)
            batch = proximal.decouple(batch, output.logprobs)  # corrects for stale samples
            log_ratio = output.logprobs - batch.old_logprobs  # [T] completion tokens
            advantage = batch.select(advantages) * batch.behaviour_weight
            loss, is_clipped = ppo.policy_loss(log_ratio, advantage, args.clip_low, args.clip_high)
            run.log(policy_loss=loss)
            if critic.mode != "off":
                values = critic(batch, output.hidden)
                old_values = batch.select(rollout.values)
                error = ppo.value_loss(values, old_values, batch.select(returns), args.value_clip)
                loss = loss + args.value_coef * error
                run.log(value_loss=error)
            loss = loss - args.entropy_coef * output.entropy
            (loss.sum() / tokens).backward()
            run.log_update(loss, log_ratio, is_clipped)
            drift = drift + ppo.kl_estimate(log_ratio.detach()).sum() / tokens
        if updates > 0 and args.stop_kl and ranks.total(drift) > args.stop_kl:
            optimizer.discard()
            break
        run.log(grad_norm=optimizer.step(run.learning_rate))
        run.count("updates")


def main(args: Config | None = None) -> None:
    args = args or parse_flags()
    if args.task and args.reward == "plain":
        trierl.note("warning: --reward does not apply, as --task brings its own")
    task = replace(TASK, reward=plain_reward) if args.reward == "plain" else TASK
    task = trierl.choose_task(args, task)
    args, splits, policy = trierl.setup(args, task)
    collector = trierl.Collector(args, task, policy, allow_unscored=True)  # a frozen old policy
    reference = trierl.ReferenceModel(args, task, policy)
    critic = trierl.Critic(policy, args.critic, args.value_head)
    optimizer = trierl.Optimizer.from_config(args, policy, critic)
    kl_control = ppo.KLController.from_config(args)
    saved = {  # what checkpoints hold beside the model
        "reference": reference,
        "critic": critic,
        "kl_control": kl_control,
        "rollouts": collector,
    }
    run = trierl.TrainingRun(args, task, splits, optimizer, saved, full_batches=True)

    with collector, run:
        while not run.is_finished:
            trajectories = collector.collect(run)
            samples = trajectories.samples
            # [prompts, group]. Where a reward gives None, the sample gets the mean.
            scores = algorithms.fill_unscored(trajectories.rewards)
            run.log_trajectories(trajectories)

            with run.timer("advantage"):
                rollout = trierl.measure_rollout(samples, reference.policy, critic)
                kl_coef = kl_control.coefficient
                advantages, returns = estimate_advantages(args, run, scores, rollout, kl_coef)

            with run.timer("update"):
                update(args, run, critic, samples, rollout, advantages, returns)
                kl_control.update(rollout.mean_kl, len(samples))
            run.end_step()


if __name__ == "__main__":
    trierl.run_script(main)
