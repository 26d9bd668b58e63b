"""A step's samples as [samples, tokens] tables, which is the shape that advantages need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trierl.core import ranks
from trierl.core.batch import Batch, Sample
from trierl.core.errors import UserError
from trierl.core.images import digest_of, has_images, mark_of
from trierl.core.trie import Tokens
from trierl.model.critic import Critic
from trierl.model.policy import Policy


@dataclass(frozen=True)
class Rollout:
    """Tables on the CPU, 0 past each completion's end. `Batch.select` reads a batch's share."""

    mask: Tensor  # true at completion tokens
    kl: Tensor  # log-prob as sampled, minus the reference's; a row's sum estimates its KL
    values: Tensor  # the critic's, before any update

    @property
    def mean_kl(self) -> float:
        """In nats per completion."""
        return self.kl.sum(dim=1).mean().item()


def _check_images(reference: Policy, samples: Sequence[Sample]) -> None:
    """A teacher reads the student's ids, so its own processor must give each image the same."""
    renderer = reference.renderer
    for prompt_ids in filter(has_images, {sample.prompt_ids for sample in samples}):
        for token in {token for token in prompt_ids if token < 0}:
            try:
                (own,) = renderer.encode([mark_of(digest_of(token))])
            except UserError as error:
                raise UserError(f"the reference or teacher is given an image: {error}") from error
            runs, expected = _run_lengths(prompt_ids, token), _run_lengths(own, token)
            if runs != expected * (len(runs) // len(expected)):  # an image may come twice
                raise UserError(
                    "the reference or teacher gives an image other tokens than the model that "
                    "sampled: choose one with the same processor and --max_image_tokens"
                )


def _run_lengths(ids: Tokens, token: int) -> list[int]:
    """A tiled image has a run of its token for each tile."""
    return [len(list(run)) for value, run in groupby(ids) if value == token]


@torch.no_grad()
def measure_rollout(
    samples: Sequence[Sample], reference: Policy, critic: Critic | None = None
) -> Rollout:
    """Run the reference and the critic once over samples that `sample` returned."""
    _check_images(reference, samples)
    batches = reference.pack(samples)
    mask = pad_sequence([torch.ones(len(s.completion_ids)) for s in samples], batch_first=True) > 0

    def tabulate(per_token: Callable[[Batch], Tensor]) -> Tensor:
        table = torch.zeros(mask.shape, device=reference.device)
        for batch in batches:
            assert batch.token_index is not None
            table[batch.sample_index, batch.token_index] = per_token(batch)
        return ranks.total(table)

    kl = tabulate(lambda batch: batch.old_logprobs - reference.logprobs(batch))
    return Rollout(mask, kl, torch.zeros(mask.shape) if critic is None else tabulate(critic))
