"""Dynamic loss scaling, which keeps small gradients from rounding to zero in fp16.

torch's GradScaler needs the script to scale its loss. Here a gradient is scaled as it enters the
model's backward pass, and scaled back as it reaches a weight. So `loss.backward()` stays plain, and
`.grad` is the true gradient, whatever else the loss holds.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from trierl.core import ranks
from trierl.core.errors import SharedError
from trierl.engine.precision import FP16_OVERFLOW

# Lower and sooner than GradScaler's 2**16 and 2,000, as RL makes few updates, and each is dear.
FIRST_SCALE, GROWTH_INTERVAL = 2.0**12, 200
LOWEST_SCALE, HIGHEST_SCALE = 2.0**-4, 2.0**24


class LossScaler:
    """A policy and its copies share one. Every rank has the same scale."""

    def __init__(self) -> None:
        self.scale = FIRST_SCALE
        self._good_updates = 0  # since the scale last changed
        self._outputs_are_finite: Tensor | bool = True  # it stays on the device until an overflow

    def watch(self, outputs: Sequence[Tensor]) -> None:
        """Scale the backward pass of one forward pass. No output may be computed from another."""
        for output in outputs:
            self._outputs_are_finite = output.isfinite().all() & self._outputs_are_finite
        trained, scale = [output for output in outputs if output.requires_grad], self.scale
        for output in trained:
            output.register_hook(lambda slope: None if slope is None else slope * scale)
        for node in _graph_of(trained):
            is_weight = [hasattr(child, "variable") for child, _ in node.next_functions]
            if any(is_weight):
                # Passes inside one autocast block share their casts of the weights.
                if earlier := node.metadata.get("unscale"):
                    earlier.remove()
                node.metadata["unscale"] = node.register_hook(partial(_unscale, is_weight, scale))

    def update(self, overflowed: bool) -> None:
        """Halve the scale after an overflow, and double it after a stretch with none."""
        are_finite, self._outputs_are_finite = self._outputs_are_finite, True
        if not overflowed:
            self._good_updates += 1
            if self._good_updates == GROWTH_INTERVAL:
                self.scale, self._good_updates = min(2 * self.scale, HIGHEST_SCALE), 0
            return
        if not all(ranks.gather(bool(are_finite))):  # no scale helps the forward pass
            raise SharedError(FP16_OVERFLOW)
        if self.scale <= LOWEST_SCALE:
            raise SharedError(
                "the gradient is not finite in fp16 at any loss scale, so it was not applied: "
                "pass --precision fp32, or lower --learning_rate"
            )
        self.scale, self._good_updates = self.scale / 2, 0

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "good_updates": self._good_updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale, self._good_updates = state["scale"], state["good_updates"]


def _graph_of(outputs: Sequence[Tensor]) -> Iterator[Any]:
    """Each node of the backward pass, once."""
    waiting, seen = [output.grad_fn for output in outputs], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [child for child, _ in node.next_functions]
            yield node


def _unscale(is_weight: list[bool], scale: float, slopes: tuple, _: tuple) -> tuple:
    pairs = zip(slopes, is_weight, strict=True)
    return tuple(x / scale if ends and x is not None else x for x, ends in pairs)
