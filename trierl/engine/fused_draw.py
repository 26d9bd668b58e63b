"""Drawing tokens with one Triton kernel, which reads the logits once and makes no copy of them."""

import torch
from torch import Tensor

from trierl.engine import triton_launch
from trierl.engine.draws import Drawn
from trierl.engine.sampler import SamplingParams

BLOCK, MAX_BLOCKS = 4096, 128  # fixed, so that one compiled kernel serves every vocabulary
GREEDY = -1.0  # in place of a uniform number


def can_fuse(params: SamplingParams, vocabulary: int) -> bool:
    """Top-k and top-p must rank the tokens, which one pass cannot do."""
    is_cut = 0 < params.top_k < vocabulary or params.top_p < 1
    return not is_cut and vocabulary <= BLOCK * MAX_BLOCKS


def fused_draw(
    logits: Tensor,  # [sequences, vocabulary] fp32, before any softcap
    uniforms: Tensor,  # [sequences]
    temperature: float,
    softcap: float | None,
) -> Drawn:
    """What `draw` gives, up to rounding."""
    tokens, logprobs, entropies = _draw(logits, uniforms, temperature, float(softcap or 0))
    return Drawn(tokens, logprobs, entropies, tokens.new_empty(len(tokens), 0))


@torch.library.custom_op("trierl::draw", mutates_args=())
def _draw(
    logits: Tensor, uniforms: Tensor, temperature: float, softcap: float
) -> tuple[Tensor, Tensor, Tensor]:
    (rows, vocabulary), outputs = logits.shape, _outputs(logits)
    args = logits.contiguous(), uniforms.contiguous(), *outputs, vocabulary, temperature, softcap
    triton_launch.launch("draw_kernel", (rows,), *args, BLOCK=BLOCK, BLOCKS=MAX_BLOCKS, num_warps=8)
    return outputs


@_draw.register_fake
def _outputs(logits: Tensor, *unused: object) -> tuple[Tensor, Tensor, Tensor]:
    rows = len(logits)
    return logits.new_empty(rows, dtype=torch.long), logits.new_empty(rows), logits.new_empty(rows)
