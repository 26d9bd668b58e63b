"""Dither, which lets small updates show in weights that are rounded for each forward pass.

A checkpoint that was saved in bf16 has every weight in the middle of a rounding interval. An update
under half of bf16's step then changes nothing that the model computes, for dozens of RL steps. Once
each weight is at a random place in its interval, the rounded weights follow updates on average.
"""

import torch

from trierl.model.policy import Policy
from trierl.model.sharding import local

DROPPED_BITS = {"bf16": 16, "fp16": 13}  # of an fp32 number, by rounding


@torch.no_grad()
def dither(policy: Policy) -> None:
    """Move the trained matrices that are on the 16-bit grid off it. They round as they did."""
    if policy.precision not in DROPPED_BITS:
        return
    model, half_step = policy.model, 2 ** (DROPPED_BITS[policy.precision] - 1)
    # These, like norms, may be read in fp32, where dither would be noise.
    ends = {id(x.weight) for x in (model.get_input_embeddings(), model.get_output_embeddings())}
    rng = torch.Generator().manual_seed(0)  # the same on every rank and device
    for weight in model.parameters():
        if not weight.requires_grad or weight.dim() < 2 or id(weight) in ends:
            continue
        values = local(weight)
        if values.dtype != torch.float32:
            continue
        is_on_grid = values == values.to(policy.dtype).float()
        # A bf16 checkpoint is on fp16's grid too, but for its few weights under 2**-17.
        if is_on_grid.all() or torch.equal(values, values.bfloat16().float()):
            shape, bits = values.shape, values.view(torch.int32)
            offsets = torch.randint(
                1 - half_step, half_step, shape, generator=rng, dtype=bits.dtype
            )
            bits += offsets.to(values.device) * (is_on_grid & (values != 0))
