"""The start-up check that decides whether a model may use the trie, and finds its attention."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trierl.core.errors import UserError, is_out_of_memory, summarize
from trierl.core.seeds import generator
from trierl.core.trie import Trie, build_trie
from trierl.engine.attention import AttentionSpec
from trierl.engine.kernels import Kernels
from trierl.engine.logprobs import OutputLayer
from trierl.engine.model_runner import ModelRunner
from trierl.engine.precision import FP16_OVERFLOW
from trierl.engine.trie_attention import trie_layout

# Of the logits' spread. In fp32 it bounds the largest error, and in 16 bits the typical one.
TOLERANCE, NARROW_TOLERANCE = 1e-3, 0.1


class Unsupported(Exception):
    """Its message says why a trie would give other results than the stock model."""


class _RecordingLayout:
    """Plain trie attention that notes what each layer asks for."""

    def __init__(self, trie: Trie) -> None:
        self.trie = trie
        self.specs: list[AttentionSpec] = []

    def attend(
        self, spec: AttentionSpec, query: Tensor, key: Tensor, value: Tensor, kv_cache: Any
    ) -> Tensor:
        if kv_cache != len(self.specs):  # it is given the number of the layer
            raise Unsupported("its layers do not each attend once")
        self.specs.append(spec)
        layout = trie_layout(self.trie, [spec], value.dtype, value.device)
        return layout.attend(spec, query, key, value)


@torch.no_grad()
def attention_specs(model: PreTrainedModel) -> list[AttentionSpec]:
    """Run a small branching trie against the stock forward pass, and raise if they differ."""
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    if other_layers := layer_types - {"full_attention", "sliding_attention"}:
        raise Unsupported(f"it has {', '.join(sorted(other_layers))} layers")

    rows = generator(0, "exactness").integers(config.vocab_size, size=(3, 7))
    rows[1, :2], rows[2, :4] = rows[0, :2], rows[0, :4]
    trie = build_trie([tuple(row) for row in rows.tolist()])
    layout = _RecordingLayout(trie)
    expected = model(input_ids=torch.as_tensor(rows, device=model.device), use_cache=False).logits
    if expected.dtype == torch.float16 and not expected.isfinite().all():
        raise UserError(FP16_OVERFLOW)
    try:
        runner = ModelRunner(model, [], Kernels())
        hidden = runner.forward(trie.tokens, trie.positions, layout, range(10_000))
        logits = OutputLayer.of(model).logits(hidden)
    except Exception as error:  # whatever a model makes of the layout, the padded path still works
        if isinstance(error, Unsupported) or is_out_of_memory(error):
            raise
        raise Unsupported(f"it cannot run a trie ({summarize(error)})") from error
    if not layout.specs:
        raise Unsupported("its attention cannot be replaced")

    # The probe is shorter than any real window, so windows are checked against the config.
    has_window = "sliding_attention" in layer_types or (
        not layer_types and getattr(config, "sliding_window", None)
    )
    if has_window and not any(spec.window for spec in layout.specs):
        raise Unsupported("its sliding window is not passed to attention")
    errors = (torch.stack([logits[path] for path in trie.paths]) - expected).abs()
    is_fp32 = expected.dtype == torch.float32 and hidden.dtype == torch.float32
    difference = errors.max() if is_fp32 else errors.mean()
    if not difference <= (TOLERANCE if is_fp32 else NARROW_TOLERANCE) * expected.float().std():
        raise Unsupported(f"its logits on a trie are off by {difference:.2g}")
    return layout.specs
