"""Scoring a policy on an environment."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from trierl.data.files import Row
from trierl.evaluation.items import Item
from trierl.model.policy import Policy
from trierl.rollouts.rollout import roll_out
from trierl.tasks.task import Task


@dataclass
class EpisodeItem(Item):
    """`completion` is the greedy episode's actions, `reward` its return, `correct` its success."""

    turns: list[dict[str, Any]] = field(default_factory=list)
    last_observation: str = ""


def score_episodes(
    task: Task,
    rows: Sequence[Row],
    policy: Policy,
    max_new_tokens: int,
    num_samples: int = 0,
    seed: int = 0,
) -> list[Item]:
    greedy = roll_out(policy, task, rows, max_new_tokens=max_new_tokens, greedy=True, seed=seed)
    items: list[Item] = [
        EpisodeItem(
            episode.row,
            episode.turns[0].prompt,
            None,
            episode.actions,
            episode.total_reward,
            episode.success,
            episode.truncated,
            turns=episode.describe()["turns"],
            last_observation=episode.last_observation,
        )
        for episode in greedy
    ]
    for number in range(1, num_samples + 1):
        sampled = roll_out(
            policy, task, rows, max_new_tokens=max_new_tokens, seed=seed, step=number
        )
        for item, episode in zip(items, sampled, strict=True):
            item.sampled.append(episode.actions)
            item.sampled_correct.append(episode.success)
    return items
