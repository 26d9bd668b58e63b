"""Released functions and classes that take an `argparse.Namespace`, or collect samples."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import trierl.config as config
from trierl.cli.parsing import FORMAT_1_FLAGS
from trierl.compat.flags import restart_flags
from trierl.config.inputs import MixtureConfig
from trierl.core.batch import Sample
from trierl.core.curriculum import Curriculum
from trierl.core.errors import Restart
from trierl.core.ppo import KLController
from trierl.core.run_folder import Origin
from trierl.core.trajectory import Trajectories, Trajectory
from trierl.data.files import Row
from trierl.evaluation.before_after import score_before_after
from trierl.evaluation.preflight import run_preflight
from trierl.model.optimizer import Optimizer, scheduled_lr
from trierl.model.policy import Policy
from trierl.rollouts.collector import Collector
from trierl.rollouts.environment_task import make_curriculum
from trierl.rollouts.one_turn_player import add_scores
from trierl.rollouts.rollout import roll_out
from trierl.run.policies import policy_to_score
from trierl.run.reference import ReferenceModel
from trierl.run.setup import own_task, setup, with_settings
from trierl.run.start import resolve_start
from trierl.run.training_run import TrainingRun
from trierl.tasks.options import configured
from trierl.tasks.scores import Scores
from trierl.tasks.splits import Splits
from trierl.tasks.task import Task, load_task

# Each group, and a flag that shows that a script has it. A script without the group may mean
# something else by one of its names, such as --reward.
GROUPS: dict[Any, str] = {
    config.PPOConfig: "kl_control",
    config.RLConfig: "temperature",
    config.TrainConfig: "",
    config.LoRAConfig: "lora_targets",
    config.RewardConfig: "reward_timeout",
    config.WorkerConfig: "rollout_timeout",
    config.CriticConfig: "value_head_lr_scale",
    config.CustomTaskConfig: "prompt_template",
    config.ReflectionConfig: "reflect_model_path",
}


def as_config(args: Any) -> Any:
    """A config with these flags' values. A run still records the flags themselves."""
    if isinstance(args, config.BaseConfig):
        return args
    own = vars(args)
    bases = tuple(kind for kind, flag in GROUPS.items() if flag in own or not flag)
    kind: Any = dataclass(frozen=True)(type("Flags", bases, {"as_flags": lambda _: own}))
    optional = config.LoRAConfig, config.RewardConfig, config.WorkerConfig, MixtureConfig
    foreign = {name for group in optional if group not in bases for name in group.flag_names()}
    values = {name: own[name] for name in kind.flag_names() if name in own.keys() - foreign}
    values = {name: x for name, x in FORMAT_1_FLAGS.items() if name in kind.flag_names()} | values
    return kind(**values | {"check": "plan_only" in own, "script": Path(sys.argv[0]).name})


def configure_task(args: Namespace, task: Task, *, for_sft: bool = False) -> Task:
    task = with_settings(as_config(args), task, for_sft=for_sft)
    if task.shape and "prompt_template" in vars(args):
        vars(args).update(task.options)
    return task


def chosen_task(args: Namespace, own: Task) -> Task:
    if args.task:
        return configure_task(args, load_task(args.task))
    settings = as_config(args)
    return own_task(settings, own, resolve_start(settings))


def prepare(args: Namespace, task: Task, *, multi_turn: bool = False) -> tuple[Splits, Policy]:
    before = as_config(args)
    after, splits, policy = setup(before, task, multi_turn=multi_turn)
    vars(args).update({k: x for k, x in vars(after).items() if x is not getattr(before, k)})
    return splits, policy


def apply_options(task: Task, args: Namespace, origins: Mapping[str, Origin]) -> Task:
    return configured(task, as_config(args), origins, getattr(args, "task_option", ()))


def policy_from_flags(args: Namespace, task: Task, source: str) -> Policy:
    return policy_to_score(as_config(args), task, source)


def curriculum_from_flags(args: Any, task: Task) -> Curriculum:
    flags: Any = Namespace(**FORMAT_1_FLAGS | vars(args))
    return make_curriculum(flags, task)


def preflight(args: Namespace, task: Task, splits: Splits, policy: Policy) -> dict[str, Any]:
    return run_preflight(as_config(args), task, splits, policy)


def report_before_after(args: Namespace, task: Task, splits: Splits) -> None:
    score_before_after(as_config(args), task, splits.test[: args.test_limit])


def play(policy: Policy, task: Task, rows: Sequence[Row], **options: Any) -> list[Trajectory]:
    assert task.environment  # which refuses a task of one turn
    return list(roll_out(policy, task, rows, **options))


class Reference(ReferenceModel):
    def __init__(self, args: Namespace, task: Task, policy: Policy) -> None:
        super().__init__(as_config(args), task, policy)


class Taken(NamedTuple):
    samples: list[Sample]
    scores: Scores

    @property
    def rewards(self) -> Tensor:
        return self.scores.rewards


class Rollouts(Collector):
    def __init__(self, args: Namespace, task: Task, policy: Policy) -> None:
        super().__init__(as_config(args), task, policy, allow_unscored=True)
        self.sampler = self.old_policy

    def take(self, run: TrainingRun) -> Taken:
        made = self.collect(run)
        return Taken(made.samples, Scores(made.rewards, made.correct, made.metrics, made.extras))


class Run(TrainingRun):
    def __init__(self, args: Namespace, *rest: Any, **options: Any) -> None:
        super().__init__(as_config(args), *rest, **options)
        self.args, self.learning_rate = args, 0.0

    def __enter__(self) -> "Run":
        self._open()
        return self

    def steps(self) -> Iterator[tuple[int, list[Row]]]:
        self._start()
        while not self.is_finished:
            # From `args` itself, as a script may change its rate as it goes.
            settings = replace(self.config, learning_rate=self.args.learning_rate)
            self.learning_rate = scheduled_lr(settings, self.step + 1, self.total_steps)
            yield self.step + 1, self.rows(self.step + 1)
            self.optimizer.learning_rate = self.learning_rate
            self.end_step()

    def log_rollouts(
        self, rows: Sequence[Row], samples: Sequence[Sample], rewards: Tensor | Scores
    ) -> None:
        if isinstance(rewards, Tensor):
            rewards = Scores(rewards, rewards >= self.task.correct_reward)
        trajectories = Trajectories.of_one_turn(rows, self.task.prompts(rows), samples)
        add_scores(trajectories, rewards)
        self.log_completions(trajectories)

    def log_episodes(self, episodes: Sequence[Trajectory]) -> None:
        self.log_trajectories(Trajectories(episodes))

    def _restart(self, token_budget: int) -> Exception:
        flags = ["--resume", f"--output_dir={self.dir}", f"--token_budget={token_budget}"]

        def again(main: Callable[[], Any]) -> None:
            restart_flags[:] = flags
            try:
                main()
            finally:
                restart_flags.clear()

        # The same flags again mean that the script does not read them.
        return torch.OutOfMemoryError() if flags == restart_flags else Restart(again)


def _optimizer_from_flags(kind: Any, args: Namespace, policy: Policy, critic: Any) -> Optimizer:
    names = ("grad_clip", "weight_decay", "value_head_lr_scale")
    return kind(policy, critic=critic, **{name: getattr(args, name) for name in names})


def _controller_from_flags(kind: Any, args: Namespace) -> KLController:
    return kind.from_config(args)


Optimizer.from_flags = classmethod(_optimizer_from_flags)  # type: ignore[attr-defined]
KLController.from_flags = classmethod(_controller_from_flags)  # type: ignore[attr-defined]
