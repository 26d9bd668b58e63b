"""Choosing rows by signal. A group is flat if its rewards are all equal: it teaches nothing.

docs/algorithms.md has the rules and their reasons.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile

import numpy as np

Span = tuple[int, int]  # start and end

FLAT_FACTOR = 1 / 4  # each flat group in a row multiplies the chance of being drawn by this
LEAST_CHANCE = 1 / 16
SCARCE_SHARE = 1 / 4  # rows are revisited while fewer of the epoch's groups have a signal
SMOOTHING = 1 / 64  # a group's weight in that share
MOST_REVISITS = 3 / 4  # of a step's rows
REVISIT_GAP = 10  # steps; a row that comes back at once is learned by heart
FLATS_TO_LEAVE = 2  # in a row, after which a row is no longer revisited


@dataclass
class RowChoice:
    """What one source's groups have shown so far. A row is known by its index in the source.

    Until `record` is called, `draw` gives the epochs' own order.
    """

    offset: int = 0  # how far the epochs are ahead of the number of rows drawn
    signal_share: float = 1.0  # of the latest groups, revisits aside
    flats: dict[int, int] = field(default_factory=dict)  # by row: flat groups since its last signal
    waiting: dict[int, int] = field(default_factory=dict)  # by row: the step of its last group
    # By span, for steps that have not ended: (revisited rows, rows from the epochs)
    drawn: dict[Span, tuple[list[int], list[int]]] = field(default_factory=dict)

    def draw(
        self,
        span: Span,
        step: int,
        index_at: Callable[[int], int],
        rng: np.random.Generator,
    ) -> list[int]:
        """The rows of a step. A worker asks for them early, so a second call gives the same.

        `span` is where the step lies among all the rows drawn. `index_at` gives the row at a
        position in the epochs, laid end to end.
        """
        if span not in self.drawn:
            start, end = span
            revisited = self._take_due(int((end - start) * MOST_REVISITS + rng.random()), step)
            position = max(0, start + self.offset)  # a resume may have lowered --batch_size
            from_epochs: list[int] = []
            while len(revisited) + len(from_epochs) < end - start:
                index = index_at(position)
                position += 1
                if rng.random() < self.chance(index):
                    from_epochs.append(index)
                    self.waiting.pop(index, None)
            self.offset = position - end
            self.drawn[span] = revisited, from_epochs
        revisited, from_epochs = self.drawn[span]
        return revisited + from_epochs

    def chance(self, index: int) -> float:
        """That the row is drawn when an epoch comes to it."""
        return max(LEAST_CHANCE, FLAT_FACTOR ** self.flats.get(index, 0))

    def _take_due(self, most: int, step: int) -> list[int]:
        if self.signal_share >= SCARCE_SHARE:
            return []
        due = takewhile(lambda index: self.waiting[index] + REVISIT_GAP < step, self.waiting)
        taken = list(islice(due, most))
        for index in taken:
            del self.waiting[index]
        return taken

    def record(self, span: Span, step: int, has_signal: Sequence[bool]) -> None:
        """`has_signal` is in the order of the step's `draw`."""
        revisited, from_epochs = self.drawn[span]
        for number, index in enumerate(revisited + from_epochs):
            is_revisit = number < len(revisited)
            if not is_revisit:
                self.signal_share += SMOOTHING * (has_signal[number] - self.signal_share)
            flats = 0 if has_signal[number] else self.flats.get(index, 0) + 1
            self.flats[index] = flats
            self.waiting.pop(index, None)  # so that the oldest stays first
            if has_signal[number] or (is_revisit and flats < FLATS_TO_LEAVE):
                self.waiting[index] = step

    def forget_until(self, end: int) -> None:
        """Drop the draws of finished steps."""
        self.drawn = {span: rows for span, rows in self.drawn.items() if span[1] > end}
