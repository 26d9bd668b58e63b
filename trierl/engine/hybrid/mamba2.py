"""The selective scan of Mamba-2, in Granite 4 and Nemotron-H."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from trierl.engine.hybrid import recurrence
from trierl.engine.hybrid.recurrence import Recurrence, StateSpec


class Mamba2(Recurrence):
    """Its state is a matrix for each head, [heads, head size, state size]."""

    function, layer_type = "mamba2_chunk_scan", "linear_attention"
    state_sizes = "num_heads", "head_dim", "ssm_state_size"

    def __init__(
        self,
        stock: Any,
        hidden_states: Tensor,  # [1, nodes, heads, head size]
        dt: Tensor,  # [1, nodes, heads] the time step
        A: Tensor,  # [heads]
        B: Tensor,  # [1, nodes, groups, state size]
        C: Tensor,
        chunk_size: int,
        D: Tensor,  # [heads]
        dt_bias: Tensor,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        **unused: Any,
    ) -> None:
        self._stock, self._A, self._D, self._chunk_size = stock, A, D, chunk_size
        # Here and not in the scan, so that padding can be given a step of 0.
        dt = F.softplus(dt.float() + dt_bias).clamp(*dt_limit)
        self.inputs = [hidden_states, dt, B, C]
        self.spec = StateSpec((*hidden_states.shape[2:], B.shape[3]), is_fp32=True)

    def scan(self, state: Tensor, is_real: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        x, dt, B, C = inputs
        size = recurrence.chunk_size(x.shape[1], self._chunk_size)
        options = {"chunk_size": size, "initial_states": state, "return_final_states": True}
        dt = dt * is_real[:, :, None]
        return self._stock.mamba2_chunk_scan(x, dt, self._A, B, C, D=self._D, **options)

    def step(self, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        x, dt, B, C = (tensor[:, 0] for tensor in inputs)
        dt, D = dt[:, :, None].expand(x.shape), self._D[:, None].expand(x.shape[1:])
        A = self._A[:, None, None].expand(self.spec.shape)
        return self._stock.mamba2_selective_state_update(state, x, dt, A, B, C, D)[:, None], state
