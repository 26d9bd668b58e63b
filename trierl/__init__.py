"""What the scripts share: the parts that change speed or storage, and a few pure formulas."""

from trierl.core import algorithms, arithmetic, ppo, ranks
from trierl.core.batch import Batch, Sample
from trierl.core.episode import Curriculum, Episode, Replay, reward_table, samples_of
from trierl.core.errors import UserError, note, run_script
from trierl.core.paths import bundled
from trierl.core.seeds import generator
from trierl.core.version import __version__
from trierl.data.custom import custom_task
from trierl.data.environments import action_menu
from trierl.data.files import Row
from trierl.data.matching import final_number
from trierl.data.scores import Scores
from trierl.data.splits import Splits, load_splits, shuffle_key
from trierl.data.tasks import Task, load_task
from trierl.engine.sampler import Sampler, SamplingParams
from trierl.episodes.expert import demonstrate
from trierl.episodes.playing import play
from trierl.episodes.tasks import curriculum_from_flags, environment_task, in_role
from trierl.evaluation.before_after import report_before_after
from trierl.evaluation.preflight import preflight
from trierl.model.critic import Critic
from trierl.model.loading import load_policy
from trierl.model.optimizer import Optimizer
from trierl.model.policy import Outputs, Policy
from trierl.model.rollout import Rollout, measure_rollout
from trierl.model.sampling import sample
from trierl.rollouts.schedule import Rollouts
from trierl.training import flags
from trierl.training.order import minibatches
from trierl.training.reference import Reference
from trierl.training.run import Run
from trierl.training.setup import chosen_task, configure_task, prepare

__all__ = [
    "Batch",
    "Critic",
    "Curriculum",
    "Episode",
    "Optimizer",
    "Outputs",
    "Policy",
    "Reference",
    "Replay",
    "Rollout",
    "Rollouts",
    "Row",
    "Run",
    "Sample",
    "Sampler",
    "SamplingParams",
    "Scores",
    "Splits",
    "Task",
    "UserError",
    "__version__",
    "action_menu",
    "algorithms",
    "arithmetic",
    "bundled",
    "chosen_task",
    "configure_task",
    "curriculum_from_flags",
    "custom_task",
    "demonstrate",
    "environment_task",
    "final_number",
    "flags",
    "generator",
    "in_role",
    "load_policy",
    "load_splits",
    "load_task",
    "measure_rollout",
    "minibatches",
    "note",
    "play",
    "ppo",
    "preflight",
    "prepare",
    "ranks",
    "report_before_after",
    "reward_table",
    "run_script",
    "sample",
    "samples_of",
    "shuffle_key",
]
