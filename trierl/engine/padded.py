"""The plain path of sampling: left-padded rows through stock `generate`, which fits any model."""

import inspect
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import (
    LogitsProcessor,
    LogitsProcessorList,
    StoppingCriteria,
    StoppingCriteriaList,
)

from trierl.core.trie import cut_by_budget
from trierl.engine.draws import draw
from trierl.engine.image_inputs import stock_inputs
from trierl.engine.requests import Request, Requests
from trierl.engine.vision import Vision


class _ForceDraws(LogitsProcessor):
    """Leaves greedy `generate` one choice per row: the token that we drew."""

    def __init__(self, requests: Requests, batch: list[Request]) -> None:
        self.requests, self.batch = requests, batch

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        requests, batch, rows = self.requests, self.batch, torch.arange(len(scores))
        how = batch[0].params, requests.uniforms(batch, 1)[0], requests.choices(batch)
        drawn = draw(scores, rows.to(scores.device), *how)
        requests.append(batch, [drawn])
        return torch.zeros_like(scores).scatter_(1, drawn.tokens[:, None], 1.0)


class _HasEnded(StoppingCriteria):
    def __init__(self, batch: list[Request]) -> None:
        self.batch = batch

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        return torch.tensor([bool(x.stop_reason) for x in self.batch], device=input_ids.device)


def padded_batches(
    model: Any, requests: list[Request], cache_tokens: int, max_sequences: int
) -> list[list[Request]]:
    """Cut requests that have one token limit into batches that fit."""
    limit = requests[0].params.max_new_tokens
    budget = cache_tokens // 2  # `generate` copies its cache to add a token
    prompts = [request.prompt for request in requests]
    groups = cut_by_budget(prompts, budget, share_prefixes=False, reserve=limit)
    # A model that may count left padding gets rows of one length.
    parameters = inspect.signature(model.forward).parameters
    if "state" in parameters:  # RWKV mixes up the states of a batch's rows as it decodes
        max_sequences = 1
    kind = model.config.get_text_config().model_type
    if "position_ids" not in parameters or kind in ("recurrent_gemma", "llama4_text"):
        ordered = (sorted(group, key=lambda i: len(prompts[i])) for group in groups)
        groups = [[*run] for x in ordered for _, run in groupby(x, lambda i: len(prompts[i]))]
    return [
        [requests[index] for index in group[start : start + max_sequences]]
        for group in groups
        for start in range(0, len(group), max_sequences)
    ]


def decode_padded(
    model: Any, vision: Vision | None, requests: Requests, batch: list[Request]
) -> None:
    """Run a batch to its end. No request can join it, as `generate` owns its cache."""
    width, pad = max(len(x.prompt) for x in batch), model.generation_config.pad_token_id
    rows = [[pad] * (width - len(x.prompt)) + list(x.prompt) for x in batch]
    mask = [[0] * (width - len(x.prompt)) + [1] * len(x.prompt) for x in batch]
    with stock_inputs(model, vision, torch.tensor(rows, device=model.device)) as inputs:
        model.generate(
            **inputs,
            attention_mask=torch.tensor(mask, device=model.device),
            max_new_tokens=batch[0].params.max_new_tokens,
            # An id that no token has. With one, `generate` pads the rows that have ended.
            eos_token_id=model.config.get_text_config().vocab_size,
            do_sample=False,
            synced_gpus=False,  # ranks decode apart
            logits_processor=LogitsProcessorList([_ForceDraws(requests, batch)]),
            stopping_criteria=StoppingCriteriaList([_HasEnded(batch)]),
        )
