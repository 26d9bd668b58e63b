"""How much the engine takes on at once, and how long a sequence may be."""

from typing import NamedTuple

import torch
from transformers import PreTrainedModel

# In token budgets. Sampling keeps no activations, which take many times the memory of a cache.
BUDGETS_CACHED, BUDGETS_PREFILLED = 16, 4
CACHE_SHARE = 0.7  # of a GPU's free memory; the rest is for a prefill, and a step's logits
GPU_SEQUENCES, GPU_PREFILL_TOKENS = 512, 8192  # either keeps a GPU busy
LOGITS_PER_STEP = 2**23  # on CUDA, eight times as many
LOOKAHEAD = 16  # tokens that a GPU decodes before the host looks at them


class Limits(NamedTuple):
    cache_tokens: int
    max_sequences: int
    prefill_tokens: int


def sampling_limits(
    token_budget: int, vocabulary: int, is_cuda: bool, cache_tokens: int | None = None
) -> Limits:
    """With no `cache_tokens`, the cache follows the token budget too."""
    sequences = min(token_budget, LOGITS_PER_STEP * (8 if is_cuda else 1) // vocabulary)
    prefill = BUDGETS_PREFILLED * token_budget
    if is_cuda:
        sequences, prefill = min(sequences, GPU_SEQUENCES), min(prefill, GPU_PREFILL_TOKENS)
    cache_tokens = BUDGETS_CACHED * token_budget if cache_tokens is None else cache_tokens
    return Limits(cache_tokens, max(1, sequences), prefill)


def logits_per_chunk(token_budget: int) -> int:
    """In training. Each chunk reads the output layer, and adds to its gradient, once more."""
    return min(2**28, max(2**23, 2**13 * token_budget))


def context_length(model: PreTrainedModel) -> int | None:
    """The most tokens of a prompt and its completion."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length, a row's log-probs depend on the longest row run beside it.
        return rope["original_max_position_embeddings"]
    return getattr(config, "max_position_embeddings", None)


def free_bytes(device: torch.device) -> int:
    """Of a CUDA GPU, with what torch has reserved and is not using."""
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle
