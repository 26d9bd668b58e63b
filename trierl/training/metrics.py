"""What one step measured, and the warnings that a few steps together give."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from trierl.core.batch import Sample
from trierl.core.errors import warn


class StepMetrics:
    """Means of everything added during a step. Tensors stay on their device until it ends."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._sums: dict[str, Tensor | float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)

    def add_mean(self, name: str, values: Tensor | float) -> None:
        if isinstance(values, Tensor):
            self._counts[name] += values.numel()
            values = values.detach().sum()
        else:
            self._counts[name] += 1
        self._sums[name] += values

    def add_sum(self, name: str, value: Tensor | float) -> None:
        self._sums[name] += value.detach() if isinstance(value, Tensor) else value

    @contextmanager
    def timer(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        self.add_sum(f"time/{phase}", time.perf_counter() - start)

    def values(self) -> dict[str, float]:
        return {
            name: float(total) / (self._counts[name] or 1) for name, total in self._sums.items()
        }


def rollout_metrics(samples: Sequence[Sample], rewards: Tensor) -> dict[str, float]:
    tokens = sum(len(sample.completion_ids) for sample in samples)
    groups = rewards if rewards.shape[1] > 1 else rewards.T  # lone samples compete with the batch
    return {
        "reward": rewards.mean().item(),
        "entropy": sum(sample.entropy for sample in samples) / tokens,
        "completion_length": tokens / len(samples),
        "truncated_share": sum(sample.stop_reason == "length" for sample in samples) / len(samples),
        "no_signal_share": (groups == groups[:, :1]).all(dim=1).double().mean().item(),
    }


class StallWatch:
    """Says, once each, why the last few steps had nothing to learn from."""

    def __init__(self, window: int, correct_reward: float, open_ended: bool = False) -> None:
        self._recent: deque[dict[str, float]] = deque(maxlen=window)
        self._correct_reward = correct_reward
        self._open_ended = open_ended
        self._said: set[str] = set()

    def observe(self, rollout: dict[str, float]) -> None:
        self._recent.append(rollout)
        if len(self._recent) != self._recent.maxlen:
            return
        mean = {name: sum(r[name] for r in self._recent) / len(self._recent) for name in rollout}
        if mean["truncated_share"] >= 0.9 and not self._open_ended:
            self._say(
                "nearly all samples hit the length limit: raise --max_new_tokens, or do more SFT"
            )
        if mean["no_signal_share"] == 1:
            advice = (
                "every sample is already right, so use harder data"
                if mean["reward"] >= self._correct_reward
                else "do more SFT on this data, check the reward, or raise --temperature"
            )
            self._say(f"rewards are equal within every group, so nothing is learned: {advice}")

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)
