"""The order of work: which rows a step gets, and which samples an update gets."""

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from trierl.config import OptimizerConfig
from trierl.core.seeds import generator
from trierl.data.files import Row
from trierl.tasks.sources import tagged
from trierl.tasks.task import Task


@lru_cache(maxsize=1)
def _epoch_order(seed: int, epoch: int, rows: int) -> np.ndarray:
    return generator(seed, "data order", epoch).permutation(rows)


def count_steps(config: OptimizerConfig, rows: int, *, full_batches: bool) -> int:
    if config.max_steps:
        return config.max_steps
    epochs = config.num_epochs or 1
    if full_batches:
        return math.ceil(epochs * rows / config.batch_size)
    return epochs * math.ceil(rows / config.batch_size)


def rows_for_step(rows: Sequence[Row], batch_size: int, seed: int, step: int) -> list[Row]:
    """Every epoch visits each row once, in an order of its own. Steps count from 1."""
    epoch, batch = divmod(step - 1, math.ceil(len(rows) / batch_size))
    order = _epoch_order(seed, epoch, len(rows))
    return [rows[index] for index in order[batch * batch_size : (batch + 1) * batch_size]]


def full_rows_for_step(rows: Sequence[Row], batch_size: int, seed: int, step: int) -> list[Row]:
    """The same orders end to end, so that every step has `batch_size` rows."""
    places = (divmod(n, len(rows)) for n in range((step - 1) * batch_size, step * batch_size))
    return [rows[_epoch_order(seed, epoch, len(rows))[place]] for epoch, place in places]


class Order:
    """Which of the training rows each step gets."""

    def __init__(self, rows: Sequence[Row], seed: int) -> None:
        self._all_rows = rows
        self._seed = seed

    def rows_for_step(self, batch_size: int, step: int, *, full_batches: bool) -> list[Row]:
        take = full_rows_for_step if full_batches else rows_for_step
        return take(self._all_rows, batch_size, self._seed, step)

    def random_rows(self, count: int, rng: np.random.Generator) -> list[Row]:
        return [self._all_rows[place] for place in rng.integers(len(self._all_rows), size=count)]


def order_of(task: Task, rows: Sequence[Row], seed: int) -> Order:
    return MixedOrder(task, rows, seed) if task.sources else Order(rows, seed)


class MixedOrder(Order):
    """A mixture's rows, in one endless order in which every stretch keeps to the weights.

    Each source goes through its own rows, epoch after epoch. Nothing is stored for a resume.
    """

    def __init__(self, task: Task, rows: Sequence[Row], seed: int) -> None:
        super().__init__(rows, seed)
        self._weights = task.weights_for(rows)
        self._rows = {name: tagged(name, own) for name, own in task.split(rows).items()}
        self._count = len(rows)
        self._orders: dict[str, tuple[int, np.ndarray]] = {}  # each source's latest epoch

    def rows_for_step(self, batch_size: int, step: int, *, full_batches: bool) -> list[Row]:
        """Sorted by source. An epoch has as many rows as all the sources together."""
        start, end = (step - 1) * batch_size, step * batch_size
        if not full_batches:
            epoch, batch = divmod(step - 1, math.ceil(self._count / batch_size))
            start = epoch * self._count + batch * batch_size
            end = min(start + batch_size, (epoch + 1) * self._count)
        before, after = apportion(self._weights, start), apportion(self._weights, end)
        return [self._row(name, n) for name in before for n in range(before[name], after[name])]

    def _row(self, name: str, number: int) -> Row:
        rows = self._rows[name]
        epoch, place = divmod(number, len(rows))
        if self._orders.get(name, (-1,))[0] != epoch:
            rng = generator(self._seed, f"data order of {name}", epoch)
            self._orders[name] = epoch, rng.permutation(len(rows))
        return rows[self._orders[name][1][place]]

    def random_rows(self, count: int, rng: np.random.Generator) -> list[Row]:
        """Not sorted, as a caller may keep only the first few."""
        names, weights = list(self._weights), np.array(list(self._weights.values()))
        drawn = rng.choice(len(names), size=count, p=weights / weights.sum())
        return [rows[rng.integers(len(rows))] for rows in (self._rows[names[i]] for i in drawn)]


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
