"""From hidden states or logits to the log-probs and entropies of a batch's tokens."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from trierl.core.batch import Batch
from trierl.engine import cpu_linear
from trierl.engine.attention import compute_dtype, softcapped


class OutputLayer(NamedTuple):
    """A model's last layer. Its logits are fp32: near -100, as GPT-2's are, bf16 steps by 0.5."""

    weight: Tensor  # [vocabulary, hidden], in the type of compute
    bias: Tensor | None
    softcap: float | None

    @classmethod
    def of(cls, model: PreTrainedModel) -> "OutputLayer":
        layer = model.get_output_embeddings()
        cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
        return cls(layer.weight.detach().to(compute_dtype(model)), layer.bias, cap)

    def linear(self, hidden: Tensor) -> Tensor:
        product = _product(hidden.to(self.weight.dtype), self.weight.T)
        return product if self.bias is None else product.add_(self.bias)

    def logits(self, hidden: Tensor) -> Tensor:
        return softcapped(self.linear(hidden), self.softcap)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """A matrix product whose result is never rounded to the type of its inputs."""
    with torch.autocast(left.device.type, enabled=False):
        is_narrow = left.dtype != torch.float32
        if is_narrow and left.is_cuda:
            return torch.mm(left, right, out_dtype=torch.float32)
        if cpu_linear.suits(left, right):
            return cpu_linear.product(left, right.T)
        return left.float() @ right.float()


def log_distribution(logits: Tensor, temperature: float) -> Tensor:
    logits = logits.float()
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def score_logits(
    logits: Tensor,
    rows: Tensor,  # [T] which logits are each token's own
    targets: Tensor,
    candidates: Tensor | None,
    temperature: float,
    entropy: bool,
) -> Tensor:
    """[2, T] log-probs, and entropies or zeros."""
    if candidates is not None:
        logits = _entries(logits, rows[:, None], candidates.clamp(min=0))
        logits = logits.masked_fill(candidates < 0, -torch.inf)
        rows = torch.arange(len(rows), device=rows.device)
        targets = (candidates == targets[:, None]).byte().argmax(dim=1)
    distribution = log_distribution(logits, temperature)
    logprobs = _entries(distribution, rows, targets)
    if not entropy:
        return torch.stack([logprobs, torch.zeros_like(logprobs)])
    finite = distribution.clamp(min=-1e4)  # an impossible token adds 0, not NaN
    return torch.stack([logprobs, -(finite.exp() * finite).sum(-1).index_select(0, rows)])


def _entries(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """table[rows, columns], with a backward pass that is deterministic on CPU."""
    cells = rows * table.shape[1] + columns
    return table.flatten().index_select(0, cells.flatten()).view(cells.shape)


class Chunks:
    """The distinct nodes that predict a batch's tokens, in even chunks of at most `size`.

    It is made before the forward pass, so that a GPU is not waited for in the middle of one.
    """

    def __init__(self, batch: Batch, size: int, temperature: float, entropy: bool) -> None:
        nodes, rows = np.unique(batch.nodes.cpu().numpy(), return_inverse=True)
        size = -(-len(nodes) // -(-len(nodes) // size)) if len(nodes) else size
        order = rows.argsort(kind="stable")
        self._batch, self._size = batch, size
        self._score = partial(score_logits, temperature=temperature, entropy=entropy)
        self._edges = rows[order].searchsorted([0, *range(size, len(nodes), size), len(nodes)])
        self._nodes, self._rows, self._order = (
            torch.as_tensor(x, device=batch.nodes.device) for x in (nodes, rows % size, order)
        )

    def score(self, model: PreTrainedModel, hidden: Tensor) -> Tensor:
        """`score_logits` of the whole batch, from the last hidden state of each of its nodes."""
        head, states = model.get_output_embeddings(), hidden.index_select(0, self._nodes)
        return _ChunkedScores.apply(states, head.weight, head.bias, OutputLayer.of(model), self)

    def __len__(self) -> int:
        return len(self._order)

    def split(self, states: Tensor) -> Iterator[tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]]:
        """Each chunk's states, its tokens' places in the batch, and how to score its logits."""
        batch = self._batch
        for part, (start, end) in zip(states.split(self._size), pairwise(self._edges), strict=True):
            tokens = self._order[start:end]
            candidates = None if batch.candidates is None else batch.candidates[tokens]
            picks = {"rows": self._rows[tokens], "targets": batch.targets[tokens]}
            yield part, tokens, partial(self._score, **picks, candidates=candidates)


class _ChunkedScores(torch.autograd.Function):
    """It keeps no logits: the backward pass makes each chunk's again."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,  # this and `bias` are what gets the gradient of `layer`
        bias: Tensor | None,
        layer: OutputLayer,
        chunks: Chunks,
    ) -> Tensor:
        ctx.save_for_backward(states, layer.weight, bias)
        ctx.softcap, ctx.chunks = layer.softcap, chunks
        scores = states.new_empty(2, len(chunks), dtype=torch.float32)
        for part, tokens, score in chunks.split(states):
            scores[:, tokens] = score(layer.logits(part))
        return scores

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, bias = ctx.saved_tensors
        layer, (_, trains_weight, trains_bias, *_) = (
            OutputLayer(weight, bias, ctx.softcap),
            ctx.needs_input_grad,
        )
        of_states = []
        of_weight = weight.new_zeros(weight.shape, dtype=torch.float32) if trains_weight else None
        of_bias = bias.new_zeros(bias.shape, dtype=torch.float32) if trains_bias else None
        for part, tokens, score in ctx.chunks.split(states.to(weight.dtype)):
            logits = layer.linear(part).requires_grad_()
            with torch.enable_grad():
                scores = score(softcapped(logits, layer.softcap))
            (slope,) = torch.autograd.grad(scores, logits, upstream[:, tokens])
            del logits, scores
            if of_bias is not None:
                of_bias += slope.sum(0)
            slope = slope.to(weight.dtype)
            of_states.append(_product(slope, weight))
            if of_weight is not None and weight.dtype == torch.float32:
                of_weight.addmm_(slope.T, part)
            elif of_weight is not None:
                of_weight += _product(slope.T, part)
        return torch.cat(of_states), of_weight, of_bias, None, None
