"""The built-in sampler: continuous batching on a paged KV cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from trierl.core.batch import Sample
from trierl.core.trie import Indices, Tokens
from trierl.engine.attention import compute_dtype, computing
from trierl.engine.draws import Drawn, draw
from trierl.engine.fused_draw import can_fuse
from trierl.engine.kernels import DECODE, DRAW
from trierl.engine.kv_cache import KVCache
from trierl.engine.limits import LOOKAHEAD, Limits, context_length
from trierl.engine.logprobs import OutputLayer
from trierl.engine.model_runner import ModelRunner
from trierl.engine.padded import decode_padded
from trierl.engine.requests import Requests, check_prompt_ids
from trierl.engine.sampler import SamplingParams, Uniforms
from trierl.engine.scheduler import Decode, Prefill, Scheduler


class BuiltinSampler:
    """A `Sampler` on a model in this process. One that cannot run a trie goes through `generate`.

    The cache is given back after each call, unless the caller brings a `kv_cache` to keep. Later
    calls then run only what their prompts add to earlier prompts and completions.
    """

    def __init__(
        self,
        runner: ModelRunner,
        tokenizer: PreTrainedTokenizerBase,
        limits: Limits,
        *,
        dtype: torch.dtype = torch.float32,
        version: int = 0,
        kv_cache: KVCache | None = None,
    ) -> None:
        self._runner, self._tokenizer, self._limits = runner, tokenizer, limits
        self._dtype, self._version, self._device = dtype, version, runner.model.device
        self._keeps_cache, self._kv_cache = kv_cache is not None, kv_cache or KVCache()

    @torch.no_grad()
    def load_weights(self, policy_weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        own = dict(self._runner.model.named_parameters(remove_duplicate=False))
        for name, weight in policy_weights:
            own[name].copy_(weight)
        self._version = version
        self._kv_cache.clear()

    def generate(
        self,
        prompts: Sequence[Tokens],
        params: SamplingParams,
        uniforms_of: Uniforms | None = None,
        *,
        choices: Indices | None = None,
        progress: str | None = None,
    ) -> list[Sample]:
        if not prompts:
            return []
        check_prompt_ids(prompts, params.max_new_tokens, context_length(self._runner.model))
        requests = Requests(prompts, params, uniforms_of, choices, self._tokenizer, self._device)
        if self._runner.specs:
            steps = self._decode_paged(requests)
        else:
            steps = decode_padded(self._runner.model, requests, *self._limits[:2])
        bar = tqdm(
            desc=progress, total=len(prompts), leave=False, disable=None if progress else True
        )
        # Inference mode is a little faster, but fused decoding keeps tensors between calls.
        mode = torch.no_grad() if self._runner.kernels.parts else torch.inference_mode()
        is_kept = False  # after an error, requests still hold its slots
        try:
            with bar, mode, computing(self._device, self._dtype):
                for ended in steps:
                    bar.update(ended)
            is_kept = self._keeps_cache
        finally:
            if not is_kept:
                self._kv_cache.clear()
        return requests.samples(self._version, self._dtype)

    def _decode_paged(self, requests: Requests) -> Iterator[int]:
        """Run the requests to their ends, and yield how many have just ended."""
        runner, limits, new_tokens = self._runner, self._limits, requests.params.max_new_tokens
        self._make_room([request.prompt for request in requests.all], new_tokens)
        is_stepwise = self._device.type == "cpu" and DECODE not in runner.kernels
        scheduler = Scheduler(
            requests.all,
            self._kv_cache.blocks,
            max_new_tokens=new_tokens,
            max_sequences=limits.max_sequences,
            prefill_tokens=limits.prefill_tokens,
            lookahead=1 if is_stepwise else LOOKAHEAD,
            cache_completions=self._keeps_cache,
        )
        with runner.decoding() as head:
            while scheduler.waiting or scheduler.running:
                if prefill := scheduler.schedule_prefill():
                    self._prefill(prefill, requests, head)
                else:
                    self._decode(scheduler.schedule_decode(), requests, head)
                yield scheduler.retire()

    def _make_room(self, prompts: list[Tokens], new_tokens: int) -> None:
        """Grow the cache to what these prompts can use, within its limit."""
        runner, cache, longest = self._runner, self._kv_cache, max(map(len, prompts))
        rows = min(len(prompts), self._limits.max_sequences)
        wanted = min(sum(map(len, set(prompts))), rows * longest) + rows * new_tokens
        # One sequence always fits, and a very long prompt still has room to be shared.
        limit = max(self._limits.cache_tokens, longest + max(longest, new_tokens))
        if min(limit, wanted + cache.blocks.cached) > cache.blocks.capacity:
            doubled = max(wanted + cache.blocks.cached, 2 * cache.blocks.capacity)
            cache.grow(min(limit, doubled), runner.specs, compute_dtype(runner.model), self._device)
        runner.prepare_decoding(rows, longest + new_tokens, cache)

    def _prefill(self, batch: Prefill, requests: Requests, head: OutputLayer) -> None:
        hidden = self._runner.prefill(batch, self._kv_cache)
        ends, rows = np.unique([path[-1] for path in batch.trie.paths], return_inverse=True)
        logits = head.logits(hidden[batch.new.searchsorted(ends)])
        uniforms, choices = (
            requests.uniforms(batch.requests, 1)[0],
            requests.choices(batch.requests),
        )
        own = torch.as_tensor(rows, device=self._device)
        requests.append(batch.requests, [draw(logits, own, requests.params, uniforms, choices)])

    def _decode(self, batch: Decode, requests: Requests, head: OutputLayer) -> None:
        step, drawn = self._decoder(batch, requests.params, head), []
        tokens = torch.as_tensor(batch.tokens, device=self._device)
        for uniforms in requests.uniforms(batch.requests, batch.steps):
            drawn.append(step(tokens, uniforms))
            tokens = drawn[-1].tokens  # with several steps, each request has a row of its own
        requests.append(batch.requests, drawn)

    def _decoder(
        self, batch: Decode, params: SamplingParams, head: OutputLayer
    ) -> Callable[[Tensor, Tensor | None], Drawn]:
        """A function from each row's token and the requests' uniform numbers to their next."""
        if DRAW in self._runner.kernels and can_fuse(params, len(head.weight)):
            return self._runner.drawing_decoder(batch, head, params.temperature)
        step = self._runner.decoder(batch, self._kv_cache)
        rows = torch.as_tensor(batch.rows, device=self._device)
        return lambda tokens, uniforms: draw(head.logits(step(tokens)), rows, params, uniforms)
