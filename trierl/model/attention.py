"""Our attention, plugged into a stock transformers model.

The model's own layers run once per node. Only attention needs to know how the nodes are related,
and it learns that from the `Layout` passed through the model's keyword arguments.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from trierl.core.trie import Indices


class Layer(NamedTuple):
    """What one layer asks of attention."""

    number: int
    scale: float
    window: int | None
    softcap: float | None

    def capped(self, scores: Tensor) -> Tensor:
        return self.softcap * torch.tanh(scores / self.softcap) if self.softcap else scores


class Layout(ABC):
    """Which keys each node sees in one forward pass."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.layer_windows: list[int | None] = []  # the sliding window of each layer run so far

    @abstractmethod
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All are [nodes, heads, D], where keys and values may have fewer heads."""


def trie_attention(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, nodes, D]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    trie_layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    scale = scaling or query.shape[3] ** -0.5
    layer = Layer(len(trie_layout.layer_windows), scale, sliding_window, softcap)
    trie_layout.layer_windows.append(sliding_window)
    # Under autocast, rotary embedding leaves queries and keys in fp32.
    states = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    return trie_layout.attend(layer, *states).contiguous()[None], None


# With no mask function under this name, transformers builds no mask of its own.
AttentionInterface.register("trie", trie_attention)


@contextmanager
def attention_named(model: PreTrainedModel, name: str) -> Iterator[None]:
    if (before := model.config._attn_implementation) == name:
        yield
        return
    model.config._attn_implementation = name
    try:
        yield
    finally:
        model.config._attn_implementation = before


def run_nodes(
    model: PreTrainedModel,
    tokens: Indices | Tensor,
    positions: Indices | Tensor,
    layout: Layout,
    weights: dict[str, Tensor] | None = None,  # to run with, in place of the model's own
) -> Tensor:
    """The last hidden state of each node, [nodes, hidden]. Outside this call the model is stock."""
    inputs = {
        "input_ids": torch.as_tensor(tokens, device=layout.device)[None],
        "position_ids": torch.as_tensor(positions, device=layout.device)[None],
        "use_cache": False,
        "trie_layout": layout,
    }
    with attention_named(model, "trie"):
        if weights is None:
            output = model.base_model(**inputs)
        else:
            output = torch.func.functional_call(model.base_model, weights, kwargs=inputs)
    return output.last_hidden_state.squeeze(0)


def node_logits(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """The output layer alone, cast to fp32, with the softcap of the model's own forward pass."""
    logits = model.get_output_embeddings()(hidden).float()
    cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    return cap * torch.tanh(logits / cap) if cap else logits
