"""A language model as a policy: per-token log-probs of completions, by either path."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from trierl.core import ranks
from trierl.core.batch import Batch, Sample, build_batch, idle_batch
from trierl.core.errors import UserError, warn
from trierl.core.trie import Tokens, Trie, cut_by_budget, cut_evenly
from trierl.model import lora
from trierl.model.attention import node_logits, run_nodes, trie_layout
from trierl.model.exactness import why_trie_is_inexact
from trierl.model.recompute import recomputing
from trierl.model.sharding import Shards
from trierl.model.templates import end_of_turn, is_templated, render

T = TypeVar("T")
LOGITS_PER_CHUNK = 2**25  # 128 MB in fp32
# Not cuDNN's, which builds a slow plan for each new shape, and our shapes seldom repeat.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Outputs(NamedTuple):
    logprobs: Tensor  # [T]
    entropy: Tensor  # [T] of each token's distribution; 0 unless asked for
    hidden: Tensor | None  # [T, hidden] the state that predicts each token


class Policy:
    """`temperature` is part of the policy: sampling and scoring both use it."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        packing: str = "trie",
        token_budget: int | None = None,
        temperature: float = 1.0,
        bf16: bool = False,
        gradient_checkpointing: bool = False,
        device: torch.device | None = None,  # where the model is going, if it is not there yet
    ) -> None:
        self.model = model.eval()  # with dropout on, the first ratio would not be 1
        self.tokenizer = tokenizer
        self.device = device or model.device
        self.shards: Shards | None = None
        # In an environment, what a frozen reflection model says about each observation.
        self.reflect: Callable[[Sequence[str]], list[str]] | None = None
        self.token_budget = token_budget or (4096 if self.device.type == "cuda" else 1024)
        self.temperature = temperature
        self.bf16 = bf16
        self.gradient_checkpointing = gradient_checkpointing
        self.version = 0  # optimizer updates so far
        self.stop_ids = _stop_ids(model, tokenizer)
        # A checkpoint's own top-k, penalties and so on must not decide how we sample.
        model.generation_config = GenerationConfig(
            eos_token_id=self.stop_ids,
            pad_token_id=self.stop_ids[0]
            if tokenizer.pad_token is None
            else tokenizer.pad_token_id,
        )
        self.uses_trie = packing == "trie"
        if self.uses_trie and (reason := why_trie_is_inexact(model)):
            warn(f"{type(model).__name__} falls back to the slower --packing none: {reason}")
            self.uses_trie = False

    @property
    def context_length(self) -> int | None:
        config = self.model.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this length, a row's log-probs depend on the longest row run beside it.
            return rope["original_max_position_embeddings"]
        return getattr(config, "max_position_embeddings", None)

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Token ids with no special tokens added: a prompt or its chat template spells them out."""
        rendered = [render(self.tokenizer, text) for text in texts]
        encoded = self.tokenizer(rendered, add_special_tokens=False, verbose=False)
        return [tuple(ids) for ids in encoded["input_ids"]]

    def written_samples(self, prompts: Sequence[str], answers: Sequence[str]) -> list[Sample]:
        """Samples for supervised training: each answer, and then the token that ends it."""
        ends = [
            self._end_of_turn if is_templated(self.tokenizer, p) else self.stop_ids[0]
            for p in prompts
        ]
        encoded = zip(self.encode(prompts), self.encode(answers), ends, answers, strict=True)
        return [Sample(prompt, (*ids, end), text) for prompt, ids, end, text in encoded]

    @cached_property
    def _end_of_turn(self) -> int:
        return end_of_turn(self.tokenizer, self.stop_ids)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """The precision, attention kernels and gradient checkpointing of every forward pass."""
        kernels = partial(sdpa_kernel, ATTENTION_KERNELS)
        recomputes = self.gradient_checkpointing and torch.is_grad_enabled()
        with (
            self.autocast(),
            kernels(),
            recomputing(self.model, kernels) if recomputes else nullcontext(),
        ):
            yield

    def shard(self) -> None:
        """Spread the model over the ranks. They must then all run the same number of batches."""
        self.shards = Shards(self.model, self.device)

    def gathered(self, device: torch.device, dtype: torch.dtype | None = None) -> "Policy":
        """The policy with its weights whole: itself, or under FSDP a copy that all ranks make."""
        if self.shards is None:
            return self
        whole = copy.copy(self)
        whole.model, whole.shards = self.shards.gather(device, dtype), None
        return whole

    def for_sampling(self) -> "Policy":
        """Gathered once, as FSDP would send every layer round again for each token."""
        return self.gathered(self.device, torch.bfloat16 if self.bf16 else None)

    def frozen_copy(self) -> "Policy":
        """A copy that is never trained. Under bf16 it stores bf16 weights."""
        # Only parameters are narrowed: rotary frequencies in bf16 would shift positions.
        frozen = self._copy(torch.bfloat16 if self.bf16 else None, trainable=False)
        frozen.gradient_checkpointing = False
        return frozen

    def trainable_copy(self) -> "Policy":
        return self._copy(None, trainable=True)

    def _copy(self, dtype: torch.dtype | None, trainable: bool) -> "Policy":
        """With LoRA only the adapters are copied: the base weights never change, so are shared."""
        if self.shards:
            other = self.gathered(torch.device("cpu"), dtype)
            if not trainable:
                other.model.requires_grad_(False)
            other.shard()
            return other
        weights: dict[int, Any] = {
            id(weight): weight
            if lora.has_lora(self.model) and not lora.is_adapter_weight(name)
            else torch.nn.Parameter(weight.detach().to(dtype=dtype, copy=True), trainable)
            for name, weight in self.model.named_parameters()
        }
        other = copy.copy(self)
        other.model = copy.deepcopy(self.model, weights)
        return other

    @torch.no_grad()
    def copy_from(self, source: "Policy") -> None:
        for mine, theirs in zip(self.model.parameters(), source.model.parameters(), strict=True):
            if mine is not theirs:
                mine.copy_(theirs)
        self.version = source.version

    def pack(self, samples: Sequence[Sample], keep: Tensor | None = None) -> list[Batch]:
        """Cut the samples, or those where `keep` is true, into batches within the token budget.

        Under torchrun, each rank gets its own share of them.
        """
        kept = range(len(samples)) if keep is None else keep.flatten().nonzero()[:, 0].tolist()
        if ranks.count() > 1:
            shares = cut_evenly([samples[index].input_ids for index in kept], ranks.count())
            kept = [kept[i] for i in shares[ranks.rank()]]
        batches = []
        for is_free in (True, False):  # an episode may have both free text and labels
            alike = [index for index in kept if (samples[index].candidates is None) == is_free]
            inputs = [samples[index].input_ids for index in alike]
            batches += [
                build_batch(samples, [alike[i] for i in group], self.uses_trie, self.device)
                for group in cut_by_budget(inputs, self.token_budget, share_prefixes=self.uses_trie)
            ]
        missing = max(ranks.gather(len(batches))) - len(batches) if self.shards else 0
        return batches + [idle_batch(self.uses_trie, self.device) for _ in range(missing)]

    def logprobs(self, batch: Batch) -> Tensor:
        """[T] fp32 log-probs of the batch's completion tokens."""
        return self.outputs(batch, hidden=False).logprobs

    def outputs(self, batch: Batch, *, entropy: bool = False, hidden: bool = True) -> Outputs:
        """Log-probs, and if asked for entropies and hidden states, from one forward pass.

        A token drawn under top-k, or from a menu, is scored among the k that it was drawn from.
        """

        def run() -> tuple[Tensor, Tensor | None]:
            if batch.trie is None:
                forward = self.model.forward if self.shards else self.model  # FSDP's hooks run once
                output = forward(**self._padded_inputs(batch), output_hidden_states=hidden)
                states = output.hidden_states[-1].flatten(0, 1) if hidden else None
                logits = output.logits.flatten(0, 1).index_select(0, batch.nodes)
                rows = torch.arange(len(logits), device=self.device)
                return self._score(logits, rows, batch.targets, batch.candidates, entropy), states
            states = self._run_trie(batch.trie)
            return self._chunked_scores(states, batch, entropy), states

        with self.computing():
            scores, states = self._as_forward(run)
        states = states.index_select(0, batch.nodes) if hidden and states is not None else None
        return Outputs(scores[0], scores[1], states)

    def hidden_states(self, batch: Batch) -> Tensor:
        """[T, hidden] last hidden states that predict the batch's tokens. No logits are made."""

        def run() -> Tensor:
            if batch.trie is None:
                output = self.model.base_model(**self._padded_inputs(batch))
                return output.last_hidden_state.flatten(0, 1).index_select(0, batch.nodes)
            return self._run_trie(batch.trie).index_select(0, batch.nodes)

        with self.computing():
            return self._as_forward(run)

    def _as_forward(self, run: Callable[[], T]) -> T:
        return self.shards.run(run) if self.shards else run()

    def log_distribution(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        return (logits if self.temperature == 1 else logits / self.temperature).log_softmax(-1)

    def _run_trie(self, trie: Trie) -> Tensor:
        return run_nodes(self.model, trie.tokens, trie.positions, trie_layout(trie, self.device))

    def _padded_inputs(self, batch: Batch) -> dict[str, Any]:
        # Padding on the right comes after every real token, so it shifts no position.
        rows = [torch.tensor(sample.input_ids) for sample in batch.samples]
        input_ids = pad_sequence(rows, batch_first=True).to(self.device)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        return {"input_ids": input_ids, "attention_mask": mask.to(self.device), "use_cache": False}

    def _chunked_scores(self, hidden: Tensor, batch: Batch, entropy: bool) -> Tensor:
        """Run the output layer once per node that predicts a token, a bounded chunk at a time."""
        nodes, rows = batch.nodes.unique(return_inverse=True)
        hidden = hidden.index_select(0, nodes)
        size = max(1, LOGITS_PER_CHUNK // self.model.config.get_text_config().vocab_size)

        def score(chunk: Tensor, tokens: Tensor | slice) -> Tensor:
            logits = node_logits(self.model, chunk)
            candidates = None if batch.candidates is None else batch.candidates[tokens]
            return self._score(
                logits, rows[tokens] % size, batch.targets[tokens], candidates, entropy
            )

        if len(nodes) <= size:
            return score(hidden, slice(None))
        scores = torch.zeros(2, len(rows), device=self.device)
        for number, chunk in enumerate(hidden.split(size)):
            tokens = (rows // size == number).nonzero()[:, 0]
            # Recomputed in the backward pass, so one chunk's logits exist at a time.
            picked = checkpoint(score, chunk, tokens, use_reentrant=False)
            scores = scores.index_copy(1, tokens, picked)
        return scores

    def _score(
        self,
        logits: Tensor,
        rows: Tensor,
        targets: Tensor,
        candidates: Tensor | None,
        entropy: bool,
    ) -> Tensor:
        """[2, T] log-probs and entropies, where `rows` says which logits are each token's own."""
        if candidates is not None:
            logits = _entries(logits, rows[:, None], candidates.clamp(min=0))
            logits = logits.masked_fill(candidates < 0, -torch.inf)
            rows = torch.arange(len(rows), device=self.device)
            targets = (candidates == targets[:, None]).byte().argmax(dim=1)
        log_distribution = self.log_distribution(logits)
        logprobs = _entries(log_distribution, rows, targets)
        if not entropy:
            return torch.stack([logprobs, torch.zeros_like(logprobs)])
        finite = log_distribution.clamp(min=-1e4)  # an impossible token adds 0, not NaN
        return torch.stack([logprobs, -(finite.exp() * finite).sum(-1).index_select(0, rows)])


def _entries(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """table[rows, columns], with a backward pass that is deterministic on CPU."""
    cells = rows * table.shape[1] + columns
    return table.flatten().index_select(0, cells.flatten()).view(cells.shape)


def _stop_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokenizer's end-of-text token, then any others that the model stops on."""
    declared = model.generation_config.eos_token_id
    candidates = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    stop_ids = [token for token in dict.fromkeys(candidates) if token is not None]
    if not stop_ids:
        raise UserError(f"{model.name_or_path}: the tokenizer has no end-of-text token to stop on")
    return stop_ids
