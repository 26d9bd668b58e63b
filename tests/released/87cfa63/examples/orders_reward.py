"""A reward for orders.csv, written as it would be for TRL."""

import re
from typing import Any


def short_answer(completions: list[str], answer: list[str], **kwargs: Any) -> list[float]:
    """1 for the answer alone, and up to a half for the answer among other words."""
    rewards = []
    for completion, expected in zip(completions, answer, strict=True):
        words = re.findall(r"\w+", completion.lower())
        is_alone = words == [expected.lower()]
        rewards.append(1.0 if is_alone else (expected.lower() in words) / max(2, len(words)))
    return rewards
