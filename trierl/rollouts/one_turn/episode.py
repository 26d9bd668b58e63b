"""Episodes of one turn: from prompts to samples."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from trierl.core import ranks
from trierl.core.batch import Sample
from trierl.core.errors import UserError, join_shares
from trierl.core.seeds import generator
from trierl.model.completions import Request
from trierl.model.policy import Policy
from trierl.model.sampling import check_prompts, sampling_from, sampling_params
from trierl.rollouts.driver import Ask, Driver, Episode, Schedule


class OneTurn(Episode):
    def __init__(self, request: Request) -> None:
        self.samples: list[Sample] = []  # its one sample, once it has come
        self._unsent = [request]

    @property
    def is_over(self) -> bool:
        return bool(self.samples)

    @property
    def is_ready(self) -> bool:
        return bool(self._unsent)

    def advance(self) -> list[Ask]:
        return [Ask(self, self._unsent.pop(), self.samples.append)]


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
    prompt_ids = renderer.encode(rendered)
    check_prompts(policy, prompts, prompt_ids, max_new_tokens)
    indices = range(len(prompts) * samples_per_prompt)

    def play_share(fast: Policy) -> list[Sample]:
        ends = {"stop": stop, "deadline": time.monotonic() + seconds}
        params = sampling_params(policy, max_new_tokens, top_k=top_k, top_p=top_p, **ends)
        episodes = []
        for index in indices[policy.sampling_share(len(indices))]:
            request = Request(prompt_ids[index // samples_per_prompt], params)
            if not greedy:
                stream = generator(seed, "sample", step, first_index + index)
                request = request._replace(uniforms=stream.random(max_new_tokens, "f4"))
            episodes.append(OneTurn(request))
        Driver(fast, Schedule()).play(episodes, progress if ranks.is_main() else None)
        return [episode.samples[0] for episode in episodes]

    with sampling_from(policy) as fast:
        samples = join_shares(lambda: play_share(fast), Sample)
    openings = list(map(renderer.opening, prompts, rendered))
    if not any(openings):
        return samples
    return [replace(x, opening=openings[i // samples_per_prompt]) for i, x in enumerate(samples)]
