"""The choice of a task's player, and the calls through which scripts use it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trierl.core.batch import Sample
from trierl.core.curriculum import Stages
from trierl.core.errors import SharedError, UserError
from trierl.core.trajectory import Trajectories
from trierl.data.files import Row
from trierl.model.policy import Policy
from trierl.rollouts.agents.player import AgentPlayer
from trierl.rollouts.games.player import EnvironmentPlayer
from trierl.rollouts.mixture_player import MixturePlayer
from trierl.rollouts.one_turn.player import OneTurnPlayer
from trierl.rollouts.player import Player, RolloutOptions
from trierl.rollouts.tools.player import ToolPlayer
from trierl.tasks.mixture import Mixture
from trierl.tasks.task import Task

PLAYERS: dict[str, type[Player]] = {
    "one turn": OneTurnPlayer,
    "environment": EnvironmentPlayer,
    "tools": ToolPlayer,
    "agent": AgentPlayer,
}


def player_of(task: Task) -> Player:
    if isinstance(task, Mixture):
        return MixturePlayer(task, {name: player_of(x) for name, x in task.sources.items()})
    return PLAYERS[task.interaction](task)


def roll_out(
    policy: Policy, task: Task, rows: Sequence[Row], *, stage: Stages = -1, **options: Any
) -> Trajectories:
    """Scored trajectories for the rows. `options` are the fields of `RolloutOptions`.

    `stage` is that of an environment's curriculum. Under torchrun each rank makes a share of the
    trajectories, and all get the whole list.
    """
    return player_of(task).roll_out(policy, rows, RolloutOptions(**options), stage)


def demonstrate(
    policy: Policy, task: Task, rows: Sequence[Row], rng: np.random.Generator, max_new_tokens: int
) -> list[Sample]:
    """The samples that SFT trains on: a solution of each row, or each turn of a right episode."""
    try:
        return player_of(task).demonstrate(policy, rows, rng, max_new_tokens)
    except UserError as error:  # every rank makes all the samples
        raise SharedError(str(error)) from error
