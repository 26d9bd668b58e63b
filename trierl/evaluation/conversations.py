"""Scoring a policy that calls tools."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from trierl.core.chat import Message
from trierl.core.trajectory import Trajectory, error_rate
from trierl.data.files import Row
from trierl.evaluation.items import Item
from trierl.model.policy import Policy
from trierl.rollouts.rollout import RolloutOptions, roll_out
from trierl.rollouts.tool_episodes import play_with_tools
from trierl.tasks.task import Task

EPISODES_AT_ONCE = 512  # each has a thread, and an environment


@dataclass
class ConversationItem(Item):
    """`completion` is the greedy episode's last turn."""

    messages: list[Message] = field(default_factory=list)  # all that follows the prompt
    call_outcomes: list[str] = field(default_factory=list)
    stop_reason: str = "stop"


def _item(task: Task, episode: Trajectory, is_scored: bool = True) -> ConversationItem:
    def known(reward: float) -> float | None:
        return None if math.isnan(reward) or not is_scored else reward

    parts = episode.reward_parts if len(episode.reward_parts) > 1 else {}
    return ConversationItem(
        episode.row,
        episode.turns[0].prompt,
        next(iter(task.right_answers(episode.row)), None),
        episode.turns[-1].action,
        known(episode.total_reward),
        episode.success,
        episode.truncated,
        reward_parts={name: known(part) for name, part in parts.items()},
        messages=episode.messages,
        call_outcomes=episode.call_outcomes,
        stop_reason=episode.stop_reason,
    )


def converse(task: Task, row: Row, policy: Policy, max_new_tokens: int) -> ConversationItem:
    """One greedy episode. A question with no answer is scored only by an environment."""
    has_no_key = task.shape is not None and not task.right_answers(row)
    needs_key = task.shape is not None and (task.shape.needs_answer or len(row) == 1)
    is_scored = not (has_no_key and needs_key)
    how = vars(RolloutOptions(max_new_tokens, greedy=True))
    (episode,) = play_with_tools(
        policy, task, [row], task.prompts([row]), **how, is_scored=is_scored
    )
    return _item(task, episode, is_scored)


def score_conversations(
    task: Task, rows: Sequence[Row], policy: Policy, num_samples: int, **options: Any
) -> list[Item]:
    """`options` are those of `roll_out`."""
    items: list[Item] = []
    size = max(1, EPISODES_AT_ONCE // max(1, num_samples))
    for start in range(0, len(rows), size):
        part = rows[start : start + size]
        items += [_item(task, x) for x in roll_out(policy, task, part, greedy=True, **options)]
        how = {"samples_per_prompt": num_samples, "first_index": start * num_samples, **options}
        for index, episode in enumerate(roll_out(policy, task, part, **how) if num_samples else ()):
            item = items[start + index // num_samples]
            item.sampled.append(episode.turns[-1].action)
            item.sampled_correct.append(episode.success)
    return items


def summarize_calls(items: Sequence[Item]) -> dict[str, Any]:
    if not (episodes := [item for item in items if isinstance(item, ConversationItem)]):
        return {}
    outcomes = [outcome for episode in episodes for outcome in episode.call_outcomes]
    return {
        "tool_calls": fmean(len(episode.call_outcomes) for episode in episodes),
        "tool_error_rate": error_rate(outcomes),
        "call_outcomes": dict(Counter(outcomes)),
        "stop_reasons": dict(Counter(episode.stop_reason for episode in episodes)),
    }
