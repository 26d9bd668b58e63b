"""Writing a policy as a folder that stock transformers, peft and older readers load alike."""

import copy
import json
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from trierl.engine.layers import layer_configs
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
    weights = lora.merged_weights(model, dtype)
    if missing := [name for name, _ in stock.named_parameters() if name not in weights]:
        # A reader would fill them with random numbers.
        raise ValueError(f"the merged model lacks {len(missing)} weights, such as {missing[0]}")
    stock.save_pretrained(folder, state_dict=weights)
    # Written as it is, as `save_pretrained` refuses settings that many published models have.
    policy.serving_config.to_json_file(folder / "generation_config.json")
    for name, content in policy.processor_files.items():
        (folder / name).write_bytes(content)
    settings = json.loads((folder / "config.json").read_bytes())
    settings = _for_older_readers(settings, type(config))
    (folder / "config.json").write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


def _for_older_readers(settings: dict[str, Any], kind: type[PreTrainedConfig]) -> dict[str, Any]:
    """A config with its older keys added, unless today's transformers would then misread it.

    A model that came after those keys, such as Gemma 4, may take them for its own.
    """

    def rope_as_read(written: dict[str, Any]) -> Any:
        config = kind.from_dict(copy.deepcopy(written))
        return [getattr(x, "rope_parameters", None) for x in layer_configs(config)]

    both = copy.deepcopy(settings)
    for part in (both, both.get("text_config") or {}):
        part.update(_older_keys(part))
    with suppress(Exception), warnings.catch_warnings():  # each config class raises its own types
        warnings.simplefilter("ignore")  # about the very keys that are being tried
        if rope_as_read(both) == rope_as_read(settings):
            return both
    return settings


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
