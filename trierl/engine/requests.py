"""A completion in progress: its tokens so far, and the rules that end it."""

import math
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from trierl.core.batch import Sample
from trierl.core.errors import UserError
from trierl.core.trie import Indices, Tokens
from trierl.engine.draws import Drawn
from trierl.engine.precision import FP16_OVERFLOW
from trierl.engine.sampler import SamplingParams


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
    id: int
    prompt: Tokens
    params: SamplingParams
    uniforms: np.ndarray | None  # [max_new_tokens]; None is greedy
    choices: Indices | None  # [k] tokens to choose among; -1 is padding
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    candidates: list[Indices] = field(default_factory=list)
    stop_reason: Literal["stop", "length"] | None = None
    rotary_shift: int = 0  # of the tokens after its images; see `Vision.rotary_shift`

    @property
    def tokens_left(self) -> int:
        return self.params.max_new_tokens - len(self.tokens)

    @property
    def draw_settings(self) -> Hashable:
        """What requests must agree on for their tokens to be drawn in one batch."""
        params, menu = self.params, None if self.choices is None else len(self.choices)
        return params.temperature, params.top_k, params.top_p, self.uniforms is None, menu


class Requests:
    """Gives batches of requests to the device, adds their new tokens, and makes their samples."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, device: torch.device) -> None:
        self._tokenizer, self._device = tokenizer, device

    def uniforms(self, batch: Sequence[Request], steps: int) -> Sequence[torch.Tensor | None]:
        """[batch] random numbers for each of the next `steps` tokens, or None when greedy."""
        rows = []
        for request in batch:
            if request.uniforms is None:
                return [None] * steps
            done = min(len(request.tokens), request.params.max_new_tokens - steps)
            rows.append(request.uniforms[done : done + steps])
        return torch.as_tensor(np.array(rows, dtype="f4"), device=self._device).unbind(1)

    def choices(self, batch: Sequence[Request]) -> torch.Tensor | None:
        if batch[0].choices is None:
            return None
        return torch.as_tensor(np.array([x.choices for x in batch]), device=self._device)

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
        now = time.monotonic()
        for request in batch:
            if now > request.params.deadline:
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
        tokens, params = request.tokens, request.params
        for count, token in enumerate(new, 1):
            tokens.append(token)
            is_stop = token in params.stop_token_ids or request.choices is not None
            if is_stop or (params.stop and self._has_stop_string(tokens, params.stop)):
                request.stop_reason = "stop"
            elif len(tokens) == params.max_new_tokens:
                request.stop_reason = "length"
            if request.stop_reason:
                return count
        return len(new)

    def _has_stop_string(self, tokens: list[int], strings: Sequence[str]) -> bool:
        # A token has at least one byte. One more, as a decoder may strip the first one's space.
        span = max(len(text.encode()) for text in strings) + 1
        tail = self._decode(tokens[-span:])
        return any(text in tail for text in strings)

    def _decode(self, tokens: list[int]) -> str:
        # Stray special tokens stay in the text, so the reward sees what the model really wrote.
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    @cached_property
    def _special_ids(self) -> set[int]:
        added = self._tokenizer.added_tokens_decoder
        return {number for number, token in added.items() if token.special}

    def samples(
        self, ended: Sequence[Request], version: int, dtype: torch.dtype = torch.float32
    ) -> dict[int, Sample]:
        """By the requests' ids."""
        texts: dict[Tokens, str] = {}
        samples = {}
        for request in ended:
            assert request.stop_reason
            if not math.isfinite(sum(request.logprobs)):
                if dtype == torch.float16:
                    raise UserError(FP16_OVERFLOW)
                raise UserError(
                    "the model's outputs are not finite: its weights are damaged, or training "
                    "diverged (lower --learning_rate)"
                )
            has_stop_token = request.tokens[-1] in request.params.stop_token_ids
            written = request.tokens[:-1] if has_stop_token else request.tokens
            if (ids := tuple(written)) not in texts:
                texts[ids] = self._decode(written)
            plain = None
            if not self._special_ids.isdisjoint(written):
                plain = self._decode([x for x in written if x not in self._special_ids])
            samples[request.id] = Sample(
                request.prompt,
                tuple(request.tokens),
                texts[ids],
                logprobs=tuple(request.logprobs),
                entropy=sum(request.entropies),
                stop_reason=request.stop_reason,
                policy_version=version,
                candidates=np.concatenate(request.candidates) if request.candidates else None,
                plain_text=plain,
            )
        return samples
