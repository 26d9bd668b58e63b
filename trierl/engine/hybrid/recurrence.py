"""The interface of a function that carries a state from token to token.

The rest of a hybrid model's layer treats each token alone, and so runs on a trie's nodes as it is.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn


class StateSpec(NamedTuple):
    """The state of one sequence in one recurrence."""

    shape: tuple[int, ...]
    is_fp32: bool  # or else it has the type of compute

    def dtype(self, compute: torch.dtype) -> torch.dtype:
        return torch.float32 if self.is_fp32 else compute


class Recurrence(ABC):
    """One call of a function in a transformers modeling file, which a subclass stands in for.

    `__init__` takes that file's own functions as `stock`, and then the arguments of the call.
    """

    function: ClassVar[str]  # its name in the modeling file
    layer_type: ClassVar[str]  # in `config.layer_types`, of the layers that need it
    state_sizes: ClassVar[Sequence[str]]  # the attributes of its module that give its state's shape
    recomputes: ClassVar[bool] = True  # in the backward pass, as its states are too large to keep
    spec: StateSpec
    inputs: Sequence[Tensor]  # each [1, nodes, ...]

    @classmethod
    def spec_of(cls, module: nn.Module) -> StateSpec | None:
        """The state that this module would keep, for the memory plan, or None if it keeps none."""
        if all(hasattr(module, name) for name in cls.state_sizes):
            return StateSpec(tuple(getattr(module, x) for x in cls.state_sizes), is_fp32=True)
        return None

    @abstractmethod
    def scan(self, state: Tensor, is_real: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Run [rows, time, ...] inputs from a [rows, ...] state. Returns outputs and the new state.

        `is_real` is [rows, time], and false at the padding after a row's end.
        """

    @abstractmethod
    def step(self, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """`scan` for one token in each row, with no gradient. It may overwrite `state`."""

    def returned(self, output: Tensor) -> Any:
        """What the stock function would return, from the [1, nodes, ...] output."""
        return output


def chunk_size(time: int, largest: int) -> int:
    """The stock scans pad each row to whole chunks, so short rows get a smaller one."""
    return min(largest, max(16, 1 << (time - 1).bit_length()))
