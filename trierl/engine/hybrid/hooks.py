"""The hook into a hybrid model's layers, which transformers has no interface for.

Each function that carries a state is wrapped in its modeling file. The wrapper calls the stock
function, except inside `with_states`, and there only on the same thread.
"""

import math
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, wraps
from types import ModuleType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from trierl.engine.attention import Unsupported
from trierl.engine.hybrid.convolution import Convolution
from trierl.engine.hybrid.delta_rule import DeltaRule
from trierl.engine.hybrid.mamba2 import Mamba2
from trierl.engine.hybrid.recurrence import Recurrence, StateSpec

RECURRENCES: list[type[Recurrence]] = [Convolution, DeltaRule, Mamba2]
# Of `config.layer_types`. The first kind treats each token alone.
STATELESS_LAYERS = {"mlp", "moe"}
HYBRID_LAYERS = STATELESS_LAYERS | {kind.layer_type for kind in RECURRENCES}
# The arguments by which a layer could bring a state, or a packing, that we would leave out.
REFUSED_INPUTS = ("initial_state", "initial_states", "cu_seqlens", "seq_idx", "z")

# For each layer that does not attend, by its number: the states that it keeps, in order.
StateSpecs = Mapping[int, Sequence[StateSpec]]


class StateLayout(Protocol):
    """Which node's state each node goes on from, in one forward pass."""

    def run(self, recurrence: Recurrence, pool: Any) -> Tensor:
        """The [1, nodes, ...] output. `pool` is its [slots, ...] part of the cache, if any."""


class _Current(threading.local):
    run: Callable[[Recurrence], Tensor] | None = None


_current = _Current()


def with_states(
    layout: StateLayout,
    pools: Iterable[Any] | None,  # one for each recurrence of the layer
    layer: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call a layer, and run its recurrences on this layout."""
    remaining = iter(pools or ())
    _current.run = lambda recurrence: layout.run(recurrence, next(remaining, None))
    try:
        return layer(*args, **kwargs)
    finally:
        _current.run = None


def install_hooks(layers: Iterable[nn.Module]) -> None:
    for name in {type(layer).__module__ for layer in layers}:
        _wrap_functions(name)


@cache
def _wrap_functions(name: str) -> None:
    modeling = sys.modules[name]
    stock = ModuleType(name)  # a copy that keeps the file's own functions
    vars(stock).update(vars(modeling))
    for kind in RECURRENCES:
        if hasattr(modeling, kind.function):
            setattr(modeling, kind.function, _wrapper(kind, stock))


def _wrapper(kind: Any, stock: ModuleType) -> Callable[..., Any]:
    function = getattr(stock, kind.function)

    @wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if _current.run is None:
            return function(*args, **kwargs)
        for name in REFUSED_INPUTS:
            if kwargs.get(name) is not None:
                raise Unsupported(
                    f"its {kind.layer_type} layers take an input of their own ({name})"
                )
        recurrence = kind(stock, *args, **kwargs)
        return recurrence.returned(_current.run(recurrence))

    return call


def hybrid_layers(config: PreTrainedConfig) -> list[int]:
    """The numbers of the layers that do not attend."""
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    return [number for number, kind in enumerate(kinds) if kind in HYBRID_LAYERS]


def specs_in(layer: nn.Module) -> list[StateSpec]:
    """The states that a layer would keep. It may be on the meta device."""
    found = (kind.spec_of(module) for module in layer.modules() for kind in RECURRENCES)
    return [spec for spec in found if spec]


def bytes_per_state(specs: Iterable[Sequence[StateSpec]], dtype: torch.dtype) -> int:
    """Of one sequence, in all these layers."""
    return sum(math.prod(x.shape) * x.dtype(dtype).itemsize for layer in specs for x in layer)
