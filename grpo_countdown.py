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
from dataclasses import dataclass
from random import Random

import trierl
from trierl import Row, algorithms, arithmetic, ppo
from trierl.config import ClipConfig, GRPOConfig, SignalConfig

PUZZLE_SIZES = (3,)  # how many numbers a generated puzzle may have
LARGEST_NUMBER, LARGEST_TARGET = 20, 99
DRAWS = 100_000  # of random puzzles, of which the distinct ones are kept
INSTRUCTION = (
    "Combine the numbers with +, -, * and / to reach the target, using each number exactly once. "
    "Think inside <think> </think> tags. Then give the expression alone inside <answer> </answer> "
    "tags, as in <answer>(1 + 2) * 3</answer>.\nNumbers: ["
)


def puzzle(row: Row) -> tuple[list[int], int]:
    """Equal for any order of the numbers, so that no puzzle is in two splits."""
    return sorted(row["numbers"]), row["target"]


def generate(split_seed: int) -> list[Row]:
    rng = Random(split_seed)
    found = {}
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
    answers = re.findall(r"<answer>((?:(?!<answer>).)*?)</answer>", completion, re.S)
    if not answers:
        return 0.0
    return 1.0 if arithmetic.expression_reaches(row["numbers"], row["target"], answers[-1]) else 0.1


TASK = trierl.Task(
    rows=generate,
    fields=("numbers", "target"),
    aliases={
        "numbers": ("nums", "metadata.numbers", "input"),
        "target": ("metadata.target", "output"),
    },
    parse=parse,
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


@dataclass(frozen=True)
class Config(GRPOConfig, SignalConfig, ClipConfig):
    model_name: str | None = "HuggingFaceTB/SmolLM2-135M-Instruct"
    max_staleness: int = 2
    reward_workers: int = 16
    reward_timeout: float = 60
    max_steps: int | None = 900
    lr_schedule: str = "constant"
    save_interval: int = 50
    eval_interval: int = 50
    wandb_project: str = "countdown-grpo"
    lora_learning_rate = 1e-4


def parse_flags(argv: list[str] | None = None) -> Config:
    return trierl.parse_config(Config, __doc__, argv)


def main(args: Config | None = None) -> None:
    args = args or parse_flags()
    task = trierl.choose_task(args, TASK)
    args, splits, policy = trierl.setup(args, task)
    optimizer = trierl.Optimizer.from_config(args, policy)
    collector = trierl.Collector(args, task, policy, allow_unscored=True)
    saved = {"rollouts": collector}  # checkpoints also hold the rollouts in flight
    run = trierl.TrainingRun(args, task, splits, optimizer, saved, full_batches=True)

    with collector, run:
        while not run.is_finished:
            # The worker made these --max_staleness steps ago. It now gets the newest weights.
            trajectories = collector.collect(run)
            run.log_trajectories(trajectories)
            if args.choose_by_signal:  # rows whose rewards were all equal come back less often
                run.choose_rows_by(algorithms.has_signal(trajectories.rewards))

            with run.timer("update"):
                samples = trajectories.samples
                advantages = algorithms.group_normalized(trajectories.rewards)  # (r - mean) / std
                run.log_advantages(samples, advantages)
                tokens = sum(len(sample.completion_ids) for sample in samples)
                # Samples with no advantage are not run. Like dropped tokens, they stay in the mean.
                batches = policy.pack(samples, keep=advantages != 0)
                # The decoupled loss. PPO's clip keeps the policy near the proximal one, which is
                # the policy as this step began. A weight corrects for the older, behaviour policy
                # having sampled the token.
                proximal = trierl.ProximalPolicy(policy, samples, args.max_behaviour_weight)
                run.log_sum(loss=0.0)  # logged even when no sample is run
                for _ in range(args.ppo_epochs):
                    for batch in batches:  # micro-batches, whose gradients add up
                        logprobs = policy.logprobs(batch)  # [T] completion tokens
                        batch = proximal.decouple(batch, logprobs)
                        log_ratio = logprobs - batch.old_logprobs  # to the proximal policy
                        token_loss, is_clipped = ppo.policy_loss(
                            log_ratio, batch.per_token(advantages), args.clip_low, args.clip_high
                        )
                        loss = (token_loss * batch.behaviour_weight).sum() / tokens
                        loss.backward()
                        run.log_update(loss, logprobs - batch.behaviour_logprobs, is_clipped)
                        run.log(dropped_share=batch.behaviour_weight == 0)
                        run.log(version_lag=policy.version - batch.versions)
                    run.log(grad_norm=optimizer.step(run.learning_rate))
            run.end_step()


if __name__ == "__main__":
    trierl.run_script(main)
