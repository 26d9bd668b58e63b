"""The short convolution of LFM2, which also comes before the delta rule and Mamba-2's scan."""

from typing import Any

import torch
from torch import Tensor, nn

from trierl.engine.attention import Unsupported
from trierl.engine.hybrid.recurrence import Recurrence, StateSpec


class Convolution(Recurrence):
    """Its state is the last inputs, [kernel size - 1, channels]."""

    function, layer_type, recomputes = "causal_conv1d_fn", "conv", False

    def __init__(
        self,
        stock: Any,
        hidden_states: Tensor,  # [1, channels, nodes]
        weight: Tensor,  # [channels, kernel size]
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **unused: Any,
    ) -> None:
        if dilation != 1:
            raise Unsupported("its convolutions are dilated")
        self._stock, self._weight, self._bias, self._activation = stock, weight, bias, activation
        self.inputs = [hidden_states.mT]
        self.spec = StateSpec((weight.shape[1] - 1, len(weight)), is_fp32=False)

    @classmethod
    def spec_of(cls, module: nn.Module) -> StateSpec | None:
        if isinstance(module, nn.Conv1d):
            return StateSpec((module.kernel_size[0] - 1, module.in_channels), is_fp32=False)
        return None

    def scan(self, state: Tensor, is_real: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        output, joined = self._convolve(state, *inputs)
        places = is_real.sum(1)[:, None] + torch.arange(state.shape[1], device=state.device)
        return output, joined.gather(1, places[:, :, None].expand(state.shape))

    def step(self, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        output, joined = self._convolve(state, *inputs)
        return output, joined[:, 1:]

    def _convolve(self, state: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and the inputs after their state. The rows run end to end, as one."""
        joined = torch.cat([state.to(new.dtype), new], dim=1)  # [rows, window + time, channels]
        output = self._stock.causal_conv1d_fn(
            joined.flatten(0, 1)[None].mT, self._weight, self._bias, activation=self._activation
        )
        # With its channels apart in memory, it would make the delta rule several times as slow.
        return output.mT.reshape(joined.shape)[:, state.shape[1] :].contiguous(), joined

    def returned(self, output: Tensor) -> Tensor:
        return output.mT
