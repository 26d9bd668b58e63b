"""A task's options: from flags, else from what checkpoints recorded, else the task's own."""

import json
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trierl.core.errors import UserError
from trierl.core.run_folder import Origin, may_have_come_with
from trierl.data.calls import Calls
from trierl.data.rewards import reward_file
from trierl.data.tasks import Task

# Declared by `flags.add_custom_task`, each with the default None.
REWARD_FLAGS = ("reward", "reward_weights", "reward_input", "correct_reward")
OPTION_FLAGS = (
    *("prompt_column", "answer_column", "prompt_template", "system_prompt", "chat_template"),
    *REWARD_FLAGS,
)
# Giving the first of these drops what was recorded for the second.
OUTDATES = {
    "reward": "reward_weights",
    "prompt_column": "prompt_template",
    "prompt_template": "prompt_column",
}


def has_option_flags(args: Namespace) -> bool:
    """A script without them may mean something else by --reward."""
    return "prompt_template" in args


def _given_options(task: Task, args: Namespace) -> dict[str, Any]:
    declared = OPTION_FLAGS if has_option_flags(args) else ()
    given = {flag: x for flag in declared if (x := getattr(args, flag)) is not None}
    if unused := given.keys() - task.options.keys():
        raise UserError(f"--{min(unused)} is for --task custom; the task {task.name} sets its own")
    for name, is_pair, text in (pair.partition("=") for pair in getattr(args, "task_option", ())):
        if not is_pair or name not in task.options:
            known = ", ".join(task.options) or "none"
            raise UserError(f"--task_option {name}: expected NAME=VALUE; the task's names: {known}")
        try:
            given[name] = text if isinstance(task.options[name], str) else json.loads(text)
        except ValueError:
            given[name] = None
    return given


def apply_options(task: Task, args: Namespace, origins: Mapping[str, Origin]) -> Task:
    """`origins` are those of the checkpoints that the command names."""
    options = _given_options(task, args)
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
    return with_reward_flags(task.with_options(**options) if task.with_options else task, args)


def with_reward_flags(task: Task, args: Namespace) -> Task:
    """The task with the flags of `flags.add_reward_calls`, if the script has them."""
    if "reward_workers" not in args or "reward_timeout" not in args:
        return task
    return replace(task, reward_calls=Calls(args.reward_workers, args.reward_timeout))


def _refuse_enclosed_rewards(source: str, specs: Any) -> None:
    files = map(reward_file, map(str, specs if isinstance(specs, list) else []))
    for path in filter(None, files):
        if may_have_come_with(Path(path), source):
            raise UserError(
                f"{source} names the reward file {str(path)!r}, which may have come with it: read "
                "that file, and pass it as --reward to run it"
            )
