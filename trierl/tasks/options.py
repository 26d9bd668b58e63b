"""A task's options: from flags, else from what checkpoints recorded, else the task's own."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from datetime import date
from pathlib import Path
from typing import Any

from trierl.calls.batch import Calls
from trierl.calls.code_files import spec_file, spec_module
from trierl.config import (
    BaseConfig,
    CustomTaskConfig,
    DataConfig,
    RewardConfig,
    RLConfig,
    ToolConfig,
    TrainConfig,
)
from trierl.core.errors import UserError
from trierl.core.local_paths import is_hidden, refuse_hidden
from trierl.core.run_folder import Origin, may_have_come_with
from trierl.rewards.code.sandbox import check_can_run_code, run_python
from trierl.tasks.custom import custom_task
from trierl.tasks.default_reward import default_reward
from trierl.tasks.task import Task
from trierl.tasks.tools import LIMITS

# Options that are recorded only if they are set.
NO_TOOLS = {"tools": [], "environment": "", "agent": ""}
OPTION_FLAGS = [*(option.name for option in fields(CustomTaskConfig)), *NO_TOOLS]
REWARD_FLAGS = ("reward", "reward_weights", "reward_input", "correct_reward")
# Giving the first of these drops what was recorded for the second.
OUTDATES = {
    "reward": "reward_weights",
    "prompt_column": "prompt_template",
    "prompt_template": "prompt_column",
}


def _given_options(
    task: Task, defaults: Mapping[str, Any], config: BaseConfig, pairs: Sequence[str]
) -> dict[str, Any]:
    flags = config.part(CustomTaskConfig).as_flags() | config.part(ToolConfig).as_flags()
    given = {flag: flags[flag] for flag in OPTION_FLAGS if flags.get(flag) is not None}
    if unused := given.keys() - defaults.keys():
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


def of_task(origins: Mapping[str, Origin], task: Task) -> dict[str, Origin]:
    return {source: origin for source, origin in origins.items() if task.is_task_of(origin)}


def _options_to_inherit(task: Task, origin: Origin) -> dict[str, Any]:
    """What the model recorded. If that was in another script, this one's own settings stay."""
    saved = origin.task_options or {}
    if origin.names_task(task.name):
        return saved
    plain = custom_task().options
    own = {name for name, value in task.options.items() if value != plain.get(name)}
    if "agent" in own:  # it makes its own prompts
        return {}
    if not task.reward_set.is_default:
        own.update(REWARD_FLAGS)
    own.update([OUTDATES[name] for name in own if name in OUTDATES])
    return {name: value for name, value in saved.items() if name not in own}


def configured(
    task: Task, config: BaseConfig, origins: Mapping[str, Origin], pairs: Sequence[str] = ()
) -> Task:
    """`origins` are those of the checkpoints that the command names. `pairs` are NAME=VALUE."""
    takes_tools = task.shape and isinstance(config, ToolConfig)
    defaults = {**(NO_TOOLS if takes_tools else {}), **task.options}
    if task.shape and "answer_column" in defaults:
        defaults.setdefault("reward_column", "")
        defaults.setdefault("image_column", "")
    options = _given_options(task, defaults, config, pairs)
    origins = of_task(origins, task)
    inherited = {source: _options_to_inherit(task, origin) for source, origin in origins.items()}
    recorded = {source: saved for source, saved in inherited.items() if saved}
    if options.get("agent") not in (None, "", "none"):
        # It takes the place of the tools and rewards of a model that was trained without one.
        recorded = {source: x for source, x in recorded.items() if x.get("agent")}
    code_flags = [x for x in ("reward", *NO_TOOLS) if x in defaults and x not in options]
    for source, saved in recorded.items():
        code = {flag: saved.get(flag) for flag in code_flags}
        if any(map(is_hidden, code.values())):  # one message for all that is missing
            data = config.part(DataConfig).data or origins[source].data
            needs_data = getattr(config, "ask", None) is None
            refuse_hidden(**code, data=data if needs_data else None)
        for flag, specs in code.items():
            _refuse_enclosed_code(source, flag, specs)
    chosen = options, *recorded.values()
    if takes_tools and any(x.get("environment") or x.get("agent") for x in chosen):
        defaults["reward"] = []  # the environment's or the agent's own, if it has one
    if task.shape and "reader_version" in defaults:
        version = _reader_version(defaults["reader_version"], config, recorded)
        options.setdefault("reader_version", version)
    is_reward_open = "reward" not in options and _leaves_reward_open(task, config, recorded)
    outdated = {OUTDATES.get(name) for name in options}
    for name, default in defaults.items():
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
    if is_reward_open and options["reward"]:  # an agent or environment brings its own
        trained_on = next((o.data for o in origins.values()), None)
        data = getattr(config, "data", None) or trained_on
        completions = getattr(config, "completions", None)
        options["reward"] = [default_reward(task, options, data, completions)]
    if task.with_options:
        before, task = task, task.with_options(**options)
        # The rollout worker builds it in the same way.
        as_defined = task.code if before.is_as_defined else ()
        task = replace(task, source=task.source or before.source, as_defined=as_defined)
    if getattr(config, "all_turns", False):
        task = _with_all_turns(task)
    return with_reward_calls(
        _with_tool_limits(prompted_as_before(task, origins), config, origins), config
    )


def _leaves_reward_open(task: Task, config: BaseConfig, recorded: Mapping[str, dict]) -> bool:
    """An SFT run records no reward. It is scored by `exact`, and RL from it chooses afresh."""
    if not task.shape or not task.reward_set.is_default:
        return False
    if isinstance(config, RLConfig):
        return not any("reward" in options for options in recorded.values())
    is_asked_only = getattr(config, "ask", None) is not None
    return not isinstance(config, TrainConfig) and not recorded and not is_asked_only


def _reader_version(latest: int, config: BaseConfig, recorded: Mapping[str, dict]) -> int:
    """A new run reads its data in the latest way. A resume or a score keeps the checkpoint's."""
    is_new_run = config.as_flags().get("resume") is False
    versions = [x["reader_version"] for x in recorded.values() if "reader_version" in x]
    return latest if is_new_run else max(versions, default=latest)


def _with_all_turns(task: Task) -> Task:
    if not task.shape:
        raise UserError(f"--all_turns is for --task custom; the task {task.name} sets its own")
    return replace(task, shape=replace(task.shape, trains_all_turns=True))


def _with_tool_limits(task: Task, config: BaseConfig, origins: Mapping[str, Origin]) -> Task:
    flags = config.part(ToolConfig).as_flags()
    given = {name: flags[name] for name in LIMITS if flags[name] is not None}
    if not task.tools:
        if given:
            raise UserError(f"--{min(given)} is for a task with tools, and {task.name} has none")
        return task
    recorded = [x.tool_limits for x in origins.values() if x.tool_limits]
    limits = {name: x[name] for x in recorded[-1:] for name in LIMITS if x.get(name) is not None}
    return replace(task, tools=replace(task.toolbox, **limits | given))


def prompted_as_before(task: Task, origins: Mapping[str, Origin]) -> Task:
    """With the date, BOS token and spelling of answers that these checkpoints were trained with."""
    trained = list(of_task(origins, task).values())
    if task.adds_bos is None and trained:
        task = replace(task, adds_bos=trained[-1].adds_bos)
    if task.spell_answers is None and any(origin.spell_answers for origin in trained):
        task = replace(task, spell_answers=True)
    days = [origin.date for origin in trained if origin.date]
    return replace(task, date=task.date or (days[-1] if days else date.today().isoformat()))


def with_reward_calls(task: Task, config: BaseConfig) -> Task:
    if "tests" in task.code_specs or any(code is run_python for code in task.code):
        check_can_run_code()
    if not isinstance(config, RewardConfig):
        return task
    return replace(task, reward_calls=Calls(config.reward_workers, config.reward_timeout))


def _refuse_enclosed_code(source: str, flag: str, specs: Any) -> None:
    specs = list(map(str, specs if isinstance(specs, list) else [specs or ""]))
    for spec in filter(spec_module, specs):  # it could name any function on this machine
        if flag != "reward" or not re.fullmatch(r"trl\.rewards:\w+_reward", spec):
            raise UserError(f"{source} names the {flag} {spec!r}: pass it as --{flag} to run it")
    for path in filter(None, map(spec_file, specs)):
        if may_have_come_with(Path(path), source):
            raise UserError(
                f"{source} names the {flag} file {str(path)!r}, which may have come with it: read "
                f"that file, and pass it as --{flag} to run it"
            )
