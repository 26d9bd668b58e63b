"""From prompts to samples."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from tqdm import tqdm

from trierl.core import ranks
from trierl.core.batch import Sample
from trierl.core.errors import UserError, join_shares
from trierl.core.seeds import generator
from trierl.core.trie import Indices, Tokens, cut_by_budget
from trierl.model.decoding import Draws, decode_on_trie, decode_padded
from trierl.model.memory import Memory
from trierl.model.policy import Policy

# Decoding keeps no activations, so a wave holds this many token budgets of keys and values.
BUDGETS_PER_WAVE = 4
BUDGETS_REMEMBERED = 16  # between the turns of a batch of episodes
PATH_COPIES = 16  # one layer at a time copies each sample's path: at most this many times its cache
LOGITS_PER_WAVE = 2**26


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


def _cut_into_waves(
    policy: Policy, prompts: list[Tokens], max_new_tokens: int, budgets: int = BUDGETS_PER_WAVE
) -> list[list[int]]:
    """Bound the cache, and also what each sample costs even when it shares its whole prompt."""
    budget = budgets * policy.token_budget
    most_by_logits = LOGITS_PER_WAVE // policy.model.config.get_text_config().vocab_size
    waves = []
    for group in cut_by_budget(
        prompts, budget, share_prefixes=policy.uses_trie, reserve=max_new_tokens
    ):
        depth = max(len(prompts[index]) for index in group) + max_new_tokens
        size = max(1, min(most_by_logits, PATH_COPIES * budget // depth))
        waves += [group[start : start + size] for start in range(0, len(group), size)]
    return waves


def _fits(memory: Memory, policy: Policy, prompts: list[Tokens], max_new_tokens: int) -> bool:
    """If not, the turn is run from its beginning, in waves."""
    fits = len(_cut_into_waves(policy, prompts, max_new_tokens, BUDGETS_REMEMBERED)) == 1
    copied = len(prompts) * (max(map(len, prompts)) + max_new_tokens)
    fits &= copied <= PATH_COPIES * BUDGETS_PER_WAVE * policy.token_budget
    if not fits or memory.cache.length > BUDGETS_REMEMBERED * policy.token_budget:
        memory.forget()
    return fits


@torch.no_grad()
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
) -> list[Sample]:
    """Complete each prompt `samples_per_prompt` times; a prompt's samples are adjacent.

    Tokens come from the softmax at the policy's temperature: over the `top_k` likeliest, or with
    0 over all. A sample's random numbers depend on (seed, step, its index) alone, so packing and
    the token budget do not change it. Indices count from `first_index`, for a step that samples
    more than once. `progress` labels a progress bar.

    Under torchrun each rank makes a share of the samples, and all get the whole list.
    """
    if top_k >= policy.model.config.get_text_config().vocab_size:
        top_k = 0
    prompt_ids = policy.encode(prompts)
    check_prompts(policy, prompts, prompt_ids, max_new_tokens)
    prompt_ids = [ids for ids in prompt_ids for _ in range(samples_per_prompt)]
    policy, own = policy.for_sampling(), ranks.share(len(prompt_ids))

    def uniforms_of(index: int) -> np.ndarray:
        stream = generator(seed, "sample", step, first_index + own.start + index)
        return stream.random(max_new_tokens, "f4")

    draw, label = None if greedy else uniforms_of, progress if ranks.is_main() else None
    work = partial(complete, policy, prompt_ids[own], max_new_tokens, draw, top_k, label)
    return join_shares(work, Sample)


@torch.no_grad()
def complete(
    policy: Policy,
    prompt_ids: list[Tokens],
    max_new_tokens: int,
    uniforms_of: Callable[[int], np.ndarray] | None = None,
    top_k: int = 0,
    progress: str | None = None,
    *,
    choices: Indices | None = None,
    memory: Memory | None = None,
    one_line: bool = False,
) -> list[Sample]:
    """A sample for each prompt, on this rank alone. With no `uniforms_of` a prompt, it is greedy.

    `choices` are [prompts, k] tokens, padded with -1, to draw a single one from.
    """
    if memory and policy.uses_trie and _fits(memory, policy, prompt_ids, max_new_tokens):
        waves, decode = [list(range(len(prompt_ids)))], partial(decode_on_trie, memory=memory)
    else:
        waves = _cut_into_waves(policy, prompt_ids, max_new_tokens)
        decode = partial(decode_on_trie if policy.uses_trie else decode_padded)
    samples: dict[int, Sample] = {}
    for wave in tqdm(waves, desc=progress, leave=False, disable=None) if progress else waves:
        uniforms = np.stack([uniforms_of(index) for index in wave]) if uniforms_of else None
        own_choices = None if choices is None else choices[wave]
        draws = Draws(policy, (len(wave), max_new_tokens), uniforms, top_k, own_choices, one_line)
        with policy.computing():
            decode(policy, [prompt_ids[index] for index in wave], draws)
        if not np.isfinite(draws.logprobs).all():
            raise UserError(
                "the model's outputs are not finite: its weights are damaged, or training "
                "diverged (lower --learning_rate)"
            )
        for row, index in enumerate(wave):
            samples[index] = _finish(policy, prompt_ids[index], draws, row)
    return [samples[index] for index in range(len(prompt_ids))]


def _finish(policy: Policy, prompt_ids: Tokens, draws: Draws, row: int) -> Sample:
    length = draws.lengths[row]
    ids = draws.tokens[row, :length].tolist()
    stopped = ids[-1] in policy.stop_ids
    # Stray special tokens stay in the text, so the reward sees what the model really wrote.
    text = policy.tokenizer.decode(ids[:-1] if stopped else ids, clean_up_tokenization_spaces=False)
    return Sample(
        prompt_ids,
        tuple(ids),
        str(text),
        logprobs=tuple(draws.logprobs[row, :length].tolist()),
        entropy=float(draws.entropy[row]),
        stop_reason="stop" if ids[-1] in draws.stop_ids or draws.choices is not None else "length",
        policy_version=policy.version,
        candidates=None if draws.candidates is None else draws.candidates[row, :length],
    )
