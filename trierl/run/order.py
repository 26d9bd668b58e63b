"""The order of work: which rows a step gets, and which samples an update gets."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from trierl.config import OptimizerConfig
from trierl.core.seeds import generator
from trierl.data.files import Row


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


def minibatches(samples: int, size: int, passes: int, seed: int, step: int) -> Iterator[Tensor]:
    """[samples] masks for `Policy.pack`. Each pass shuffles, and cuts near-equal parts.

    A small remainder would get a whole Adam step from a few samples.
    """
    for number in range(passes):
        order = generator(seed, "minibatches", step, number).permutation(samples)
        for part in np.array_split(order, math.ceil(samples / size)):
            yield torch.zeros(samples, dtype=torch.bool).index_fill(0, torch.as_tensor(part), True)
