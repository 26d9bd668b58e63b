"""How many tokens each family's image processor gives an image, and its settings for fewer."""

import math
from typing import Any, NamedTuple

GEMMA4_BUDGETS = 70, 140, 280, 560, 1120  # its processor takes no others
LEAST_TOKENS = 4  # where any number can be set
QWEN_PROCESSORS = "Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor"


def qwen_grid(processor: Any, size: tuple[int, int]) -> tuple[int, int, int] | None:
    """The `image_grid_thw` for this width and height. None for another family."""
    own = processor.image_processor
    if type(processor).__name__ not in QWEN_PROCESSORS or not own.do_resize:
        return None
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    bounds = own.size["shortest_edge"], own.size["longest_edge"]
    height, width = smart_resize(size[1], size[0], own.patch_size * own.merge_size, *bounds)
    return 1, height // own.patch_size, width // own.patch_size


def smolvlm_tiles(processor: Any, size: tuple[int, int]) -> tuple[int, ...] | None:
    """The count, rows and columns of tiles for this width and height. None for another family."""
    own = processor.image_processor
    if not _is_smolvlm(processor) or not own.do_resize:
        return None
    return own.get_number_of_image_patches(size[1], size[0])


def _is_smolvlm(processor: Any) -> bool:
    has_tiles = hasattr(processor.image_processor, "max_image_size")
    return has_tiles and hasattr(processor, "image_seq_len")


class Lowered(NamedTuple):
    settings: dict[str, Any]  # of the image processor; none if it is within the limit already
    least: int  # the lowest limit that the family can meet


def lowered(processor: Any, limit: int) -> Lowered | None:
    """None for a family with no known setting, such as one that resizes all images alike."""
    own = processor.image_processor
    if _is_smolvlm(processor):
        return _smolvlm(own, limit, processor.image_seq_len)
    if hasattr(own, "merge_size") and own.size.get("shortest_edge"):
        return _qwen(own, limit)
    if hasattr(own, "max_soft_tokens"):
        return _gemma4(own, limit)
    if hasattr(own, "max_image_tokens") and hasattr(own, "tile_size"):
        return _lfm2(own, limit)
    return None


def _smolvlm(own: Any, limit: int, tile_tokens: int) -> Lowered:
    """A square image is n x n tiles and a thumbnail, or else a single tile."""
    across = max(1, math.isqrt(max(0, limit // tile_tokens - 1)))
    edge = across * own.max_image_size["longest_edge"]
    if edge >= own.size["longest_edge"] or not own.do_image_splitting:
        return Lowered({}, tile_tokens)
    return Lowered({"size": {"longest_edge": edge}, "do_image_splitting": across > 1}, tile_tokens)


def _qwen(own: Any, limit: int) -> Lowered:
    """Its `size` is in pixels of area, despite the keys' names."""
    token_pixels = (own.patch_size * own.merge_size) ** 2
    most = limit * token_pixels
    if most >= own.size["longest_edge"]:
        return Lowered({}, LEAST_TOKENS)
    least = min(own.size["shortest_edge"], _smallest(limit) * token_pixels)
    size = {"shortest_edge": least, "longest_edge": most}
    return Lowered({"size": size, "min_pixels": least, "max_pixels": most}, LEAST_TOKENS)


def _gemma4(own: Any, limit: int) -> Lowered:
    budget = max((x for x in GEMMA4_BUDGETS if x <= limit), default=GEMMA4_BUDGETS[0])
    settings = {"max_soft_tokens": budget} if budget < own.max_soft_tokens else {}
    return Lowered(settings, GEMMA4_BUDGETS[0])


def _lfm2(own: Any, limit: int) -> Lowered:
    """A large image is tiles and a thumbnail. Its `max_image_tokens` bounds only the thumbnail."""
    tile_tokens = math.ceil(own.tile_size // own.encoder_patch_size / own.downsample_factor) ** 2
    tiles = (limit - own.max_image_tokens * own.use_thumbnail) // tile_tokens
    if own.do_image_splitting and tiles >= max(2, own.min_tiles):
        return Lowered({"max_tiles": min(tiles, own.max_tiles)}, LEAST_TOKENS)
    settings: dict[str, Any] = {"do_image_splitting": False}
    if limit < own.max_image_tokens:
        settings["max_image_tokens"] = limit
        settings["min_image_tokens"] = min(own.min_image_tokens, _smallest(limit))
    return Lowered(settings, LEAST_TOKENS)


def _smallest(limit: int) -> int:
    """The tokens that a small image is enlarged to. Its sides are then rounded up."""
    return max(1, limit // 4)
