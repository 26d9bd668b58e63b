"""What one step measured, and the warnings that a few steps together give."""

import math
import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from trierl.core import ranks
from trierl.core.algorithms import has_signal
from trierl.core.batch import Sample
from trierl.core.errors import SharedError, warn
from trierl.core.trajectory import Trajectory
from trierl.core.trends import FEWEST_VALUES, change_since_start
from trierl.tasks.task import Task

WHY_UNSCORED = (
    "the reward gives None or runs out of time, or an agent fails. Check any service that it "
    "calls, and that it returns 0 for a wrong answer"
)
LOWER_THE_RATE = "Start again with a lower --learning_rate, such as a tenth of this one"
# A run ends after this many steps in a row with at least this share of samples unscored.
UNSCORED_STEPS, UNSCORED_SHARE = 10, 0.9


class StepMetrics:
    """Means of everything added during a step. Tensors stay on their device until it ends."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._sums: dict[str, Tensor | float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)
        self._unshared: set[str] = set()

    def add_mean(self, name: str, values: Tensor | float) -> None:
        if isinstance(values, Tensor):
            self.add_total(name, values.detach().sum(), values.numel())
        else:
            self.add_total(name, values, 1)

    def add_total(self, name: str, total: Tensor | float, count: int) -> None:
        """Like `add_mean`, for `count` values that have been summed already."""
        self._sums[name] += total
        self._counts[name] += count

    def add_sum(self, name: str, value: Tensor | float) -> None:
        self._sums[name] += value.detach() if isinstance(value, Tensor) else value

    def add_unshared(self, name: str, value: float) -> None:
        """A sum that is not split among the ranks, such as seconds. The largest one is logged."""
        self._unshared.add(name)
        self.add_sum(name, value)

    @contextmanager
    def timer(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        self.add_unshared(f"time/{phase}", time.perf_counter() - start)

    def values(self) -> dict[str, float]:
        """Each metric, combined over the ranks that logged it."""
        own = {name: (float(total), self._counts[name]) for name, total in self._sums.items()}
        parts = ranks.gather(own)
        values = {}
        for name in dict.fromkeys(name for part in parts for name in part):
            totals, counts = zip(*(part[name] for part in parts if name in part), strict=True)
            if name in self._unshared:
                values[name] = max(totals)
            else:
                values[name] = sum(totals) / (sum(counts) or 1)  # a plain sum has no count
        return values


def peak_bytes(device: torch.device) -> int:
    """This process's peak memory: on the GPU for a CUDA device, or else in RAM. 0 on Windows."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "linux":  # its ru_maxrss would include the parent's peak
        status = Path("/proc/self/status").read_text()
        kibibytes = status.partition("VmHWM:")[2].split()[0]
        return 1024 * int(kibibytes)
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in bytes on macOS


def rollout_metrics(
    samples: Sequence[Sample], rewards: Tensor, correct: Tensor | None = None
) -> dict[str, float]:
    tokens = sum(len(sample.completion_ids) for sample in samples)
    size = rewards.shape[1]
    if size == 1:  # with one sample for each prompt, the whole batch is the group
        size = len(samples)
    groups = [samples[start : start + size] for start in range(0, len(samples), size)]
    distinct_counts = [len({sample.completion_ids for sample in group}) for group in groups]
    metrics = {
        "reward": rewards.nanmean().item(),
        "unscored_share": rewards.isnan().double().mean().item(),
        "accuracy": math.nan if correct is None else correct.double().mean().item(),
        "entropy": sum(sample.entropy for sample in samples) / max(1, tokens),
        "completion_length": tokens / len(samples),
        "truncated_share": sum(sample.stop_reason == "length" for sample in samples) / len(samples),
        "no_signal_share": (~has_signal(rewards.reshape(-1, size))).double().mean().item(),
        "identical_share": fmean(count == 1 for count in distinct_counts),
    }
    return {name: value for name, value in metrics.items() if not math.isnan(value)}


def unscored_shares(trajectories: Sequence[Trajectory]) -> dict[str, float]:
    """With several rewards, unscored_share/NAME: the share of samples that NAME did not score."""
    names = trajectories[0].reward_parts if len(trajectories[0].reward_parts) > 1 else {}
    return {
        f"unscored_share/{name}": fmean(math.isnan(x.reward_parts[name]) for x in trajectories)
        for name in names
    }


def stall_reasons(rollout: Mapping[str, float], task: Task | None, has_answers: bool) -> list[str]:
    """Why steps with these mean metrics have little to learn from, a sentence for each reason."""
    reasons = []
    is_cut_off = rollout["truncated_share"] > 0.5 and not (task and task.open_ended)
    or_sft = ", or teach the answers' form by SFT (sft_train.py)" if has_answers else ""
    wants_bare_answers = task is not None and task.reward_set.pays_bare_answers_only
    if is_cut_off:
        advice = "raise --max_new_tokens"
        if wants_bare_answers:
            advice += " if the model reasons first, as --reward exact pays only the bare answer"
        reasons.append(f"most answers are cut off by the length limit: {advice}")
    if rollout.get("unscored_share", 0) > 0.5:  # then accuracy says little of the model
        reasons.append(f"most samples are unscored, and teach nothing: {WHY_UNSCORED}")
    elif rollout.get("no_signal_share", 0) >= 0.97:
        if rollout["accuracy"] >= 0.95:
            cause = "samples are all right already, so give harder --data, or stop"
        elif rollout["identical_share"] >= 0.9 and not is_cut_off:  # openings are often alike
            cause = (
                "the model has collapsed to one answer a prompt, so start again with a lower "
                "--learning_rate, or raise --temperature if it was so from the start"
            )
        elif rollout["accuracy"] <= 0.05 and wants_bare_answers:
            cause = (
                "samples are all wrong for --reward exact, which pays no sentence. Ask for the "
                "bare answer in --system_prompt, use --reward contains for words or number "
                f"for numbers, raise --num_samples_per_prompt{or_sft}"
            )
        elif rollout["accuracy"] <= 0.05 and is_cut_off:
            cause = "samples are all wrong, most likely because they are cut off"
        elif rollout["accuracy"] <= 0.05:
            cause = (
                "samples are all wrong, so use a stronger model or easier rows, pay for progress, "
                f"or raise --num_samples_per_prompt{or_sft}"
            )
        else:
            cause = (
                "each prompt is always right or always wrong, so raise --temperature, or lower "
                "--learning_rate if training has made it so"
            )
        reasons.append(f"rewards are equal within every group, and nothing is learned: {cause}")
    return reasons


class StallWatch:
    """Says, once each, why the last few steps had nothing to learn from."""

    prefix = ""  # of its warnings

    def __init__(self, window: int, task: Task, has_answers: Callable[[], bool]) -> None:
        self._recent: deque[dict[str, float]] = deque(maxlen=window)
        self._first_rewards: list[float] = []
        self._later_rewards: deque[float] = deque(maxlen=window)  # the latest ones
        self._task = task
        self._has_answers = cache(has_answers)
        self._said: set[str] = set()
        self._streaks: Counter[str] = Counter()  # steps in a row

    def observe(self, rollout: dict[str, float]) -> None:
        reward = rollout.get("reward")  # a step with no scored sample has none
        if reward is not None:
            is_early = len(self._first_rewards) < FEWEST_VALUES
            (self._first_rewards if is_early else self._later_rewards).append(reward)
        # Not every kind of rollout measures these two.
        is_right = reward is not None and reward >= self._task.correct_reward
        step = {"accuracy": is_right, "identical_share": 0, **rollout}
        step.pop("reward", None)
        self._recent.append(step)
        if len(self._recent) < (self._recent.maxlen or 0):
            return
        means = {name: fmean(recent[name] for recent in self._recent) for name in step}
        for reason in stall_reasons(means, self._task, self._has_answers()):
            if reason not in self._said:
                self._say_once(self._blame_a_fall(reason))

    def _blame_a_fall(self, reason: str) -> str:
        """A ruined model stalls too, but raising its limit or temperature would not mend it."""
        change = change_since_start(self._first_rewards, self._later_rewards)
        if change is None or not change.fell:
            return reason
        self._said.add(reason)
        return (
            "the reward has fallen since the first steps, and little is learned now. "
            f"{LOWER_THE_RATE}, unless a curriculum has made the rows harder"
        )

    def observe_unscored(self, share: float, by_reward: Mapping[str, float]) -> None:
        """End a run whose reward has stopped scoring.

        One silent reward among several gets only a warning, as it may just apply to few rows.
        """
        if self._count_streak("unscored", share >= UNSCORED_SHARE) >= UNSCORED_STEPS:
            raise SharedError(
                f"for {UNSCORED_STEPS} steps, at least {UNSCORED_SHARE:.0%} of samples have been "
                f"unscored: {WHY_UNSCORED}"
            )
        for metric, own_share in by_reward.items():
            if self._count_streak(metric, own_share == 1) == UNSCORED_STEPS:
                self._say_once(f"{metric} has been 1 for {UNSCORED_STEPS} steps: {WHY_UNSCORED}")

    def observe_signs(self, signs: Mapping[str, bool]) -> None:
        """Give each warning that has held for a whole window. `signs` says which hold now."""
        for reason, holds in signs.items():
            if self._count_streak(reason, holds) == self._recent.maxlen:
                self._say_once(reason)

    def _count_streak(self, sign: str, holds: bool) -> int:
        self._streaks[sign] = self._streaks[sign] + 1 if holds else 0
        return self._streaks[sign]

    def _say_once(self, reason: str) -> None:
        if reason not in self._said:
            self._said.add(reason)
            warn(self.prefix + reason)
