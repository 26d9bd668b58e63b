"""What a model's folder or hub id holds: an adapter, a multimodal model, or something unusable."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto import modeling_auto
from transformers.utils import cached_file

from trierl.core.errors import UserError, is_out_of_memory, summarize
from trierl.core.lineage import find_model
from trierl.core.run_folder import locate_model, read_record
from trierl.model.presets import PRESETS

ADAPTER_CONFIG, BASE_FILE = "adapter_config.json", "base.json"
PROCESSOR_FILES = [f"{x}_config.json" for x in ("processor", "preprocessor", "video_preprocessor")]
QUANTIZED = (
    "its weights are quantized in a way that cannot be trained here: use the unquantized model, "
    "with --lora_rank and --load_in_4bit if memory is short"
)


def _file(location: str, name: str) -> Path | None:
    """Of a folder or a hub model, if it has that file."""
    with suppress(OSError, ValueError):
        if found := cached_file(location, name):
            return Path(found)
    return None


def adapter_folder(source: str) -> Path | None:
    """The folder on this machine, if `source` is only a peft adapter."""
    location = locate_model(source)
    if Path(location).is_file() or (source in PRESETS and not Path(source).is_dir()):
        return None
    if _file(location, "config.json") or not _file(location, ADAPTER_CONFIG):
        return None
    if Path(location).is_dir():
        return Path(location)
    with reading(location):
        files = ["adapter_*", "tokenizer*", "chat_template*", BASE_FILE]
        return Path(snapshot_download(location, allow_patterns=files))


def adapter_base(folder: Path) -> str:
    """The model that the adapter belongs to. One of ours knows it by its content."""
    try:
        base = json.loads((folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder / ADAPTER_CONFIG}: damaged ({summarize(error)})") from error
    if not isinstance(base, str) or not base or Path(base).resolve() == folder.resolve():
        raise UserError(
            f"{folder}: the adapter names no base model, as that of a preset cannot; use the "
            "merged model in the folder above"
        )
    record = read_record(folder / BASE_FILE) if (folder / BASE_FILE).is_file() else {}
    return find_model(base, record.get("checksum"), folder)


def model_class(config: PreTrainedConfig, keep_vision: bool) -> Any:
    wrappers = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    is_multimodal = config.model_type in wrappers and hasattr(config, "vision_config")
    return AutoModelForImageTextToText if keep_vision and is_multimodal else AutoModelForCausalLM


def language_model(model: PreTrainedModel) -> nn.Module:
    """The part that text runs through, which for most models is all of it."""
    return model.get_decoder() if hasattr(model.config, "vision_config") else model


def freeze_vision(model: PreTrainedModel) -> None:
    """Text gives it no gradient, and weight decay would still shrink it."""
    own = {*language_model(model).parameters(), *model.get_output_embeddings().parameters()}
    for weight in model.parameters():
        if weight not in own:
            weight.requires_grad_(False)


def resize_embeddings(model: PreTrainedModel, rows: int, *, mean_resizing: bool) -> None:
    """On the CPU, so that a seed gives the same new rows on any device."""
    device = model.device
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.cpu()
    model.resize_token_embeddings(rows, mean_resizing=mean_resizing)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.to(device)


def processor_files(model: PreTrainedModel) -> dict[str, bytes]:
    names = PROCESSOR_FILES if hasattr(model.config, "vision_config") else []
    found = {name: _file(str(model.name_or_path), name) for name in names}
    return {name: path.read_bytes() for name, path in found.items() if path}


@contextmanager
def reading(location: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each file format and the hub client raise their own types
        if is_out_of_memory(error):
            raise
        raise UserError(f"{location}: {_cause(location)} ({summarize(error)})") from error


def _cause(location: str) -> str:
    config: Any = {}
    with suppress(ValueError):
        config = json.loads(path.read_bytes()) if (path := _file(location, "config.json")) else {}
    kind = config.get("model_type") if isinstance(config, dict) else None
    known = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
    if kind and kind not in known | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys():
        return (
            f"{kind!r} is no causal language model that this transformers has without remote code"
        )
    if kind and config.get("quantization_config"):
        return QUANTIZED
    if Path(location).is_dir():
        return "the model folder is damaged or incomplete"
    return f"not a folder, a preset ({', '.join(PRESETS)}) or a hub model within reach"
