"""A completion in progress: its tokens so far, and the rules that end it."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from trierl.core.batch import Sample
from trierl.core.errors import UserError
from trierl.core.trie import Indices, Tokens
from trierl.engine.draws import Drawn
from trierl.engine.precision import FP16_OVERFLOW
from trierl.engine.sampler import SamplingParams, Uniforms


def check_prompt_ids(prompts: Sequence[Tokens], new_tokens: int, context: int | None) -> None:
    if any(isinstance(prompt, str) or not len(prompt) for prompt in prompts):
        raise UserError("each prompt must be one or more token ids, as `policy.encode` gives")
    if context and (longest := max(map(len, prompts))) + new_tokens > context:
        raise UserError(
            f"a prompt of {longest} tokens and {new_tokens} new tokens exceed the model's "
            f"context of {context}"
        )


@dataclass(eq=False, slots=True)
class Request:
    index: int  # of its prompt
    prompt: Tokens
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    candidates: list[Indices] = field(default_factory=list)
    stop_reason: Literal["stop", "length"] | None = None
    uniforms: np.ndarray | None = None  # made when it first runs


class Requests:
    """The requests of one call to `generate`."""

    def __init__(
        self,
        prompts: Sequence[Tokens],
        params: SamplingParams,
        uniforms_of: Uniforms | None,
        choices: Indices | None,
        tokenizer: PreTrainedTokenizerBase,
        device: torch.device,
    ) -> None:
        self.all = [Request(index, tuple(prompt)) for index, prompt in enumerate(prompts)]
        self.params, self._uniforms_of, self._choices = params, uniforms_of, choices
        self._tokenizer, self._device = tokenizer, device
        self._stop_ids = frozenset(params.stop_token_ids)
        # A token has at least one byte. One more, as a decoder may strip the first one's space.
        self._stop_span = max((len(text.encode()) + 1 for text in params.stop), default=0)

    def uniforms(self, batch: Sequence[Request], steps: int) -> Sequence[torch.Tensor | None]:
        """[batch] random numbers for each of the next `steps` tokens, or None when greedy."""
        if self._uniforms_of is None:
            return [None] * steps
        rows = []
        for request in batch:
            if request.uniforms is None:
                request.uniforms = self._uniforms_of(request.index)
            done = min(len(request.tokens), self.params.max_new_tokens - steps)
            rows.append(request.uniforms[done : done + steps])
        return torch.as_tensor(np.array(rows, dtype="f4"), device=self._device).unbind(1)

    def choices(self, batch: Sequence[Request]) -> torch.Tensor | None:
        if self._choices is None:
            return None
        return torch.as_tensor(self._choices[[x.index for x in batch]], device=self._device)

    def append(self, batch: Sequence[Request], steps: Sequence[Drawn]) -> None:
        """Bring these steps' tokens to the host. Any that follow a request's end are dropped."""
        tokens, logprobs, entropies, candidates = (
            torch.stack(column, dim=1).cpu() for column in zip(*steps, strict=True)
        )
        rows = zip(batch, tokens.tolist(), logprobs.tolist(), entropies.tolist(), strict=True)
        kept = candidates.numpy() if candidates.numel() else None
        for row, (request, new, new_logprobs, new_entropies) in enumerate(rows):
            if not request.stop_reason:
                self.add(
                    request, new, new_logprobs, new_entropies, None if kept is None else kept[row]
                )
        if time.monotonic() > self.params.deadline:
            for request in batch:
                request.stop_reason = request.stop_reason or "length"

    def add(
        self,
        request: Request,
        tokens: list[int],
        logprobs: list[float],
        entropies: list[float],
        candidates: Indices | None,  # [tokens, k]
    ) -> None:
        count = self._extend(request, tokens)
        request.logprobs += logprobs[:count]
        request.entropies += entropies[:count]
        if candidates is not None:
            request.candidates.append(candidates[:count])

    def _extend(self, request: Request, new: list[int]) -> int:
        """Add tokens until the request ends, and return how many that was."""
        tokens = request.tokens
        for count, token in enumerate(new, 1):
            tokens.append(token)
            is_stop = token in self._stop_ids or self._choices is not None
            if is_stop or (self._stop_span and self._has_stop_string(tokens)):
                request.stop_reason = "stop"
            elif len(tokens) == self.params.max_new_tokens:
                request.stop_reason = "length"
            if request.stop_reason:
                return count
        return len(new)

    def _has_stop_string(self, tokens: list[int]) -> bool:
        tail = self._decode(tokens[-self._stop_span :])
        return any(text in tail for text in self.params.stop)

    def _decode(self, tokens: list[int]) -> str:
        # Stray special tokens stay in the text, so the reward sees what the model really wrote.
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def samples(self, version: int, dtype: torch.dtype = torch.float32) -> list[Sample]:
        texts: dict[Tokens, str] = {}
        added = self._tokenizer.added_tokens_decoder
        special = {number for number, token in added.items() if token.special}
        samples = []
        for request in self.all:
            assert request.stop_reason
            if not math.isfinite(sum(request.logprobs)):
                if dtype == torch.float16:
                    raise UserError(FP16_OVERFLOW)
                raise UserError(
                    "the model's outputs are not finite: its weights are damaged, or training "
                    "diverged (lower --learning_rate)"
                )
            written = request.tokens[: -1 if request.tokens[-1] in self._stop_ids else None]
            if (ids := tuple(request.tokens)) not in texts:
                texts[ids] = self._decode(written)
            plain = None
            if not special.isdisjoint(written):
                plain = self._decode([token for token in written if token not in special])
            sample = Sample(
                request.prompt,
                ids,
                texts[ids],
                logprobs=tuple(request.logprobs),
                entropy=sum(request.entropies),
                stop_reason=request.stop_reason,
                policy_version=version,
                candidates=np.concatenate(request.candidates) if request.candidates else None,
                plain_text=plain,
            )
            samples.append(sample)
        return samples
