"""LoRA through peft, inside the stock model, so that everything else runs on it unchanged."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trierl.core.errors import UserError, summarize
from trierl.core.extras import require

ADAPTER_CONFIG = "adapter_config.json"


def add_lora(
    model: PreTrainedModel, rank: int, alpha: float, targets: list[str], seed: int
) -> None:
    """Freeze the model, and add adapters that start as no change. No targets means all linear."""
    require("peft", "--lora_rank")
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=targets or "all-linear",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
    )
    base = model.name_or_path  # empty for a preset
    config.base_model_name_or_path = (
        str(Path(base).resolve()) if base and Path(base).is_dir() else base
    )
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # peft warns of settings that it then puts right
        torch.default_generator.manual_seed(seed)
        try:
            inject_adapter_in_model(config, model)
        except ValueError as error:
            raise UserError(f"--lora_targets: {summarize(error)}") from error
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if any(hasattr(layer, "base_layer") for layer in ends):
        raise UserError("--lora_targets: the embeddings and the output layer cannot be adapted")
    model.eval()


def has_lora(model: PreTrainedModel) -> bool:
    return hasattr(model, "peft_config")


def is_adapter_weight(name: str) -> bool:
    return ".lora_" in name


def adapter_weights(model: PreTrainedModel) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.state_dict().items() if is_adapter_weight(name)}


@torch.no_grad()
def merged_weights(model: PreTrainedModel) -> dict[str, Tensor]:
    """The state dict of a stock model that computes the same. `model` is not changed."""
    weights = model.state_dict()
    if not has_lora(model):
        return weights
    modules: dict[str, Any] = dict(model.named_modules())
    merged = {}
    for name, weight in weights.items():
        owner, is_wrapped, leaf = name.partition(".base_layer.")
        if is_wrapped and leaf == "weight":
            weight = (weight + modules[owner].get_delta_weight("default")).cpu()
        if not is_adapter_weight(name):
            merged[name.replace(".base_layer.", ".")] = weight
    return merged


def save_adapter(model: Any, folder: Path) -> None:
    """The adapter alone, as `PeftModel.from_pretrained` reads it."""
    folder.mkdir()
    model.peft_config["default"].save_pretrained(str(folder))
    weights = {
        "base_model.model." + name.replace(".default.", "."): weight.cpu().contiguous()
        for name, weight in adapter_weights(model).items()
    }
    save_file(weights, folder / "adapter_model.safetensors")


def adapter_base(folder: Path) -> str | None:
    """If the folder holds only a peft adapter, the model that it belongs to."""
    if (folder / "config.json").is_file() or not (folder / ADAPTER_CONFIG).is_file():
        return None
    try:
        base = json.loads((folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder / ADAPTER_CONFIG}: damaged ({summarize(error)})") from error
    if not isinstance(base, str) or not base or Path(base).resolve() == folder.resolve():
        raise UserError(
            f"{folder}: the adapter names no base model, as that of a preset cannot; use the "
            "merged model in the folder above"
        )
    return base


def merge_adapter(model: PreTrainedModel, folder: Path) -> PreTrainedModel:
    require("peft", f"the adapter in {folder}")
    from peft import PeftModel

    try:
        merged = PeftModel.from_pretrained(model, str(folder)).merge_and_unload()
    except Exception as error:  # peft and each file format raise their own types
        raise UserError(f"{folder}: the adapter does not load ({summarize(error)})") from error
    vars(merged).pop("peft_config", None)
    return merged.requires_grad_(True)
