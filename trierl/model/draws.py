"""Choosing tokens from logits. It all stays on the device until samples are collected."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trierl.core.trie import Indices, Tokens
from trierl.model.scoring import log_distribution


class Rule(NamedTuple):
    """How tokens are drawn."""

    max_new_tokens: int
    vocabulary: int
    stop_ids: tuple[int, ...]
    temperature: float
    is_greedy: bool
    top_k: int  # 0 is among all
    menu_size: int  # with a menu, one token is drawn from its choices


class Request(NamedTuple):
    """The samples that are wanted, by index."""

    prompts: Sequence[Tokens]
    uniforms_of: Callable[[int], np.ndarray] | None  # [max_new_tokens] in [0, 1)
    choices: Indices | None  # [samples, menu_size]; -1 is padding


class Drawn(NamedTuple):
    place: int  # its index in the request
    tokens: list[int]
    logprobs: list[float]
    entropy: float
    candidates: Indices | None


class Draws:
    """A row of each table for each slot. Both decoders draw through it.

    A slot that is not running draws too, but only into the cell after its last token.
    """

    def __init__(self, rule: Rule, slots: int, device: torch.device) -> None:
        self.rule, self.device = rule, device
        shape, kept = (slots, rule.max_new_tokens + 1), rule.menu_size or rule.top_k
        with device:
            self.uniforms, self.logprobs = torch.zeros(shape), torch.zeros(shape)
            self.tokens = torch.zeros(shape, dtype=torch.long)
            self.candidates = torch.zeros(*shape, kept, dtype=torch.long)
            self.entropy = torch.zeros(slots)
            self.lengths = torch.zeros(slots, dtype=torch.long)
            self.running = torch.zeros(slots, dtype=torch.bool)
            self._goes_on = torch.ones(rule.vocabulary, dtype=torch.bool)
            self._slots = torch.arange(slots)
        self._goes_on[[token for token in rule.stop_ids if token < rule.vocabulary]] = False

    def tables(self) -> list[Tensor]:
        written = [self.tokens, self.logprobs, self.candidates]
        return [*written, self.uniforms, self.entropy, self.lengths, self.running]

    def start(self, slots: slice, request: Request, indices: Indices) -> None:
        self.entropy[slots], self.lengths[slots], self.running[slots] = 0, 0, True
        if request.uniforms_of:
            uniforms = np.stack([request.uniforms_of(index) for index in indices.tolist()])
            self.uniforms[slots, :-1] = torch.from_numpy(uniforms)
        if request.choices is not None:
            self.candidates[slots, 0] = torch.from_numpy(request.choices[indices])

    def draw(self, slots: slice, logits: Tensor, rows: Indices | None = None) -> Tensor:
        """Each slot's next token. `rows` says which logits are its own, where slots share them."""
        lengths, running, rule = self.lengths[slots], self.running[slots], self.rule
        cells = self._slots[slots], lengths
        own = self._slots[: len(lengths)] if rows is None else torch.as_tensor(rows).to(self.device)
        if rule.menu_size:
            menu = self.candidates[slots, 0]
            logits = logits[own[:, None], menu].masked_fill(menu < 0, -torch.inf)
            own, rows = self._slots[: len(lengths)], None
        elif rule.top_k:
            # In token order, so that rounding between two near-equal logits changes no draw.
            kept = logits.topk(rule.top_k).indices.sort().values
            self.candidates[cells], logits = kept[own], logits.gather(1, kept)

        logprobs = log_distribution(logits, rule.temperature)  # [rows, vocabulary or k] in fp32
        probabilities = logprobs.exp()
        if rule.is_greedy:
            chosen = logprobs.argmax(-1)[own]
        else:
            chosen = _inverse_cdf(probabilities, rows, self.uniforms[cells])
        tokens = self.candidates[(*cells, chosen)] if self.candidates.shape[2] else chosen
        self.tokens[cells], self.logprobs[cells] = tokens, logprobs[own, chosen]
        self.entropy[slots].sub_(probabilities.mul_(logprobs).nansum(-1)[own] * running)
        lengths += running
        running &= self._goes_on[tokens] & (lengths < rule.max_new_tokens)
        return tokens

    def collect(self, slots: Indices, indices: Indices) -> Iterator[Drawn]:
        """Bring these slots to the host, as the samples with these indices."""
        on_device = torch.as_tensor(slots, device=self.device)
        tables = self.lengths, self.tokens, self.logprobs, self.entropy, self.candidates
        columns = (table.index_select(0, on_device).cpu().numpy() for table in tables)
        for index, end, tokens, logprobs, entropy, kept in zip(indices, *columns, strict=True):
            written = tokens[:end].tolist(), logprobs[:end].tolist()
            yield Drawn(int(index), *written, float(entropy), kept[:end] if kept.size else None)


def _inverse_cdf(probabilities: Tensor, rows: Indices | None, uniforms: Tensor) -> Tensor:
    """One token per uniform. Slots that share a row of probabilities search it side by side."""
    cdf = probabilities.cumsum(-1)
    cdf /= cdf[:, -1:].clone()  # ends at exactly 1, above every uniform
    if rows is None:
        found = torch.searchsorted(cdf, uniforms[:, None], right=True)[:, 0]
    else:
        order, columns = np.argsort(rows, kind="stable"), np.empty_like(rows)
        columns[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
        table = uniforms.new_zeros(len(cdf), columns.max() + 1)
        cells = torch.as_tensor(rows * table.shape[1] + columns, device=cdf.device)
        table.view(-1)[cells] = uniforms
        found = torch.searchsorted(cdf, table, right=True).view(-1)[cells]
    return found.clamp(max=cdf.shape[1] - 1)  # NaN logits search past the end
