"""What `trierl inspect` says of a run, and the test that tells a change from noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance

STANDARD_ERRORS = 3.5  # many changes are tested in each run, so the bar is high
FEWEST_VALUES = 5


@dataclass(frozen=True)
class Finding:
    """A warning is something that looks wrong. A note may be just what the reward asks for."""

    kind: str  # a short title
    text: str
    is_warning: bool = True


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

    def __str__(self) -> str:
        return f"from {self.early:.3g} to {self.late:.3g}"

    def as_shares(self) -> str:
        return f"{self.late:.0%} of late answers, against {self.early:.0%} of early ones"


def change_between(early: Sequence[float], late: Sequence[float]) -> Change | None:
    """The change in the mean of one value for each step or prompt. None if there are too few."""
    if min(len(early), len(late)) < FEWEST_VALUES:
        return None
    error = math.sqrt(variance(early) / len(early) + variance(late) / len(late))
    rounding = 1e-6 * max(map(abs, [*early, *late]))
    return Change(fmean(early), fmean(late), STANDARD_ERRORS * error + rounding)
