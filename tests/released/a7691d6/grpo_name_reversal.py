"""GRPO on name reversal: "emma" becomes "amme".

    python sft_train.py --max_steps 400 --learning_rate 2e-4 --output_dir checkpoints/sft
    python grpo_name_reversal.py --sft_model_path checkpoints/sft --output_dir checkpoints/grpo \\
        --max_steps 320 --ppo_epochs 1 --learning_rate 4e-5 --warmup_steps 10
    python eval.py checkpoints/sft checkpoints/grpo

Unlike the GRPO paper, advantages are divided by the whole batch's spread, the ratio may rise
to 2, and there is no KL penalty. Flags and default file names follow the published script
that this replaces (see docs/migrating.md); unlike it, sampling has no hidden top-k, nothing
after the end-of-text token is trained, and no name is on two sides of a split.
"""

from argparse import Namespace

import torch
from torch import Tensor

import trierl
from trierl import Row, flags


def prompt(row: Row) -> str:
    return f"<|startoftext|>Reverse the name: {row['name']}. Answer:<|sep|>"


def solution(row: Row) -> str:
    return row["name"][::-1]


def reward(row: Row, completion: str) -> float:
    """1 when the text before the first period is the reversed name."""
    periods_in_name = row["name"].count(".")  # as in "St. John": these do not end the answer
    answer = ".".join(completion.split(".")[: periods_in_name + 1])
    return float(answer.strip() == solution(row))


TASK = trierl.Task(
    source=__file__,
    fields=("name",),
    prompt=prompt,
    solution=solution,
    reward=reward,
    # For a task of your own, replace or drop these two. The first file that exists is read.
    default_data=("names_split.json", trierl.bundled("data/names.txt")),
    special_tokens={"pad_token": "<|pad|>", "bos_token": "<|startoftext|>", "sep_token": "<|sep|>"},
    max_new_tokens=10,
)


def parse_flags() -> Namespace:
    parser = flags.Parser(__doc__)
    flags.add_grpo(parser, ppo_epochs=3, clip=(0.2, 1.0))  # the ratio is kept from 0.8 to 2
    flags.add_sampling(parser, sft_model_path="model_sft.pt")
    flags.add_optimizer(parser, batch_size=16, learning_rate=1e-5, num_epochs=3)
    flags.add_model(parser, model_name="HuggingFaceTB/SmolLM2-135M")
    flags.add_memory(parser, lora_learning_rate=1e-4)
    flags.add_task(parser)
    flags.add_data(parser)
    flags.add_run(parser, wandb_project="name-reversal-rl")
    return flags.parse_training(parser)


def group_advantages(rewards: Tensor) -> Tensor:
    """[prompts, group] rewards, minus their group's mean, over the batch's standard deviation."""
    shifted = rewards - rewards[:, :1]  # equal rewards then give exactly 0, with no rounding
    return (shifted - shifted.mean(dim=1, keepdim=True)) / (rewards.std() + 1e-4)


def clipped_loss(ratio: Tensor, advantage: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """PPO's loss for each token: [T] ratios and [T] advantages to [T]."""
    clipped_ratio = ratio.clamp(1 - clip_low, 1 + clip_high)
    return -torch.minimum(ratio * advantage, clipped_ratio * advantage)


def main() -> None:
    args = parse_flags()
    task = trierl.chosen_task(args, TASK)
    splits, policy = trierl.prepare(args, task)
    old_policy = policy.frozen_copy()
    optimizer = trierl.Optimizer(policy, grad_clip=args.grad_clip, weight_decay=args.weight_decay)

    with trierl.Run(args, task, splits, optimizer) as run:
        for step, rows in run.steps():
            with run.timer("sample"):
                # The frozen old policy (bf16 on a GPU) samples at --temperature, and records
                # its log-probs as it goes.
                old_policy.copy_from(policy)
                samples = trierl.sample(
                    old_policy,
                    task.prompts(rows),
                    samples_per_prompt=args.num_samples_per_prompt,
                    max_new_tokens=args.max_new_tokens,
                    seed=args.seed,
                    step=step,
                )

            with run.timer("reward"):
                rewards = task.score(rows, samples)  # [prompts, group]
                advantages = group_advantages(rewards)
                run.log_rollouts(rows, samples, rewards)

            with run.timer("update"):
                # A sample with no advantage has no gradient: it is not run, but still counts in
                # the mean, and AdamW steps even if none is left. Drop `keep` if you add a KL or
                # entropy term to the loss.
                batches = policy.pack(samples, keep=advantages != 0)
                if not advantages.any():
                    run.log(loss=0.0, kl=0.0, clip_fraction=0.0)
                for _ in range(args.ppo_epochs):
                    for batch in batches:  # micro-batches, whose gradients add up
                        log_ratio = policy.logprobs(batch) - batch.old_logprobs  # [T] tokens
                        ratio = log_ratio.clamp(max=20).exp()  # stays finite
                        advantage = batch.per_token(advantages)
                        token_loss = clipped_loss(ratio, advantage, args.clip_low, args.clip_high)
                        # The mean over a sample's tokens (sample_length is [T]), then over samples.
                        loss = (token_loss / batch.sample_length).sum() / len(samples)
                        loss.backward()

                        run.log_sum(loss=loss / args.ppo_epochs)
                        run.log(kl=ratio - 1 - log_ratio)  # from the old policy (k3 estimate)
                        run.log(clip_fraction=token_loss > -ratio * advantage)  # the clip binds
                    run.log(grad_norm=optimizer.step(run.learning_rate))


if __name__ == "__main__":
    trierl.run_script(main)
