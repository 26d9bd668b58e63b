"""LoRA through peft, inside the stock model, so that everything else runs on it unchanged."""

import copy
import json
import re
import warnings
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from trierl.core.errors import UserError, summarize, warn
from trierl.core.extras import require
from trierl.core.lineage import weights_checksum
from trierl.core.migrations import FORMAT_VERSION
from trierl.engine.layers import language_model
from trierl.model.quantization import dequantized
from trierl.model.sharding import whole
from trierl.model.sources import ADAPTER_CONFIG, BASE_FILE, resize_embeddings, token_layers

ADAPTER_WEIGHTS = "adapter_model.safetensors"
# A state-space layer's output, whose weight is used without calling it, and Gemma 4's router.
NOT_ADAPTED = re.compile(r"((mamba|mixer)\.out_proj|\.router\.proj)$")


def add_lora(
    model: PreTrainedModel, rank: int, alpha: float, targets: list[str], seed: int
) -> None:
    """Freeze the model, and add adapters that start as no change. No targets means all linear."""
    require("peft", "--lora_rank")
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules="all-linear" if targets == ["all-linear"] else _targets(model, targets),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
    )
    base = model.name_or_path or ""  # empty for a preset
    if Path(base, ADAPTER_CONFIG).is_file() and not Path(base, "config.json").is_file():
        warn(f"the new adapter goes on top of {base}, so peft cannot load it: use the merged model")
        base = ""
    config.base_model_name_or_path = _absolute(base)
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
    vars(model)["base_checksum"] = weights_checksum(base) if base else None
    model.eval()


def _targets(model: PreTrainedModel, named: list[str]) -> list[str]:
    """The language model's linear layers, or those of them that are named.

    Routers and fused experts are left out, as they are not plain linear layers. But peft adds the
    experts of some models, such as DeepSeek's and GLM's, when a dense layer has their names.
    """
    own, head = set(language_model(model).modules()), model.get_output_embeddings()
    layers = [
        name
        for name, layer in model.named_modules()
        if type(layer).__name__ in ("Linear", "Conv1D", "Linear4bit", "FalconLinear")
        if layer in own and layer is not head and not NOT_ADAPTED.search(name)
    ]
    found = {x: [name for name in layers if f".{name}".endswith(f".{x}")] for x in named}
    if missing := [x for x in named if not found[x]]:
        known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
        raise UserError(f"--lora_targets {missing[0]}: expected some of {known}")
    chosen = [name for names in found.values() for name in names] or layers
    # By their last names where that is the same, as inference servers expect.
    short = list(dict.fromkeys(name.rpartition(".")[2] for name in chosen))
    by_short = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in short}
    return short if by_short == set(chosen) else chosen


def has_lora(model: PreTrainedModel) -> bool:
    return hasattr(model, "peft_config")


def is_adapter_weight(name: str) -> bool:
    return ".lora_" in name


def adapter_weights(model: PreTrainedModel) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.state_dict().items() if is_adapter_weight(name)}


def _adapted_layers(model: PreTrainedModel) -> dict[str, Any]:
    """peft's wrappers, each under the stock name of the weight that it adapts."""
    return {
        f"{_stock_name(name)}.{_weight_name(layer)}": layer
        for name, layer in model.named_modules()
        if hasattr(layer, "base_layer")
    }


def _stock_name(name: str) -> str:
    return name.replace(".base_layer", "")


def _weight_name(layer: Any) -> str:
    """Fused experts have several weights, and a wrapper for each, one inside the other."""
    return getattr(layer, "parameter_name", "weight")


def _merged(layer: Any) -> Tensor:
    """In fp32: in bf16, the sum would round away much of a small update."""
    weight = getattr(layer.get_base_layer(), _weight_name(layer))
    return dequantized(weight).float() + layer.get_delta_weight("default")


def _base_state(model: PreTrainedModel) -> dict[str, Tensor]:
    return {
        name: weight
        for name, weight in model.state_dict().items()
        if not is_adapter_weight(name)
        if ".weight." not in name  # a 4-bit weight's scales
    }


def base_weights(model: PreTrainedModel) -> dict[str, Tensor]:
    """The weights as they are stored, under the names of `merged_weights`. Nothing is copied."""
    return {_stock_name(name): weight for name, weight in _base_state(model).items()}


@torch.no_grad()
def merged_weights(
    model: PreTrainedModel, dtype: torch.dtype | None = None, only: Container[str] | None = None
) -> dict[str, Tensor]:
    """The state dict of a stock model that computes the same, or `only` those names of it.

    `model` is not changed.
    """
    modules: dict[str, Any] = dict(model.named_modules())
    adapted, merged = _adapted_layers(model), {}
    converted: dict[tuple, Tensor] = {}  # by storage, so that tied weights stay one tensor
    for name, weight in _base_state(model).items():
        if only is not None and _stock_name(name) not in only:
            continue
        owner, _, leaf = name.rpartition(".")
        stored, layer = (weight.data_ptr(), weight.shape), modules.get(owner)
        if _stock_name(name) in adapted:
            weight = _merged(adapted[_stock_name(name)]).cpu()
        elif leaf == "weight" and hasattr(getattr(layer, "weight", None), "quant_state"):
            weight = dequantized(modules[owner].weight).cpu()
        if leaf == "weight" and getattr(layer, "source_cls", None) is Conv1D:
            weight = weight.T.contiguous()  # 4-bit loading turned it into a linear layer
        # A narrower base stays as it is, as reading it widens it exactly.
        if dtype not in (None, torch.float32) and weight.is_floating_point():
            weight = converted.setdefault(stored, weight.to("cpu", dtype))
        merged[_stock_name(name)] = weight
    return merged


def _is_on_linear_layers(model: PreTrainedModel) -> bool:
    """Fused experts count as such. The embeddings and the output layer do not."""
    return not hasattr(model.get_output_embeddings(), "base_layer") and all(
        isinstance(layer.base_layer, nn.Linear | Conv1D) or hasattr(layer, "parameter_name")
        for layer in _adapted_layers(model).values()
    )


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
        yield name, _merged(layer)


@torch.no_grad()
def checkpoint_weights(
    model: PreTrainedModel, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """Every weight as a checkpoint names it, one at a time, with adapters merged on `device`.

    Under FSDP, every rank must take them all.
    """
    adapted = _adapted_layers(model)
    # On a CPU, an external sampler's output layer is untied, and needs its own copy.
    stored = dict(model.named_parameters(remove_duplicate=device.type != "cpu"))
    for name, buffer in model.named_buffers():  # such as a router's bias
        owner, _, leaf = name.rpartition(".")
        if leaf not in model.get_submodule(owner)._non_persistent_buffers_set:
            stored[name] = buffer  # type: ignore[assignment]
    for name, shard in stored.items():
        if is_adapter_weight(name):
            continue
        weight = whole(shard.detach())
        layer = adapted.get(_stock_name(name))
        if layer and hasattr(layer, "parameter_name"):
            weight = whole(layer.get_delta_weight("default")).to(device).float() + weight.to(device)
        elif layer:
            down, up = (
                whole(x["default"].weight).to(device).float() for x in (layer.lora_A, layer.lora_B)
            )
            delta = up @ down * layer.scaling["default"]
            weight = (delta.T if layer.fan_in_fan_out else delta) + weight.to(device)
        yield from revert_weight_conversion(model, {_stock_name(name): weight}).items()


def has_named_base(model: Any) -> bool:
    """Can the model be rebuilt from its adapter's folder alone?"""
    return has_lora(model) and bool(model.peft_config["default"].base_model_name_or_path)


def save_adapter(model: Any, folder: Path) -> None:
    """The adapter alone, as `PeftModel.from_pretrained` reads it."""
    folder.mkdir(parents=True, exist_ok=True)
    model.peft_config["default"].save_pretrained(str(folder))
    weights = {name.replace(".default.", "."): x for name, x in adapter_weights(model).items()}
    if getattr(model, "has_new_tokens", False):  # which the base lacks
        tables = token_layers(model)
        weights |= {f"{name}.weight": x.weight for name, x in model.named_modules() if x in tables}
    copies = {
        f"base_model.model.{name}": x.detach().to("cpu", copy=True) for name, x in weights.items()
    }
    save_file({name: x.contiguous() for name, x in copies.items()}, folder / ADAPTER_WEIGHTS)
    record = {"format_version": FORMAT_VERSION, "checksum": getattr(model, "base_checksum", None)}
    (folder / BASE_FILE).write_text(json.dumps(record) + "\n")


def load_adapter(model: Any, folder: Path, tokens: int, *, merge: bool) -> PreTrainedModel:
    """The model with the adapter merged in, or else beside its weights and ready to train."""
    require("peft", f"the adapter in {folder}")
    from peft import PeftModel

    if has_lora(model):
        raise UserError(f"{folder}: its base is an adapter too, and 4-bit weights take only one")
    base, frozen = model.name_or_path, [x for x in model.parameters() if not x.requires_grad]
    try:
        _fit_embeddings(model, folder, tokens)
        adapted = PeftModel.from_pretrained(model, str(folder), is_trainable=not merge)
        model = adapted.merge_and_unload() if merge else adapted.get_base_model()
    except Exception as error:  # peft and each file format raise their own types
        raise UserError(f"{folder}: the adapter does not load ({summarize(error)})") from error
    if merge:
        vars(model).pop("peft_config", None)
        # A new adapter's base is this sum, which a run of ours has saved in the folder above.
        is_beside = folder.name == "adapter" and (folder.parent / "config.json").is_file()
        model.name_or_path = str(folder.parent if is_beside else folder)
        model.requires_grad_(True)
        for weight in frozen:
            weight.requires_grad_(False)
        return model
    trained = (name for name, weight in model.named_parameters() if weight.requires_grad)
    if not all(
        ".lora_A." in name or ".lora_B." in name for name in trained
    ) or not _is_on_linear_layers(model):
        raise UserError(
            f"{folder}: only a plain LoRA adapter can be trained further or used in 4 bits; "
            "--no-continue_adapter merges it"
        )
    model.peft_config["default"].base_model_name_or_path = _absolute(base)
    vars(model)["base_checksum"] = weights_checksum(base)
    return model


def _fit_embeddings(model: Any, folder: Path, tokens: int) -> None:
    """Give them the adapter's number of rows. Untie them if it changes just one of the two."""
    shapes = {}
    if (folder / ADAPTER_WEIGHTS).is_file():
        with safe_open(folder / ADAPTER_WEIGHTS, "pt") as file:
            shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    names = [name for name, layer in model.named_modules() if layer in (embedding, head)]
    own = {key: x for key, x in shapes.items() if any(f".{name}." in key for name in names)}
    rows = next((x[0] for key, x in own.items() if not is_adapter_weight(key)), None)
    if (rows := rows or max(tokens, len(embedding.weight))) != len(embedding.weight):
        resize_embeddings(model, rows, mean_resizing=False)
    vars(model)["has_new_tokens"] = bool(own)
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    if own and (config.get("modules_to_save") or any(map(is_adapter_weight, own))):
        head = model.get_output_embeddings()
        head.weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = (
            False
        )


def _absolute(base: str) -> str:
    return str(Path(base).resolve()) if base and Path(base).is_dir() else base


def has_shape(folder: Path | None, rank: int, alpha: float | None, targets: list[str]) -> bool:
    """Is the adapter in this folder the one that these flags describe?"""
    with suppress(OSError, ValueError, KeyError, TypeError):  # loading it says what is wrong
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes()) if folder else {}
        return _is_same_shape(config, rank, alpha, targets)
    return False


def _is_same_shape(config: Any, rank: int, alpha: float | None, targets: list[str]) -> bool:
    own, wanted = (
        {x.rpartition(".")[2] for x in names} for names in (config["target_modules"], targets)
    )
    return rank == config["r"] and alpha in (None, config["lora_alpha"]) and wanted in (set(), own)


def check_same_shape(model: Any, rank: int, alpha: float | None, targets: list[str]) -> None:
    """A 4-bit model's adapter is trained further, as merging would round it away."""
    config = model.peft_config["default"]
    if not _is_same_shape(vars(config), rank, alpha, targets):
        raise UserError(
            "--load_in_4bit goes on training the starting model's adapter: pass its --lora_rank "
            f"{config.r}, and no other --lora_alpha or --lora_targets"
        )
