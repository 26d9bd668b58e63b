"""Refusing images that the model could not be given, before it is loaded."""

import math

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
from trierl.tasks.task import Task

SAMPLED_ROWS = 2000  # the renderer refuses any other, when the prompts' lengths are measured


def check_can_see(config: ModelConfig, task: Task, rows: list[Row], source: str) -> None:
    row = _row_with_image(task, rows)
    if row is None:
        return
    model = load_skeleton(source, config.model_name or read_origin(source).model_name)
    reason = image_refusal(config) if config.keep_vision and can_see(model) else NO_TOWER
    if reason:
        raise UserError(f"the row {row!r:.200} has an image, and {reason}")


def _row_with_image(task: Task, rows: list[Row]) -> Row | None:
    """An image in a column that the prompt does not use does not count."""
    sampled = rows[:: math.ceil(len(rows) / SAMPLED_ROWS)]
    for name, own in task.split(sampled).items():
        source = task.parts[name]
        for row in own if player_of(source).has_prompts else ():
            if digests_in(row) and digests_in(source.prompts([row])[0]):
                return row
    return None
