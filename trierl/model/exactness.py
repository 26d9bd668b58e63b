"""The start-up check that decides whether a model may use the trie."""

import torch
from transformers import PreTrainedModel

from trierl.core.errors import summarize
from trierl.core.seeds import generator
from trierl.core.trie import build_trie
from trierl.model.attention import node_logits, run_nodes
from trierl.model.blocks import trie_layout

TOLERANCE = 1e-3  # of the logits' spread; fp32 rounding stays well below it


@torch.no_grad()
def why_trie_is_inexact(model: PreTrainedModel) -> str | None:
    """Run a small branching trie against the stock forward pass. None means that they agree."""
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    if other_layers := layer_types - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(other_layers))} layers"

    rows = generator(0, "exactness").integers(config.vocab_size, size=(3, 7))
    rows[1, :2], rows[2, :4] = rows[0, :2], rows[0, :4]
    trie = build_trie([tuple(row) for row in rows.tolist()])
    layout = trie_layout(trie, model.device)
    expected = model(input_ids=torch.as_tensor(rows, device=model.device), use_cache=False).logits
    try:
        logits = node_logits(model, run_nodes(model, trie.tokens, trie.positions, layout))
    except Exception as error:  # whatever a model makes of the layout, the padded path still works
        return f"it cannot run a trie ({summarize(error)})"
    if not layout.layer_windows:
        return "its attention cannot be replaced"

    # The probe is shorter than any real window, so windows are checked against the config.
    has_window = "sliding_attention" in layer_types or (
        not layer_types and getattr(config, "sliding_window", None)
    )
    if has_window and not any(layout.layer_windows):
        return "its sliding window is not passed to attention"
    difference = (torch.stack([logits[path] for path in trie.paths]) - expected).abs().max()
    if not difference <= TOLERANCE * expected.std():
        return f"its logits on a trie are off by {difference:.2g}"
    return None
