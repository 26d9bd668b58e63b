"""LoRA through peft, inside the stock model, so that everything else runs on it unchanged."""

import copy
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trierl.core.errors import UserError, summarize
from trierl.core.extras import require
from trierl.model.quantization import dequantized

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
    for name, weight in model.named_parameters():
        if is_adapter_weight(name):  # peft gave them the type of the base
            weight.data = weight.data.float()
    model.eval()


def has_lora(model: PreTrainedModel) -> bool:
    return hasattr(model, "peft_config")


def is_adapter_weight(name: str) -> bool:
    return ".lora_" in name


def adapter_weights(model: PreTrainedModel) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.state_dict().items() if is_adapter_weight(name)}


def _adapted_layers(model: PreTrainedModel) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "base_layer")}


def _merged(layer: Any) -> Tensor:
    """In fp32: in bf16, the sum would round away much of a small update."""
    return dequantized(layer.base_layer.weight).float() + layer.get_delta_weight("default")


@torch.no_grad()
def merged_weights(model: PreTrainedModel) -> dict[str, Tensor]:
    """The state dict of a stock model that computes the same. `model` is not changed."""
    weights = model.state_dict()
    if not has_lora(model):
        return weights
    modules: dict[str, Any] = dict(model.named_modules())
    merged = {}
    for name, weight in weights.items():
        if is_adapter_weight(name) or ".weight." in name:  # the second is a 4-bit weight's scales
            continue
        owner, _, leaf = name.rpartition(".")
        if leaf == "weight" and owner.endswith(".base_layer"):
            weight = _merged(modules[owner.removesuffix(".base_layer")]).cpu()
        elif leaf == "weight" and hasattr(modules[owner].weight, "quant_state"):
            weight = dequantized(modules[owner].weight).cpu()
        if leaf == "weight" and getattr(modules[owner], "source_cls", None) is Conv1D:
            weight = weight.T.contiguous()  # 4-bit loading turned it into a linear layer
        merged[name.replace(".base_layer.", ".")] = weight
    return merged


def can_merge(model: PreTrainedModel) -> bool:
    layers = _adapted_layers(model).values()
    return bool(layers) and all(type(x.base_layer) in (nn.Linear, Conv1D) for x in layers)


def without_adapters(model: PreTrainedModel) -> PreTrainedModel:
    """A stock model with its own copy of each adapted weight, for `adapted_weights` to fill."""
    shared: dict[int, Any] = {id(weight): weight for weight in model.parameters()}
    for layer in _adapted_layers(model).values():
        base, weight = layer.base_layer, layer.base_layer.weight
        values = weight.detach().clone()
        shared[id(layer)] = copy.deepcopy(base, {**shared, id(weight): nn.Parameter(values, False)})
    stock = copy.deepcopy(model, shared)
    del stock.peft_config
    return stock


@torch.no_grad()
def adapted_weights(model: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
    """Each adapted weight under its stock name, merged from the clean base, one at a time."""
    for name, layer in _adapted_layers(model).items():
        yield f"{name}.weight", _merged(layer)


def save_merged(model: PreTrainedModel, folder: Path) -> None:
    """A folder that stock transformers loads, with any adapter merged in."""
    stock = model
    if has_lora(model):  # the config of a bf16 or 4-bit base would round the sum on loading
        config = copy.deepcopy(model.config)
        vars(config).pop("quantization_config", None)
        with torch.device("meta"):
            stock = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        stock.generation_config = model.generation_config
    stock.save_pretrained(folder, state_dict=merged_weights(model))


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


def load_adapter(model: PreTrainedModel, folder: Path, *, merge: bool) -> PreTrainedModel:
    """The model with the adapter merged in, or else beside its weights and ready to train."""
    require("peft", f"the adapter in {folder}")
    from peft import PeftModel

    if has_lora(model):
        raise UserError(f"{folder}: its base is an adapter too, and 4-bit weights take only one")
    try:
        adapted = PeftModel.from_pretrained(model, str(folder), is_trainable=not merge)
        model = adapted.merge_and_unload() if merge else adapted.get_base_model()
    except Exception as error:  # peft and each file format raise their own types
        raise UserError(f"{folder}: the adapter does not load ({summarize(error)})") from error
    if merge:
        vars(model).pop("peft_config", None)
        return model.requires_grad_(True)
    trained = (name for name, weight in model.named_parameters() if weight.requires_grad)
    if not all(".lora_A." in name or ".lora_B." in name for name in trained):
        raise UserError(f"{folder}: --load_in_4bit takes plain LoRA adapters only")
    return model


def check_same_shape(model: Any, rank: int, alpha: float | None, targets: list[str]) -> None:
    """A 4-bit model's adapter is trained further, as merging would round it away."""
    config = model.peft_config["default"]
    adapted = {name.rpartition(".")[2] for name in _adapted_layers(model)}
    has_targets = not targets or {name.rpartition(".")[2] for name in targets} == adapted
    if rank != config.r or alpha not in (None, config.lora_alpha) or not has_targets:
        raise UserError(
            "--load_in_4bit goes on training the starting model's adapter: pass its --lora_rank "
            f"{config.r}, and no other --lora_alpha or --lora_targets"
        )
