"""From prompts to samples."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial

import numpy as np
import torch
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from trierl.core import ranks
from trierl.core.batch import Sample
from trierl.core.errors import UserError, join_shares
from trierl.core.seeds import generator
from trierl.core.trie import Indices, Tokens, cut_by_budget
from trierl.model.cpu import few_rows
from trierl.model.decoding import BUDGETS_CACHED, decode_on_trie
from trierl.model.draws import Drawn, Request, Rule
from trierl.model.generating import decode_padded
from trierl.model.memory import Memory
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


@lru_cache(maxsize=1)  # by tokenizer, as under FSDP each step samples from a new policy
def _line_ends(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    return [token for token, text in enumerate(texts) if "\n" in text]


def _fits(memory: Memory, policy: Policy, prompts: list[Tokens]) -> bool:
    """If not, the turn is run from its beginning."""
    budget = BUDGETS_CACHED * policy.token_budget
    fits = len(cut_by_budget(prompts, budget, share_prefixes=True)) == 1
    # One layer at a time copies each episode's history.
    fits &= len(prompts) * max(map(len, prompts)) <= 4 * budget
    if not fits or memory.cache.length > budget:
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
    rule = Rule(
        max_new_tokens,
        vocabulary=policy.model.config.get_text_config().vocab_size,
        stop_ids=(*policy.stop_ids, *(_line_ends(policy.tokenizer) if one_line else ())),
        temperature=policy.temperature,
        is_greedy=uniforms_of is None,
        top_k=top_k,
        menu_size=0 if choices is None else choices.shape[1],
    )
    is_on_cpu = policy.device.type == "cpu" and not policy.bf16
    request = Request(prompt_ids, uniforms_of, choices)

    def decode() -> list[Drawn]:
        if policy.uses_trie:
            fits = memory and prompt_ids and _fits(memory, policy, prompt_ids)
            drawn = decode_on_trie(policy, request, rule, memory if fits else None)
        else:
            drawn = decode_padded(policy, request, rule)
        if progress:
            drawn = iter(tqdm(drawn, progress, len(prompt_ids), leave=False, disable=None))
        with policy.computing(), few_rows(policy.model) if is_on_cpu else nullcontext():
            return sorted(drawn)

    drawn = policy.within_memory(decode)
    if not all(math.isfinite(sum(x.logprobs)) for x in drawn):
        policy.graphs.forget()  # their caches hold NaN
        raise UserError(
            "the model's outputs are not finite: its weights are damaged, or training "
            "diverged (lower --learning_rate)"
        )
    texts: dict[Tokens, str] = {}
    return [_finish(policy, prompt_ids[x.place], x, rule, texts) for x in drawn]


def _finish(
    policy: Policy, prompt_ids: Tokens, drawn: Drawn, rule: Rule, texts: dict[Tokens, str]
) -> Sample:
    if (ids := tuple(drawn.tokens)) not in texts:
        shown = drawn.tokens[:-1] if ids[-1] in policy.stop_ids else drawn.tokens
        # Stray special tokens stay in the text, so the reward sees what the model really wrote.
        texts[ids] = str(policy.tokenizer.decode(shown, clean_up_tokenization_spaces=False))
    return Sample(
        prompt_ids,
        ids,
        texts[ids],
        logprobs=tuple(drawn.logprobs),
        entropy=drawn.entropy,
        stop_reason="stop" if rule.menu_size or ids[-1] in rule.stop_ids else "length",
        policy_version=policy.version,
        candidates=drawn.candidates,
    )
