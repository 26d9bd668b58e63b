"""Scoring a policy, or text made elsewhere, on a task's rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from trierl.data.files import Row
from trierl.data.tasks import Task
from trierl.evaluation.stats import paired_difference, pass_at_k, wilson_interval
from trierl.model.policy import Policy
from trierl.model.sampling import sample


@dataclass
class Item:
    """One row's outcome. The completion is the greedy one."""

    row: Row
    prompt: str
    solution: str | None
    completion: str
    reward: float
    correct: bool
    truncated: bool = False
    sampled: list[str] = field(default_factory=list)
    sampled_correct: list[bool] = field(default_factory=list)


def score_completions(task: Task, rows: Sequence[Row], completions: Sequence[str]) -> list[Item]:
    rewards = task.score(rows, completions)[:, 0].tolist()
    solutions = task.solutions(rows) if task.solution else [None] * len(rows)
    columns = zip(rows, task.prompts(rows), solutions, completions, rewards, strict=True)
    return [
        Item(row, prompt, solution, completion, reward, reward >= task.correct_reward)
        for row, prompt, solution, completion, reward in columns
    ]


def score_policy(
    task: Task,
    rows: Sequence[Row],
    policy: Policy,
    *,
    max_new_tokens: int,
    num_samples: int = 0,
    seed: int = 0,
) -> list[Item]:
    prompts = task.prompts(rows)
    greedy = sample(policy, prompts, max_new_tokens=max_new_tokens, greedy=True, progress="greedy")
    items = score_completions(task, rows, [answer.text for answer in greedy])
    for item, answer in zip(items, greedy, strict=True):
        item.truncated = answer.stop_reason == "length"
    if num_samples:
        samples = sample(
            policy,
            prompts,
            max_new_tokens=max_new_tokens,
            samples_per_prompt=num_samples,
            seed=seed,
            progress="sampled",
        )
        correct = (task.score(rows, samples) >= task.correct_reward).tolist()
        for index, item in enumerate(items):
            own = samples[index * num_samples : (index + 1) * num_samples]
            item.sampled, item.sampled_correct = [answer.text for answer in own], correct[index]
    return items


def summarize_items(
    items: Sequence[Item], baseline: Sequence[Item] | None = None
) -> dict[str, Any]:
    """The figures of one table line. `baseline` is another model's items on the same rows."""
    accuracy = fmean(item.correct for item in items)
    summary: dict[str, Any] = {
        "n": len(items),
        "accuracy": accuracy,
        "ci95": wilson_interval(accuracy, len(items)),
        "reward": fmean(item.reward for item in items),
        "truncated_share": fmean(item.truncated for item in items),
    }
    if samples := len(items[0].sampled):
        counts = [sum(item.sampled_correct) for item in items]
        summary["sampled_accuracy"] = fmean(counts) / samples
        summary["sampled_ci95"] = wilson_interval(summary["sampled_accuracy"], len(items))
        ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
        summary["pass_at_k"] = {k: fmean(pass_at_k(samples, c, k) for c in counts) for k in ks}
    if baseline is not None:
        summary["difference"], summary["difference_ci95"] = paired_difference(
            [item.correct for item in baseline], [item.correct for item in items]
        )
    return summary
