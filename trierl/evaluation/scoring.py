"""Scoring a policy, or text made elsewhere, on a task's rows."""

import math
from collections.abc import Sequence
from itertools import chain, cycle, islice
from statistics import fmean
from typing import Any

from trierl.core.batch import Sample
from trierl.core.errors import UserError
from trierl.core.stats import mean_interval, paired_difference, pass_at_k, wilson_interval
from trierl.data.files import Row
from trierl.evaluation.conversations import converse, score_conversations, summarize_calls
from trierl.evaluation.episodes import EpisodeItem, score_episodes
from trierl.evaluation.items import Item as Item
from trierl.model.policy import Policy
from trierl.model.rollout import measure_rollout
from trierl.model.sampling import sample
from trierl.tasks.scores import texts_of
from trierl.tasks.task import Task


def score_completions(
    task: Task, rows: Sequence[Row], completions: Sequence[Sample | str]
) -> list[Item]:
    if task.env or (task.tools and task.toolbox.environment):
        raise UserError(f"--completions cannot score {task.name}, which takes several turns")
    scores = task.assess(rows, completions)
    texts = texts_of(completions)
    rewards = [None if math.isnan(x) else x for x in scores.rewards[:, 0].tolist()]
    verdicts = scores.correct[:, 0].tolist()
    solutions = [next(iter(task.right_answers(row)), None) for row in rows]
    prompts = map(str, task.prompts(rows))
    items = list(map(Item, rows, prompts, solutions, texts, rewards, verdicts))
    for item, parts in zip(items, scores.parts, strict=True):
        if len(parts) > 1:
            item.reward_parts = {name: None if math.isnan(x) else x for name, x in parts.items()}
    return items


def ask_policy(task: Task, row: Row, policy: Policy, max_new_tokens: int) -> Item:
    """The greedy answer. A question of the user's own data with no answer may get no verdict."""
    if task.env:
        return score_episodes(task, [row], policy, max_new_tokens)[0]
    if task.tools:
        return converse(task, row, policy, max_new_tokens)
    (answer,) = sample(policy, task.prompts([row]), max_new_tokens=max_new_tokens, greedy=True)
    has_no_key = task.shape is not None and not task.right_answers(row)
    unjudged = Item(row, str(task.prompts([row])[0]), None, answer.text, None, False)
    if task.shape and task.shape.needs_answer and has_no_key:
        return unjudged
    try:
        return score_completions(task, [row], [answer])[0]
    except UserError:
        if has_no_key:  # the reward wants a column that the question lacks
            return unjudged
        raise


def score_policy(
    task: Task,
    rows: Sequence[Row],
    policy: Policy,
    *,
    max_new_tokens: int,
    num_samples: int = 0,
    seed: int = 0,
    top_k: int = 0,
    top_p: float = 1.0,
    reference: Policy | None = None,
) -> list[Item]:
    """A row's samples take its variants in turn. `reference` is a model to measure KL from."""
    if task.env and (top_k or top_p < 1 or reference):
        raise UserError(
            f"--top_k, --top_p and --reference are for tasks of one turn, not {task.name}"
        )
    if task.env:
        return score_episodes(task, rows, policy, max_new_tokens, num_samples, seed)
    if task.tools and reference:
        raise UserError("--reference is for tasks of one turn, and this one has tools")
    if task.tools:
        options = {"max_new_tokens": max_new_tokens, "seed": seed, "top_k": top_k, "top_p": top_p}
        return score_conversations(task, rows, policy, num_samples, **options)

    def complete(asked: Sequence[Row], **how: Any) -> list[Sample]:
        return sample(policy, task.prompts(asked), max_new_tokens=max_new_tokens, **how)

    def are_correct(asked: Sequence[Row], answers: list[Sample]) -> list[bool]:
        return task.assess(asked, answers).correct[:, 0].tolist()

    greedy = complete(rows, greedy=True, progress="greedy")
    items = score_completions(task, rows, greedy)
    for item, answer in zip(items, greedy, strict=True):
        item.truncated = answer.stop_reason == "length"
    variants = [task.variants_of(row) for row in rows]
    if task.variants is not None:
        asked = list(chain.from_iterable(variants))
        verdicts = iter(are_correct(asked, complete(asked, greedy=True, progress="variants")))
        for item, ways in zip(items, variants, strict=True):
            item.variant_accuracy = fmean(islice(verdicts, len(ways)))
    if num_samples:
        asked = [row for ways in variants for row in islice(cycle(ways), num_samples)]
        samples = complete(asked, seed=seed, top_k=top_k, top_p=top_p, progress="sampled")
        correct = are_correct(asked, samples)
        kl = measure_rollout(samples, reference).kl.sum(dim=1) if reference else None
        for index, item in enumerate(items):
            own = slice(index * num_samples, (index + 1) * num_samples)
            item.sampled, item.sampled_correct = [s.text for s in samples[own]], correct[own]
            item.kl = None if kl is None else kl[own].mean().item()
    return items


def _summarize_rewards(items: Sequence[Item], baseline: Sequence[Item] | None) -> dict[str, Any]:
    """The mean of the whole reward and of each part, and their paired changes, with intervals."""

    def column(rows: Sequence[Item], part: str | None) -> list[float | None]:
        return [item.reward_parts.get(part) if part else item.reward for item in rows]

    def figures(part: str | None) -> dict[str, Any]:
        found: dict[str, Any] = {"mean": None, "ci95": None}
        if values := [x for x in column(items, part) if x is not None]:
            found["mean"], found["ci95"] = mean_interval(values)
        pairs = zip(column(baseline or [], part), column(items, part), strict=False)
        if changes := [new - old for old, new in pairs if old is not None and new is not None]:
            found["difference"], found["difference_ci95"] = mean_interval(changes)
        return found

    summary = {f"reward_{key}": x for key, x in figures(None).items() if key != "mean"}
    summary["is_graded"] = any(item.reward not in (None, item.correct) for item in items)
    if parts := list(items[0].reward_parts):
        summary |= {"accuracy_of": parts[0], "reward_parts": {x: figures(x) for x in parts}}
    return summary


def summarize_items(
    items: Sequence[Item], baseline: Sequence[Item] | None = None
) -> dict[str, Any]:
    """The figures of one table line. `baseline` is another model's items on the same rows."""
    accuracy = fmean(item.correct for item in items)
    rewards = [item.reward for item in items if item.reward is not None]
    summary: dict[str, Any] = {
        "n": len(items),
        "accuracy": accuracy,
        "ci95": wilson_interval(accuracy, len(items)),
        "reward": fmean(rewards) if rewards else None,
        "truncated_share": fmean(item.truncated for item in items),
    }
    summary |= _summarize_rewards(items, baseline) | summarize_calls(items)
    if lengths := [len(item.turns) for item in items if isinstance(item, EpisodeItem)]:
        summary["return"], summary["return_ci95"] = mean_interval(rewards)
        summary["length"] = fmean(lengths)
    if shares := [item.variant_accuracy for item in items if item.variant_accuracy is not None]:
        summary["variant_accuracy"] = fmean(shares)
        summary["variant_ci95"] = wilson_interval(fmean(shares), len(items))
    if kls := [item.kl for item in items if item.kl is not None]:
        summary["kl"], summary["kl_ci95"] = mean_interval(kls)
    if samples := len(items[0].sampled):
        counts = [sum(item.sampled_correct) for item in items]
        summary["sampled_accuracy"] = fmean(counts) / samples
        summary["sampled_ci95"] = wilson_interval(summary["sampled_accuracy"], len(items))
        ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
        summary["pass_at_k"] = {k: fmean(pass_at_k(samples, c, k) for c in counts) for k in ks}
        summary["pass_ci95"] = wilson_interval(summary["pass_at_k"][samples], len(items))
        if baseline is not None and baseline[0].sampled:
            pairs = zip(baseline, items, strict=True)
            changes = [
                fmean(new.sampled_correct) - fmean(old.sampled_correct) for old, new in pairs
            ]
            summary["sampled_difference"], summary["sampled_difference_ci95"] = mean_interval(
                changes
            )
    if baseline is not None:
        summary["difference"], summary["difference_ci95"] = paired_difference(
            [item.correct for item in baseline], [item.correct for item in items]
        )
    return summary
