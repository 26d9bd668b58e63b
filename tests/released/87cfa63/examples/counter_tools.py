"""A tool, an environment and a reward, written as they would be for TRL's GRPOTrainer.

    python grpo_tools.py --data counter.jsonl --tools examples/counter_tools.py:multiply \\
      --environment examples/counter_tools.py:Counter --reward examples/counter_tools.py:brevity

A row of counter.jsonl is such as {"prompt": [{"role": "user", "content": "Count."}], "target": 6}.
"""

from typing import Any


async def multiply(a: int, b: int) -> int:
    """Multiply two whole numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a * b


class Counter:
    def reset(self, target: int, **row: Any) -> str:
        self.target, self.count = target, 0
        return f" Bring the counter to {target}."

    def add(self, step: int) -> int:
        """Add to the counter, and return its new value.

        Args:
            step: How much to add.
        """
        self.count += step
        return self.count

    def get_reward(self) -> float:
        return float(self.count == self.target)


def brevity(completions: list[list[dict]], environments: list[Counter], **row: Any) -> list[float]:
    """1 for reaching the target with a single call."""
    calls = [sum(message["role"] == "tool" for message in messages) for messages in completions]
    return [float(n == 1 and x.count == x.target) for n, x in zip(calls, environments, strict=True)]
