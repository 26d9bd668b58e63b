"""The gated delta rule of Qwen3.5 and Qwen3-Next.

On a GPU, transformers hands both of its functions to flash-linear-attention, if that is installed.
"""

from typing import Any

from torch import Tensor

from trierl.engine.hybrid.recurrence import Recurrence, StateSpec, chunk_size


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
        options = {**self._options, "g": g, "beta": beta, "initial_state": state}
        if query.is_cpu:  # a GPU's kernel has a size of its own
            options["chunk_size"] = chunk_size(query.shape[1], 64)
        return self._stock.torch_chunk_gated_delta_rule(query, key, value, **options)

    def step(self, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value, g, beta = inputs
        options = {**self._options, "g": g, "beta": beta, "initial_state": state}
        return self._stock.torch_recurrent_gated_delta_rule(query, key, value, **options)

    def returned(self, output: Tensor) -> tuple[Tensor, None]:
        return output, None
