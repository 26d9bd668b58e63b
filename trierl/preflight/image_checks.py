"""Refusing images that the model could not be given, before it is loaded."""

from trierl.chat.encoder import NO_TOWER
from trierl.config import ModelConfig
from trierl.core.errors import UserError
from trierl.core.image_store import digests_in
from trierl.core.run_folder import read_origin
from trierl.data.files import Row
from trierl.model.loading import load_skeleton
from trierl.model.samplers import image_refusal
from trierl.model.sources import can_see
from trierl.rollouts.rollout import player_of
from trierl.tasks.splits import Splits
from trierl.tasks.task import Task

EXAMPLE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def check_can_see(config: ModelConfig, task: Task, splits: Splits, source: str) -> None:
    """The renderer refuses any image that comes later, such as a tool's."""
    if not splits.images:
        return
    model = load_skeleton(source, config.model_name or read_origin(source).model_name)
    reason = image_refusal(config) if config.keep_vision else NO_TOWER
    if not can_see(model):
        reason = f"{source} has no vision tower: choose a model such as {EXAMPLE_MODEL}"
    if not reason:
        return
    for name, rows in task.split(splits.all).items():
        own = task.parts[name]
        prompt = _prompt_with_image(own, rows)
        if prompt is not None:
            advice = ". For the text alone, pass --image_column none" if own.shape else ""
            raise UserError(f"{splits.source}: {prompt[:80]!r} has an image, and {reason}{advice}")


def _prompt_with_image(task: Task, rows: list[Row]) -> str | None:
    if not player_of(task).has_prompts:
        return None
    return next(filter(digests_in, (task.prompts([row])[0] for row in rows)), None)
