"""Asynchronous GRPO on Countdown: reach 98 from [44, 19, 35], as in "(44 + 19) + 35".

    python sft_train.py --task countdown --stop_at_accuracy 0.3 --eval_interval 50 \\
        --output_dir checkpoints/countdown_sft
    python grpo_countdown.py --config examples/countdown_preset.yaml \\
        --sft_model_path checkpoints/countdown_sft --output_dir checkpoints/countdown
    python eval.py checkpoints/countdown_sft checkpoints/countdown --max_new_tokens 32
    python grpo_countdown.py --model_name HuggingFaceTB/SmolLM2-135M-Instruct --data puzzles.jsonl

A worker samples and scores later steps while this process trains, and AReaL's decoupled loss (Fu
et al. 2025) corrects for its older weights. Unlike in AReaL, the lag is fixed, so that a run
repeats exactly, and answers are parsed and never executed. See docs/tasks.md.
"""

import re
from argparse import Namespace
from random import Random

import torch
from torch import Tensor

import trierl
from trierl import Row, algorithms, arithmetic, flags, ppo

PUZZLE_SIZES = (3,)  # how many numbers a generated puzzle may have
LARGEST_NUMBER, LARGEST_TARGET = 20, 99
DRAWS = 100_000  # of random puzzles, of which the distinct ones are kept
INSTRUCTION = (
    "Combine the numbers with +, -, * and / to reach the target, using each number exactly once. "
    "Think inside <think> </think> tags. Then give the expression alone inside <answer> </answer> "
    "tags, as in <answer>(1 + 2) * 3</answer>.\nNumbers: ["
)


def puzzle(row: Row) -> tuple[list[int], int]:
    """The same in any order and wording, so no puzzle is on two sides of a split."""
    return sorted(row["numbers"]), row["target"]


def generate(split_seed: int) -> list[Row]:
    rng, found = Random(split_seed), {}
    for _ in range(DRAWS):
        numbers = [rng.randint(1, LARGEST_NUMBER) for _ in range(rng.choice(PUZZLE_SIZES))]
        row: Row = {"numbers": numbers, "target": arithmetic.random_target(numbers, rng)}
        if 1 <= row["target"] <= LARGEST_TARGET:
            found[str(puzzle(row))] = row
    return list(found.values())


def parse(row: Row) -> Row:
    numbers = arithmetic.whole_numbers(
        row["numbers"], "two or more whole numbers", counts=range(2, 100)
    )
    (target,) = arithmetic.whole_numbers(row["target"], "a whole number as the target", counts=[1])
    if not isinstance(row.get("query") or "", str):
        raise ValueError(f"expected text as the query, found {row['query']!r:.60}")
    return {**row, "numbers": numbers, "target": target}


def prompt(row: Row) -> str | list[dict[str, str]]:
    """AReaL's `query` is read as it is. Otherwise the model's chat template is used, if any."""
    numbers = ", ".join(map(str, row["numbers"]))
    question = f"{INSTRUCTION}{numbers}]\nTarget: {row['target']}\n"
    return row.get("query") or [{"role": "user", "content": question}]


def solution(row: Row) -> list[str]:
    # A ready-made query may have opened the tag.
    opening = "" if (row.get("query") or "").rstrip().endswith("<think>") else "<think>"
    traces = arithmetic.some_traces(row["numbers"], row["target"])
    answers = {steps: arithmetic.expression_of(row["numbers"], steps) for steps in traces}
    return [f"{opening}{steps}</think>\n<answer>{x}</answer>" for steps, x in answers.items()]


def reward(row: Row, completion: str) -> float:
    """1 when the last answer uses each number once and equals the target, 0.1 for any other."""
    if not (answers := re.findall(r"<answer>((?:(?!<answer>).)*?)</answer>", completion, re.S)):
        return 0.0
    return 1.0 if arithmetic.expression_reaches(row["numbers"], row["target"], answers[-1]) else 0.1


TASK = trierl.Task(
    source=__file__,
    fields=("numbers", "target"),
    aliases={"numbers": ("nums", "metadata.numbers"), "target": ("metadata.target",)},
    parse=parse,
    generate=generate,
    question=puzzle,
    prompt=prompt,
    solution=solution,
    slow_solution=True,  # so a large file is not solved just to fit --max_new_tokens
    reward=reward,
    max_new_tokens=256,
    vocabulary=[  # a preset reads each of these as one token, the whole instruction too
        *map(str, range(10, 100)),
        *(INSTRUCTION, "]\nTarget: ", ", ", " = ", " + ", " - ", " * ", " / "),
        *("<think>", "</think>\n<answer>", "</answer>"),
    ],
    sft_defaults={
        "model_name": "gpt-micro",
        "max_steps": 1500,
        "batch_size": 64,
        "learning_rate": 2e-3,
        "warmup_steps": 100,
        "weight_decay": 0.1,
        "token_budget": 4096,
    },
)


def parse_flags() -> Namespace:
    parser = flags.Parser(__doc__)
    flags.add_grpo(parser, ppo_epochs=1, clip=(0.2, 0.2))
    flags.add_rollouts(parser, max_staleness=2)
    flags.add_reward_calls(parser, workers=16, timeout=60)
    flags.add_sampling(parser)
    flags.add_optimizer(
        parser, batch_size=16, learning_rate=1e-5, max_steps=900, lr_schedule="constant"
    )
    flags.add_model(parser, model_name="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags.add_memory(parser, lora_learning_rate=1e-4)
    flags.add_task(parser)
    flags.add_data(parser)
    flags.add_run(parser, wandb_project="countdown-grpo", interval=50)
    return flags.parse_training(parser)


def decoupled_loss(
    args: Namespace, current: Tensor, proximal: Tensor, behaviour: Tensor, advantage: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of each token, and what to log, from its log-prob under three policies. All [T].

    PPO's clip keeps the current policy near the proximal one, which is the policy as this step
    began. The weight corrects for the older, behaviour policy having sampled the token.
    """
    clipped, is_clipped = ppo.policy_loss(
        current - proximal, advantage, args.clip_low, args.clip_high
    )
    weight = (proximal - behaviour).exp()
    is_dropped = weight > args.max_behaviour_weight
    figures = {"kl": ppo.kl_estimate(current - behaviour), "clip_fraction": is_clipped}
    return torch.where(is_dropped, 0, weight) * clipped, {**figures, "dropped_share": is_dropped}


def main() -> None:
    args = parse_flags()
    task = trierl.chosen_task(args, TASK)
    splits, policy = trierl.prepare(args, task)
    optimizer = trierl.Optimizer(policy, grad_clip=args.grad_clip, weight_decay=args.weight_decay)
    rollouts = trierl.Rollouts(args, task, policy)
    saved = {"rollouts": rollouts}  # those in flight

    with rollouts, trierl.Run(args, task, splits, optimizer, saved, full_batches=True) as run:
        for _, rows in run.steps():
            # The worker's frozen copy sampled and scored `rows` --max_staleness steps ago. `take`
            # also sends it the newest weights, and the rows of the step that is as far ahead.
            samples, scores = rollouts.take(run)
            run.log_rollouts(rows, samples, scores)

            with run.timer("update"):
                advantages = algorithms.group_normalized(scores.rewards)  # (r - mean) / std
                tokens = sum(len(sample.completion_ids) for sample in samples)
                # Samples with no advantage are not run. Like dropped tokens, they stay in the mean.
                batches = policy.pack(samples, keep=advantages != 0)
                proximal = []  # each batch's log-probs as the step begins
                run.log_sum(loss=0.0)  # logged even when no sample is run
                for epoch in range(args.ppo_epochs):
                    for number, batch in enumerate(batches):  # their gradients add up
                        current = policy.logprobs(batch)
                        if epoch == 0:  # no update yet, so the proximal policy costs no extra pass
                            proximal.append(current.detach())
                        behaviour, advantage = batch.old_logprobs, batch.per_token(advantages)
                        token_loss, figures = decoupled_loss(
                            args, current, proximal[number], behaviour, advantage
                        )
                        loss = token_loss.sum() / tokens
                        loss.backward()

                        run.log_sum(loss=loss / args.ppo_epochs)
                        run.log(**figures, version_lag=policy.version - batch.versions)
                    run.log(grad_norm=optimizer.step(run.learning_rate))


if __name__ == "__main__":
    trierl.run_script(main)
