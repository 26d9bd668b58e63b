"""The gated delta rule of Qwen3.5 and Qwen3-Next.

On a GPU, transformers hands both of its functions to flash-linear-attention, if that is installed.
"""

from typing import Any

import torch
from torch import Tensor

from trierl.engine.hybrid.recurrence import Recurrence, StateSpec, chunk_size

# Tokens in a chunk, and in one call: the stock backward pass grows with the square of the chunks.
CPU_CHUNK, CPU_CALL = 32, 128


class DeltaRule(Recurrence):
    """Its state is a matrix for each head, [value heads, key size, value size]."""

    function, layer_type = "torch_chunk_gated_delta_rule", "linear_attention"
    state_sizes = "num_v_heads", "head_k_dim", "head_v_dim"

    def __init__(
        self,
        stock: Any,
        query: Tensor,  # [1, nodes, heads, D]
        key: Tensor,
        value: Tensor,
        g: Tensor,  # [1, nodes, value heads] the log of the state's decay
        beta: Tensor,  # likewise, how strongly a token writes to the state
        **options: Any,
    ) -> None:
        self._stock, self._options = stock, {**options, "output_final_state": True}
        self.inputs = [query, key, value, g, beta]
        self.spec = StateSpec((value.shape[2], key.shape[3], value.shape[3]), is_fp32=True)

    def scan(self, state: Tensor, is_real: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value, g, beta = inputs
        g, beta = g * is_real[:, :, None], beta * is_real[:, :, None]  # padding changes no state
        rule, inputs = self._stock.torch_chunk_gated_delta_rule, (query, key, value, g, beta)
        if not query.is_cpu:
            return self._call(rule, state, *inputs)
        outputs, size = [], chunk_size(query.shape[1], CPU_CHUNK)
        for part in zip(*(x.split(CPU_CALL, dim=1) for x in inputs), strict=True):
            output, state = self._call(rule, state, *part, chunk_size=size)
            outputs.append(output)
        return torch.cat(outputs, dim=1), state

    def step(self, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self._call(self._stock.torch_recurrent_gated_delta_rule, state, *inputs)

    def _call(
        self, rule: Any, state: Tensor, *inputs: Tensor, **more: int
    ) -> tuple[Tensor, Tensor]:
        query, key, value, g, beta = inputs
        options = {**self._options, **more, "g": g, "beta": beta, "initial_state": state}
        return rule(query, key, value, **options)

    def returned(self, output: Tensor) -> tuple[Tensor, None]:
        return output, None
