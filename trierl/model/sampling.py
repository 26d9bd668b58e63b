"""What every kind of sampling needs: prompts that fit, the fast policy, and its settings."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from trierl.core.batch import Sample
from trierl.core.errors import UserError
from trierl.core.trie import Tokens
from trierl.engine.sampler import SamplingParams
from trierl.model.completions import Completions, Request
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


def sampling_params(policy: Policy, max_new_tokens: int, **others: Any) -> SamplingParams:
    """At the policy's temperature, and with its stop tokens."""
    stop_ids = tuple(policy.stop_ids)
    return SamplingParams(max_new_tokens, policy.temperature, stop_token_ids=stop_ids, **others)


def complete(policy: Policy, requests: Sequence[Request]) -> list[Sample]:
    """A sample for each request, on this rank alone."""
    with Completions(policy) as completions:
        for key, request in enumerate(requests):
            completions.submit(key, request)
        return list(completions.run(math.inf).values())
