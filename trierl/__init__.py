"""What the scripts share: the parts that change speed or storage, and never what is learned."""

from trierl.core.batch import Batch, Sample
from trierl.core.errors import UserError, run_script
from trierl.core.paths import bundled
from trierl.core.version import __version__
from trierl.data.files import Row
from trierl.data.splits import Splits, load_splits
from trierl.data.tasks import Task, load_task
from trierl.model.loading import load_policy
from trierl.model.optimizer import Optimizer
from trierl.model.policy import Policy
from trierl.model.sampling import sample
from trierl.training import flags
from trierl.training.run import Run
from trierl.training.setup import prepare

__all__ = [
    "Batch",
    "Optimizer",
    "Policy",
    "Row",
    "Run",
    "Sample",
    "Splits",
    "Task",
    "UserError",
    "__version__",
    "bundled",
    "flags",
    "load_policy",
    "load_splits",
    "load_task",
    "prepare",
    "run_script",
    "sample",
]
