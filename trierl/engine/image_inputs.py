"""From token ids with images to the inputs of the stock model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trierl.core.errors import UserError
from trierl.engine.vision import Vision


@contextmanager
def stock_inputs(
    model: PreTrainedModel, vision: Vision | None, tokens: Tensor
) -> Iterator[dict[str, Any]]:
    """The plain path: `input_ids` for [rows, length] tokens, and the pixels of any images."""
    if vision is None or tokens.min() >= 0:
        yield {"input_ids": tokens}
        return
    digests = [[span.digest for span in vision.spans(row)] for row in tokens.cpu().numpy()]
    inputs = vision.processor.inputs([row for row in digests if row])
    placeholder = vision.processor.placeholder_id
    is_placeholder = inputs.pop("input_ids") == placeholder
    inputs.pop("attention_mask", None)
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        if not torch.equal(inputs[name].bool(), is_placeholder):  # PaliGemma's mark its prompt
            raise UserError(
                f"{type(model).__name__} cannot be trained on images: its {name} mark more than "
                "the tokens of an image"
            )
        inputs[name] = (tokens < 0).long()
    on_device = {name: x.to(tokens.device) for name, x in inputs.items()}
    with with_placeholders(model, placeholder, tokens) as input_ids:
        yield {"input_ids": input_ids, **on_device}


@contextmanager
def with_placeholders(model: PreTrainedModel, placeholder: int, tokens: Tensor) -> Iterator[Tensor]:
    """The tokens with the placeholder at each place of an image, for a forward pass in here.

    A model may sample that token too, and decoding reads it as text. A pass with images would
    count it as one. So it goes in as padding, and only the embedding layer gets it back.
    """
    is_text = tokens == placeholder
    padding = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    input_ids = tokens.masked_fill(is_text, padding).masked_fill(tokens < 0, placeholder)
    if model.config.model_type.startswith("gemma4"):  # it reads the token as padding anyway
        yield input_ids
        return

    def restore(layer: torch.nn.Module, args: Sequence[Tensor]) -> Tensor | None:
        is_prompt = args[0].shape == is_text.shape  # and not a later step of `generate`
        return args[0].masked_fill(is_text, placeholder) if is_prompt else None

    with model.get_input_embeddings().register_forward_pre_hook(restore):
        yield input_ids
