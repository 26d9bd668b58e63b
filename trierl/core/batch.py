"""Samples, and the micro-batches that they are trained in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from trierl.core.trie import Indices, Tokens, Trie, build_trie


@dataclass(frozen=True)
class Sample:
    """One completion of one prompt. Only `completion_ids` are trained, the stop token included."""

    prompt_ids: Tokens
    completion_ids: Tokens
    text: str = ""  # the completion, without its stop token
    logprobs: tuple[float, ...] = ()  # per completion token, as sampled; empty for written answers
    entropy: float = 0.0  # of the sampling distribution, summed over the completion's tokens
    stop_reason: Literal["stop", "length"] = "stop"
    policy_version: int = 0  # optimizer updates behind the weights that sampled it
    # Under top-k or a menu, the [completion tokens, k] that each was drawn from; -1 is padding.
    candidates: Indices | None = field(default=None, compare=False, repr=False)
    plain_text: str | None = None  # `text` without its special tokens, if it has any
    opening: str = ""  # of a reasoning block that the prompt has opened, such as <think>

    @property
    def input_ids(self) -> Tokens:
        """What the model reads. The last token predicts nothing, so it is never run."""
        return self.prompt_ids + self.completion_ids[:-1]

    def as_written(self) -> str:
        """`text`, after the opening of any reasoning block that it continues."""
        return self.opening + self.text

    def to_record(self) -> dict[str, Any]:
        """As JSON holds it, for another process."""
        candidates = None if self.candidates is None else self.candidates.tolist()
        return {**vars(self), "candidates": candidates}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Sample":
        tuples = {
            name: tuple(record[name]) for name in ("prompt_ids", "completion_ids", "logprobs")
        }
        candidates = record["candidates"] and np.array(record["candidates"], dtype=np.int64)
        return cls(**{**record, **tuples, "candidates": candidates})


@dataclass(frozen=True)
class Batch:
    """Samples that run in one forward pass. Each tensor has one entry per completion token.

    Losses are per token and never per node, as samples with different advantages share nodes.
    """

    samples: list[Sample]
    trie: Trie | None  # None on the padded path
    targets: Tensor  # [T] the token
    nodes: Tensor  # [T] what predicts it: a trie node, or a cell of the flattened padded rows
    sample_index: Tensor  # [T] its sample's place in the list given to `Policy.pack`
    sample_length: Tensor  # [T] its sample's number of completion tokens
    old_logprobs: Tensor  # [T] the ratio's denominator: as sampled, until `ProximalPolicy.decouple`
    behaviour_logprobs: Tensor  # [T] always as sampled; NaN for written answers
    token_index: Tensor | None = None  # [T] its place in its completion
    candidates: Tensor | None = None  # [T, k] under top-k or a menu
    versions: Tensor = field(default_factory=lambda: torch.zeros(0))  # [T] the sampler's version
    # [T] the importance weight of a stale token, which `ProximalPolicy.decouple` sets.
    behaviour_weight: Tensor = field(default_factory=lambda: torch.ones(()))
    # [T] its sample's advantage, in the batches of `trierl.microbatches`.
    advantages: Tensor = field(default_factory=lambda: torch.zeros(0))
    # For `microbatches` too: the first training pass calls each with the batch and its log-probs.
    on_first_pass: list[Callable[["Batch", Tensor], None]] = field(default_factory=list)

    @property
    def positions(self) -> int:
        """What the model runs: nodes, or cells of the padded rows."""
        longest = max(len(x.prompt_ids) + len(x.completion_ids) - 1 for x in self.samples)
        return len(self.trie) if self.trie else len(self.samples) * longest

    def per_token(self, per_sample: Tensor) -> Tensor:
        """Spread one value per sample given to `Policy.pack` over this batch's tokens."""
        return self._on_device(per_sample.flatten())[self.sample_index]

    def sample_sum(self, per_token: Tensor) -> Tensor:
        """[T] to [T]: for each token, the sum over its whole sample."""
        _, owner = self.sample_index.unique_consecutive(return_inverse=True)
        sums = per_token.new_zeros(len(self.samples)).index_add(0, owner, per_token)
        return sums.index_select(0, owner)

    def select(self, table: Tensor) -> Tensor:
        """This batch's [T] entries of a [samples, tokens] table."""
        assert self.token_index is not None
        return self._on_device(table)[self.sample_index, self.token_index]

    def _on_device(self, values: Tensor) -> Tensor:
        """In fp32. The copy to CUDA is non-blocking, so it does not wait for a forward pass."""
        return values.float().to(self.targets.device, non_blocking=self.targets.is_cuda)


def build_batch(
    all_samples: Sequence[Sample], indices: list[int], share_prefixes: bool, device: torch.device
) -> Batch:
    samples = [all_samples[index] for index in indices]
    inputs = [sample.input_ids for sample in samples]
    trie = build_trie(inputs) if share_prefixes else None
    width = max(map(len, inputs))
    paths = trie.paths if trie else [i * width + np.arange(len(x)) for i, x in enumerate(inputs)]
    lengths = [len(sample.completion_ids) for sample in samples]
    nodes = [path[-length:] for path, length in zip(paths, lengths, strict=True)]
    recorded = [sample.logprobs or [np.nan] * len(sample.completion_ids) for sample in samples]
    logprobs = torch.tensor(np.concatenate(recorded), dtype=torch.float32, device=device)
    return Batch(
        samples,
        trie,
        targets=torch.tensor([t for s in samples for t in s.completion_ids], device=device),
        nodes=torch.tensor(np.concatenate(nodes), device=device),
        sample_index=torch.tensor(np.repeat(indices, lengths), device=device),
        sample_length=torch.tensor(np.repeat(lengths, lengths), device=device),
        old_logprobs=logprobs,
        behaviour_logprobs=logprobs,
        token_index=torch.tensor(np.concatenate([np.arange(n) for n in lengths]), device=device),
        candidates=_candidates(samples, device),
        versions=torch.tensor(
            np.repeat([s.policy_version for s in samples], lengths), device=device
        ),
    )


def _candidates(samples: list[Sample], device: torch.device) -> Tensor | None:
    """[T, k] for the widest k among the samples. Narrower ones are padded with -1."""
    tables = [sample.candidates for sample in samples if sample.candidates is not None]
    if not tables:
        return None
    if len(tables) < len(samples):
        raise ValueError("samples drawn with and without top-k cannot share a batch")
    width = max(table.shape[1] for table in tables)
    joined = np.full((sum(map(len, tables)), width), -1, dtype=np.int64)
    start = 0
    for table in tables:
        joined[start : start + len(table), : table.shape[1]] = table
        start += len(table)
    return torch.tensor(joined, device=device)


def idle_batch(share_prefixes: bool, device: torch.device) -> Batch:
    """A batch that scores no token. Under FSDP, all ranks must run the same number of batches."""
    batch = build_batch([Sample((0,), (0,))], [0], share_prefixes, device)
    empty: dict[str, Any] = {
        name: x[:0] for name, x in vars(batch).items() if torch.is_tensor(x) and x.dim()
    }
    return replace(batch, **empty)
