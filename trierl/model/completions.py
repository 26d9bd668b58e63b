"""Completions that start at different times, as the turns of episodes with tools do."""

import time
from typing import Any

import numpy as np

from trierl.core.batch import Sample
from trierl.core.trie import Tokens
from trierl.engine.kv_cache import KVCache
from trierl.engine.sampler import SamplingParams
from trierl.engine.stepped import Step, SteppedSampler, as_stepped
from trierl.model.policy import Policy


class Completions:
    """A policy's sampler on this rank, under keys of the caller's, until the `with` block ends.

    Prompts and completions stay cached, so a later prompt runs only what it adds to them. When
    memory runs out, what is unfinished starts again in a smaller sampler, with the same draws.
    """

    def __init__(self, policy: Policy, params: SamplingParams) -> None:
        self._policy, self._params, self._kv_cache = policy, params, KVCache()
        self._sampler: SteppedSampler | None = None
        self._unfinished: dict[int, tuple[Tokens, np.ndarray | None]] = {}
        self._own_params: dict[int, SamplingParams] = {}
        self._unsent: list[int] = []  # keys that the sampler has not been given
        self._keys: dict[int, int] = {}  # by the sampler's id

    def __enter__(self) -> "Completions":
        return self

    def __exit__(self, *error: Any) -> None:
        self._drop_sampler()

    @property
    def unfinished(self) -> int:
        return len(self._unfinished)

    def submit(
        self,
        key: int,
        prompt: Tokens,
        uniforms: np.ndarray | None,
        params: SamplingParams | None = None,
    ) -> None:
        """With no `uniforms`, decoding is greedy. `run` frees the key when the sample ends."""
        self._unfinished[key] = prompt, uniforms
        self._own_params[key] = params or self._params
        self._unsent.append(key)

    def run(self, tokens: int) -> dict[int, Sample]:
        """Decode about `tokens` more of each completion. Returns those that end, in key order."""
        ended, start, meter = {}, time.perf_counter(), self._policy.meter
        while self._unfinished and tokens > 0:
            step = self._policy.within_memory(self._step)
            tokens -= step.tokens
            for request_id, sample in step.ended.items():
                ended[key := self._keys.pop(request_id)] = sample
                del self._unfinished[key]
        meter.sampling_seconds += time.perf_counter() - start
        meter.sampled_tokens += sum(len(sample.completion_ids) for sample in ended.values())
        return dict(sorted(ended.items()))

    def _step(self) -> Step:
        try:
            self._sampler = self._sampler or as_stepped(self._policy.sampler(self._kv_cache))
            for key in self._unsent:
                prompt, uniforms = self._unfinished[key]
                self._keys[self._sampler.submit(prompt, self._own_params[key], uniforms)] = key
            self._unsent = []
            return self._sampler.step()
        except RuntimeError:  # if that was memory, the next sampler gets half the budget
            self._drop_sampler()
            raise

    def _drop_sampler(self) -> None:
        if self._sampler:
            self._sampler.cancel()
        self._kv_cache.clear()
        self._sampler, self._keys, self._unsent = None, {}, list(self._unfinished)
