"""FSDP2: each rank keeps a slice of every weight, and of its gradient and optimizer state."""

import copy
import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from trierl.core import ranks
from trierl.engine.layers import decoder_layers
from trierl.model.sources import text_parameters

T = TypeVar("T")


def is_shard(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and often not needed
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's slice of a sharded tensor, as a view, or all of a plain one."""
    return tensor.to_local() if is_shard(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """For a sharded tensor, every rank must call this."""
    return tensor.full_tensor() if is_shard(tensor) else tensor


def whole_state(state: Any) -> Any:
    """A state dict as a lone process would have saved it. Only the main rank keeps the weights."""
    if isinstance(state, Mapping):
        return {key: whole_state(value) for key, value in state.items()}
    return whole(state).to("cpu" if ranks.is_main() else "meta") if is_shard(state) else state


def cut_like(saved: Any, live: Any) -> Any:
    """A saved tensor or state dict, cut down to this rank's slice wherever `live` is sharded."""
    if isinstance(saved, Mapping) and isinstance(live, Mapping):
        return {key: cut_like(value, live.get(key)) for key, value in saved.items()}
    if not is_shard(live) or saved.shape != live.shape:
        return saved
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(saved, live.device_mesh, live.placements, src_data_rank=None)


@cache
def _mesh(device_type: str) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(device_type, (ranks.count(),))


class Shards:
    """Shards a model in place, and moves it to the device a layer at a time."""

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

        self._model: Any = model
        self._skeleton = _copy_model(model, lambda name, weight: weight.to("meta"))
        # A tower stays whole, as each rank runs it for its own images at its own times.
        tower = {*model.parameters()} - text_parameters(model)
        for weight in tower:
            weight.data = weight.data.to(device)
        for module in [*decoder_layers(model), model]:
            unit = fully_shard(
                module, mesh=_mesh(device.type), reshard_after_forward=True, ignored_params=tower
            )
            # A script's loss already has global denominators, so gradients add up.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        # Copies, as FSDP hooks its backward pass onto the outputs, and warns of views.
        vars(model)["run_as_forward"] = lambda work: tree_map_only(Tensor, torch.clone, work())
        register_fsdp_forward_method(model, "run_as_forward")

    def run(self, work: Callable[[], T]) -> T:
        """Call `work`, which uses the model's parts, as FSDP would call the model's `forward`."""
        return self._model.run_as_forward(work)

    def gather(self, device: torch.device, dtype: torch.dtype | None = None) -> PreTrainedModel:
        """A whole, stock copy of the model. Every rank must call this."""
        live = dict(self._model.named_parameters())
        model: nn.Module = _copy_model(
            self._skeleton, lambda name, _: whole(live[name].detach().to(dtype)).to(device)
        )
        model.to(device)  # for its buffers
        assert isinstance(model, PreTrainedModel)
        return model


def _copy_model(
    model: PreTrainedModel, weight_for: Callable[[str, Tensor], Tensor]
) -> PreTrainedModel:
    weights: dict[int, Any] = {
        id(weight): nn.Parameter(weight_for(name, weight.detach()), weight.requires_grad)
        for name, weight in model.named_parameters()
    }
    return copy.deepcopy(model, weights)
