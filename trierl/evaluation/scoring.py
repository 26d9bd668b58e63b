"""Scoring a policy, or text made elsewhere, on a task's rows."""

from collections.abc import Sequence
from dataclasses import fields, replace
from statistics import fmean
from typing import Any

from trierl.core.batch import Sample
from trierl.core.stats import mean_interval, paired_difference, pass_at_k, wilson_interval
from trierl.data.files import Row
from trierl.model.policy import Policy
from trierl.rollouts.items import Item as Item
from trierl.rollouts.one_turn.player import judge
from trierl.rollouts.player import RolloutOptions
from trierl.rollouts.rollout import player_of
from trierl.tasks.mixture import Mixture
from trierl.tasks.task import Task


def score_completions(
    task: Task, rows: Sequence[Row], completions: Sequence[Sample | str]
) -> list[Item]:
    """An item for each row, from a completion that was made elsewhere."""
    if isinstance(task, Mixture):

        def score_source(name: str, own: list[Row], places: list[int]) -> list[Item]:
            items = score_completions(task.sources[name], own, [completions[i] for i in places])
            return [replace(item, source=name) for item in items]

        return task.map_rows(rows, score_source)
    player_of(task).check_can_score_text()
    return judge(task, rows, completions)


def ask_policy(task: Task, row: Row, policy: Policy, max_new_tokens: int) -> Item:
    """The greedy answer. A question of the user's own data with no answer may get no verdict."""
    return player_of(task).ask(policy, row, max_new_tokens)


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
    """A greedy attempt at each row, and `num_samples` sampled ones. KL is from `reference`."""
    options = RolloutOptions(max_new_tokens, num_samples, seed=seed, top_k=top_k, top_p=top_p)
    return player_of(task).evaluate(policy, rows, options, reference)


def _summarize_rewards(items: Sequence[Item], baseline: Sequence[Item] | None) -> dict[str, Any]:
    """The mean of the whole reward and of each part, and their paired changes, with intervals."""

    def column(rows: Sequence[Item], part: str | None) -> list[float | None]:
        return [item.reward_parts.get(part) if part else item.reward for item in rows]

    def figures(part: str | None) -> dict[str, Any]:
        values = [x for x in column(items, part) if x is not None]
        found: dict[str, Any] = {"mean": None, "ci95": None, "n": len(values)}
        if values:
            found["mean"], found["ci95"] = mean_interval(values)
        pairs = zip(column(baseline or [], part), column(items, part), strict=False)
        if changes := [new - old for old, new in pairs if old is not None and new is not None]:
            found["difference"], found["difference_ci95"] = mean_interval(changes)
        return found

    summary = {f"reward_{key}": x for key, x in figures(None).items() if key != "mean"}
    summary["is_graded"] = any(item.reward not in (None, item.correct) for item in items)
    if parts := list(items[0].reward_parts):
        by_reward = _accuracy_by_reward(items, parts)
        summary["accuracy_of"] = " or ".join(by_reward) or parts[0]
        summary["reward_parts"] = {x: figures(x) | by_reward.get(x, {}) for x in parts}
    return summary


def _accuracy_by_reward(items: Sequence[Item], parts: list[str]) -> dict[str, dict[str, Any]]:
    """Each reward's accuracy on the rows that it decides: those where it is the first to score."""
    verdicts: dict[str, list[bool]] = {part: [] for part in parts}
    for item in items:
        if item.reward is not None:
            decider = next(part for part in parts if item.reward_parts[part] is not None)
            verdicts[decider].append(item.correct)
    return {
        part: {
            "accuracy": fmean(own),
            "accuracy_ci95": wilson_interval(fmean(own), len(own)),
            "accuracy_n": len(own),
        }
        for part, own in verdicts.items()
        if own
    }


def summarize_items(
    items: Sequence[Item], baseline: Sequence[Item] | None = None
) -> dict[str, Any]:
    """The figures of one table line. `baseline` is another model's items on the same rows.

    A mixture's are over all its rows, and `sources` has those of each source.
    """
    if items[0].source is None:
        return _summarize(items, baseline)

    def of_source(all_items: Sequence[Item], name: str | None) -> list[Item]:
        return [item for item in all_items if item.source == name]

    sources = {
        name: _summarize(of_source(items, name), baseline and of_source(baseline, name))
        for name in dict.fromkeys(item.source for item in items)
    }
    return {**_summarize(_alike(items), baseline and _alike(baseline)), "sources": sources}


def _alike(items: Sequence[Item]) -> Sequence[Item]:
    """The items, without whatever only some of their sources have."""
    if len({type(item) for item in items}) > 1:
        items = [Item(**{x.name: getattr(item, x.name) for x in fields(Item)}) for item in items]
    if len({tuple(item.reward_parts) for item in items}) > 1:
        items = [replace(item, reward_parts={}) for item in items]
    if any(item.variant_accuracy is None for item in items):
        items = [replace(item, variant_accuracy=None) for item in items]
    return items


def _summarize(items: Sequence[Item], baseline: Sequence[Item] | None) -> dict[str, Any]:
    accuracy = fmean(item.correct for item in items)
    rewards = [item.reward for item in items if item.reward is not None]
    summary: dict[str, Any] = {
        "n": len(items),
        "accuracy": accuracy,
        "ci95": wilson_interval(accuracy, len(items)),
        "reward": fmean(rewards) if rewards else None,
        "unscored_share": fmean(item.reward is None for item in items),
        "truncated_share": fmean(item.truncated for item in items),
    }
    summary |= _summarize_rewards(items, baseline) | items[0].summarize(items)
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
