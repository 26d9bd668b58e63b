"""Gradient checkpointing for a model that is in eval mode, and may be running a trie."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer, PreTrainedModel

from trierl.model.attention import attention_named


def recomputable_layers(model: PreTrainedModel) -> list[nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]


@contextmanager
def recomputing(
    model: PreTrainedModel, context: Callable[[], AbstractContextManager]
) -> Iterator[None]:
    """Layers that run in here keep no activations, and run again in the backward pass.

    transformers' own switch needs train mode, and so dropout. And by the backward pass the model
    has its stock attention again, so each layer remembers the one it ran with, and `context`.
    """

    def forward(stock_forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        attention = model.config._attn_implementation

        def run(*args: Any) -> Any:
            with attention_named(model, attention), context():
                return stock_forward(*args, **kwargs)

        return checkpoint(run, *args, use_reentrant=False)

    layers = recomputable_layers(model)
    for layer in layers:
        vars(layer)["forward"] = partial(forward, layer.forward)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]
