"""From hidden states or logits to the log-probs and entropies of a batch's tokens."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from trierl.core.batch import Batch
from trierl.engine import cpu_linear, cpu_logits
from trierl.engine.attention import compute_dtype, softcapped
from trierl.engine.fused_logprobs import FusedScorer


class OutputLayer(NamedTuple):
    """A model's last layer. Its logits are fp32: near -100, as GPT-2's are, bf16 steps by 0.5."""

    weight: Tensor  # [vocabulary, hidden], in the type of compute, but on a CPU fp32 or as stored
    bias: Tensor | None
    softcap: float | None
    divisor: float = 1.0  # of its input
    is_hybrid: bool = False  # and so decodes with `cpu_linear.decoding_product`
    narrow: Tensor | None = None  # the weight in bf16, for `cpu_logits`

    @classmethod
    def of(cls, model: PreTrainedModel) -> "OutputLayer":
        layer = model.get_output_embeddings()
        config = model.config.get_text_config()
        cap = getattr(config, "final_logit_softcapping", None)
        divisor = config.logits_scaling if config.model_type == "granitemoehybrid" else 1.0
        weight, dtype = layer.weight.detach(), compute_dtype(model)
        if not weight.is_cpu:
            return cls(weight.to(dtype), layer.bias, cap, divisor)
        # A CPU has no product of bf16 matrices with an fp32 result.
        is_refined = dtype == torch.bfloat16 and layer.bias is None and cpu_logits.suits(weight)
        if is_refined and cpu_linear.has_bf16():
            return cls(weight, None, cap, divisor, narrow=weight.bfloat16())
        return cls(weight.float(), layer.bias, cap, divisor)

    def packed(self) -> "OutputLayer":
        """For decoding on an x86 CPU."""
        if self.narrow is not None:
            return self._replace(narrow=cpu_linear.pack(self.narrow))
        return self._replace(weight=cpu_linear.pack(self.weight))

    def divided(self, hidden: Tensor) -> Tensor:
        return hidden if self.divisor == 1 else hidden / self.divisor

    def linear(self, hidden: Tensor) -> Tensor:
        if self.narrow is not None:
            return cpu_logits.refined_product(self.divided(hidden), self.weight, self.narrow)
        hidden, weight = self.divided(hidden).to(self.weight.dtype), self.weight
        if weight.is_mkldnn:  # packed
            product = cpu_linear.product(hidden, weight)
        elif self.is_hybrid and cpu_linear.suits(hidden, weight):
            product = cpu_linear.decoding_product(hidden, weight)
        else:
            product = _product(hidden, weight.T)
        return product if self.bias is None else product.add_(self.bias)

    def logits(self, hidden: Tensor) -> Tensor:
        return softcapped(self.linear(hidden), self.softcap)


def whole_logits(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """[rows, vocabulary] in fp32, with gradients. `Chunks` scores tokens in far less memory."""
    head, layer = model.get_output_embeddings(), OutputLayer.of(model)
    bias = None if head.bias is None else head.bias.float()
    with torch.autocast(hidden.device.type, enabled=False):
        logits = F.linear(layer.divided(hidden.float()), head.weight.float(), bias)
    return softcapped(logits, layer.softcap)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """A matrix product whose result is never rounded to the type of its inputs."""
    with torch.autocast(left.device.type, enabled=False):
        is_narrow = left.dtype != torch.float32
        if is_narrow and left.is_cuda:
            return torch.mm(left, right, out_dtype=torch.float32)
        if cpu_linear.suits(left, right):
            return cpu_linear.product(left, right.T)
        return left.float() @ right.float()


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits.float() if temperature == 1 else logits.float() / temperature


def log_distribution(logits: Tensor, temperature: float) -> Tensor:
    return _tempered(logits, temperature).log_softmax(-1)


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


class PlainScorer(NamedTuple):
    """Scores tokens under fp32 logits, [rows, vocabulary], that have had no softcap yet."""

    rows: Tensor  # [T] which logits are each token's own
    targets: Tensor
    temperature: float
    softcap: float | None
    entropy: bool
    candidates: Tensor | None = None

    def scores(self, logits: Tensor) -> Tensor:
        """[2, T] log-probs, and entropies or zeros."""
        picks = self.rows, self.targets, self.candidates
        return score_logits(
            softcapped(logits, self.softcap), *picks, self.temperature, self.entropy
        )

    def slopes(self, logits: Tensor, upstream: Tensor, dtype: torch.dtype) -> Tensor:
        """The gradient of the logits in `dtype`, from that of `scores`."""
        if self.candidates is None and not self.entropy and not self.softcap:
            return self._logprob_slopes(logits, upstream[0]).to(dtype)
        logits = logits.detach().requires_grad_()
        with torch.enable_grad():
            scores = self.scores(logits)
        return torch.autograd.grad(scores, logits, upstream)[0].to(dtype)

    def _logprob_slopes(self, logits: Tensor, upstream: Tensor) -> Tensor:
        """One-hot less softmax. On a CPU, autograd takes several times as long to get there."""
        upstream = upstream / self.temperature
        row_totals = upstream.new_zeros(len(logits)).index_add_(0, self.rows, upstream)
        slopes = _tempered(logits, self.temperature).softmax(-1).mul_(-row_totals[:, None])
        slopes.view(-1).index_add_(0, self.rows * logits.shape[1] + self.targets, upstream)
        return slopes


class Chunks:
    """The distinct nodes that predict a batch's tokens, in even chunks of at most `size`.

    It is made before the forward pass, so that a GPU is not waited for in the middle of one.
    """

    def __init__(
        self, batch: Batch, size: int, temperature: float, entropy: bool, is_fused: bool
    ) -> None:
        nodes, rows = np.unique(batch.nodes.cpu().numpy(), return_inverse=True)
        size = -(-len(nodes) // -(-len(nodes) // size)) if len(nodes) else size
        order = rows.argsort(kind="stable")
        self._batch, self._size = batch, size
        self._temperature, self._entropy, self._is_fused = temperature, entropy, is_fused
        self._edges = rows[order].searchsorted([0, *range(size, len(nodes), size), len(nodes)])
        self._nodes, self._rows, self._order = (
            torch.as_tensor(x, device=batch.nodes.device) for x in (nodes, rows % size, order)
        )

    def score(self, model: PreTrainedModel, hidden: Tensor) -> Tensor:
        """`score_logits` of the whole batch, from the last hidden state of each of its nodes."""
        head, states = model.get_output_embeddings(), hidden.index_select(0, self._nodes)
        layer, dtype = OutputLayer.of(model), compute_dtype(model)
        states, layer = layer.divided(states), layer._replace(divisor=1.0)  # here, for its gradient
        return _ChunkedScores.apply(states, head.weight, head.bias, layer, self, dtype)

    def __len__(self) -> int:
        return len(self._order)

    def split(
        self, states: Tensor, softcap: float | None
    ) -> Iterator[tuple[Tensor, Tensor, PlainScorer | FusedScorer]]:
        """Each chunk's states, its tokens' places in the batch, and how to score its logits."""
        batch = self._batch
        for part, (start, end) in zip(states.split(self._size), pairwise(self._edges), strict=True):
            tokens = self._order[start:end]
            rows, targets = self._rows[tokens], batch.targets[tokens]
            given = rows, targets, self._temperature, softcap, self._entropy
            if batch.candidates is not None:
                yield part, tokens, PlainScorer(*given, candidates=batch.candidates[tokens])
            else:
                scorer = FusedScorer if self._is_fused and len(tokens) else PlainScorer
                yield part, tokens, scorer(*given)


class _ChunkedScores(torch.autograd.Function):
    """It keeps no fp32 logits: the backward pass makes each chunk's again.

    A CPU in bf16 spends much of a step on them. So it keeps them, in fp16, and takes the
    gradient's products in bf16.
    """

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,  # this and `bias` are what gets the gradient of `layer`
        bias: Tensor | None,
        layer: OutputLayer,
        chunks: Chunks,
        dtype: torch.dtype,  # of compute
    ) -> Tensor:
        keeps_logits, kept = states.is_cpu and dtype != torch.float32, []
        scores = states.new_empty(2, len(chunks), dtype=torch.float32)
        for part, tokens, scorer in chunks.split(states, layer.softcap):
            logits = layer.linear(part)
            scores[:, tokens] = scorer.scores(logits)
            if keeps_logits and any(ctx.needs_input_grad):
                kept.append(logits.half())
            del logits
        factor = weight if keeps_logits else layer.weight
        factor = factor if layer.narrow is None else layer.narrow
        ctx.save_for_backward(states, factor, bias, *kept)
        ctx.softcap, ctx.chunks, ctx.dtype = layer.softcap, chunks, dtype
        return scores

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, bias, *kept = ctx.saved_tensors
        _, trains_weight, trains_bias, *_ = ctx.needs_input_grad
        weight = weight.to(ctx.dtype)
        layer = OutputLayer(weight, bias, ctx.softcap)
        product, dtype = (torch.mm, ctx.dtype) if kept else (_product, torch.float32)
        of_states = []
        of_weight = weight.new_zeros(weight.shape, dtype=dtype) if trains_weight else None
        of_bias = bias.new_zeros(bias.shape, dtype=torch.float32) if trains_bias else None
        chunks = ctx.chunks.split(states.to(ctx.dtype), layer.softcap)
        for number, (part, tokens, scorer) in enumerate(chunks):
            logits = kept[number].float() if kept else layer.linear(part)
            slope = scorer.slopes(logits, upstream[:, tokens], ctx.dtype)
            del logits
            if of_bias is not None:
                of_bias += slope.sum(0, dtype=torch.float32)
            of_states.append(product(slope, weight))
            if of_weight is not None and of_weight.dtype == slope.dtype:
                of_weight.addmm_(slope.T, part)
            elif of_weight is not None:
                of_weight += product(slope.T, part)
        return torch.cat(of_states), of_weight, of_bias, None, None, None
