"""The start-up checks of a model: that it is causal, and whether it may use the trie."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trierl.core.errors import UserError, is_out_of_memory, summarize, warn
from trierl.core.images import has_images
from trierl.core.seeds import generator
from trierl.core.trie import Tokens, Trie, build_trie
from trierl.engine.attention import AttentionSpec, Unsupported, compute_dtype
from trierl.engine.faults import check_gpu_survived
from trierl.engine.hybrid.check import check_recurrence
from trierl.engine.hybrid.hooks import HYBRID_LAYERS, STATELESS_LAYERS, StateSpecs, hybrid_layers
from trierl.engine.hybrid.layouts import scan_layout
from trierl.engine.hybrid.recurrence import Recurrence
from trierl.engine.image_inputs import stock_inputs
from trierl.engine.kernels import Kernels
from trierl.engine.layers import layer_configs
from trierl.engine.logprobs import OutputLayer
from trierl.engine.model_runner import ModelRunner
from trierl.engine.precision import FP16_OVERFLOW, product_dtype
from trierl.engine.trie_attention import trie_layout

# Of the logits' spread. It bounds the largest error in fp32, and the mean in 16 bits or TF32.
TOLERANCE, NARROW_TOLERANCE = 1e-3, 0.1
ATTENTION_LAYERS = {"full_attention", "sliding_attention"}  # of `config.layer_types`


class _RecordingLayout:
    """Plain trie attention that notes what each layer asks for."""

    def __init__(self, trie: Trie) -> None:
        self.trie = trie
        self.specs: list[AttentionSpec] = []

    def attend(
        self,
        spec: AttentionSpec,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Any,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if kv_cache != len(self.specs):  # it is given the layer's place among those that attend
            raise Unsupported("its layers do not each attend once")
        self.specs.append(spec)
        layout = trie_layout(self.trie, [spec], value.dtype, value.device)
        return layout.attend(spec, query, key, value, None, sinks)


class _RecordingStates:
    """Recurrences that are cut at every fork, and noted by layer."""

    def __init__(self, trie: Trie, layers: Iterable[int], device: torch.device) -> None:
        self._layout = scan_layout(trie, device, min_saving=0)
        self.calls: dict[int, list[Recurrence]] = {number: [] for number in layers}

    def run(self, recurrence: Recurrence, pool: Any) -> Tensor:
        self.calls[pool].append(recurrence)  # it is given the number of the layer
        return self._layout.run(recurrence)

    def check(self, layer_types: Sequence[str], trie: Trie, device: torch.device) -> None:
        for number, calls in self.calls.items():
            covered = STATELESS_LAYERS | {x.layer_type for x in calls}
            if (kind := layer_types[number]) not in covered:
                raise Unsupported(f"its {kind} layers are of a kind that cannot run a trie")
        distinct = {(type(x), x.spec): x for calls in self.calls.values() for x in calls}
        for recurrence in distinct.values():
            check_recurrence(recurrence, trie, device)


def _branching_rows(model: PreTrainedModel) -> Tensor:
    """[3, 7] tokens. The second row starts with 2 of the first's, and the third with 4."""
    vocabulary = model.config.get_text_config().vocab_size
    rows = generator(0, "exactness").integers(vocabulary, size=(3, 7))
    rows[1, :2], rows[2, :4] = rows[0, :2], rows[0, :4]
    return torch.as_tensor(rows, device=model.device)


def _gap(logits: Tensor, expected: Tensor, is_fp32: bool) -> float | None:
    """How far the logits are off, or None if rounding explains it."""
    errors = (logits - expected).abs()
    is_exact = is_fp32 and product_dtype(torch.float32, logits.device) == torch.float32
    gap, tolerance = (errors.max(), TOLERANCE) if is_exact else (errors.mean(), NARROW_TOLERANCE)
    return None if gap <= tolerance * expected.float().std() else gap.item()


@torch.no_grad()
def check_causal(model: PreTrainedModel, name: str) -> None:
    """Refuse a model that cannot run on text alone, or whose tokens see those after them."""
    rows = _branching_rows(model)
    try:
        logits = model(input_ids=rows, attention_mask=torch.ones_like(rows), use_cache=False).logits
        first, third = logits[0, :4], logits[2, :4]
    except Exception as error:  # such as for want of an image
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"{name}: {type(model).__name__} fails when given only text ({summarize(error)})"
        ) from error
    # Damaged weights and overflows have messages of their own.
    if logits.isfinite().all() and _gap(third, first, model.dtype == torch.float32):
        raise UserError(
            f"{name}: {type(model).__name__} is no causal language model: what it predicts for a "
            "token depends on the tokens after it"
        )


@torch.no_grad()
def layer_specs(
    model: PreTrainedModel, device: torch.device
) -> tuple[list[AttentionSpec], StateSpecs]:
    """Run a small branching trie against the stock forward pass, and raise if they differ.

    `device` is where the model will run. Returns what its layers need of attention and of states.
    """
    config = model.config.get_text_config()
    layer_types = list(getattr(config, "layer_types", None) or ())
    other_layers = set(layer_types) - ATTENTION_LAYERS - HYBRID_LAYERS
    if other_layers:
        raise Unsupported(f"it has {', '.join(sorted(other_layers))} layers")

    rows = _branching_rows(model)
    trie = build_trie([tuple(row) for row in rows.tolist()])
    layout = _RecordingLayout(trie)
    others = hybrid_layers(config)
    states = _RecordingStates(trie, others, model.device)
    expected = model(input_ids=rows, use_cache=False).logits
    if expected.dtype == torch.float16 and not expected.isfinite().all():
        raise UserError(FP16_OVERFLOW)
    try:
        runner = ModelRunner(model, [], Kernels(), dict.fromkeys(others, ()))
        hidden = runner.forward(
            trie.tokens,
            trie.positions,
            layout,
            range(10_000),
            states=states if others else None,
            state_pools={number: repeat(number) for number in others},
        )
        logits = OutputLayer.of(model).logits(hidden)
        states.check(layer_types, trie, device)
    except Exception as error:  # whatever a model makes of the layout, the padded path still works
        if isinstance(error, Unsupported) or is_out_of_memory(error):
            raise
        check_gpu_survived(device, "the start-up check of the trie", "--packing none")
        raise Unsupported(f"it cannot run a trie ({summarize(error)})") from error
    if not layout.specs:
        raise Unsupported("its attention cannot be replaced")

    # The probe is shorter than any real window, so windows are checked against the config.
    has_window = "sliding_attention" in layer_types or (
        not layer_types and any(getattr(x, "sliding_window", None) for x in layer_configs(config))
    )
    if has_window and not any(spec.window for spec in layout.specs):
        raise Unsupported("its sliding window is not passed to attention")
    is_fp32 = expected.dtype == torch.float32 and hidden.dtype == torch.float32
    is_fp32 &= not (others and hidden.is_cuda)  # where a scan's kernels may multiply in TF32
    gap = _gap(torch.stack([logits[path] for path in trie.paths]), expected, is_fp32)
    if gap:
        raise Unsupported(f"its logits on a trie are off by {gap:.2g}")
    return layout.specs, {number: [x.spec for x in calls] for number, calls in states.calls.items()}


def runs_on_trie(runner: ModelRunner, prompts: Iterable[Tokens]) -> bool:
    """May these prompts use the trie? The first image is checked, so text alone pays nothing."""
    vision = runner.vision
    if not runner.specs or not vision or vision.runs_on_trie:
        return bool(runner.specs)
    prompt = next(filter(has_images, prompts), None)
    if prompt and vision.runs_on_trie is None:
        try:
            _check_image(runner, prompt)
            vision.runs_on_trie = True
        except Unsupported as reason:
            name = type(runner.model).__name__
            warn(f"with images, {name} falls back to the slower --packing none: {reason}")
            vision.runs_on_trie = False
    return not prompt or bool(vision.runs_on_trie)


@torch.no_grad()
def _check_image(runner: ModelRunner, prompt: Tokens) -> None:
    """Run the prompt's first image in a branching trie and through the stock model's tower."""
    model, vision = runner.model, runner.vision
    assert vision
    _, places = next(vision.spans(prompt))
    start = prompt[: places[-1] + 2]  # with the token that closes the image
    rows = [start + tuple(ending) for ending in _branching_rows(model).tolist()]
    trie = build_trie(rows)
    tokens = torch.tensor(rows[:1], device=model.device)
    with stock_inputs(model, vision, tokens) as inputs:
        expected = model.base_model(**inputs, use_cache=False).last_hidden_state[0]
    plain = ModelRunner(model, runner.specs, Kernels(), runner.state_specs, vision)
    try:
        hidden, _ = plain.run_trie(trie)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        check_gpu_survived(model.device, "the check of images on the trie", "--packing none")
        raise Unsupported(f"it cannot take its tower's output ({summarize(error)})") from error
    is_fp32 = compute_dtype(model) == torch.float32 and not (runner.state_specs and hidden.is_cuda)
    gap = _gap(hidden[trie.paths[0]], expected, is_fp32)
    if gap:
        raise Unsupported(f"its hidden states on a trie are off by {gap:.2g}")
