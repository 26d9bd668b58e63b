"""Tiny random vision-language models, each with its family's stock processor and template shape."""

import copy
import json
import math
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from PIL import Image
from tokenizers import pre_tokenizers
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModelForImageTextToText,
    AutoProcessor,
    BatchFeature,
    PreTrainedConfig,
    ProcessorMixin,
    Qwen2Tokenizer,
)
from transformers.image_processing_backends import PilBackend
from transformers.processing_utils import ImagesKwargs
from transformers.utils import is_torchvision_available

from tests.helpers import HYBRID, LLAMA_SHAPE


class Family(NamedTuple):
    model_type: str
    config: dict
    config_tokens: dict[str, str]  # settings of the config that are the ids of these tokens
    named_tokens: dict[str, str]  # the tokenizer's
    other_tokens: list[str]
    template: str
    image_processor: dict
    processor: dict


def content(image, text="part.text"):
    """The Jinja of a message `m`'s content, which is a string or a list of parts."""
    parts = (
        "{% for part in m.content %}{% if part.type == 'image' %}" + image + "{% else %}"
        "{{ " + text + " }}{% endif %}{% endfor %}"
    )
    whole = "{{ " + text.replace("part.text", "m.content") + " }}"
    return "{% if m.content is string %}" + whole + "{% else %}" + parts + "{% endif %}"


def turns(turn, generate, start=""):
    loop = "{% for m in messages %}" + turn + "{% endfor %}"
    return start + loop + "{% if add_generation_prompt %}{{ '" + generate + "' }}{% endif %}"


def chatml(body, start=""):
    turn = "<|im_start|>{{ m.role }}\n" + body + "<|im_end|>\n"
    return turns(turn, "<|im_start|>assistant\\n", start)


LIST_TOOLS = "{{ tools | tojson if tools else '' }}"
CALLS = (
    "{% for call in m.tool_calls or [] %}<tool_call>\n"
    "{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}"
    "\n</tool_call>{% endfor %}"
)
QWEN_CONTENT = content("<|vision_start|><|image_pad|><|vision_end|>")
# No space comes before an image that starts a turn.
SMOLVLM_TEMPLATE = turns(
    "{{ m.role | capitalize }}"
    "{{ ':' if m.content is not string and m.content[0].type == 'image' else ': ' }}"
    + content("<image>")
    + "<end_of_utterance>\n",
    "Assistant:",
    start="<|im_start|>",
)
# Each part is trimmed, and a tool's message is refused.
GEMMA3_TEMPLATE = turns(
    "{{ raise_exception('No such role') if m.role == 'tool' else '' }}"
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    + content("<start_of_image>", "part.text | trim")
    + "<end_of_turn>\n",
    "<start_of_turn>model\\n",
    start="{{ bos_token }}",
)
# It has tools, but shows only the text of a result.
GEMMA4_TEMPLATE = turns(
    "<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n{% if m.role == 'tool' %}"
    + content("")
    + "{% else %}"
    + content("<|image|>", "part.text | trim")
    + "{% endif %}"
    + CALLS
    + "<turn|>\n",
    "<|turn>model\\n",
    start="{{ bos_token }}" + LIST_TOOLS,
)
# It takes only lists of parts, puts a turn's images first, and leaves BOS to the tokenizer.
LLAVA_TEMPLATE = turns(
    "{{ m.role | upper }}: "
    "{% for part in m.content | selectattr('type', 'equalto', 'image') %}<image>\n{% endfor %}"
    "{% for part in m.content | selectattr('type', 'equalto', 'text') %}{{ part.text }}{% endfor %}"
    "{{ eos_token if m.role == 'assistant' else ' ' }}",
    "ASSISTANT:",
)

WIDE = {"initializer_range": 0.2}  # so that another picture or a wrong position shows
TEXT = {**LLAMA_SHAPE, **WIDE, "max_position_embeddings": 1024}
PATCHES = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4, **WIDE}
TOWER = {**PATCHES, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {**PATCHES, "depth": 2, "num_heads": 2, "out_hidden_size": 32}
QWEN3_TOWER = {**QWEN_TOWER, "num_position_embeddings": 16}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
INTERLEAVED = {**MROPE, "mrope_interleaved": True}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}


def qwen(model_type, text, vision, processor, template):
    return Family(
        model_type,
        {"text_config": {**TEXT, **text}, "vision_config": vision},
        {
            "image_token_id": "<|image_pad|>",
            "video_token_id": "<|video_pad|>",
            "vision_start_token_id": "<|vision_start|>",
            "vision_end_token_id": "<|vision_end|>",
        },
        {"eos_token": "<|im_end|>"},
        ["<|im_start|>"],
        template,
        {
            "image_processor_type": "Qwen2VLImageProcessor",
            "patch_size": 4,
            "min_pixels": 4 * 64,
            "max_pixels": 30 * 64,
        },
        {"processor_class": processor},
    )


def gemma4(**text):
    layers = {"num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2}
    heads = {"num_key_value_heads": 2, "head_dim": 8}
    ends = {"final_logit_softcapping": 30.0, "global_head_dim": 16}
    return Family(
        "gemma4",
        {
            "text_config": {**TEXT, **WINDOWS, **layers, **ends, **text},
            "vision_config": {
                **TOWER,
                **heads,
                "pooling_kernel_size": 2,
                "position_embedding_size": 280,
            },
        },
        {"image_token_id": "<|image|>", "boi_token_id": "<|image>", "eoi_token_id": "<image|>"},
        {
            "bos_token": "<bos>",
            "eos_token": "<turn|>",
            "image_token": "<|image|>",
            "boi_token": "<|image>",
            "eoi_token": "<image|>",
            "audio_token": "<|audio|>",
            "boa_token": "<|audio>",
            "eoa_token": "<audio|>",
        },
        ["<|turn>", "<|video|>"],
        GEMMA4_TEMPLATE,
        {
            "image_processor_type": "Gemma4ImageProcessor",
            "patch_size": 4,
            "pooling_kernel_size": 2,
            "max_soft_tokens": 70,  # the least that it takes
        },
        {"processor_class": "Gemma4Processor"},
    )


def tile_tags(form, most):
    return [form.format(row + 1, column + 1) for row in range(most) for column in range(most)]


SPECS = {
    "smolvlm": Family(
        "idefics3",
        {
            "text_config": {**TEXT, "model_type": "llama"},
            "vision_config": {**TOWER, "image_size": 16},
            "scale_factor": 2,
        },
        {"image_token_id": "<image>", "pad_token_id": "<|endoftext|>"},
        {"bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>"},
        ["<fake_token_around_image>", "<global-img>", *tile_tags("<row_{}_col_{}>", 2)],
        SMOLVLM_TEMPLATE,
        {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
        {"processor_class": "Idefics3Processor", "image_seq_len": 4},
    ),
    "qwen2_5_vl": qwen(
        "qwen2_5_vl",
        {"rope_parameters": MROPE},
        {**QWEN_TOWER, "window_size": 16, "fullatt_block_indexes": [1]},
        "Qwen2_5_VLProcessor",
        chatml(QWEN_CONTENT),
    ),
    "qwen3_vl": qwen(
        "qwen3_vl",
        {"rope_parameters": INTERLEAVED, "num_hidden_layers": 3},
        {**QWEN3_TOWER, "deepstack_visual_indexes": [0, 1]},
        "Qwen3VLProcessor",
        chatml(QWEN_CONTENT + CALLS, LIST_TOOLS),
    ),
    "qwen3_5": qwen(
        "qwen3_5",
        {
            **HYBRID["qwen3_5_text"],
            "head_dim": 32,
            "rope_parameters": {**INTERLEAVED, "partial_rotary_factor": 0.25},
        },
        QWEN3_TOWER,
        "Qwen3VLProcessor",
        chatml(QWEN_CONTENT + CALLS, LIST_TOOLS),
    ),
    "gemma3": Family(
        "gemma3",
        {
            "text_config": {**TEXT, **WINDOWS, "query_pre_attn_scalar": 8},
            "vision_config": {**TOWER, "image_size": 32},
            "mm_tokens_per_image": 16,
        },
        {
            "image_token_index": "<image_soft_token>",
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
        },
        {
            "bos_token": "<bos>",
            "eos_token": "<end_of_turn>",
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        ["<start_of_turn>"],
        GEMMA3_TEMPLATE,
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
        {"processor_class": "Gemma3Processor", "image_seq_length": 16},
    ),
    # As E2B: embeddings for each layer, and later layers that reuse earlier keys.
    "gemma4": gemma4(hidden_size_per_layer_input=4, num_kv_shared_layers=2),
    # As the larger ones: the positions of an image see each other.
    "gemma4_bidirectional": gemma4(
        hidden_size_per_layer_input=0, use_bidirectional_attention="vision"
    ),
    "lfm2_vl": Family(
        "lfm2_vl",
        {
            "text_config": {**TEXT, **HYBRID["lfm2"], "model_type": "lfm2"},
            "vision_config": {**TOWER, "model_type": "siglip2_vision_model", "num_patches": 16},
            "projector_hidden_size": 16,
        },
        {"image_token_id": "<image>"},
        {"bos_token": "<|startoftext|>", "eos_token": "<|im_end|>"},
        [
            *("<|im_start|>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"),
            *tile_tags("<|img_row_{}_col_{}|>", 4),
        ],
        chatml(content("<image>"), "{{ bos_token }}"),
        {
            "image_processor_type": "Lfm2VlImageProcessor",
            "encoder_patch_size": 4,
            "tile_size": 16,
            "max_tiles": 4,
            "min_image_tokens": 4,
            "max_image_tokens": 8,
        },
        {"processor_class": "Lfm2VlProcessor"},
    ),
    "llava": Family(
        "llava",
        {
            "text_config": {**TEXT, "model_type": "llama"},
            "vision_config": {**TOWER, "model_type": "clip_vision_model", "image_size": 12},
            "vision_feature_layer": -1,
            "image_seq_length": 9,
        },
        {"image_token_index": "<image>"},
        {"bos_token": "<s>", "eos_token": "</s>"},
        [],
        LLAVA_TEMPLATE,
        {
            "image_processor_type": "CLIPImageProcessor",
            "size": {"shortest_edge": 12},
            "crop_size": {"height": 12, "width": 12},
        },
        {
            "processor_class": "LlavaProcessor",
            "patch_size": 4,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
    ),
}
SPECS["smolvlm2"] = SPECS["smolvlm"]._replace(
    model_type="smolvlm",
    image_processor=SPECS["smolvlm"].image_processor
    | {"image_processor_type": "SmolVLMImageProcessor"},
    processor={"processor_class": "SmolVLMProcessor", "image_seq_len": 4},
)
FAMILIES = list(SPECS)


def _tokenizer(spec):
    """A token for each byte, and one for two newlines, which Gemma writes around an image."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>", "ĊĊ"]
    tokenizer = Qwen2Tokenizer(
        vocab={piece: n for n, piece in enumerate(pieces)},
        merges=[("Ċ", "Ċ")],
        pad_token="<|endoftext|>",
        **spec.named_tokens,
    )
    others = [*spec.config_tokens.values(), *spec.other_tokens]
    tokenizer.add_special_tokens({"extra_special_tokens": others})
    tokenizer.add_bos_token = spec.model_type in ("gemma3", "llava")
    tokenizer.chat_template = spec.template
    return tokenizer


def save_vision_model(family, folder):
    """Write the model, its tokenizer and its processor. Returns the model."""
    spec = SPECS[family]
    tokenizer = _tokenizer(spec)
    settings = copy.deepcopy(spec.config)
    settings |= {key: tokenizer.convert_tokens_to_ids(x) for key, x in spec.config_tokens.items()}
    settings["text_config"] |= {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    if spec.model_type == "gemma4":
        settings["text_config"]["vocab_size_per_layer_input"] = len(tokenizer)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = AutoConfig.for_model(spec.model_type, **settings)
        model = AutoModelForImageTextToText.from_config(config).eval()
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):  # states that decay slowly
                weight.data = torch.linspace(-5, -1, len(weight))
            elif weight.ndim > 1 and weight.std() < 0.1:  # Gemma 3's projector starts at zero
                weight.data.normal_(std=0.2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps(spec.image_processor))
    Path(folder, "processor_config.json").write_text(json.dumps(spec.processor))
    return model


class Absent(str):
    """In place of a part of a processor, which logs its parts as JSON."""

    num_frames = fps = None


def stock_processor(folder):
    """What `AutoProcessor` gives, but for its video and audio parts, which need torchvision."""
    absent = {"video_processor": Absent(), "feature_extractor": Absent()}
    with mock.patch.object(ProcessorMixin, "check_argument_for_proper_class"):
        return AutoProcessor.from_pretrained(folder, **absent)


def picture(seed, size=(32, 24)):
    """Blocks of random colours. `size` is the width and the height."""
    blocks = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


class Lfm2VlSettings(ImagesKwargs, total=False):
    downsample_factor: int
    do_image_splitting: bool
    encoder_patch_size: int
    tile_size: int
    min_tiles: int
    max_tiles: int
    min_image_tokens: int
    max_image_tokens: int
    return_row_col_info: bool


class Lfm2VlImageProcessor(PilBackend):
    """A stand-in for the stock class of this name, which needs torchvision.

    Its outputs have the same form, tiles and a thumbnail included. It chooses sizes more simply.
    """

    valid_kwargs = Lfm2VlSettings
    downsample_factor, min_tiles = 2, 2
    do_image_splitting = use_thumbnail = True

    def _preprocess(self, images, return_tensors, **_):
        patch, tile = self.encoder_patch_size, self.tile_size
        side = patch * self.downsample_factor  # of a token
        parts, layouts = [], []
        for array in images:
            image = Image.fromarray(array.transpose(1, 2, 0))
            scale = min(1, math.sqrt(self.max_image_tokens / math.prod(image.size)) * side)
            width, height = (max(1, int(x * scale / side)) * side for x in image.size)
            rows = columns = 1
            if self.do_image_splitting and scale**2 < 0.5:
                columns = 2
                rows = 2 if self.max_tiles >= 4 and image.width < 1.5 * image.height else 1
                tiled = image.resize((columns * tile, rows * tile))
                corners = [(x * tile, y * tile) for y in range(rows) for x in range(columns)]
                parts += [tiled.crop((x, y, x + tile, y + tile)) for x, y in corners]
            parts.append(image.resize((width, height)))
            layouts.append((rows, columns, [height, width]))

        most = max(self.max_image_tokens * side**2, tile**2) // patch**2
        pixels = np.zeros((len(parts), most, 3 * patch**2), np.float32)
        shapes = np.array([(part.height // patch, part.width // patch) for part in parts])
        for part, padded, (high, wide) in zip(parts, pixels, shapes, strict=True):
            grid = np.asarray(part).reshape(high, patch, wide, patch, 3).swapaxes(1, 2)
            padded[: high * wide] = grid.reshape(high * wide, -1) / 127.5 - 1
        mask = (np.arange(most) < shapes.prod(1, keepdims=True)).astype(np.int32)
        data = {"pixel_values": pixels, "pixel_attention_mask": mask, "spatial_shapes": shapes}
        names = "image_rows", "image_cols", "image_sizes"
        data |= zip(names, map(list, zip(*layouts, strict=True)), strict=True)
        return BatchFeature(data, tensor_type=return_tensors)


class StandInConfig(PreTrainedConfig):
    """transformers finds an image processor by its name, whatever config it is registered for."""


if not is_torchvision_available():
    AutoImageProcessor.register(
        StandInConfig, image_processor_classes={"pil": Lfm2VlImageProcessor}
    )
