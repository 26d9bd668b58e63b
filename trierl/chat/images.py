"""A vision-language model's stock processor: the tokens that stand for an image, and its pixels."""

import copy
import json
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from trierl.chat.resolution import lowered, qwen_grid, smolvlm_tiles
from trierl.core.errors import UserError, summarize
from trierl.core.extras import require
from trierl.core.image_store import image_size, load_image
from trierl.core.images import mark_of

PROCESSOR_CONFIG, IMAGE_CONFIG = "processor_config.json", "preprocessor_config.json"
PROCESSOR_TEMPLATE = "chat_template.json"
# A layout depends on an image's size alone, so its pixels get the least work.
SIZES_ONLY = {"do_rescale": False, "do_normalize": False, "resample": 0}
LARGE_SIZE = 2048, 2048


def processor_template(files: dict[str, bytes]) -> str | None:
    """The chat template among a processor's files, which some models' tokenizers lack."""
    if PROCESSOR_TEMPLATE not in files:
        return None
    return json.loads(files[PROCESSOR_TEMPLATE])["chat_template"]


class ImageLayout(NamedTuple):
    text: str  # what the processor writes in place of one image
    tokens: int  # how many placeholder ids that holds
    grid: tuple[int, int, int] | None  # its `image_grid_thw`, if the processor gives one


class ImageProcessor:
    """Loads nothing until it is first used, so a run on text needs no `vision` extra.

    `files` are the processor's, by name. The folder that they came from may be gone by then.
    """

    def __init__(
        self, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, files: dict[str, bytes]
    ) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.files = files
        self.refusal = ""  # why the model may not be given images after all, such as its sampler
        self._layouts: dict[tuple[int, ...], ImageLayout] = {}  # by size, or by tiles

    @property
    def placeholder_id(self) -> int:
        """The token whose embedding the tower's output replaces."""
        return self.config.image_token_id

    @cached_property
    def placeholder(self) -> str:
        return str(self.tokenizer.convert_ids_to_tokens(self.placeholder_id))

    @cached_property
    def frame(self) -> tuple[str, str]:
        """The tokens around an image that Qwen leaves to its chat template."""
        names = "vision_start_token_id", "vision_end_token_id"
        ids = [getattr(self.config, name, None) for name in names]
        start, end = ("" if x is None else self.tokenizer.convert_ids_to_tokens(x) for x in ids)
        return str(start), str(end)

    @property
    def is_loaded(self) -> bool:
        """Has any image been laid out yet?"""
        return bool(self._layouts)

    @property
    def image_token(self) -> str:
        """What a chat template writes for an image, and the processor expands to its layout."""
        return str(self._stock.image_token)

    def layout(self, digest: str) -> ImageLayout:
        """The image is not decoded."""
        size = image_size(digest)
        key = smolvlm_tiles(self._stock, size) or size
        if key not in self._layouts:
            try:
                self._layouts[key] = self._measure(size)
            except ValueError as error:
                raise UserError(
                    f"the model's processor refuses the image {mark_of(digest)}, of {size[0]} x "
                    f"{size[1]} pixels ({summarize(error)})"
                ) from error
        return self._layouts[key]

    def _measure(self, size: tuple[int, int]) -> ImageLayout:
        """By processing a blank image. That takes Qwen a second for a photo, so it is spared."""
        stock = self._stock
        grid = qwen_grid(stock, size)
        if grid:
            tokens = math.prod(grid) // stock.image_processor.merge_size**2
            return ImageLayout(self.placeholder * tokens, tokens, grid)
        from PIL import Image

        images = [[Image.new("RGB", size)]]
        output = stock(
            images=images,
            text=[self.image_token],
            return_text_replacement_offsets=True,
            **SIZES_ONLY,
        )
        text = output["text_replacement_offsets"][0][0]["replacement"]
        tokens = list(output["input_ids"][0]).count(self.placeholder_id)
        grids = output.get("image_grid_thw")
        grid = None if grids is None else tuple(grids[0].tolist())
        return ImageLayout(text, tokens, grid)

    def inputs(self, digests: Sequence[Sequence[str]]) -> dict[str, Tensor]:
        """The stock model's inputs for rows that hold only these images, padded on the right."""
        # With nothing between them, Qwen would give two images the positions of one.
        texts = ["\n".join([self.image_token] * len(row)) for row in digests]
        images = [[load_image(digest) for digest in row] for row in digests]
        options = {"padding": True, "padding_side": "right", "return_tensors": "pt"}
        return dict(self._stock(images=images, text=texts, **options))

    def limit_tokens(self, limit: int) -> None:
        """Lower the resolution so that an image has at most `limit` tokens.

        The settings go into `files`, so the processor that is saved with the model has them.
        """
        settings, least = lowered(self._stock, limit) or ({}, self._measure(LARGE_SIZE).tokens)
        if limit < least:
            raise UserError(
                f"--max_image_tokens {limit}: the least that {self.config.name_or_path} can be "
                f"set to is {least}"
            )
        if not settings:
            return
        # transformers writes them in the second file today, and reads that one first.
        if IMAGE_CONFIG in self.files:
            self._write(IMAGE_CONFIG, json.loads(self.files[IMAGE_CONFIG]) | settings)
        whole = json.loads(self.files.get(PROCESSOR_CONFIG, "{}"))
        if "image_processor" in whole:
            whole["image_processor"] |= settings
            self._write(PROCESSOR_CONFIG, whole)
        del self._stock
        self._layouts.clear()

    def _write(self, file: str, settings: dict[str, Any]) -> None:
        self.files[file] = f"{json.dumps(settings, indent=2, sort_keys=True)}\n".encode()

    @cached_property
    def _stock(self) -> Any:
        require(["PIL", "transformers"], "reading images")
        try:
            return self._load()
        except Exception as error:  # each processor raises its own types
            if "torchvision" in str(error).lower():
                raise UserError(
                    f"the image processor of {self.config.model_type!r} needs a package: "
                    "pip install torchvision, in the build that matches your torch"
                ) from error
            raise UserError(
                f"{self.config.name_or_path}: its processor, which images need, cannot be loaded "
                f"({summarize(error)})"
            ) from error

    def _load(self) -> Any:
        """The processor without its video and audio parts, which would need torchvision."""
        settings = json.loads(self.files.get(PROCESSOR_CONFIG, "{}"))
        name = settings.get("processor_class")
        mapping: Any = transformers.PROCESSOR_MAPPING
        whole: Any = getattr(transformers, name) if name else mapping[type(self.config)]

        class ImagesOnly(whole):
            def check_argument_for_proper_class(self, name: str, part: Any) -> None:
                """Any part may be None."""

        ImagesOnly.__name__ = whole.__name__
        parts = dict.fromkeys(whole.get_attributes())
        parts["tokenizer"] = copy.deepcopy(self.tokenizer)  # a processor may add tokens to it
        with TemporaryDirectory() as folder:
            for file, content in self.files.items():
                Path(folder, file).write_bytes(content)
            parts["image_processor"] = transformers.AutoImageProcessor.from_pretrained(
                folder, config=self.config, trust_remote_code=False
            )
        return ImagesOnly.from_dict(settings | parts)
