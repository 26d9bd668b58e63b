"""From a config to its task, with the settings that the flags or the starting model give it."""

from dataclasses import replace

from trierl.config import CustomTaskConfig, ToolConfig, TrainConfig
from trierl.core.errors import UserError
from trierl.core.run_folder import Origin
from trierl.rollouts.rollout import player_of
from trierl.run.start import Start, resolve_start
from trierl.tasks.loading import load_task
from trierl.tasks.mixture import over_files
from trierl.tasks.options import REWARD_FLAGS, configured, prompted_as_before, with_reward_calls
from trierl.tasks.task import Task


def choose_task(config: TrainConfig, own: Task) -> Task:
    """The task of --task, or else the script's own, with the config's settings.

    Given tools, or a checkpoint of the task `custom`, a script that takes tools runs that task.
    """
    start = resolve_start(config)
    if isinstance(config, ToolConfig) and not config.task and not own.shape:
        has_own_tools = config.tools or config.environment or config.agent
        if has_own_tools or start.origin.is_custom:
            own = load_task("custom")
    if config.task or isinstance(config, CustomTaskConfig):
        task = _with_settings(config, load_task(config.task) if config.task else own, start)
    else:
        task = _own_task(config, own, start)
    if start.origin.spell_answers and task.spell_answers is None and player_of(task).can_spell:
        # The model needs room to spell on any task, such as that of a copied script.
        task = replace(task, spell_answers=True)
    return task


def _own_task(config: TrainConfig, task: Task, start: Start) -> Task:
    """A script's own task, which takes no options, prompted as its model was trained."""
    task = with_reward_calls(prompted_as_before(task, {start.source: start.origin}), config)
    return _mixed(config, task, start)


def _mixed(config: TrainConfig, task: Task, start: Start) -> Task:
    """With several files of data, a mixture of the task on each."""
    task = over_files(task, config.data or inherited_data(task, start.origin))
    return task.with_weights(config.data_weights) if config.data_weights else task


def with_settings(config: TrainConfig, task: Task, *, for_sft: bool = False) -> Task:
    """The task with the options that the config gives, or else that its model was trained with."""
    if for_sft and not player_of(task).can_demonstrate:
        raise UserError(f"--task {config.task} has no `solution` for SFT to train on")
    return _with_settings(config, task, resolve_start(config), for_sft)


def _with_settings(config: TrainConfig, task: Task, start: Start, for_sft: bool = False) -> Task:
    defaults = task.options
    task = configured(task, config, {start.source: start.origin})
    spell = getattr(config, "spell_answers", None)
    if spell is not None:
        if spell and not player_of(task).can_spell:
            raise UserError(f"--spell_answers is for tasks of one turn, and not {task.name}")
        task = replace(task, spell_answers=spell)
    if task.shape and for_sft and all(task.options[x] in (defaults[x], []) for x in REWARD_FLAGS):
        # Unrecorded, as nobody chose it: the model can then be scored beside any later run.
        task = replace(
            task, options={k: v for k, v in task.options.items() if k not in REWARD_FLAGS}
        )
    return _mixed(config, task, start)


def inherited_data(task: Task, origin: Origin) -> str | None:
    """What the starting model was trained on, if that suits the task."""
    return task.data_to_inherit(origin.data, is_same_task=task.is_task_of(origin))
