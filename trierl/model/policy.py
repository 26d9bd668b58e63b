"""A language model as a policy: per-token log-probs of completions, by either path."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from trierl.chat.images import ImageProcessor
from trierl.chat.renderer import Renderer
from trierl.core import ranks
from trierl.core.batch import Batch, Sample, idle_batch
from trierl.core.errors import UserError, is_out_of_memory, warn
from trierl.core.trie import Tokens, Trie
from trierl.engine import limits
from trierl.engine.attention import computing
from trierl.engine.builtin import BuiltinSampler
from trierl.engine.hybrid.hooks import bytes_per_state
from trierl.engine.image_inputs import stock_inputs
from trierl.engine.kernels import COMPILE, LOGPROBS, choose_kernels
from trierl.engine.kv_cache import KVCache, bytes_per_token
from trierl.engine.logprobs import Chunks, log_distribution, score_logits, whole_logits
from trierl.engine.model_runner import ModelRunner
from trierl.engine.precision import DTYPES, autocast, check_precision
from trierl.engine.probe import Unsupported, layer_specs, runs_on_trie
from trierl.engine.sampler import Sampler
from trierl.engine.stepped import SteppedSampler, as_stepped
from trierl.engine.vision import Vision
from trierl.model import lora
from trierl.model.copies import copy_model
from trierl.model.loss_scaling import LossScaler
from trierl.model.memory_plan import MemoryPlan, default_budget
from trierl.model.meter import Meter
from trierl.model.packing import pack
from trierl.model.sharding import Shards, local

T = TypeVar("T")


class Outputs(NamedTuple):
    logprobs: Tensor  # [T]
    entropy: Tensor  # [T] of each token's distribution; 0 unless asked for
    hidden: Tensor | None  # [T, hidden] the state that predicts each token
    logits: Tensor | None = None  # [T, vocabulary] in fp32, before the temperature


class Policy:
    """`temperature` is part of the policy: sampling and scoring both use it.

    `precision` is that of compute: fp32, bf16 or fp16. `bf16=True` is short for "bf16".
    """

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
        cuda_graphs: bool = True,
        kernels: str = "auto",
        precision: str | None = None,
        image_processor: ImageProcessor | None = None,  # None if the model has no vision tower
    ) -> None:
        self.model = model.eval()  # with dropout on, the first ratio would not be 1
        self.tokenizer = tokenizer
        self.image_processor = image_processor
        self.device = device or model.device
        self.shards: Shards | None = None
        # In an environment, what a frozen reflection model says about each observation.
        self.reflect: Callable[[Sequence[str]], list[str]] | None = None
        self.token_budget = token_budget or default_budget(model.config, self.device.type == "cuda")
        self.temperature = temperature
        self.precision = precision or ("bf16" if bf16 else "fp32")
        check_precision(self.precision, self.device)
        self.loss_scaler = LossScaler() if self.precision == "fp16" else None
        self.gradient_checkpointing = gradient_checkpointing
        self.memory_plan: MemoryPlan | None = None
        self.preflight: dict[str, Any] = {}  # what `setup` has found, so that it is not done twice
        self.merges_lora = False  # whether sampling uses a copy with the adapters merged in
        self._merged: list[ModelRunner] = []  # that copy, in a list so that copies share it
        self.external_sampler: SteppedSampler | None = None  # in place of the built-in one
        self.meter = Meter()
        self.largest_batch = 0  # positions in the largest batch of several samples so far
        self.loaded_from: str | None = None  # the model or checkpoint that training loaded
        self.version = 0  # optimizer updates so far
        self.stop_ids = _stop_ids(model, tokenizer)
        self.serving_config = copy.deepcopy(model.generation_config)  # saved with the model
        self.serving_config.eos_token_id = self.stop_ids
        self.processor_files: dict[str, bytes] = {}  # a multimodal model's, also saved with it
        self.start_checksum: str | None = None  # of the weights that training started from
        # A checkpoint's own top-k, penalties and so on must not decide how we sample.
        model.generation_config = GenerationConfig(
            eos_token_id=self.stop_ids,
            pad_token_id=self.stop_ids[0]
            if tokenizer.pad_token is None
            else tokenizer.pad_token_id,
        )
        try:
            specs, state_specs = layer_specs(model, self.device) if packing == "trie" else ([], {})
        except Unsupported as reason:
            warn(f"{type(model).__name__} falls back to the slower --packing none: {reason}")
            specs, state_specs = [], {}
        self.uses_trie = bool(specs)
        dtype = self._narrow_dtype or model.dtype
        self.kernels = choose_kernels(kernels, cuda_graphs, specs, dtype, self.device)
        self.vision = Vision(model, image_processor) if image_processor else None
        self.runner = ModelRunner(model, specs, self.kernels, state_specs, self.vision)
        self._token_bytes = bytes_per_token(specs, dtype)
        state_bytes = bytes_per_state(state_specs.values(), dtype)
        self._state_tokens = limits.state_tokens(state_bytes, self._token_bytes)
        self.cache_tokens: int | None = None  # the KV cache's limit; None follows the token budget
        if self.device.type == "cuda" and specs and not token_budget:
            self.cache_tokens = limits.free_bytes(self.device) // self._token_bytes

    @property
    def dtype(self) -> torch.dtype:
        """The type of compute."""
        return DTYPES[self.precision]

    @property
    def _narrow_dtype(self) -> torch.dtype | None:
        return None if self.precision == "fp32" else self.dtype

    @property
    def bf16(self) -> bool:
        return self.precision == "bf16"

    @bf16.setter
    def bf16(self, is_on: bool) -> None:
        if is_on != self.bf16:
            self.precision, self.loss_scaler = "bf16" if is_on else "fp32", None

    @property
    def context_length(self) -> int | None:
        return limits.context_length(self.model)

    @property
    def renderer(self) -> Renderer:
        return Renderer(self.tokenizer, self.stop_ids, self.context_length, self.image_processor)

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        return self.renderer.encode(texts)

    def written_samples(
        self, prompts: Sequence[str], answers: Sequence[str], spell: bool | None = False
    ) -> list[Sample]:
        return self.renderer.written_samples(prompts, answers, spell)

    def autocast(self) -> torch.autocast:
        return autocast(self.device, self.dtype)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """The precision and attention kernels of every forward pass."""
        with computing(self.device, self.dtype):
            yield

    def shard(self) -> None:
        """Spread the model over the ranks. They must then all run the same number of batches."""
        self.shards = Shards(self.model, self.device)

    def gathered(self, device: torch.device, dtype: torch.dtype | None = None) -> "Policy":
        """The policy with its weights whole: itself, or under FSDP a copy that all ranks make."""
        if self.shards is None:
            return self
        return self._around(self.shards.gather(device, dtype))

    def _around(self, model: PreTrainedModel, runner: ModelRunner | None = None) -> "Policy":
        other = copy.copy(self)
        other.model, other.shards = model, None
        other.runner = runner or ModelRunner(
            model, self.runner.specs, self.kernels, self.runner.state_specs, self.vision
        )
        return other

    def use_sampler(self, sampler: Sampler | None) -> None:
        """Sample with this, which is sent the weights before each batch. None is the built-in."""
        self.external_sampler = None if sampler is None else as_stepped(sampler)

    def for_sampling(self) -> "Policy":
        """The policy in the form that decodes fastest.

        Under FSDP that is gathered, as every layer would be sent round again for each token.
        With compiled layers it is frozen, as weights that need gradients would be compiled again.
        """
        sampler = self.external_sampler
        if sampler:
            sampler.load_weights(lora.checkpoint_weights(self.model, sampler.device), self.version)
            return self
        if self.shards:
            whole = self.gathered(self.device, self._narrow_dtype)
            whole.model.requires_grad_(False)
            return whole
        if not (self.merges_lora and lora.can_merge(self.model)):
            is_trained = any(weight.requires_grad for weight in self.model.parameters())
            return self.frozen_copy() if is_trained and COMPILE in self.kernels else self
        if not self._merged:
            self._merged.append(self._around(lora.without_adapters(self.model)).runner)
        merged = self._around(self._merged[0].model, self._merged[0])
        merged.sampler().load_weights(lora.adapted_weights(self.model), self.version)
        return merged

    @property
    def shares_sampler(self) -> bool:
        """Does the main rank sample for all, on a sampler with devices of its own?"""
        return bool(self.external_sampler and self.external_sampler.is_shared)

    def sampling_share(self, size: int) -> slice:
        """This rank's part of `size` things to sample."""
        if self.shares_sampler:
            return slice(0, size if ranks.is_main() else 0)
        return ranks.share(size)

    @property
    def sampler_rounds(self) -> bool:
        """Do the sampler's log-probs differ from the trainer's, even under the same weights?"""
        return self.precision != "fp32" or self.external_sampler is not None

    def sampler(self, kv_cache: KVCache | None = None) -> SteppedSampler:
        """The sampler of `for_sampling()`. A `kv_cache` keeps prefixes between built-in calls."""
        if self.external_sampler:
            return self.external_sampler
        cache_tokens, is_cuda = self.cache_tokens, self.device.type == "cuda"
        if cache_tokens is not None and is_cuda:
            free = limits.free_bytes(self.device) + (kv_cache.nbytes if kv_cache else 0)
            cache_tokens = min(cache_tokens, int(limits.CACHE_SHARE * free / self._token_bytes))
        vocabulary = self.model.config.get_text_config().vocab_size
        sizes = limits.sampling_limits(
            self.token_budget, vocabulary, is_cuda, cache_tokens, self._state_tokens
        )
        state: dict[str, Any] = {"dtype": self.dtype, "version": self.version, "kv_cache": kv_cache}
        return BuiltinSampler(self.runner, self.tokenizer, sizes, **state)

    def frozen_copy(self) -> "Policy":
        """A copy that is never trained. Its weights are in the precision of compute."""
        # Only parameters are narrowed: rotary frequencies in bf16 would shift positions.
        frozen = self._copy(self._narrow_dtype, trainable=False)
        frozen.gradient_checkpointing = False
        return frozen

    def trainable_copy(self) -> "Policy":
        return self._copy(None, trainable=True)

    def _copy(self, dtype: torch.dtype | None, trainable: bool) -> "Policy":
        if self.shards:
            other = self.gathered(torch.device("cpu"), dtype)
            if not trainable:
                other.model.requires_grad_(False)
            other.shard()
            return other
        return self._around(copy_model(self.model, dtype, trainable))

    @torch.no_grad()
    def copy_from(self, source: "Policy") -> None:
        pairs = zip(self.model.parameters(), source.model.parameters(), strict=True)
        apart = [(local(mine), local(theirs)) for mine, theirs in pairs if mine is not theirs]
        if apart:
            torch._foreach_copy_([mine for mine, _ in apart], [theirs for _, theirs in apart])
        self.version = source.version

    def pack(self, samples: Sequence[Sample], keep: Tensor | None = None) -> list[Batch]:
        """Cut the samples, or those where `keep` is true, into batches within the token budget.

        Under torchrun, each rank gets its own share of them.
        """
        uses_trie = self._runs_on_trie([sample.prompt_ids for sample in samples])
        batches = pack(samples, keep, self.token_budget, uses_trie, self.device)
        sizes = (batch.positions for batch in batches if len(batch.samples) > 1)
        self.largest_batch = max([self.largest_batch, *sizes])
        missing = max(ranks.gather(len(batches))) - len(batches) if self.shards else 0
        return batches + [idle_batch(uses_trie, self.device) for _ in range(missing)]

    def _runs_on_trie(self, prompts: list[Tokens]) -> bool:
        if not self.vision:
            return self.uses_trie
        check = partial(runs_on_trie, self.runner, prompts)
        # Under FSDP all ranks run the check or none, and some may have run it as they sampled.
        if self.shards and None in ranks.gather(self.vision.runs_on_trie):
            self.vision.runs_on_trie = None
            check = partial(self.shards.run, check)
        with self.computing(), torch.no_grad():
            return check()

    def logprobs(self, batch: Batch) -> Tensor:
        """[T] fp32 log-probs of the batch's completion tokens."""
        return self.outputs(batch, hidden=False).logprobs

    def outputs(
        self, batch: Batch, *, entropy: bool = False, hidden: bool = True, logits: bool = False
    ) -> Outputs:
        """Log-probs, and if asked for entropies, hidden states and logits, from one forward pass.

        A token drawn under top-k, or from a menu, is scored among the k that it was drawn from.
        """

        def run() -> tuple[Tensor, Tensor | None, Tensor | None]:
            if batch.trie is None:
                forward = self.model.forward if self.shards else self.model  # FSDP's hooks run once
                with self._padded_inputs(batch) as inputs:
                    output = forward(**inputs, output_hidden_states=hidden)
                states = output.hidden_states[-1].flatten(0, 1) if hidden else None
                table = output.logits.flatten(0, 1).index_select(0, batch.nodes)
            elif logits:
                states, _ = self.run_trie(batch.trie)
                table = whole_logits(self.model, states.index_select(0, batch.nodes))
            else:
                vocabulary = self.model.config.get_text_config().vocab_size
                size = max(1, limits.logits_per_chunk(self.token_budget) // vocabulary)
                chunks = Chunks(batch, size, self.temperature, entropy, LOGPROBS in self.kernels)
                states, _ = self.run_trie(batch.trie)
                return chunks.score(self.model, states), states, None
            picks = torch.arange(len(table), device=self.device), batch.targets, batch.candidates
            scores = score_logits(table, *picks, self.temperature, entropy)
            # A copy, as the loss scaler needs outputs that are not made from each other.
            return scores, states, table.to(torch.float32, copy=True) if logits else None

        scores, states, table = self._as_forward(run, batch)
        if scores.requires_grad:
            self.meter.add_gap(batch, scores[0], self.version)
            while batch.on_first_pass:
                batch.on_first_pass.pop()(batch, scores[0].detach())
        states = states.index_select(0, batch.nodes) if hidden and states is not None else None
        if self.loss_scaler:
            self.loss_scaler.watch([x for x in (scores, states, table) if x is not None])
        return Outputs(scores[0], scores[1], states, table)

    def hidden_states(self, batch: Batch) -> Tensor:
        """[T, hidden] last hidden states that predict the batch's tokens. No logits are made."""

        def run() -> Tensor:
            if batch.trie is None:
                with self._padded_inputs(batch) as inputs:
                    output = self.model.base_model(**inputs)
                return output.last_hidden_state.flatten(0, 1).index_select(0, batch.nodes)
            return self.run_trie(batch.trie)[0].index_select(0, batch.nodes)

        states = self._as_forward(run, batch)
        if self.loss_scaler:
            self.loss_scaler.watch([states])
        return states

    @property
    def _recomputes(self) -> bool:
        return self.gradient_checkpointing and torch.is_grad_enabled()

    def _as_forward(self, run: Callable[[], T], batch: Batch) -> T:
        recomputes_padded = self._recomputes and batch.trie is None
        with self.computing(), self.runner.recomputing() if recomputes_padded else nullcontext():
            return self.shards.run(run) if self.shards else run()

    def log_distribution(self, logits: Tensor) -> Tensor:
        return log_distribution(logits, self.temperature)

    def run_trie(self, trie: Trie, keep_cache: bool = False) -> tuple[Tensor, KVCache | None]:
        """Each node's last hidden state, and if asked for, its keys and values."""
        return self.runner.run_trie(trie, self._recomputes, keep_cache)

    def within_memory(self, work: Callable[[], T]) -> T:
        """Call `work`, halving the token budget until it fits. It must be safe to call again."""
        budget, cache_tokens = self.token_budget, self.cache_tokens
        while True:
            try:
                result = work()
            except RuntimeError as error:
                if not is_out_of_memory(error) or self.token_budget == 1 or self.shards:
                    self.token_budget, self.cache_tokens = budget, cache_tokens
                    raise
                self.token_budget //= 2
                self.cache_tokens = self.cache_tokens and self.cache_tokens // 2
                continue
            if self.token_budget < budget:
                warn(f"out of memory: going on with a token budget of {self.token_budget}")
            return result

    @contextmanager
    def _padded_inputs(self, batch: Batch) -> Iterator[dict[str, Any]]:
        # Padding on the right comes after every real token, so it shifts no position.
        rows = [torch.tensor(sample.input_ids) for sample in batch.samples]
        tokens = pad_sequence(rows, batch_first=True).to(self.device)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        with stock_inputs(self.model, self.vision, tokens) as inputs:
            yield {**inputs, "attention_mask": mask.to(self.device), "use_cache": False}


def _stop_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokenizer's end-of-text token, then any others that the model stops on."""
    declared = model.generation_config.eos_token_id
    candidates = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    stop_ids = [token for token in dict.fromkeys(candidates) if token is not None]
    if not stop_ids:
        raise UserError(f"{model.name_or_path}: the tokenizer has no end-of-text token to stop on")
    return stop_ids
