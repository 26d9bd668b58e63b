"""From prompts to samples."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from trierl.core import ranks
from trierl.core.batch import Sample
from trierl.core.errors import UserError, join_shares
from trierl.core.seeds import generator
from trierl.core.trie import Indices, Tokens
from trierl.engine.kv_cache import KVCache
from trierl.engine.sampler import SamplingParams, Uniforms
from trierl.model.policy import Policy


def check_prompts(
    policy: Policy, prompts: Sequence[str], prompt_ids: Sequence[Tokens], max_new_tokens: int
) -> None:
    context = policy.context_length
    for prompt, ids in zip(prompts, prompt_ids, strict=True):
        if not ids:
            raise UserError("a prompt is empty: the model needs at least one token to continue")
        if context and len(ids) + max_new_tokens > context:
            raise UserError(
                f"the prompt {prompt[:80]!r} ({len(ids)} tokens) and {max_new_tokens} new tokens "
                f"exceed the model's context of {context}: shorten the row or lower "
                "--max_new_tokens"
            )


@contextmanager
def sampling_from(policy: Policy) -> Iterator[Policy]:
    """`policy.for_sampling()`. If that runs out of memory, `policy` keeps the smaller sizes."""
    fast = policy.for_sampling()
    yield fast
    if policy.external_sampler:
        policy.external_sampler.sleep()
    policy.token_budget, policy.cache_tokens = fast.token_budget, fast.cache_tokens


def sample(
    policy: Policy,
    prompts: Sequence[str],
    *,
    max_new_tokens: int,
    samples_per_prompt: int = 1,
    greedy: bool = False,
    seed: int = 0,
    step: int = 0,
    progress: str | None = None,
    top_k: int = 0,
    first_index: int = 0,
    top_p: float = 1.0,
    stop: Sequence[str] = (),
    seconds: float = math.inf,
) -> list[Sample]:
    """Complete each prompt `samples_per_prompt` times; a prompt's samples are adjacent.

    Tokens come from the softmax at the policy's temperature: over the `top_k` likeliest, or with
    0 over all. A sample's random numbers depend on (seed, step, its index) alone, so packing and
    the token budget do not change it. Indices count from `first_index`, for a step that samples
    more than once. `progress` labels a progress bar. `SamplingParams` describes `top_p` and `stop`.
    After `seconds`, the built-in sampler, and no other, cuts off the samples that have not ended.

    Under torchrun each rank makes a share of the samples, and all get the whole list.
    """
    if isinstance(prompts, str):
        raise UserError("prompts must be a list of strings, and is one string")
    renderer = policy.renderer
    rendered = [renderer.render(prompt) for prompt in prompts]
    prompt_ids, openings = renderer.encode(rendered), [*map(renderer.opening, prompts, rendered)]
    check_prompts(policy, prompts, prompt_ids, max_new_tokens)
    prompt_ids = [ids for ids in prompt_ids for _ in range(samples_per_prompt)]
    own = policy.sampling_share(len(prompt_ids))

    def uniforms_of(index: int) -> np.ndarray:
        stream = generator(seed, "sample", step, first_index + own.start + index)
        return stream.random(max_new_tokens, "f4")

    draw, label = None if greedy else uniforms_of, progress if ranks.is_main() else None
    with sampling_from(policy) as fast:
        work = partial(complete, fast, prompt_ids[own], max_new_tokens, draw, top_k, label)
        samples = join_shares(partial(work, top_p=top_p, stop=stop, seconds=seconds), Sample)
    if not any(openings):
        return samples
    return [replace(x, opening=openings[i // samples_per_prompt]) for i, x in enumerate(samples)]


def complete(
    policy: Policy,
    prompt_ids: list[Tokens],
    max_new_tokens: int,
    uniforms_of: Uniforms | None = None,
    top_k: int = 0,
    progress: str | None = None,
    *,
    top_p: float = 1.0,
    stop: Sequence[str] = (),
    choices: Indices | None = None,
    kv_cache: KVCache | None = None,
    seconds: float = math.inf,
) -> list[Sample]:
    """`Sampler.generate` at the policy's temperature and stop tokens, on this rank alone."""
    strings = (stop,) if isinstance(stop, str) else tuple(stop)
    ends = tuple(policy.stop_ids), strings, time.monotonic() + seconds
    params = SamplingParams(max_new_tokens, policy.temperature, top_k, top_p, *ends)

    def generate() -> list[Sample]:
        sampler = policy.sampler(kv_cache)
        return sampler.generate(prompt_ids, params, uniforms_of, choices=choices, progress=progress)

    start = time.perf_counter()
    samples = policy.within_memory(generate)
    policy.meter.sampling_seconds += time.perf_counter() - start
    policy.meter.sampled_tokens += sum(len(sample.completion_ids) for sample in samples)
    return samples
