"""The order of work: which rows a step gets, and which samples an update gets."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trierl.config import OptimizerConfig
from trierl.core.images import MARK
from trierl.core.seeds import generator
from trierl.data.files import Row
from trierl.run.row_choice import RowChoice, Span
from trierl.tasks.sources import tagged
from trierl.tasks.task import Task


class Shuffle:
    """Rows in a new order for each epoch, epoch after epoch.

    Rows with one of the `keys` come in runs of up to `run_length`.
    """

    def __init__(
        self,
        rows: Sequence[Row],
        seed: int,
        name: str = "data order",
        keys: Sequence[Hashable] = (),
        run_length: int = 1,
    ) -> None:
        self.rows, self._seed, self._name = rows, seed, name
        self._keys, self._run_length = keys, run_length
        self._epoch, self._order = -1, np.arange(0)

    def take(self, start: int, end: int) -> list[Row]:
        return [self.rows[self.index_at(number)] for number in range(start, end)]

    def index_at(self, number: int) -> int:
        epoch, place = divmod(number, len(self.rows))
        if epoch != self._epoch:
            order = generator(self._seed, self._name, epoch).permutation(len(self.rows))
            self._epoch, self._order = epoch, self._in_runs(order) if self._keys else order
        return int(self._order[place])

    def _in_runs(self, order: np.ndarray) -> np.ndarray:
        """Each run stands where its first row did."""
        runs: list[list[int]] = []
        latest: dict[Hashable, list[int]] = {}
        for index in order.tolist():
            key = self._keys[index]
            if key not in latest or len(latest[key]) == self._run_length:
                latest[key] = []
                runs.append(latest[key])
            latest[key].append(index)
        return np.concatenate(runs)


def _image_keys(task: Task, rows: Sequence[Row], rows_per_image: int) -> list[Hashable]:
    """Equal for rows whose prompts have the same images. Empty if rows are not kept together."""
    prompts = task.prompts(rows) if rows_per_image > 1 else []
    return [tuple(MARK.findall(prompt)) or number for number, prompt in enumerate(prompts)]


def count_steps(config: OptimizerConfig, rows: int, *, full_batches: bool) -> int:
    if config.max_steps:
        return config.max_steps
    epochs = config.num_epochs or 1
    if full_batches:
        return math.ceil(epochs * rows / config.batch_size)
    return epochs * math.ceil(rows / config.batch_size)


def _span_of_step(rows: int, batch_size: int, step: int, full_batches: bool) -> Span:
    """Where the step starts and ends in the epochs, laid end to end. Steps count from 1."""
    if full_batches:
        return (step - 1) * batch_size, step * batch_size
    epoch, batch = divmod(step - 1, math.ceil(rows / batch_size))
    start = epoch * rows + batch * batch_size
    return start, min(start + batch_size, (epoch + 1) * rows)


class Order:
    """Which of the training rows each step gets.

    Every epoch visits each row once, unless `end_step` is told which groups had a signal.
    """

    def __init__(self, task: Task, rows: Sequence[Row], seed: int, rows_per_image: int = 1) -> None:
        self._count, self._seed = len(rows), seed
        self._shuffles = self._shuffle_sources(task, rows, rows_per_image)
        self._choices = {name: RowChoice() for name in self._shuffles}

    def _shuffle_sources(
        self, task: Task, rows: Sequence[Row], rows_per_image: int
    ) -> dict[str, Shuffle]:
        keys = _image_keys(task, rows, rows_per_image)
        return {"": Shuffle(rows, self._seed, keys=keys, run_length=rows_per_image)}

    def _spans(self, batch_size: int, step: int, full_batches: bool) -> dict[str, Span]:
        """Where the step lies among the rows that each source gives."""
        return {"": _span_of_step(self._count, batch_size, step, full_batches)}

    def rows_for_step(self, batch_size: int, step: int, *, full_batches: bool) -> list[Row]:
        """An epoch's last step is short, unless `full_batches` fills it from the next epoch."""
        rows = []
        for name, span in self._spans(batch_size, step, full_batches).items():
            shuffle = self._shuffles[name]
            rng = generator(self._seed, f"row choice of {name}", step)
            indices = self._choices[name].draw(span, step, shuffle.index_at, rng)
            rows += [shuffle.rows[index] for index in indices]
        return rows

    def end_step(
        self, batch_size: int, step: int, has_signal: Sequence[bool] | None, *, full_batches: bool
    ) -> None:
        """`has_signal` has an entry for each of the step's rows."""
        remaining = iter(has_signal or ())
        for name, (start, end) in self._spans(batch_size, step, full_batches).items():
            if has_signal is not None:
                own = list(islice(remaining, end - start))
                self._choices[name].record((start, end), step, own)
            self._choices[name].forget_until(end)

    def random_rows(self, count: int, rng: np.random.Generator) -> list[Row]:
        rows = self._shuffles[""].rows
        return [rows[index] for index in rng.integers(len(rows), size=count)]

    def state_dict(self) -> dict[str, dict[str, Any]]:
        return {name: vars(choice) for name, choice in self._choices.items()}

    def load_state_dict(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        self._choices = {name: RowChoice(**state.get(name, {})) for name in self._shuffles}


class MixedOrder(Order):
    """A mixture's rows, in one endless order in which every stretch keeps to the weights.

    Each source goes through its own rows, epoch after epoch. A step's rows are sorted by source.
    """

    def __init__(self, task: Task, rows: Sequence[Row], seed: int, rows_per_image: int = 1) -> None:
        self._weights = task.weights_for(rows)
        super().__init__(task, rows, seed, rows_per_image)

    def _shuffle_sources(
        self, task: Task, rows: Sequence[Row], rows_per_image: int
    ) -> dict[str, Shuffle]:
        shuffles = {}
        for name, own in task.split(rows).items():
            keys = _image_keys(task.parts[name], own, rows_per_image)
            how = self._seed, f"data order of {name}", keys, rows_per_image
            shuffles[name] = Shuffle(tagged(name, own), *how)
        return shuffles

    def _spans(self, batch_size: int, step: int, full_batches: bool) -> dict[str, Span]:
        """An epoch has as many rows as all the sources together."""
        start, end = _span_of_step(self._count, batch_size, step, full_batches)
        before, after = apportion(self._weights, start), apportion(self._weights, end)
        return {name: (before[name], after[name]) for name in before if before[name] < after[name]}

    def random_rows(self, count: int, rng: np.random.Generator) -> list[Row]:
        """Not sorted, as a caller may keep only the first few."""
        names, weights = list(self._weights), np.array(list(self._weights.values()))
        drawn = rng.choice(len(names), size=count, p=weights / weights.sum())
        sources = (self._shuffles[names[number]].rows for number in drawn)
        return [rows[int(rng.integers(len(rows)))] for rows in sources]


def order_of(task: Task, rows: Sequence[Row], seed: int, rows_per_image: int = 1) -> Order:
    return (MixedOrder if task.sources else Order)(task, rows, seed, rows_per_image)


def apportion(weights: Mapping[str, float], total: int) -> dict[str, int]:
    """Each source's count among the first `total` rows, by the method of Sainte-Laguë.

    Row k of a source is due at the time (k + 1/2) / weight, so no count falls as `total` grows.
    """
    exact = {name: Fraction(weight) for name, weight in weights.items()}
    half = Fraction(1, 2)
    early = max(0, total - len(exact)) / sum(exact.values())  # at most `total` rows are due by then
    counts = {name: math.floor(early * weight + half) for name, weight in exact.items()}
    while sum(counts.values()) < total:
        counts[min(counts, key=lambda name: (counts[name] + half) / exact[name])] += 1
    return counts


def minibatches(samples: int, size: int, passes: int, seed: int, step: int) -> Iterator[Tensor]:
    """[samples] masks for `Policy.pack`. Each pass shuffles, and cuts near-equal parts.

    A small remainder would get a whole Adam step from a few samples.
    """
    for number in range(passes):
        order = generator(seed, "minibatches", step, number).permutation(samples)
        for part in np.array_split(order, math.ceil(samples / size)):
            yield torch.zeros(samples, dtype=torch.bool).index_fill(0, torch.as_tensor(part), True)
