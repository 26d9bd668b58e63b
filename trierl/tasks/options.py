"""A task's options: from flags, else from what checkpoints recorded, else the task's own."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from datetime import date
from pathlib import Path
from typing import Any

from trierl.config import BaseConfig, CustomTaskConfig, RewardConfig
from trierl.core.errors import UserError
from trierl.core.run_folder import Origin, may_have_come_with
from trierl.tasks.calls import Calls
from trierl.tasks.rewards import module_reward, reward_file
from trierl.tasks.task import Task

OPTION_FLAGS = [option.name for option in fields(CustomTaskConfig)]
REWARD_FLAGS = ("reward", "reward_weights", "reward_input", "correct_reward")
# Giving the first of these drops what was recorded for the second.
OUTDATES = {
    "reward": "reward_weights",
    "prompt_column": "prompt_template",
    "prompt_template": "prompt_column",
}


def _given_options(task: Task, config: CustomTaskConfig, pairs: Sequence[str]) -> dict[str, Any]:
    given = {flag: x for flag in OPTION_FLAGS if (x := getattr(config, flag)) is not None}
    if unused := given.keys() - task.options.keys():
        raise UserError(f"--{min(unused)} is for --task custom; the task {task.name} sets its own")
    for name, is_pair, text in (pair.partition("=") for pair in pairs):
        if not is_pair or name not in task.options:
            known = ", ".join(task.options) or "none"
            raise UserError(f"--task_option {name}: expected NAME=VALUE; the task's names: {known}")
        try:
            given[name] = text if isinstance(task.options[name], str) else json.loads(text)
        except ValueError:
            given[name] = None
    return given


def configured(
    task: Task, config: BaseConfig, origins: Mapping[str, Origin], pairs: Sequence[str] = ()
) -> Task:
    """`origins` are those of the checkpoints that the command names. `pairs` are NAME=VALUE."""
    options = _given_options(task, config.part(CustomTaskConfig), pairs)
    recorded = {
        source: o.task_options
        for source, o in origins.items()
        if o.task == task.name and o.task_options
    }
    if "reward" not in options:
        for source, saved in recorded.items():
            _refuse_enclosed_rewards(source, saved.get("reward"))
    outdated = {OUTDATES.get(name) for name in options}
    for name, default in task.options.items():
        values = [] if name in outdated else [r[name] for r in recorded.values() if name in r]
        if name not in options and any(value != values[0] for value in values):
            how = f"--{name}" if name in OPTION_FLAGS else f"--task_option {name}=VALUE"
            listed = " and ".join(map(repr, values))
            raise UserError(
                f"the checkpoints were trained with {name} {listed}: choose one with {how}"
            )
        value = options.setdefault(name, values[0] if values else default)
        kind = int | float if isinstance(default, float) else type(default)
        if default is not None and not isinstance(value, kind):
            raise UserError(f"--task_option {name}: expected a value like {default!r}")
    if task.with_options:
        before, task = task, task.with_options(**options)
        # The rollout worker builds it in the same way.
        as_defined = (task.reward, task.env) if before.is_as_defined else ()
        task = replace(task, source=task.source or before.source, as_defined=as_defined)
    return with_reward_calls(prompted_as_before(task, origins), config)


def prompted_as_before(task: Task, origins: Mapping[str, Origin]) -> Task:
    """With the date, and the choice of a BOS token, that these checkpoints were trained with."""
    trained = [origin for origin in origins.values() if origin.task == task.name]
    if task.adds_bos is None and trained:
        task = replace(task, adds_bos=bool(trained[-1].adds_bos))  # format 1 never added one
    days = [origin.date for origin in trained if origin.date]
    return replace(task, date=task.date or (days[-1] if days else date.today().isoformat()))


def with_reward_calls(task: Task, config: BaseConfig) -> Task:
    if not isinstance(config, RewardConfig):
        return task
    return replace(task, reward_calls=Calls(config.reward_workers, config.reward_timeout))


def _refuse_enclosed_rewards(source: str, specs: Any) -> None:
    specs = list(map(str, specs if isinstance(specs, list) else []))
    for spec in filter(module_reward, specs):  # it could name any function on this machine
        if not re.fullmatch(r"trl\.rewards:\w+_reward", spec):
            raise UserError(f"{source} names the reward {spec!r}: pass it as --reward to run it")
    for path in filter(None, map(reward_file, specs)):
        if may_have_come_with(Path(path), source):
            raise UserError(
                f"{source} names the reward file {str(path)!r}, which may have come with it: read "
                "that file, and pass it as --reward to run it"
            )
