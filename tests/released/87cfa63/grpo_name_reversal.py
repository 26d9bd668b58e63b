"""GRPO on name reversal: "emma" becomes "amme".

    python sft_train.py --spell_answers --max_steps 400 --learning_rate 2e-4 \\
        --output_dir checkpoints/sft
    python grpo_name_reversal.py --sft_model_path checkpoints/sft --output_dir checkpoints/grpo \\
        --max_steps 120 --ppo_epochs 1 --learning_rate 2e-5 --warmup_steps 10
    python eval.py checkpoints/sft checkpoints/grpo

Unlike the GRPO paper, advantages are divided by the whole batch's spread, the ratio may rise
to 2, and there is no KL penalty. Flags and default file names follow the published script
that this replaces (see docs/migrating.md); unlike it, sampling has no hidden top-k, nothing
after the end-of-text token is trained, and no name is on two sides of a split.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

import trierl
from trierl import Row, algorithms
from trierl.config import ClipConfig, GRPOConfig, flag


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
    rows=("names_split.json", trierl.bundled("data/names.txt")),  # the first file that exists
    fields=("name",),
    prompt=prompt,
    reward=reward,
    solution=solution,
    special_tokens={"pad_token": "<|pad|>", "bos_token": "<|startoftext|>", "sep_token": "<|sep|>"},
    max_new_tokens=10,
)


@dataclass(frozen=True)
class Config(GRPOConfig, ClipConfig):
    """Every field is a flag, the inherited ones too. These are this script's own defaults."""

    algorithm: str = flag("grpo", "maxrl's advantage is (reward - mean) / mean", ["grpo", "maxrl"])
    model_name: str | None = "HuggingFaceTB/SmolLM2-135M"
    num_epochs: int | None = 3
    ppo_epochs: int = 3
    clip_high: float = 1.0  # the ratio is kept from 0.8 to 2
    wandb_project: str = "name-reversal-rl"
    lora_learning_rate = 1e-4
    default_sft_file = "model_sft.pt"


def parse_flags(argv: list[str] | None = None) -> Config:
    return trierl.parse_config(Config, __doc__, argv)


def group_advantages(rewards: Tensor) -> Tensor:
    """[prompts, group] rewards, minus their group's mean, over the batch's standard deviation."""
    shifted = rewards - rewards[:, :1]  # equal rewards then give exactly 0, with no rounding
    return (shifted - shifted.mean(dim=1, keepdim=True)) / (rewards.std() + 1e-4)


def clipped_loss(ratio: Tensor, advantage: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """PPO's loss for each token: [T] ratios and [T] advantages to [T]."""
    clipped_ratio = ratio.clamp(1 - clip_low, 1 + clip_high)
    return -torch.minimum(ratio * advantage, clipped_ratio * advantage)


def main(args: Config | None = None) -> None:
    args = args or parse_flags()
    task = trierl.choose_task(args, TASK)
    args, splits, policy = trierl.setup(args, task)
    collector = trierl.Collector(args, task, policy)  # samples from a frozen old policy
    optimizer = trierl.Optimizer.from_config(args, policy)
    run = trierl.TrainingRun(args, task, splits, optimizer, saved={"rollouts": collector})
    advantages_of = algorithms.mean_normalized if args.algorithm == "maxrl" else group_advantages

    with collector, run:
        while not run.is_finished:
            trajectories = collector.collect(run)
            run.log_trajectories(trajectories)

            with run.timer("update"):
                samples, advantages = trajectories.samples, advantages_of(trajectories.rewards)
                # A sample with no advantage has no gradient: it is not run, but still counts in
                # the mean. Drop `keep` if you add a KL or entropy term to the loss.
                batches = policy.pack(samples, keep=advantages != 0)
                if not advantages.any():
                    run.log(loss=0.0, kl=0.0, clip_fraction=0.0)
                proximal = trierl.ProximalPolicy(policy, samples, args.max_behaviour_weight)
                lr = trierl.scheduled_lr(args, run.step + 1, run.total_steps)
                for _ in range(args.ppo_epochs):
                    for batch in batches:  # micro-batches, whose gradients add up
                        logprobs = policy.logprobs(batch)  # [T] completion tokens
                        batch = proximal.decouple(batch, logprobs)  # for --max_staleness
                        log_ratio = logprobs - batch.old_logprobs
                        ratio = log_ratio.clamp(max=20).exp()  # stays finite
                        advantage = batch.per_token(advantages) * batch.behaviour_weight
                        token_loss = clipped_loss(ratio, advantage, args.clip_low, args.clip_high)
                        # The mean over a sample's tokens (sample_length is [T]), then over samples.
                        loss = (token_loss / batch.sample_length).sum() / len(samples)
                        loss.backward()

                        run.log_sum(loss=loss / args.ppo_epochs)
                        run.log(kl=ratio - 1 - log_ratio)  # from the old policy (k3 estimate)
                        run.log(clip_fraction=token_loss > -ratio * advantage)  # the clip binds
                    run.log(grad_norm=optimizer.step(lr))
            run.end_step()  # logs, and when due evaluates and saves


if __name__ == "__main__":
    trierl.run_script(main)
