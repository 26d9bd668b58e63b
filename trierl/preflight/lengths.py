"""The completion limit: from the flag, the task, its solutions, and what the model writes."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from trierl.chat.reasoning import MARKERS
from trierl.core.errors import note
from trierl.core.run_folder import read_origin
from trierl.data.files import Row
from trierl.model.policy import Policy
from trierl.model.presets import PRESETS
from trierl.preflight.probe import Probe, run_probe
from trierl.rollouts.rollout import player_of
from trierl.tasks.sources import limit_of, naming_source
from trierl.tasks.task import DefaultLimit, Task

CPU_CEILING, GPU_CEILING = 512, 2048  # longer completions are the user's choice to pay for
BASE_MODEL_LIMIT = 256  # for a model that never stops, and so would fill any limit
ENDING_SHARE, MARGIN = 0.9, 1.25


class Measured(NamedTuple):
    limit: int
    reason: str
    probe: Probe | None  # under that limit


def needs_measuring(policy: Policy, task: Task) -> bool:
    """Has nobody chosen a limit, for a model whose answers have a length of their own?"""
    name = policy.model.name_or_path  # empty for a preset, and for a raw state dict
    is_pretrained = bool(name) and read_origin(name).model_name not in PRESETS
    is_open = isinstance(task.max_new_tokens, DefaultLimit) and not task.open_ended
    return is_pretrained and is_open and player_of(task).can_measure_limit


def measure_limit(
    policy: Policy, task: Task, draw: Callable[[int], Probe], longest_prompt: int, least: int
) -> Measured:
    """`draw` samples under a limit. `least` is the limit that fits the task's solutions."""
    is_fast = policy.device.type == "cuda" or policy.external_sampler
    ceiling = GPU_CEILING if is_fast else CPU_CEILING
    ceiling = min(ceiling, (policy.context_length or longest_prompt + ceiling) - longest_prompt)
    if least >= ceiling:
        return Measured(least, "it fits the longest answer in the data", None)
    if task.reward_set.pays_bare_answers_only:
        probe = draw(least)
        if not _opens_blocks(probe):
            return Measured(least, "--reward exact pays only the bare answer", probe)

    probe = draw(ceiling)
    count = len(probe.samples)
    ends = sorted(len(x.completion_ids) for x in probe.samples if x.stop_reason == "stop")
    enough = math.ceil(ENDING_SHARE * count)
    if len(ends) >= enough:
        limit = min(ceiling, 16 * math.ceil(MARGIN * ends[enough - 1] / 16))
        reason = f"{enough} of the model's {count} samples end within {ends[enough - 1]} tokens"
    elif len(ends) < count / 2 and not policy.tokenizer.chat_template:
        limit = min(ceiling, BASE_MODEL_LIMIT)
        reason = f"the model has no chat template, and only {len(ends)} of its {count} samples end"
    else:
        limit, where = ceiling, "within it" if probe.is_whole else "before time ran out"
        reason = f"the highest default, as only {len(ends)} of {count} samples ended {where}"
    if limit < least:
        limit, reason = least, f"{reason}, and the task's answers within {least}"
    return Measured(limit, reason, probe.cut_to(limit, policy))


def _opens_blocks(probe: Probe) -> bool:
    """`exact` reads past reasoning, and inside <answer> tags."""
    openings = ["<answer>", *(opening for opening, _ in MARKERS)]
    return any(tag in x.opening + x.text for x in probe.samples for tag in openings)


def describe_limit(limit: int, reason: str) -> str:
    return f"limit: {limit:,} new tokens ({reason}); --max_new_tokens changes it"


def fit_max_new_tokens(
    policy: Policy, task: Task, rows: list[Row], requested: int | None, default_floor: int = 0
) -> int:
    """The limit to score a model under, once every prompt is known to leave room for it.

    `default_floor` is the limit that the model was trained with, and holds unless one is given.
    """
    limits = {}
    for name, own in task.split(rows).items():
        floor = task.trained_limit(name, default_floor)
        with naming_source(name):
            limits[name] = _fit(policy, task.parts[name], own, limit_of(requested, name), floor)
    return task.joined_limit(limits)


def _fit(
    policy: Policy, task: Task, rows: list[Row], requested: int | None, default_floor: int
) -> int:
    longest_prompt, limit = player_of(task).fit_lengths(policy, rows, requested or default_floor)
    if requested or default_floor or not needs_measuring(policy, task):
        return limit
    asked = rows[:: math.ceil(len(rows) / 32)]
    draw = partial(run_probe, policy, task, asked, group=32 // len(asked))
    limit, reason, _ = measure_limit(policy, task, draw, longest_prompt, limit)
    note(describe_limit(limit, reason))
    return limit
