"""The start-up check of a recurrence: gradients through a state, and decoding from one."""

import copy
import math

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trierl.core.trie import Trie, build_trie
from trierl.engine.attention import Unsupported
from trierl.engine.hybrid.hooks import StateLayout
from trierl.engine.hybrid.layouts import StepLayout, scan_layout
from trierl.engine.hybrid.recurrence import Recurrence
from trierl.engine.hybrid.state_manager import SPARE, PrefillStates
from trierl.engine.kernels import tolerance_of
from trierl.engine.precision import product_dtype

NOISE_SHARE = 0.01  # of the whole gradient. A state that decays at once passes on only rounding


@torch.enable_grad()
def check_recurrence(recurrence: Recurrence, trie: Trie, device: torch.device) -> None:
    """Compare it with scans of whole sequences, on the device whose kernels it will use.

    Its inputs are those of the nodes of `trie`, whose sequences all begin alike.
    """
    moved = tree_map_only(Tensor, lambda x: x.detach().to(device), vars(recurrence))
    recurrence = copy.copy(recurrence)
    vars(recurrence).update(moved)
    inputs = recurrence.inputs = [x.clone().requires_grad_() for x in recurrence.inputs]
    # A GPU's scan may multiply in TF32 whatever torch is set to.
    dtype = torch.float16 if device.type == "cuda" else product_dtype(inputs[0].dtype, device)
    tolerance = tolerance_of(dtype)

    def compare(what: str, ours: Tensor, plain: Tensor, floor: Tensor | float = 0.0) -> None:
        if not (ours.float() - plain.float()).norm() <= tolerance * (plain.float().norm() + floor):
            raise Unsupported(f"{what} differs in its {recurrence.function}")

    cut, whole = (scan_layout(trie, device, min_saving=x).run(recurrence) for x in (0, math.inf))
    compare("going on from a state", cut, whole)

    # With no loss at the first segment, all of its gradient comes back through its state.
    trunk = len(set.intersection(*map(set, trie.paths)))
    upstream = torch.ones_like(whole).cumsum(1).cos()
    upstream[:, :trunk] = 0
    ours, plain = (
        torch.cat([x[0].flatten(1).float() for x in torch.autograd.grad(y, inputs, upstream)], 1)
        for y in (cut, whole)
    )
    compare("the gradient through a state", ours[:trunk], plain[:trunk], NOISE_SHARE * plain.norm())

    with torch.no_grad():
        path = torch.as_tensor(trie.paths[0], device=device)
        compare("decoding", _decode(recurrence, path), whole.index_select(1, path[-2:]))


def _decode(recurrence: Recurrence, path: Tensor) -> Tensor:
    """Prefill a sequence but for its last two tokens, and return the outputs of decoding those."""
    inputs, spec, length = recurrence.inputs, recurrence.spec, len(path) - 2
    pool = inputs[0].new_zeros(SPARE + 1, *spec.shape, dtype=spec.dtype(inputs[0].dtype))
    stored, slot = PrefillStates({}, [(length - 1, SPARE)]), path.new_full((1,), SPARE)
    prefill = scan_layout(build_trie([(0,) * length]), path.device, cached=stored)
    layouts: list[StateLayout] = [prefill, StepLayout(slot, slot), StepLayout(slot, slot)]
    outputs = []
    for layout, nodes in zip(layouts, path.split([length, 1, 1]), strict=True):
        recurrence.inputs = [x.index_select(1, nodes) for x in inputs]
        outputs.append(layout.run(recurrence, pool))
    return torch.cat(outputs[1:], dim=1)
