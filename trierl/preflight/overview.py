"""The line that says, before a run starts, how it will train and which settings it inherited."""

from pathlib import Path

from trierl.config import RLConfig, SignalConfig, TrainConfig
from trierl.run.changes import changed_flags
from trierl.run.start import Start
from trierl.tasks.task import Task

# Options that a checkpoint passes on, and that change what the model reads or earns.
NOTABLE_OPTIONS = (
    *("reward", "reward_weights", "system_prompt", "prompt_template", "chat_template_kwargs"),
    *("tools", "environment", "agent"),
)


def describe_training(config: TrainConfig, task: Task, start: Start, data: str) -> str:
    """`config` is as it was given, without the task's options. `data` names the rows in use."""
    parts = {"algorithm": _algorithm(config)}
    batch = f"{config.batch_size} rows"
    if isinstance(config, RLConfig):
        group = config.num_samples_per_prompt
        batch = f"{config.batch_size} prompts" + (f" x {group} samples" if group > 1 else "")
        if config.part(SignalConfig).choose_by_signal:
            batch += " chosen by signal"
        if config.learns_from_rewards:
            parts["reward"] = f"reward {_rewards(task)}"
    parts["learning_rate"] = f"learning rate {config.learning_rate:g}"
    parts["batch_size"] = f"batch {batch}"
    if config.lora_rank:
        parts["lora_rank"] = f"LoRA rank {config.lora_rank}"

    if start.is_resume:
        inherited = _kept_on_resume(config, start, list(parts))
        source = "the resumed run"
    else:
        inherited = _taken_from_checkpoint(config, task, start, data)
        source = start.source
    line = f"training: {', '.join(parts.values())}"
    names = ", ".join(flag.replace("_", " ") for flag in inherited)
    return f"{line} (inherited from {source}: {names})" if inherited else line


def _algorithm(config: TrainConfig) -> str:
    """Where no flag names it, the script's name: a `GRPOConfig` may serve any loss."""
    flags = config.as_flags()
    return str(flags.get("algorithm") or flags.get("trainer") or Path(config.script).stem)


def _rewards(task: Task) -> str:
    if task.sources:
        return " / ".join(dict.fromkeys(map(_rewards, task.sources.values())))
    if task.reward_names == ["reward"] and not task.shape:  # a task's own function
        return f"of the task {Path(task.name).stem}" if task.source else "of the task"
    terms = []
    for reward in task.reward_set.rewards:
        terms.append(reward.name if reward.weight == 1 else f"{reward.weight:g} x {reward.name}")
    return " + ".join(terms)


def _kept_on_resume(config: TrainConfig, start: Start, shown: list[str]) -> list[str]:
    """The parts of the line whose flags are still the run's own."""
    also_set_by = {
        "algorithm": "trainer",
        "reward": "reward_weights",
        "batch_size": "num_samples_per_prompt",
    }
    changed = set(changed_flags(config, start.recorded_flags))
    return [flag for flag in shown if changed.isdisjoint({flag, also_set_by.get(flag)})]


def _taken_from_checkpoint(config: TrainConfig, task: Task, start: Start, data: str) -> list[str]:
    flags, origin = config.as_flags(), start.origin
    recorded = (origin.task_options or {}) if task.is_task_of(origin) else {}
    inherited = []
    for flag in NOTABLE_OPTIONS:
        is_as_recorded = recorded.get(flag) and recorded[flag] == task.options.get(flag)
        if is_as_recorded and flags.get(flag) is None:
            inherited.append(flag)
    if not config.data and data == origin.data:
        inherited.append("data")
    return inherited
