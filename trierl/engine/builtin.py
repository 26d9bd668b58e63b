"""The built-in sampler: continuous batching on a paged KV cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from trierl.core.batch import Sample
from trierl.engine.attention import compute_dtype, computing
from trierl.engine.draws import Drawn, draw
from trierl.engine.fused_draw import can_fuse
from trierl.engine.kernels import CPU_COMPILE, DECODE, DRAW
from trierl.engine.kv_cache import KVCache
from trierl.engine.limits import LOOKAHEAD, Limits, context_length
from trierl.engine.logprobs import OutputLayer
from trierl.engine.model_runner import DecodingWeights, ModelRunner
from trierl.engine.padded import decode_padded, padded_batches
from trierl.engine.probe import runs_on_trie
from trierl.engine.requests import Request, Requests
from trierl.engine.sampler import SamplingParams
from trierl.engine.scheduler import Decode, Prefill, Scheduler
from trierl.engine.stepped import Step, SteppedSampler


class BuiltinSampler(SteppedSampler):
    """A sampler on a model in this process. A model that cannot run a trie runs padded batches.

    It sleeps after each `generate`. That frees the cache, unless the caller brings a `kv_cache` to
    keep: later requests then run only what their prompts add to earlier prompts and completions.
    Between steps the model is stock, but its weights may change only while the sampler sleeps.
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
        super().__init__(runner.model.device, context_length(runner.model))
        self._runner, self._limits, self._dtype, self._version = runner, limits, dtype, version
        if limits.max_states and kv_cache is not None:  # half of them are kept for later turns
            sequences = min(limits.max_sequences, limits.max_states // 2)
            self._limits = limits._replace(max_sequences=sequences)
        self._requests = Requests(tokenizer, self.device)
        self._keeps_cache, self._kv_cache = kv_cache is not None, kv_cache or KVCache()
        self._weights: DecodingWeights | None = None  # None while it sleeps
        self._scheduler: Scheduler | None = None  # None while no request runs
        self._table_shape = 0, 0  # of the largest block table that its requests can need
        self._padded: list[list[Request]] = []  # batches that are still to run

    def generate(self, *args: Any, **kwargs: Any) -> list[Sample]:
        self._check_idle("generate")
        try:
            return super().generate(*args, **kwargs)
        finally:
            self.sleep()

    def cancel(self) -> None:
        if self.unfinished:  # they hold its slots
            self._kv_cache.clear()
        self._scheduler, self._padded = None, []
        super().cancel()

    def sleep(self) -> None:
        super().sleep()
        self._weights = None
        if not self._keeps_cache:
            self._kv_cache.clear()

    def wake(self) -> None:
        if self._runner.specs and not self._weights:
            with self._computing():
                self._weights = self._runner.decoding_weights()

    def close(self) -> None:
        self.sleep()
        self._kv_cache.clear()
        super().close()

    @torch.no_grad()
    def _load_weights(self, policy_weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        own = dict(self._runner.model.named_parameters(remove_duplicate=False))
        for name, weight in policy_weights:
            own[name].copy_(weight)
        self._version, self._weights = version, None
        self._kv_cache.clear()

    @contextmanager
    def _computing(self) -> Iterator[None]:
        # Inference mode is a little faster, but fused decoding keeps tensors between calls.
        is_fused = any(part != CPU_COMPILE for part in self._runner.kernels.parts)
        mode = torch.no_grad() if is_fused else torch.inference_mode()
        with mode, computing(self.device, self._dtype):
            yield

    def _step(self) -> Step:
        self.wake()
        with self._computing():
            is_padded = self._padded or (not self._scheduler and not self._can_page_submitted())
            ended, tokens = (self._step_padded(), 0) if is_padded else self._step_paged()
        return Step(self._requests.samples(ended, self._version, self._dtype), tokens)

    def _can_page_submitted(self) -> bool:
        return runs_on_trie(self._runner, (request.prompt for request in self._submitted))

    def _step_padded(self) -> list[Request]:
        """Run one padded batch to its end, and return it."""
        model = self._runner.model
        if not self._padded:
            # Rows that have ended run on, so a higher limit could take one past the context.
            alike = self._take_submitted(attrgetter("draw_settings", "params.max_new_tokens"))
            self._padded = padded_batches(model, alike, *self._limits[:2])
        batch = self._padded.pop(0)
        decode_padded(model, self._runner.vision, self._requests, batch)
        return batch

    def _step_paged(self) -> tuple[list[Request], int]:
        """Prefill or decode once. Returns the requests that have ended, and `Step.tokens`."""
        scheduler = self._scheduler = self._scheduler or self._new_scheduler()
        if self._submitted and self._can_page_submitted():
            self._queue_submitted(scheduler)
        weights, tokens = self._weights, 0
        assert weights
        with self._runner.decoding(weights):
            if prefill := scheduler.schedule_prefill():
                self._prefill(prefill, weights.head)
            else:
                # At each step, as another sampler on this model may have run since the last.
                self._runner.prepare_decoding(*self._table_shape, self._kv_cache)
                self._decode(batch := scheduler.schedule_decode(), weights.head)
                tokens = 0 if scheduler.waiting or self._submitted else batch.steps
        ended = scheduler.retire()
        if not scheduler.running and not scheduler.waiting:
            self._scheduler = None
        return ended, tokens

    def _new_scheduler(self) -> Scheduler:
        is_stepwise = self.device.type == "cpu" and DECODE not in self._runner.kernels
        return Scheduler(
            self._kv_cache.blocks,
            max_sequences=self._limits.max_sequences,
            prefill_tokens=self._limits.prefill_tokens,
            lookahead=1 if is_stepwise else LOOKAHEAD,
            cache_completions=self._keeps_cache,
            states=self._kv_cache.states if self._runner.state_specs else None,
        )

    def _queue_submitted(self, scheduler: Scheduler) -> None:
        """A request that is drawn in another way waits for the batch to end, as do later ones."""
        present = [*scheduler.running, *scheduler.waiting]
        if not present or present[0].draw_settings == self._submitted[0].draw_settings:
            new = self._take_submitted(attrgetter("draw_settings"))
            self._make_room(present + new)
            if self._runner.vision:
                for request in new:
                    request.rotary_shift = self._runner.vision.rotary_shift(request.prompt)
            scheduler.add(new)

    def _make_room(self, requests: Sequence[Request]) -> None:
        """Grow the cache to what these requests can use, within its limit."""
        runner, cache = self._runner, self._kv_cache
        prompts = {request.prompt for request in requests}
        longest = max(map(len, prompts))
        new_tokens = max(request.params.max_new_tokens for request in requests)
        rows = min(len(requests), self._limits.max_sequences)
        wanted = min(sum(map(len, prompts)), rows * longest) + rows * new_tokens
        # One sequence always fits, and a very long prompt still has room to be shared.
        limit = max(self._limits.cache_tokens, longest + max(longest, new_tokens))
        if min(limit, wanted + cache.blocks.cached) > cache.blocks.capacity:
            doubled = max(wanted + cache.blocks.cached, 2 * cache.blocks.capacity)
            cache.grow(min(limit, doubled), runner.specs, compute_dtype(runner.model), self.device)
        states = min(self._limits.max_states, 2 * rows if self._keeps_cache else rows + 1)
        if states > cache.states.capacity:
            states = min(self._limits.max_states, max(states, 2 * cache.states.capacity))
            cache.grow_states(states, runner.state_specs, compute_dtype(runner.model), self.device)
        self._table_shape = rows, longest + new_tokens

    def _prefill(self, batch: Prefill, head: OutputLayer) -> None:
        hidden = self._runner.prefill(batch, self._kv_cache)
        ends, rows = np.unique([path[-1] for path in batch.trie.paths], return_inverse=True)
        logits = head.logits(hidden[batch.new.searchsorted(ends)])
        (uniforms,) = self._requests.uniforms(batch.requests, 1)
        choices = self._requests.choices(batch.requests)
        own = torch.as_tensor(rows, device=self.device)
        drawn = draw(logits, own, batch.requests[0].params, uniforms, choices)
        self._requests.append(batch.requests, [drawn])

    def _decode(self, batch: Decode, head: OutputLayer) -> None:
        step, drawn = self._decoder(batch, batch.requests[0].params, head), []
        tokens = torch.as_tensor(batch.tokens, device=self.device)
        for uniforms in self._requests.uniforms(batch.requests, batch.steps):
            drawn.append(step(tokens, uniforms))
            tokens = drawn[-1].tokens  # with several steps, each request has a row of its own
        self._requests.append(batch.requests, drawn)

    def _decoder(
        self, batch: Decode, params: SamplingParams, head: OutputLayer
    ) -> Callable[[Tensor, Tensor | None], Drawn]:
        """A function from each row's token and the requests' uniform numbers to their next."""
        if DRAW in self._runner.kernels and can_fuse(params, len(head.weight)):
            return self._runner.drawing_decoder(batch, self._kv_cache, head, params.temperature)
        step = self._runner.decoder(batch, self._kv_cache)
        rows = torch.as_tensor(batch.rows, device=self.device)
        return lambda tokens, uniforms: draw(head.logits(step(tokens)), rows, params, uniforms)
