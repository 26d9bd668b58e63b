"""Telling a change in a run's curve from its noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance

STANDARD_ERRORS = 3.5  # many changes are tested in each run, so the bar is high
FEWEST_VALUES = 5
# A step or two may differ from the rest by one lucky prompt, so a smaller jump is not trusted.
SMALLEST_JUMP = 0.15


@dataclass(frozen=True)
class Change:
    """From a run's early steps to its late ones. Less than `margin` may be noise."""

    early: float
    late: float
    margin: float

    @property
    def gain(self) -> float:
        return self.late - self.early

    @property
    def rose(self) -> bool:
        return self.gain > self.margin

    @property
    def fell(self) -> bool:
        return -self.gain > self.margin

    @property
    def may_have_fallen(self) -> bool:
        """Half the evidence that `fell` asks for."""
        return -self.gain > self.margin / 2

    def __str__(self) -> str:
        return f"from {self.early:.3g} to {self.late:.3g}"


def change_between(early: Sequence[float], late: Sequence[float]) -> Change | None:
    """The change in the mean of one value for each step or prompt. None if there are too few."""
    if min(len(early), len(late)) < FEWEST_VALUES:
        return None
    error = math.sqrt(variance(early) / len(early) + variance(late) / len(late))
    rounding = 1e-6 * max(map(abs, [*early, *late]))
    return Change(fmean(early), fmean(late), STANDARD_ERRORS * error + rounding)


def change_since_start(early: Sequence[float], late: Sequence[float]) -> Change | None:
    """Like `change_between`, for a curve that may have jumped within its early steps.

    Too high a learning rate can ruin a model in one step, and most early steps then look like late
    ones. So the first step, the first two and so on are tried too, and the clearest change is kept.
    """
    overall = change_between(early, late)
    if overall is None:
        return None
    changes = [overall]
    for count in range(1, len(early)):
        error = math.sqrt(variance(late) * (1 / count + 1 / len(late)))
        margin = max(STANDARD_ERRORS * error, SMALLEST_JUMP)
        changes.append(Change(fmean(early[:count]), overall.late, margin))
    return max(changes, key=lambda change: abs(change.gain) / (change.margin or 1))
