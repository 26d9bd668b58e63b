"""The plain path of sampling: left-padded rows through stock `generate`, which fits any model."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from trierl.core.trie import cut_by_budget
from trierl.model.decoding import BUDGETS_CACHED, LOGITS_PER_STEP
from trierl.model.draws import Drawn, Draws, Request, Rule
from trierl.model.policy import Policy


class _ForceDraws(LogitsProcessor):
    """Leaves greedy `generate` one choice per row: the token that `Draws` drew."""

    def __init__(self, draws: Draws) -> None:
        self.draws = draws

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens = self.draws.draw(slice(len(scores)), scores)
        return torch.zeros_like(scores).scatter_(1, tokens[:, None], 1.0)


def decode_padded(policy: Policy, request: Request, rule: Rule) -> Iterator[Drawn]:
    budget, most = BUDGETS_CACHED * policy.token_budget, max(1, LOGITS_PER_STEP // rule.vocabulary)
    budget //= 2  # `generate` copies its cache to add a token, and reads all prompts at once
    groups = cut_by_budget(
        request.prompts, budget, share_prefixes=False, reserve=rule.max_new_tokens
    )
    pad = policy.model.generation_config.pad_token_id
    for wave in (group[i : i + most] for group in groups for i in range(0, len(group), most)):
        prompts, draws = [request.prompts[i] for i in wave], Draws(rule, len(wave), policy.device)
        draws.start(slice(len(wave)), request, np.array(wave))
        width = max(map(len, prompts))
        input_ids = [[pad] * (width - len(prompt)) + list(prompt) for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        policy.model.generate(
            input_ids=torch.tensor(input_ids, device=policy.device),
            attention_mask=torch.tensor(mask, device=policy.device),
            max_new_tokens=rule.max_new_tokens,
            eos_token_id=list(rule.stop_ids),
            do_sample=False,
            synced_gpus=False,  # ranks decode apart
            logits_processor=LogitsProcessorList([_ForceDraws(draws)]),
        )
        yield from draws.collect(np.arange(len(wave)), np.array(wave))
