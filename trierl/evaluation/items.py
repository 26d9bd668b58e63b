"""What evaluation records of a row."""

from dataclasses import dataclass, field
from typing import Any

from trierl.data.files import Row


@dataclass
class Item:
    """One row's outcome. The completion is the greedy one."""

    row: Row
    prompt: str
    solution: str | None
    completion: str
    reward: float | None  # None where the reward did not apply
    correct: bool
    truncated: bool = False
    sampled: list[str] = field(default_factory=list)
    sampled_correct: list[bool] = field(default_factory=list)
    variant_accuracy: float | None = None  # greedy, over every way to put the question
    kl: float | None = None  # from a reference, in nats per sampled completion
    reward_parts: dict[str, float | None] = field(default_factory=dict)  # if there are several


Result = tuple[str, dict[str, Any], list[Item]]  # a name, its summary, and its rows' outcomes
