"""Images on the trie: the frozen tower runs once for each, and its output is kept.

That output goes back into the stock model as `mm_encoder_outputs`, as `generate` passes it.
"""

import inspect
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from trierl.chat.images import ImageProcessor
from trierl.core.errors import UserError
from trierl.core.images import digest_of, has_images
from trierl.core.trie import Indices, Tokens, Trie
from trierl.engine.attention import TwoWay, compute_dtype
from trierl.engine.cpu_linear import has_bf16
from trierl.engine.cpu_tower import tuned_tower

CACHE_BYTES = 2 * 10**9  # of the tower's outputs, on the host


class Encoded(NamedTuple):
    """The tower's output for one image."""

    states: Tensor  # [inputs, tokens, hidden]: the embeddings, then Qwen3-VL's deepstack features
    output_class: type
    is_list: bool  # does the model take a list of tensors, or else one tensor?


class ImageSpan(NamedTuple):
    """One image in a sequence or a trie."""

    digest: str
    places: Indices  # of its tokens; a tiled image has text between its tiles


class Vision:
    """A model's tower. Copies of the model share it, so they all read the same output."""

    def __init__(self, model: PreTrainedModel, processor: ImageProcessor) -> None:
        self.model, self.processor = model, processor
        self.runs_on_trie: bool | None = None  # until the first image has been checked
        self.cache_bytes = CACHE_BYTES
        self._cache: OrderedDict[tuple[str, torch.dtype], Encoded] = OrderedDict()  # oldest first
        self._cached_bytes = 0
        self._rotary_offsets: dict[tuple[int, int, int], Indices] = {}  # by grid

    def spans(self, tokens: Tokens | Indices) -> Iterator[ImageSpan]:
        """The images in a sequence, or in a trie's nodes: a trie never forks inside an image."""
        ids = np.asarray(tokens)
        places = np.flatnonzero(ids < 0)
        while len(places):
            token = int(ids[places[0]])
            count = self.processor.layout(digest_of(token)).tokens
            own, places = places[:count], places[count:]
            if len(own) < count or (ids[own] != token).any():
                raise UserError("a prompt's token ids are cut off in the middle of an image")
            yield ImageSpan(digest_of(token), own)

    def encoder_outputs(self, trie: Trie, new: Indices) -> dict[str, Any] | None:
        """`mm_encoder_outputs` for the nodes that run. The others are in the KV cache."""
        is_new = np.zeros(len(trie), dtype=bool)
        is_new[new] = True
        parts = []
        for digest, nodes in self.spans(trie.tokens):
            if is_new[nodes].any():
                encoded = self.encode(digest)
                parts.append(encoded.states[:, is_new[nodes]])
        if not parts:
            return None
        embeddings, *deepstack = torch.cat(parts, dim=1).to(self.model.device)
        fields = {"pooler_output": [embeddings] if encoded.is_list else embeddings[None]}
        if deepstack:
            fields["deepstack_features"] = [[features] for features in deepstack]
        return {"image": encoded.output_class(**fields)}

    def bytes_of(self, digest: str) -> int:
        """The room that an image takes in the cache. The tower is not run."""
        config = self.model.config
        inputs = 1 + len(getattr(config.vision_config, "deepstack_visual_indexes", ()))
        values = (
            inputs * self.processor.layout(digest).tokens * config.get_text_config().hidden_size
        )
        return values * max(self.model.dtype.itemsize, compute_dtype(self.model).itemsize)

    def encode(self, digest: str) -> Encoded:
        key = digest, compute_dtype(self.model)
        if key in self._cache:
            self._cache.move_to_end(key)
            return self._cache[key]
        encoded = self._cache[key] = self._run_tower(digest)
        self._cached_bytes += encoded.states.nbytes
        while self._cached_bytes > self.cache_bytes:
            _, oldest = self._cache.popitem(last=False)
            self._cached_bytes -= oldest.states.nbytes
        return encoded

    @torch.no_grad()
    def _run_tower(self, digest: str) -> Encoded:
        """One image at a time, so that its output does not depend on the images beside it."""
        tower: Any = self.model.base_model.get_image_features
        wanted = inspect.signature(tower).parameters
        inputs = self.processor.inputs([[digest]])
        given = {name: x.to(self.model.device) for name, x in inputs.items() if name in wanted}
        is_bf16 = compute_dtype(self.model) == torch.bfloat16
        is_tuned = self.model.device.type == "cpu" and is_bf16 and has_bf16()
        with tuned_tower(self.model) if is_tuned else nullcontext():
            output = tower(**given, return_dict=True)
        pieces = [output.pooler_output, *output.get("deepstack_features", ())]
        states = torch.stack([torch.cat([x.flatten(0, -2) for x in piece]) for piece in pieces])
        is_list = not torch.is_tensor(output.pooler_output)
        return Encoded(states.cpu(), type(output), is_list)

    # Qwen places an image's tokens on a grid, so the text after it is at a lower rotary position
    # than its place in the sequence.

    def rotary_positions(self, trie: Trie) -> Indices:
        """[nodes], or [3, nodes] for a model with three axes."""
        if not self._has_three_axes:
            return trie.positions
        positions = np.tile(trie.positions, (3, 1))
        for digest, nodes in self.spans(trie.tokens):
            last = nodes[-1]
            positions[:, nodes] = positions[0, nodes[0]] + self._offsets(digest)
            positions[:, last + 1 : trie.subtree_end[last]] += self._shift(digest)
        return positions

    def rotary_shift(self, prompt: Tokens) -> int:
        """What to add to the place of a token after this prompt, for its rotary position."""
        if not self._has_three_axes or not has_images(prompt):
            return 0
        return sum(self._shift(span.digest) for span in self.spans(prompt))

    @property
    def _has_three_axes(self) -> bool:
        return hasattr(self.model.base_model, "get_rope_index")

    def _shift(self, digest: str) -> int:
        offsets = self._offsets(digest)
        return int(offsets.max()) + 1 - offsets.shape[1]

    def _offsets(self, digest: str) -> Indices:
        """[3, tokens] rotary positions of an image that starts at 0, as the model gives them."""
        _, count, grid = self.processor.layout(digest)
        assert grid
        if grid not in self._rotary_offsets:
            model: Any = self.model.base_model
            positions, _ = model.get_rope_index(
                torch.full((1, count), self.processor.placeholder_id),
                mm_token_type_ids=torch.ones(1, count, dtype=torch.long),
                image_grid_thw=torch.tensor([grid]),
            )
            self._rotary_offsets[grid] = positions[:, 0].numpy()
        return self._rotary_offsets[grid]

    def two_way(self, trie: Trie) -> TwoWay | None:
        """Gemma lets the tokens of one image see each other."""
        config = self.model.config
        is_gemma_4 = getattr(config.get_text_config(), "use_bidirectional_attention", 0) == "vision"
        if not is_gemma_4 and config.model_type != "gemma3":
            return None
        nodes, is_image = np.arange(len(trie)), trie.tokens < 0
        # Text closes each image, so the next node that is text marks an image's end.
        next_text = np.minimum.accumulate(np.where(is_image, len(trie), nodes)[::-1])[::-1]
        return TwoWay(np.where(is_image, next_text - 1, nodes), only_in_windows=is_gemma_4)
