"""The model's pass over a small trie, forward and backward, replayed as CUDA graphs."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from trierl.core.trie import Trie
from trierl.model import graphs
from trierl.model.attention import run_nodes
from trierl.model.blocks import KVCache, TrieLayout, cut_blocks

FIXED_BLOCK = 128
MOST_STATES = 2_500_000  # nodes x hidden size; past this the GPU is the slower side anyway
MOST_RECORDINGS = 32
WEIGHTS_SHARE = 1 / 24  # of the GPU's memory, at most: replays hold two more gradients


def fixed_shape(trie: Trie) -> list[Tensor]:
    """Tokens, positions, and one stack's queries and keys. Lone nodes fill up the shape."""
    nodes = FIXED_BLOCK * graphs.round_up(math.ceil(len(trie) / FIXED_BLOCK))
    tokens, positions = (np.pad(x, (0, nodes - len(trie))) for x in (trie.tokens, trie.positions))
    ends = np.concatenate([trie.subtree_end, np.arange(len(trie), nodes) + 1])
    # At least the keys of a block at the deepest node, so that the shape does not vary by chance.
    width = FIXED_BLOCK + graphs.round_up(int(positions.max()) + 1, least=64)
    (queries,), (keys,) = cut_blocks(
        Trie(tokens, positions, ends, []), size=FIXED_BLOCK, key_multiple=width
    )
    return [torch.from_numpy(x) for x in (tokens, positions, queries, keys)]


def run_fixed_shape(
    model: PreTrainedModel,
    inputs: list[Tensor],
    cache: KVCache | None = None,
    weights: dict[str, Tensor] | None = None,
) -> Tensor:
    tokens, positions, queries, keys = inputs
    return run_nodes(model, tokens, positions, TrieLayout([queries], [keys], cache), weights)


class Workspace:
    """The memory that a model's recordings share: it holds the activations of one at a time."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.pool = torch.cuda.graph_pool_handle()
        self.holds: list[Tensor] | None = None  # the inputs whose activations are there
        named = model.base_model.named_parameters()
        self.weights: dict[str, Tensor] = {name: w for name, w in named if w.requires_grad}
        self.gradient = torch.zeros(0)  # of them all, end to end


class Recording:
    """The graphs of one shape. One that does not train may keep its keys and values."""

    def __init__(
        self, model: PreTrainedModel, space: Workspace, inputs: list[Tensor], kind: str
    ) -> None:
        self.space, device = space, model.device
        self.inputs = [x.to(device) for x in inputs]
        self.cache = KVCache(len(inputs[0])) if kind == "read" else None
        trained = space.weights if kind == "train" else {}
        # Stand-ins, as autograd ties a weight to the stream on which it was last used.
        weights = {name: weight.detach().requires_grad_() for name, weight in trained.items()}

        def forward() -> Tensor:
            return run_fixed_shape(model, self.inputs, self.cache, weights)

        def backward(hidden: Tensor) -> None:
            with torch.autocast(device.type, enabled=False):
                parts = torch.autograd.grad(
                    hidden, [*weights.values()], self.upstream, materialize_grads=True
                )
            torch.cat([part.flatten() for part in parts], out=space.gradient)

        eager = graphs.rehearse(forward, device)
        expected = [eager.detach()]
        if trained:
            if not len(space.gradient):
                space.gradient = eager.new_empty(sum(map(torch.numel, trained.values()))).float()
            self.upstream = eager.detach().cos()  # any will do for the check
            graphs.rehearse(lambda: backward(eager), device)
            expected.append(space.gradient.clone())
        self._forward, hidden = graphs.record(forward, device, space.pool)
        self.hidden, space.holds = hidden.detach(), None
        if trained:
            self._backward, _ = graphs.record(lambda: backward(hidden), device, space.pool)
            space.gradient.zero_()
        replayed = [self.forward(inputs)]
        if trained:
            replayed.append(self.backward(inputs, self.upstream))
        graphs.check_replay(replayed, expected)

    def forward(self, inputs: list[Tensor]) -> Tensor:
        for recorded, new in zip(self.inputs, inputs, strict=True):
            recorded.copy_(new, non_blocking=True)
        self._forward.replay()
        self.space.holds = inputs
        return self.hidden.clone()

    def backward(self, inputs: list[Tensor], upstream: Tensor) -> Tensor:
        if self.space.holds is not inputs:  # another pass has run since
            self.forward(inputs)
        self.upstream.copy_(upstream)
        self._backward.replay()
        self.space.holds = None
        return self.space.gradient.clone()


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, inputs: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.recording, ctx.inputs = recording, inputs
        ctx.save_for_backward(*weights)  # autograd then notices a change to them
        return recording.forward(inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weights = ctx.saved_tensors
        parts = ctx.recording.backward(ctx.inputs, upstream).split([*map(torch.numel, weights)])
        return None, None, *map(Tensor.view_as, parts, weights)


def replay(
    model: PreTrainedModel, own: graphs.Graphs, trie: Trie, keep_cache: bool
) -> tuple[Tensor, KVCache | None] | None:
    """Hidden states, with padding after the trie's, or None if the pass should run eagerly.

    The cache is overwritten by the next pass.
    """
    if len(trie) * model.config.get_text_config().hidden_size > MOST_STATES:
        return None
    kept = own.kept(model)
    if "passes" not in kept:
        size = sum(weight.nbytes for weight in model.parameters())
        fits = size <= WEIGHTS_SHARE * torch.cuda.get_device_properties(model.device).total_memory
        kept["passes"] = (Workspace(model), {}) if fits else None
    if kept["passes"] is None:
        return None
    (space, recordings), inputs = kept["passes"], fixed_shape(trie)
    trains = torch.is_grad_enabled() and bool(space.weights)
    kind = "train" if trains else "read" if keep_cache else "score"
    key = kind, inputs[-1].shape, torch.is_autocast_enabled("cuda")
    if key not in recordings and len(recordings) < MOST_RECORDINGS:
        with own.switch.trying():
            recordings[key] = Recording(model, space, inputs, kind)
    if (recording := recordings.get(key)) is None:
        return None
    if trains:
        return _Replayed.apply(recording, inputs, *space.weights.values()), None
    return recording.forward(inputs), recording.cache
