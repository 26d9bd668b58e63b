"""RL for a chat model that calls tools over several turns.

    python sft_train.py --task tools --output_dir checkpoints/tools_sft
    python grpo_tools.py --sft_model_path checkpoints/tools_sft --config examples/tools_preset.yaml
    python grpo_tools.py --data my.jsonl --tools tools.py:search tools.py:calculate --reward exact
    python grpo_tools.py --data my.jsonl --environment game.py:Game --lora_rank 16 --check
    python grpo_tools.py --data my.jsonl --agent agent.py:agent --lora_rank 16

An episode earns one reward, and every token that the model wrote in it gets the episode's
advantage. Tool results are read and never trained. The loop is that of grpo_custom.py, with a
sample for each turn. docs/tools.md is the guide, and docs/agents.md that for an agent of your own,
which calls the model through the `openai` client.
"""

from dataclasses import dataclass
from random import Random
from typing import Any

from torch import Tensor

import trierl
from trierl import Policy, Row, Trajectories, algorithms
from trierl.config import (
    AlgorithmConfig,
    CustomTaskConfig,
    GRPOConfig,
    SignalConfig,
    ToolConfig,
    at_least,
    flag,
)

# The bundled task, named `tools`. --tools, --environment or --agent replaces it with your own.
PEOPLE = "Ada Bo Cyd Dev Eli Fay Gus Hal Ivy Jo Kai Lee Max Ned Oz Pam Quin Rex Sue Tom"
NAMES = PEOPLE.split()
OPERATIONS = {"plus": "+", "minus": "-", "times": "*"}


class Staff:
    """A database with new facts in every row, so that no answer can be remembered."""

    def reset(self, staff: dict[str, Row], **row: Any) -> None:
        self.staff = staff

    def look_up(self, name: str, field: str) -> int | str:
        """Read one field of an employee's record.

        Args:
            name: The employee.
            field: age, pay or boss.
        """
        return self.staff[name][field]

    def calculate(self, expression: str) -> str:
        """Work out a sum exactly.

        Args:
            expression: Such as 12*34.
        """
        return str(trierl.arithmetic.evaluate(expression))


def make_row(rng: Random) -> Row:
    names = rng.sample(NAMES, 4)
    word = rng.choice(list(OPERATIONS))
    staff: dict[str, Row] = {
        name: {"age": rng.randrange(18, 70), "pay": rng.randrange(10, 100)} for name in names
    }
    for name in names:
        staff[name]["boss"] = rng.choice([other for other in names if other != name])
    paths = [[name, rng.choice(["age", "pay"])] for name in names[:2]]
    longer = rng.randrange(3)
    if longer < 2:  # in two rows of three, one side asks about a boss
        paths[longer].insert(1, "boss")
    left, right = ("'s ".join(path) for path in paths)
    row: Row = {"question": f"What is {left} {word} {right}?", "staff": staff}
    row |= {"paths": paths, "sign": OPERATIONS[word]}
    return {**row, "answer": demonstration(row)[-1]["content"]}


def demonstration(row: Row) -> list[Row]:
    """The messages of a right episode, for SFT."""
    messages, values = [], []
    for value, *fields in row["paths"]:
        for field in fields:  # each result is the next call's name, until it is a number
            arguments = {"name": value, "field": field}
            value = row["staff"][value][field]
            messages += trierl.tool_turn("look_up", arguments, value)
        values.append(str(value))
    expression = row["sign"].join(values)
    answer = Staff().calculate(expression)
    messages += trierl.tool_turn("calculate", {"expression": expression}, answer)
    return [*messages, {"role": "assistant", "content": answer}]


TASK = trierl.Task(
    rows=lambda seed: [make_row(Random(f"{seed}:{number}")) for number in range(10_000)],
    prompt=lambda row: row["question"],
    reward=lambda row, completion: completion.strip() == row["answer"],
    solution=lambda row: row["answer"],
    demonstration=demonstration,
    tools=trierl.Tools(environment=Staff, max_turns=6),
    question=lambda row: (row["question"], row["staff"]),  # equal rows share a split
    max_new_tokens=48,
    vocabulary=[*NAMES, *OPERATIONS, "What is ", "'s ", "age", "pay", "boss"],  # of a preset
    sft_defaults={
        "model_name": "gpt-nano",
        "train_limit": 300,
        "batch_size": 8,
        "learning_rate": 3e-3,
        "weight_decay": 0.3,
        "warmup_steps": 20,
        "max_steps": 1200,
    },
)


@dataclass(frozen=True)
class Config(GRPOConfig, SignalConfig, AlgorithmConfig, CustomTaskConfig, ToolConfig):
    """Every field is a flag, the inherited ones too. A plain value restates a default."""

    test_limit: int = flag(500, "test rows in the before/after score", at_least(0))
    model_name: str | None = "HuggingFaceTB/SmolLM2-135M-Instruct"
    batch_size: int = 8
    max_steps: int | None = 100
    best_metric: str = "reward"
    save_interval: int = 25
    eval_interval: int = 25
    wandb_project: str = "grpo-tools"
    lora_learning_rate = 3e-4  # no flag: the default of --learning_rate under LoRA
    needs_sft = False  # no flag: --model_name may be the start


def parse_flags(argv: list[str] | None = None) -> Config:
    return trierl.parse_config(Config, __doc__, argv)


def weigh(
    algorithm: algorithms.Algorithm, groups: Trajectories, turn_limit: int, max_turns: int
) -> tuple[Tensor, Tensor]:
    """[turns] advantages, and the weight in the loss of each of a turn's tokens."""
    lengths = groups.lengths  # [prompts, group], over all of an episode's turns
    longest_turns = groups.longest_turns
    penalty = algorithms.overlong_penalty(longest_turns, turn_limit, algorithm.overlong_share)
    if algorithm.mask_truncated:
        lengths = lengths.masked_fill(groups.truncated, 0)
    advantages = groups.per_turn(algorithm.advantage(groups.rewards - penalty, lengths))
    weights = groups.per_turn(algorithm.mean(lengths, turn_limit * max_turns))
    if algorithm.token_loss is algorithms.sample_ratio_clip:
        # RLOO gives every token its whole turn's loss, so each turn must count once.
        weights *= groups.per_turn(groups.lengths) / groups.turn_lengths
    return advantages, weights


def train(args: Config, task: trierl.Task, splits: trierl.Splits, policy: Policy) -> None:
    algorithm = args.chosen_algorithm()
    max_turns = task.toolbox.max_turns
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
            groups = collector.collect(run)  # samples turns, calls the tools, and scores
            run.log_trajectories(groups)
            if args.choose_by_signal:  # rows whose rewards were all equal come back less often
                run.choose_rows_by(algorithms.has_signal(groups.rewards))
            # DAPO's dynamic sampling: new rows replace the groups whose rewards are all equal.
            groups = trierl.refill_groups(args, run, collector, groups, algorithm.resample_rounds)
            samples = groups.samples  # one for each turn: its context, and the ids sampled there
            advantages, weights = weigh(algorithm, groups, args.token_limit, max_turns)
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
    if not task.tools:
        raise trierl.UserError("there is no tool: pass --tools, --environment or --agent")
    args, splits, policy = trierl.setup(args, task, preflight=True)
    if args.check:
        return
    train(args, task, splits, policy)
    del policy  # makes room for the two models that are scored
    trierl.score_before_after(args, task, splits.test[: args.test_limit])


if __name__ == "__main__":
    trierl.run_script(main)
