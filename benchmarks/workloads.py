"""The shapes that the speed benchmarks time, and a task that has any shape."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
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
    has_images: bool = False  # a picture comes before each prompt's tokens
    stops_itself: bool = False  # a chat model answers word problems, within `completion_tokens`


SHAPES = {
    "names": Shape(16, 13, 10, passes=3, template_tokens=5),
    "long_prompt": Shape(2, 512, 16),
    "balanced": Shape(2, 100, 64),
    "long_completion": Shape(2, 100, 256),
    "maths": Shape(8, 80, 512, stops_itself=True),
    "images": Shape(8, 16, 8, has_images=True),
}
LORA_RANK, PICTURE_SIDE = 16, 512  # of the images, and the rank also of the maths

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

VISION_MODEL = "SmolVLM-256M"  # its language model is the 135M one
TOWER = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": PICTURE_SIDE,
    "patch_size": 16,
}
IMAGE_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
IMAGE_TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}{% endfor %}"
)

NAMES = ["Amara", "Ben", "Chen", "Dalia", "Emil", "Farah", "Goran", "Hana"]
GOODS = ["apples", "pencils", "stamps", "muffins", "candles", "postcards", "plums", "notebooks"]
PROBLEMS = [
    "{name} buys {a} boxes of {goods}, with {b} in each box. {name} gives {c} of the {goods} to a "
    "neighbour, and sells the rest for ${d} each. How much money does {name} make?",
    "A shop sells {goods} for ${d} each. On Monday it sells {b}, and on Tuesday {a} times as "
    "many. On Wednesday it sells {c} fewer than on Tuesday. What does it earn in the three days?",
    "{name} has {b} {goods}, and gets {d} more every week. After {a} weeks, {name} loses {c} of "
    "them. How many {goods} are left?",
    "{name} works {a} hours a day for {d} days, and is paid ${b} an hour. {name} spends ${c} on "
    "{goods}, and saves half of the money that is left. A friend saves twice as much as {name}. "
    "How much do the two save together?",
]

# A hash for a reward: all samples differ in it, so none is left out of an update.
TASK = trierl.Task(
    source=__file__,
    fields=("prompt",),
    prompt=lambda row: row["prompt"],
    reward=lambda row, completion: zlib.crc32(completion.encode()) / 2**32,
)


def model_config(name: str, **changes: int) -> PreTrainedConfig:
    if name == VISION_MODEL:
        tower = TOWER | {size: changes[size] for size in changes.keys() & TOWER.keys()}
        text = model_config("135M", **changes).to_dict()
        return AutoConfig.for_model(
            "idefics3", text_config=text, vision_config=tower, scale_factor=4
        )
    sizes = HYBRIDS.get(name) or {
        "model_type": "llama",
        **dict(zip(SIZES, MODELS[name], strict=True)),
    }
    return AutoConfig.for_model(**{**sizes, "max_position_embeddings": 8192, **changes})


def shortened_config(name: str, layers: int | None) -> PreTrainedConfig:
    """The first layers, and as large a part of the vocabulary, so that each keeps its share."""
    whole = model_config(name)
    if name == VISION_MODEL and not layers:
        return whole
    whole = whole.get_text_config()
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


def write_random_workload(folder: Path, config: PreTrainedConfig, shape: Shape) -> None:
    """`write_workload` for a model that has only a config."""
    vocabulary = config.get_text_config().vocab_size
    if not shape.has_images:
        return write_workload(folder, config, word_tokenizer(vocabulary), shape)
    tokenizer = word_tokenizer(vocabulary - len(IMAGE_TOKENS))
    tokenizer.add_tokens(IMAGE_TOKENS, special_tokens=True)
    tokenizer.chat_template = IMAGE_TEMPLATE
    config.image_token_id = tokenizer.convert_tokens_to_ids("<image>")
    one_tile = {"longest_edge": PICTURE_SIDE}
    pixels = {"do_image_splitting": False, "size": one_tile, "max_image_size": one_tile}
    settings = {
        "preprocessor_config.json": {"image_processor_type": "Idefics3ImageProcessor", **pixels},
        "processor_config.json": {"processor_class": "Idefics3Processor", "image_seq_len": 64},
    }
    files = {name: json.dumps(content).encode() for name, content in settings.items()}
    write_workload(folder, config, tokenizer, shape, files)


def write_names(
    folder: Path, source: str, split: str, model_name: str | None = None, data: str | None = None
) -> None:
    """Write model/ and rows.json for name reversal, from a checkpoint and a split of its names."""
    task, origin = trierl.load_task("name_reversal"), read_origin(source)
    splits = trierl.load_splits(task, data or origin.data, origin.split_seed or 0)
    (folder / "rows.json").write_text(json.dumps({"train": getattr(splits, split)}))
    policy = trierl.load_policy(
        source, model_name=model_name, special_tokens=task.special_tokens, device="cpu"
    )
    policy.model.save_pretrained(folder / "model")
    policy.tokenizer.save_pretrained(folder / "model")


def write_word_problems(
    folder: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, shape: Shape
) -> None:
    """Write model/, which stops when it will, and rows.json, of a user's word problems."""
    rng, rows = trierl.generator(0, "word problems"), []
    for number in range(16 * shape.prompts):
        a, b, c, d = rng.integers([2, 12, 2, 2], [10, 60, 12, 8])
        words = {"name": rng.choice(NAMES), "goods": rng.choice(GOODS)}
        problem = PROBLEMS[number % len(PROBLEMS)].format(a=a, b=b, c=c, d=d, **words)
        rows.append({"prompt": [{"role": "user", "content": f"{problem} Think step by step."}]})
    (folder / "rows.json").write_text(json.dumps({"train": rows}))
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")


def write_workload(
    folder: Path,
    model: PreTrainedModel | PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    shape: Shape,
    processor_files: dict[str, bytes] | None = None,
) -> None:
    """Write model/, whose completions run to the limit, and rows.json, of random words."""
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    letters = [text for text in texts if text.isascii() and text.strip().isalpha()]
    words = [text for text in letters if text.startswith(" ")] or letters
    rng = trierl.generator(0, "workload")
    prompts = rng.choice(words, size=(16 * shape.prompts, shape.prompt_tokens))
    prompts[:, : shape.template_tokens] = prompts[0, : shape.template_tokens]
    texts_of_rows = ["".join(prompt) for prompt in prompts]
    rows = [
        {"prompt": with_picture(text, folder / f"{number}.png", rng) if shape.has_images else text}
        for number, text in enumerate(texts_of_rows)
    ]
    (folder / "rows.json").write_text(json.dumps({"train": rows}))

    # The stop token is one past the model's last, so it is never drawn.
    tokenizer.add_special_tokens({"eos_token": "<|never|>", "pad_token": texts[0]})
    configs: list[Any] = [model]
    if isinstance(model, PreTrainedModel):
        configs = [model.config, model.generation_config]
    for config in [*configs, configs[0].get_text_config()]:
        config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    for name, content in (processor_files or {}).items():
        (folder / "model" / name).write_bytes(content)


def with_picture(text: str, path: Path, rng: np.random.Generator) -> list[dict[str, Any]]:
    """A message that starts with a new picture, of random blocks of colour."""
    from PIL import Image

    blocks = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8))
    blocks.resize((PICTURE_SIDE, PICTURE_SIDE), Image.Resampling.NEAREST).save(path)
    parts = [{"type": "image", "path": str(path)}, {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]
