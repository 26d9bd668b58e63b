"""Token-by-token decoding of one wave of samples, on a growing trie or on padded rows."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList, PreTrainedTokenizerBase

from trierl.core.trie import Indices, Tokens, build_trie
from trierl.model.attention import KVCache, node_logits, path_layout, run_nodes, trie_layout
from trierl.model.memory import Memory
from trierl.model.policy import Policy


@lru_cache(maxsize=1)  # by tokenizer, as under FSDP each step samples from a new policy
def _line_ends(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    return [token for token, text in enumerate(texts) if "\n" in text]


class Draws:
    """Chooses and records the tokens of a wave. Both decoders draw through it."""

    def __init__(
        self,
        policy: Policy,
        shape: tuple[int, int],
        uniforms: np.ndarray | None,
        top_k: int = 0,
        choices: Indices | None = None,
        one_line: bool = False,
    ) -> None:
        self.policy = policy
        line_ends = _line_ends(policy.tokenizer) if one_line else []
        self.stop_ids = np.array(policy.stop_ids + line_ends)
        self.max_new_tokens = shape[1]
        self.uniforms = uniforms  # [samples, max_new_tokens] in [0, 1); None is greedy
        self.tokens = np.zeros(shape, dtype=np.int64)
        self.logprobs = np.zeros(shape, dtype=np.float32)
        self.candidates = np.zeros((*shape, top_k), dtype=np.int64) if top_k else None
        self.choices = choices  # [samples, k] for a draw of one token; -1 is padding
        if choices is not None:
            self.candidates = choices[:, None]
        self.entropy = np.zeros(shape[0])
        self.lengths = np.zeros(shape[0], dtype=np.int64)
        self.running = np.arange(shape[0])  # the samples that have not finished
        self.position = 0

    def draw(self, logits: Tensor, rows: Indices) -> Indices:
        """The next token of each running sample, where `rows` says which logits are its own."""
        if self.choices is not None:
            valid = torch.as_tensor(self.choices, device=logits.device)
            logits = logits[torch.as_tensor(rows, device=logits.device)[:, None], valid]
            logits, rows = logits.masked_fill(valid < 0, -torch.inf), np.arange(len(rows))
        elif self.candidates is not None:
            # In token order, so that rounding between two near-equal logits changes no draw.
            kept = logits.topk(self.candidates.shape[2]).indices.sort().values
            self.candidates[self.running, self.position] = kept.cpu().numpy()[rows]
            logits = logits.gather(1, kept)
        log_distribution = self.policy.log_distribution(logits)  # [rows, vocabulary or k] in fp32
        probabilities = log_distribution.exp()
        entropy = -(probabilities * log_distribution).nansum(-1)
        own_rows = torch.as_tensor(rows, device=logits.device)
        if self.uniforms is None:
            chosen = log_distribution.argmax(-1)[own_rows]
        else:
            chosen = _inverse_cdf(probabilities, rows, self.uniforms[self.running, self.position])
        tokens = chosen.cpu().numpy()
        if self.candidates is not None:
            tokens = self.candidates[self.running, self.position, tokens]
        self.tokens[self.running, self.position] = tokens
        self.logprobs[self.running, self.position] = (
            log_distribution[own_rows, chosen].cpu().numpy()
        )
        self.entropy[self.running] += entropy.cpu().numpy()[rows]
        self.position += 1
        self.lengths[self.running] = self.position
        has_room = self.position < self.max_new_tokens
        self.running = self.running[~np.isin(tokens, self.stop_ids) & has_room]
        return tokens


def _inverse_cdf(probabilities: Tensor, rows: Indices, uniforms: np.ndarray) -> Tensor:
    """One token per uniform. Samples that share a row of probabilities search it side by side."""
    order = np.argsort(rows, kind="stable")
    columns = np.empty_like(rows)
    columns[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    table = np.zeros((len(probabilities), columns.max() + 1), dtype=np.float32)
    table[rows, columns] = uniforms
    cdf = probabilities.cumsum(-1)
    cdf = cdf / cdf[:, -1:]  # ends at exactly 1, above every uniform
    found = torch.searchsorted(cdf, torch.as_tensor(table, device=cdf.device), right=True)
    return found[rows, columns].clamp(max=cdf.shape[1] - 1)  # NaN logits search past the end


def decode_on_trie(
    policy: Policy, prompts: list[Tokens], draws: Draws, memory: Memory | None = None
) -> None:
    """Samples share a node for as long as they agree, and finished ones leave the batch."""
    model, device = policy.model, policy.device
    room = len(prompts) * (draws.max_new_tokens - 1)
    if memory:
        (hidden, slots), cache = memory.read(model, prompts, room), memory.cache
    else:
        trie = build_trie(prompts)
        slots, cache = trie.paths, KVCache(len(trie) + room)
        hidden = run_nodes(model, trie.tokens, trie.positions, trie_layout(trie, device, cache))

    # A tip is a node that running samples have reached; `tip_of` maps each of them to its own.
    tips, tip_of = np.unique([path[-1] for path in slots], return_inverse=True)
    hidden = hidden[tips - (cache.length - len(hidden))]
    paths = np.full((len(tips), max(map(len, prompts))), -1)  # [tips, depth], padded on the left
    for tip, path in zip(tip_of, slots, strict=True):
        paths[tip, -len(path) :] = path
    while True:
        were_running = draws.running
        logits = node_logits(model, hidden)
        edges = tip_of * logits.shape[1] + draws.draw(logits, tip_of)
        if not len(draws.running):
            return
        edges, tip_of = np.unique(edges[np.isin(were_running, draws.running)], return_inverse=True)
        parents, tokens = np.divmod(edges, logits.shape[1])
        paths = np.column_stack([paths[parents], cache.length + np.arange(len(tokens))])
        positions = (paths >= 0).sum(axis=1) - 1
        hidden = run_nodes(model, tokens, positions, path_layout(paths, device, cache))


class _ForceDraws(LogitsProcessor):
    """Leaves greedy `generate` one choice per row: the token that `Draws` drew."""

    def __init__(self, draws: Draws) -> None:
        self.draws = draws

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        forced = torch.zeros_like(scores)
        if len(rows := self.draws.running):
            forced[rows, self.draws.draw(scores, rows)] = 1.0
        return forced


def decode_padded(policy: Policy, prompts: list[Tokens], draws: Draws) -> None:
    """Left-padded rows through stock `generate`, which knows every model's cache."""
    width = max(map(len, prompts))
    pad = policy.model.generation_config.pad_token_id
    input_ids = [[pad] * (width - len(prompt)) + list(prompt) for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    policy.model.generate(
        input_ids=torch.tensor(input_ids, device=policy.device),
        attention_mask=torch.tensor(mask, device=policy.device),
        max_new_tokens=draws.max_new_tokens,
        do_sample=False,
        synced_gpus=False,  # ranks decode apart
        logits_processor=LogitsProcessorList([_ForceDraws(draws)]),
    )
