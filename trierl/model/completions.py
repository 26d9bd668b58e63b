"""Completions that may start at different times, as the turns of episodes do."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from trierl.core.batch import Sample
from trierl.core.trie import Indices, Tokens
from trierl.engine.kv_cache import KVCache
from trierl.engine.sampler import SamplingParams
from trierl.engine.stepped import Step, SteppedSampler, as_stepped
from trierl.model.policy import Policy


class Request(NamedTuple):
    """What is to be sampled. `SteppedSampler.submit` describes the fields."""

    context: Tokens
    params: SamplingParams
    uniforms: np.ndarray | None = None
    choices: Indices | None = None


class Completions:
    """A policy's sampler on this rank, under keys of the caller's, until the `with` block ends.

    With `keeps_cache`, a later context runs only what it adds to earlier ones and their samples.
    When memory runs out, what is unfinished starts again in a smaller sampler, with the same draws.
    """

    def __init__(
        self, policy: Policy, keeps_cache: bool = False, on_end: Callable[[int], Any] | None = None
    ) -> None:
        """`on_end` is told how many samples have ended, after each step of the sampler."""
        self._policy = policy
        self._kv_cache = KVCache() if keeps_cache else None
        self._on_end = on_end
        self._sampler: SteppedSampler | None = None
        self._unfinished: dict[int, Request] = {}
        self._unsent: list[int] = []  # keys that the sampler has not been given
        self._keys: dict[int, int] = {}  # by the sampler's id

    def __enter__(self) -> "Completions":
        return self

    def __exit__(self, *error: Any) -> None:
        self._drop_sampler()

    @property
    def unfinished(self) -> int:
        return len(self._unfinished)

    def submit(self, key: int, request: Request) -> None:
        """`run` frees the key when the sample ends."""
        self._unfinished[key] = request
        self._unsent.append(key)

    def run(self, tokens: float) -> dict[int, Sample]:
        """Decode about `tokens` more of each completion. Returns those that end, in key order."""
        ended: dict[int, Sample] = {}
        start = time.perf_counter()

        def decode() -> None:
            nonlocal tokens
            while self._unfinished and tokens > 0:
                step = self._step()
                tokens -= step.tokens
                for request_id, sample in step.ended.items():
                    key = self._keys.pop(request_id)
                    ended[key] = sample
                    del self._unfinished[key]
                if self._on_end:
                    self._on_end(len(step.ended))

        self._policy.within_memory(decode)
        if not self._unfinished and self._kv_cache is None:
            self._drop_sampler()
        meter = self._policy.meter
        meter.sampling_seconds += time.perf_counter() - start
        meter.sampled_tokens += sum(len(sample.completion_ids) for sample in ended.values())
        return dict(sorted(ended.items()))

    def _step(self) -> Step:
        try:
            self._sampler = self._sampler or as_stepped(self._policy.sampler(self._kv_cache))
            for key in self._unsent:
                context, params, uniforms, choices = self._unfinished[key]
                request_id = self._sampler.submit(context, params, uniforms, choices=choices)
                self._keys[request_id] = key
            self._unsent = []
            return self._sampler.step()
        except RuntimeError:  # if that was memory, the next sampler gets half the budget
            self._drop_sampler()
            raise

    def _drop_sampler(self) -> None:
        if self._sampler and self._policy.external_sampler:
            self._sampler.cancel()  # it stays awake until `sampling_from` ends
        elif self._sampler:
            self._sampler.sleep()
        if self._kv_cache is not None:
            self._kv_cache.clear()
        self._sampler = None
        self._keys = {}
        self._unsent = list(self._unfinished)
