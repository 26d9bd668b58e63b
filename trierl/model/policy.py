"""A language model as a policy: per-token log-probs of completions, by either path."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from trierl.core.batch import Batch, Sample, build_batch
from trierl.core.errors import UserError, warn
from trierl.core.trie import Tokens, cut_by_budget
from trierl.model.attention import node_logits, run_nodes, trie_layout
from trierl.model.exactness import why_trie_is_inexact

LOGITS_PER_CHUNK = 2**25  # 128 MB in fp32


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
    ) -> None:
        self.model = model.eval()  # with dropout on, the first ratio would not be 1
        self.tokenizer = tokenizer
        self.device = model.device
        self.token_budget = token_budget or (4096 if self.device.type == "cuda" else 1024)
        self.temperature = temperature
        self.bf16 = bf16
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
        """Token ids with no special tokens added: a prompt spells out the ones it wants."""
        encoded = self.tokenizer(list(texts), add_special_tokens=False, verbose=False)
        return [tuple(ids) for ids in encoded["input_ids"]]

    def written_samples(self, prompts: Sequence[str], answers: Sequence[str]) -> list[Sample]:
        """Samples for supervised training: each answer, and then the end-of-text token."""
        encoded = zip(self.encode(prompts), self.encode(answers), answers, strict=True)
        return [Sample(prompt, (*ids, self.stop_ids[0]), text) for prompt, ids, text in encoded]

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def frozen_copy(self) -> "Policy":
        """A copy that is never trained. Under bf16 it stores bf16 weights."""
        frozen = copy.copy(self)
        # Only parameters are narrowed: rotary frequencies in bf16 would shift positions.
        dtype = torch.bfloat16 if self.bf16 else None
        weights: dict[int, Any] = {
            id(weight): torch.nn.Parameter(weight.detach().to(dtype=dtype, copy=True), False)
            for weight in self.model.parameters()
        }
        frozen.model = copy.deepcopy(self.model, weights)
        return frozen

    @torch.no_grad()
    def copy_from(self, source: "Policy") -> None:
        for mine, theirs in zip(self.model.parameters(), source.model.parameters(), strict=True):
            mine.copy_(theirs)
        self.version = source.version

    def pack(self, samples: Sequence[Sample], keep: Tensor | None = None) -> list[Batch]:
        """Cut the samples, or those where `keep` is true, into batches within the token budget."""
        kept = range(len(samples)) if keep is None else keep.flatten().nonzero()[:, 0].tolist()
        inputs = [samples[index].input_ids for index in kept]
        return [
            build_batch(samples, [kept[i] for i in group], self.uses_trie, self.device)
            for group in cut_by_budget(inputs, self.token_budget, share_prefixes=self.uses_trie)
        ]

    def logprobs(self, batch: Batch) -> Tensor:
        """[T] fp32 log-probs of the batch's completion tokens."""
        with self.autocast():
            if batch.trie is None:
                return self._padded_logprobs(batch)
            layout = trie_layout(batch.trie, self.device)
            hidden = run_nodes(self.model, batch.trie.tokens, batch.trie.positions, layout)
            return self._chunked_logprobs(hidden, batch)

    def log_distribution(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        return (logits if self.temperature == 1 else logits / self.temperature).log_softmax(-1)

    def _padded_logprobs(self, batch: Batch) -> Tensor:
        # Padding on the right comes after every real token, so it shifts no position.
        rows = [torch.tensor(sample.input_ids) for sample in batch.samples]
        input_ids = pad_sequence(rows, batch_first=True).to(self.device)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        output = self.model(
            input_ids=input_ids, attention_mask=mask.to(self.device), use_cache=False
        )
        logits = output.logits.flatten(0, 1).index_select(0, batch.nodes)
        return self.log_distribution(logits).gather(1, batch.targets[:, None])[:, 0]

    def _chunked_logprobs(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Run the output layer once per node that predicts a token, a bounded chunk at a time."""
        nodes, rows = batch.nodes.unique(return_inverse=True)
        hidden = hidden.index_select(0, nodes)
        size = max(1, LOGITS_PER_CHUNK // self.model.config.get_text_config().vocab_size)
        if len(nodes) <= size:
            return self._pick(hidden, rows, batch.targets)
        logprobs = torch.zeros(len(rows), device=self.device)
        for number, chunk in enumerate(hidden.split(size)):
            tokens = (rows // size == number).nonzero()[:, 0]
            # Recomputed in the backward pass, so one chunk's logits exist at a time.
            picked = checkpoint(
                self._pick, chunk, rows[tokens] % size, batch.targets[tokens], use_reentrant=False
            )
            logprobs = logprobs.index_copy(0, tokens, picked)
        return logprobs

    def _pick(self, hidden: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        logprobs = self.log_distribution(node_logits(self.model, hidden))
        return logprobs.flatten().index_select(0, rows * logprobs.shape[1] + targets)


def _stop_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokenizer's end-of-text token, then any others that the model stops on."""
    declared = model.generation_config.eos_token_id
    candidates = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    stop_ids = [token for token in dict.fromkeys(candidates) if token is not None]
    if not stop_ids:
        raise UserError(f"{model.name_or_path}: the tokenizer has no end-of-text token to stop on")
    return stop_ids
