"""The shapes that the speed benchmarks time, and a task that has any shape."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

import trierl
from trierl.core.run_folder import read_origin

GROUP, LEARNING_RATE = 8, 1e-5


@dataclass(frozen=True)
class Shape:
    prompts: int  # per step, with GROUP samples of each
    prompt_tokens: int
    completion_tokens: int
    passes: int = 1  # updates per step
    template_tokens: int = 0  # those that all prompts start with


SHAPES = {
    "names": Shape(16, 13, 10, passes=3, template_tokens=5),
    "long_prompt": Shape(2, 512, 16),
    "balanced": Shape(2, 100, 64),
    "long_completion": Shape(2, 100, 256),
}

SIZES = [
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "vocab_size", "tie_word_embeddings"),
]
# Llamas of the sizes of SmolLM2 and Qwen2.5. A Qwen2 would be given Qwen2's tokenizer, not ours.
MODELS = {
    "135M": (576, 1536, 30, 9, 3, 49152, True),
    "0.5B": (896, 4864, 24, 14, 2, 151936, True),
    "7B": (3584, 18944, 28, 28, 4, 152064, False),
}

# The sizes of the published models, without Qwen3.5's vision tower.
HYBRIDS: dict[str, dict[str, Any]] = {
    "LFM2-350M": {
        "model_type": "lfm2",
        **dict(zip(SIZES, (1024, 6656, 16, 16, 8, 65536, True), strict=True)),
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        **dict(zip(SIZES, (1024, 3584, 24, 8, 2, 248320, True), strict=True)),
        "head_dim": 256,
        "linear_num_value_heads": 16,
    },
}

# A hash for a reward: all samples differ in it, so none is left out of an update.
TASK = trierl.Task(
    source=__file__,
    fields=("prompt",),
    prompt=lambda row: row["prompt"],
    reward=lambda row, completion: zlib.crc32(completion.encode()) / 2**32,
)


def model_config(name: str, **changes: int) -> PreTrainedConfig:
    sizes = HYBRIDS.get(name) or {
        "model_type": "llama",
        **dict(zip(SIZES, MODELS[name], strict=True)),
    }
    return AutoConfig.for_model(**{**sizes, "max_position_embeddings": 8192, **changes})


def shortened_config(name: str, layers: int | None) -> PreTrainedConfig:
    """The first layers, and as large a part of the vocabulary, so that each keeps its share."""
    whole = model_config(name)
    layers = layers or whole.num_hidden_layers
    if layers > whole.num_hidden_layers:
        raise trierl.UserError(f"--layers {layers}: {name} has {whole.num_hidden_layers}")
    vocabulary = whole.vocab_size * layers // whole.num_hidden_layers // 64 * 64
    config = model_config(name, num_hidden_layers=layers, vocab_size=vocabulary)
    if name in HYBRIDS and "full_attention" not in config.layer_types:
        least = whole.layer_types.index("full_attention") + 1
        raise trierl.UserError(f"--layers {layers}: {name} needs {least}, for one that attends")
    return config


def word_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Each token is a space and a made-up word."""
    letters = str.maketrans("0123456789", "abcdefghij")
    words = {f" {number}".translate(letters): number for number in range(size)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token=" a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(" [a-z]+"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def write_names(
    folder: Path, source: str, model_name: str | None = None, data: str | None = None
) -> None:
    """Write model/ and rows.json for name reversal, from a checkpoint and its training names."""
    task, origin = trierl.load_task("name_reversal"), read_origin(source)
    splits = trierl.load_splits(task, data or origin.data, origin.split_seed or 0)
    (folder / "rows.json").write_text(json.dumps({"train": splits.train}))
    policy = trierl.load_policy(
        source, model_name=model_name, special_tokens=task.special_tokens, device="cpu"
    )
    policy.model.save_pretrained(folder / "model")
    policy.tokenizer.save_pretrained(folder / "model")


def write_workload(
    folder: Path,
    model: PreTrainedModel | PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    shape: Shape,
) -> None:
    """Write model/, whose completions run to the limit, and rows.json, of random words."""
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    letters = [text for text in texts if text.isascii() and text.strip().isalpha()]
    words = [text for text in letters if text.startswith(" ")] or letters
    rng = trierl.generator(0, "workload")
    prompts = rng.choice(words, size=(16 * shape.prompts, shape.prompt_tokens))
    prompts[:, : shape.template_tokens] = prompts[0, : shape.template_tokens]
    rows = [{"prompt": "".join(prompt)} for prompt in prompts]
    (folder / "rows.json").write_text(json.dumps({"train": rows}))

    # The stop token is one past the model's last, so it is never drawn.
    tokenizer.add_special_tokens({"eos_token": "<|never|>", "pad_token": texts[0]})
    is_config = isinstance(model, PreTrainedConfig)
    for config in [model] if is_config else [model.config, model.generation_config]:
        config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
