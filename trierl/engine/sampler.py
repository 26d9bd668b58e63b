"""The interface between training and whatever generates its samples."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from trierl.core.batch import Sample
from trierl.core.errors import UserError
from trierl.core.trie import Indices, Tokens

# From a prompt's index to its [max_new_tokens] random numbers in [0, 1), one for each token.
Uniforms = Callable[[int], np.ndarray]


@dataclass(frozen=True)
class SamplingParams:
    """How tokens are drawn, and when a completion ends.

    Recorded log-probs are those that the trainer computes: after temperature and top-k. Top-p only
    limits which tokens are drawn, as its sets are too large to keep for training.
    """

    max_new_tokens: int
    temperature: float = 1.0
    top_k: int = 0  # 0 is all tokens
    top_p: float = 1.0
    stop_token_ids: tuple[int, ...] = ()  # the one that is drawn is trained, but is not in the text
    stop: tuple[str, ...] = ()  # the token that completes one of these strings is the last
    deadline: float = math.inf  # by time.monotonic(); the built-in sampler then cuts off what runs

    def __post_init__(self) -> None:
        strings = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        object.__setattr__(self, "stop", strings)
        rules = {
            "max_new_tokens": (self.max_new_tokens >= 1, "at least 1"),
            "temperature": (self.temperature > 0, "above 0"),
            "top_k": (self.top_k >= 0, "at least 0"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "stop": (all(isinstance(x, str) and x for x in strings), "strings that are not empty"),
        }
        for name, (holds, expected) in rules.items():
            if not holds:
                raise UserError(f"{name} must be {expected}, and is {getattr(self, name)!r}")


class Sampler(Protocol):
    """Token ids in, token ids out."""

    def generate(
        self,
        prompts: Sequence[Tokens],
        params: SamplingParams,
        uniforms_of: Uniforms | None = None,
        *,
        choices: Indices | None = None,
        progress: str | None = None,
    ) -> list[Sample]:
        """One sample for each prompt, in order. With no `uniforms_of`, decoding is greedy.

        `choices` has [prompts, k] tokens, padded with -1: each completion is then one of its row.
        `progress` labels a progress bar.
        """

    def load_weights(self, policy_weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """Take new weights, named as in the stock model. Later samples record `version`."""
