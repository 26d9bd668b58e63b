"""A model that a Python caller has already loaded, saved as a folder that a run can start from."""

import copy
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from transformers import AutoTokenizer

from trierl.config import LoRAConfig
from trierl.core.errors import UserError, note
from trierl.core.lineage import weights_checksum
from trierl.core.run_folder import ORIGIN_FILE, Origin
from trierl.model import lora
from trierl.model.loading import quiet_transformers
from trierl.model.sources import BASE_FILE, processor_files, save_processor
from trierl.run.checkpoints import atomic, write_record

BASE_FOLDER = "base"  # inside the folder of an adapter that is to be trained


def rank_to_train(model: Any) -> int | None:
    """The rank of the model's adapter, if it has one whose weights need gradients."""
    configs = getattr(model, "peft_config", {})
    weights = model.named_parameters() if configs else ()
    trained = [name for name, weight in weights if weight.requires_grad]
    if not any(f".{adapter}." in f"{name}." for name in trained for adapter in configs):
        return None
    if len(configs) > 1 or not all(".lora_A." in x or ".lora_B." in x for x in trained):
        raise UserError(
            "model_name: only a model with one plain LoRA adapter can have that adapter trained; "
            "lora_rank=0 merges it, and trains every weight"
        )
    (config,) = configs.values()
    return config.r


def save_loaded_model(
    folder: Path, model: Any, tokenizer: Any, config: LoRAConfig | None = None
) -> None:
    """Save the model, which is left as it was. `config` is that of the run that will train it.

    An adapter that the run trains stays apart from its base. Any other is merged.
    """
    if not hasattr(model, "save_pretrained"):
        raise UserError(f"expected a checkpoint or a transformers model, got {model!r:.60}")
    if getattr(model, "is_quantized", False):
        raise UserError("the loaded model is quantized: give its name, and load_in_4bit=True")
    if folder.exists() and not (folder / ORIGIN_FILE).is_file():
        raise UserError(f"{folder} is in the way of the starting model: choose another output_dir")
    try:
        tokenizer = tokenizer or AutoTokenizer.from_pretrained(model.name_or_path)
    except (OSError, ValueError) as error:
        raise UserError("the loaded model has no tokenizer beside it: pass tokenizer=") from error
    keeps_adapter = config is not None and _trains_its_adapter(model, config)
    if keeps_adapter:
        note("the loaded adapter is trained; lora_rank=0 would merge it, and train every weight")
    elif hasattr(model, "merge_and_unload"):  # peft's
        note("the loaded adapter is merged into its base")
        model = copy.deepcopy(model).merge_and_unload()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with atomic(folder) as partial, quiet_transformers():
        if keeps_adapter:
            _write_adapter_and_base(partial, model, tokenizer, folder.resolve())
        else:
            _write_model(partial, model)
            _finish(partial, tokenizer)


def _trains_its_adapter(model: Any, config: LoRAConfig) -> bool:
    """By the rule for an adapter's folder: the run's LoRA flags describe this same adapter."""
    if not (config.lora_rank and config.continue_adapter and rank_to_train(model)):
        return False
    (adapter,) = model.peft_config.values()
    with tempfile.TemporaryDirectory() as scratch:
        adapter.save_pretrained(scratch)
        shape = config.lora_rank, config.lora_alpha, config.lora_targets
        return lora.has_shape(Path(scratch), *shape)


def _write_adapter_and_base(folder: Path, model: Any, tokenizer: Any, destination: Path) -> None:
    """`folder` will be renamed to `destination`, where the adapter has to find its base."""
    from peft import get_peft_model_state_dict

    # get_peft_model wraps the model, and transformers' add_adapter does not.
    model = copy.deepcopy(model.get_base_model() if hasattr(model, "get_base_model") else model)
    ((name, config),) = model.peft_config.items()
    weights = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    _remove_adapter(model)
    _write_model(folder / BASE_FOLDER, model)
    _finish(folder / BASE_FOLDER, tokenizer)

    config.base_model_name_or_path = str(destination / BASE_FOLDER)
    config.init_lora_weights = True  # PiSSA and its like would change the base again on loading
    config.save_pretrained(str(folder))
    named = {f"base_model.model.{key}": x.cpu().contiguous() for key, x in weights.items()}
    save_file(named, folder / lora.ADAPTER_WEIGHTS)
    write_record(folder / BASE_FILE, {"checksum": weights_checksum(folder / BASE_FOLDER)})
    _finish(folder, tokenizer)


def _remove_adapter(model: Any) -> None:
    for name, layer in list(model.named_modules()):
        if hasattr(layer, "base_layer") and ".base_layer" not in name:
            if layer.merged:
                layer.unmerge()
            model.set_submodule(name, layer.get_base_layer())
    model._hf_peft_config_loaded = False  # or else `save_pretrained` writes only an adapter


def _write_model(folder: Path, model: Any) -> None:
    model.save_pretrained(folder)
    if model.name_or_path:
        save_processor(processor_files(model.name_or_path, model.config), folder)


def _finish(folder: Path, tokenizer: Any) -> None:
    """Add the tokenizer, and the checksum by which the model is found again if it is moved."""
    tokenizer.save_pretrained(folder)
    write_record(folder / ORIGIN_FILE, asdict(Origin(weights_checksum=weights_checksum(folder))))
