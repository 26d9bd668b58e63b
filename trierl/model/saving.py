"""Writing a policy as a folder that stock transformers, peft and older readers load alike."""

import copy
import json
from pathlib import Path
from typing import Any

import torch

from trierl.model import lora
from trierl.model.policy import Policy


def save_merged(policy: Policy, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    """The class, keys and files of the model that came in, with any adapter merged."""
    model, config = policy.model, copy.deepcopy(policy.model.config)
    vars(config).pop("quantization_config", None)
    # An empty model of the saved type: the live one's config would have a reader round the weights.
    with torch.device("meta"):
        stock = type(model)._from_config(config, dtype=dtype)
    stock._weight_conversions = getattr(model, "_weight_conversions", None)  # to the source's keys
    stock.generation_config = model.generation_config
    stock.save_pretrained(folder, state_dict=lora.merged_weights(model, dtype))
    # Written as it is, as `save_pretrained` refuses settings that many published models have.
    policy.serving_config.to_json_file(folder / "generation_config.json")
    for name, content in policy.processor_files.items():
        (folder / name).write_bytes(content)
    settings = json.loads((folder / "config.json").read_bytes())
    for part in (settings, settings.get("text_config") or {}):
        part.update(_older_keys(part))
    (folder / "config.json").write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


def _older_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """RoPE as transformers 4 reads it. Without these, it silently takes its own defaults."""
    if not (rope := settings.get("rope_parameters")):
        return {}
    older = {}
    if "full_attention" in rope:  # Gemma 3 has a base for each kind of layer
        older["rope_local_base_freq"] = (rope.get("sliding_attention") or {}).get("rope_theta")
        rope = rope["full_attention"] or {}
    older |= {name: rope.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    if settings.get("model_type") == "gpt_neox":
        older = {
            "rotary_emb_base": older["rope_theta"],
            "rotary_pct": older["partial_rotary_factor"],
        }
    if rope.get("rope_type", "default") != "default":
        older["rope_scaling"] = rope
    return {name: value for name, value in older.items() if value is not None}
