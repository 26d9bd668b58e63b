"""How the stock model's decoder layers are called: compiled, recomputed, or as they are."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer, PreTrainedConfig, PreTrainedModel

from trierl.core.errors import note
from trierl.engine.attention import SDPA_BACKENDS, attention_named
from trierl.engine.fused_attention import FusedDecodeLayout
from trierl.engine.kernels import COMPILE, CPU_COMPILE, Kernels
from trierl.engine.layer_check import check_layer
from trierl.engine.product_attention import ProductLayout

BACKEND: Any = "inductor"
# One graph for each kind of layer, in each of: decoding, training, scoring, and their precisions.
MAX_GRAPHS = 64
CPU_NODES_HINT = 1024  # the size of trie that a CPU's code is tuned for


def language_model(model: PreTrainedModel) -> nn.Module:
    """The part that text runs through, which for most models is all of it."""
    return model.get_decoder() if hasattr(model.config, "vision_config") else model


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    """The layers that text runs through."""
    modules = language_model(model).modules()
    return [layer for layer in modules if isinstance(layer, GradientCheckpointingLayer)]


def layer_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """The language model's config, or one for each layer if they differ, as Gemma 4's do.

    A setting that differs between layers raises when it is read from the whole.
    """
    config = config.get_text_config()
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


@contextmanager
def calling(layers: Sequence[nn.Module], call: Callable[..., Any]) -> Iterator[None]:
    """In here, calling layers[i] runs `call(i, *args, **kwargs)`.

    It uses the slot that `nn.Module.compile` fills. Afterwards the model is stock again.
    """
    before = [layer._compiled_call_impl for layer in layers]
    for number, layer in enumerate(layers):
        vars(layer)["_compiled_call_impl"] = partial(call, number)
    try:
        yield
    finally:
        for layer, old in zip(layers, before, strict=True):
            vars(layer)["_compiled_call_impl"] = old


def recomputed(model: PreTrainedModel, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Gradient checkpointing: `run` keeps no activations, and runs again in the backward pass.

    transformers' own switch needs train mode, and so dropout. And by the backward pass the model
    has its stock attention again, so this remembers the one that it ran with.
    """
    attention = model.config._attn_implementation

    def again(*args: Any) -> Any:
        with attention_named(model, attention), sdpa_kernel(SDPA_BACKENDS):
            return run(*args, **kwargs)

    return checkpoint(again, *args, use_reentrant=False)


def _forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return layer.forward(*args, **kwargs)


@cache
def _compiled_forward(backend: Any) -> Callable[..., Any]:
    """Weights are inputs of the graph, so all layers of one kind share it."""
    return torch.compile(_forward, backend=backend, fullgraph=True, dynamic=False)


def _purpose(layout: Any) -> str:
    if isinstance(layout, FusedDecodeLayout):
        return "decoding"
    return "training" if torch.is_grad_enabled() else "scoring"


@cache
def _announce(purpose: str) -> None:
    """Once in a process, as later models use the same graph."""
    note(f"compiling the layers for {purpose}, which can take minutes; --kernels plain does not")


class CompiledLayers:
    """Runs layers through torch.compile, once each has given the result that it gives eagerly."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._checked: set[tuple] = set()

    def choose(
        self, layer: nn.Module, dtype: torch.dtype, args: tuple, kwargs: dict[str, Any]
    ) -> Callable[..., Any]:
        """What to call with these arguments: the compiled layer if that works, else the stock."""
        has_hooks = layer._forward_hooks or layer._forward_pre_hooks  # such as FSDP's
        part = CPU_COMPILE if isinstance(kwargs["layout"], ProductLayout) else COMPILE
        is_wanted = part in self._kernels and (part == COMPILE or torch.is_grad_enabled())
        if is_wanted and not has_hooks and args[0].shape[1] > 1:
            use = id(layer), type(kwargs["layout"]), torch.is_grad_enabled(), dtype
            with self._kernels.trying(part):
                if use not in self._checked:
                    _announce(_purpose(kwargs["layout"]))
                    check_layer(layer, partial(_run_compiled, layer), dtype, args, kwargs)
                    self._checked.add(use)
                return partial(self._run, part, layer)
        return layer._call_impl

    def _run(self, part: str, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if part in self._kernels:
            # A new shape may yet need a graph of its own. Only the compiler's errors are caught,
            # as gradient checkpointing ends its second pass by raising one.
            kinds = (
                torch._dynamo.exc.TorchDynamoException,
                torch._dynamo.exc.FailOnRecompileLimitHit,
            )
            with self._kernels.trying(part, *kinds):
                return _run_compiled(layer, *args, **kwargs)
        return layer._call_impl(*args, **kwargs)


def _run_compiled(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Only the number of nodes and the layout's sizes vary, so they alone are made symbolic."""
    nodes = args[0].shape[1]
    mark: Callable[..., None] = torch._dynamo.maybe_mark_dynamic
    if isinstance(kwargs["layout"], ProductLayout):
        # With the first batch's size as the hint, a resume could get code that rounds differently.
        mark = partial(torch._dynamo.mark_dynamic, hint_override=CPU_NODES_HINT)
    if torch.is_grad_enabled() and not args[0].requires_grad:
        # Under LoRA the first layer's input needs no gradient, which would be a graph of its own.
        trains = any(weight.requires_grad for weight in layer.parameters())
        args = args[0].detach().requires_grad_(trains), *args[1:]
    for tensor in filter(torch.is_tensor, tree_leaves((args, kwargs))):
        if tensor.shape[:2] == (1, nodes):
            mark(tensor, 1)
    # Gemma 4's later layers reuse the keys and values, [1, heads, nodes, D], of earlier ones.
    for tensor in tree_leaves(dict(kwargs.get("shared_kv_states") or {})):
        mark(tensor, 2)
    for tensor in filter(torch.is_tensor, tree_leaves(kwargs["layout"])):
        torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.dim())))
    # Buffers that are not donated allow a second backward pass, as in a loss with `retain_graph`.
    with (
        torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS),
        torch._functorch.config.patch(donated_buffer=False),
    ):
        return _compiled_forward(BACKEND)(layer, *args, **kwargs)
