"""Names from earlier releases, as thin wrappers. Nothing else in the package imports these."""

from trierl.compat import flags, modules
from trierl.compat.training import (
    Reference,
    Rollouts,
    Run,
    chosen_task,
    configure_task,
    curriculum_from_flags,
    play,
    preflight,
    prepare,
    report_before_after,
)
from trierl.core.trajectory import Trajectory as Episode

modules.install()

__all__ = [
    "Episode",
    "Reference",
    "Rollouts",
    "Run",
    "chosen_task",
    "configure_task",
    "curriculum_from_flags",
    "flags",
    "play",
    "preflight",
    "prepare",
    "report_before_after",
]
