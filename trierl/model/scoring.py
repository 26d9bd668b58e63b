"""From hidden states or logits to the log-probs and entropies of a batch's tokens."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from trierl.core.batch import Batch
from trierl.model.attention import node_logits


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
    """The distinct nodes that predict a batch's tokens, in chunks of at most `size`.

    It is made before the forward pass, so that a GPU is not waited for in the middle of one.
    """

    def __init__(self, batch: Batch, size: int) -> None:
        nodes, rows = np.unique(batch.nodes.cpu().numpy(), return_inverse=True)
        order = rows.argsort(kind="stable")
        self._batch, self._size = batch, size
        self._edges = rows[order].searchsorted([0, *range(size, len(nodes), size), len(nodes)])
        self._nodes, self._rows, self._order, self._back = (
            torch.as_tensor(x, device=batch.nodes.device)
            for x in (nodes, rows % size, order, order.argsort())
        )

    def score(
        self, model: PreTrainedModel, hidden: Tensor, temperature: float, entropy: bool
    ) -> Tensor:
        """`score_logits` of the whole batch. The backward pass makes each chunk's logits again."""
        batch = self._batch

        def score(states: Tensor, tokens: Tensor) -> Tensor:
            candidates = None if batch.candidates is None else batch.candidates[tokens]
            picks = self._rows[tokens], batch.targets[tokens], candidates
            return score_logits(node_logits(model, states), *picks, temperature, entropy)

        chunks = hidden.index_select(0, self._nodes).split(self._size)
        scores = [
            checkpoint(
                score, states, self._order[start:end], use_reentrant=False, preserve_rng_state=False
            )
            for states, (start, end) in zip(chunks, pairwise(self._edges), strict=True)
        ]
        return torch.cat(scores, dim=1).index_select(1, self._back)
