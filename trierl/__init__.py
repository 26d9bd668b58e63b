"""RL fine-tuning of language models. `train` and `evaluate` run the scripts, which use the rest."""

from trierl.core.garbage import without_gc

with without_gc():
    from trierl import config, evaluation
    from trierl.api import TrainResult, evaluate, train
    from trierl.chat.messages import tool_turn
    from trierl.chat.renderer import Renderer
    from trierl.cli.parsing import parse_config
    from trierl.cli.running import run_script
    from trierl.core import algorithms, arithmetic, ppo, ranks
    from trierl.core.batch import Batch, Sample
    from trierl.core.curriculum import Curriculum, Replay
    from trierl.core.errors import UserError, note
    from trierl.core.image_store import add_image, open_image
    from trierl.core.paths import bundled
    from trierl.core.seeds import generator
    from trierl.core.trajectory import Trajectories, Trajectory, reward_table, samples_of
    from trierl.core.version import __version__
    from trierl.data.files import Row
    from trierl.engine.sampler import Sampler, SamplingParams
    from trierl.evaluation.before_after import score_before_after
    from trierl.model.building import build_policy
    from trierl.model.critic import Critic
    from trierl.model.loading import load_policy
    from trierl.model.optimizer import Optimizer, scheduled_lr
    from trierl.model.policy import Outputs, Policy
    from trierl.model.proximal import ProximalPolicy, microbatches
    from trierl.model.rollout import Rollout, measure_rollout
    from trierl.preflight.checks import run_preflight
    from trierl.preflight.setup import setup
    from trierl.preflight.task_choice import choose_task, with_settings
    from trierl.rewards.code.sandbox import run_python
    from trierl.rewards.maths.answers import final_number
    from trierl.rewards.scores import Scores
    from trierl.rollouts.collector import Collector
    from trierl.rollouts.games.task import environment_task, in_role, make_curriculum
    from trierl.rollouts.one_turn.episode import sample
    from trierl.rollouts.rollout import demonstrate, roll_out
    from trierl.run.order import minibatches
    from trierl.run.reference import ReferenceModel
    from trierl.run.resampling import refill_groups, sample_groups
    from trierl.run.training_run import TrainingRun
    from trierl.tasks.agents import agent_task
    from trierl.tasks.custom import custom_task
    from trierl.tasks.environments import action_menu, keep_first_and_latest
    from trierl.tasks.loading import load_task
    from trierl.tasks.mixture import mixture
    from trierl.tasks.splits import Splits, load_splits, shuffle_key
    from trierl.tasks.task import Task
    from trierl.tasks.tools import Tools

__all__ = [
    "Batch",
    "Collector",
    "Critic",
    "Curriculum",
    "Optimizer",
    "Outputs",
    "Policy",
    "ProximalPolicy",
    "ReferenceModel",
    "Renderer",
    "Replay",
    "Rollout",
    "Row",
    "Sample",
    "Sampler",
    "SamplingParams",
    "Scores",
    "Splits",
    "Task",
    "Tools",
    "TrainResult",
    "TrainingRun",
    "Trajectories",
    "Trajectory",
    "UserError",
    "__version__",
    "action_menu",
    "add_image",
    "agent_task",
    "algorithms",
    "arithmetic",
    "build_policy",
    "bundled",
    "choose_task",
    "config",
    "custom_task",
    "demonstrate",
    "environment_task",
    "evaluate",
    "evaluation",
    "final_number",
    "generator",
    "in_role",
    "keep_first_and_latest",
    "load_policy",
    "load_splits",
    "load_task",
    "make_curriculum",
    "measure_rollout",
    "microbatches",
    "minibatches",
    "mixture",
    "note",
    "open_image",
    "parse_config",
    "ppo",
    "ranks",
    "refill_groups",
    "reward_table",
    "roll_out",
    "run_preflight",
    "run_python",
    "run_script",
    "sample",
    "sample_groups",
    "samples_of",
    "scheduled_lr",
    "score_before_after",
    "setup",
    "shuffle_key",
    "tool_turn",
    "train",
    "with_settings",
]
