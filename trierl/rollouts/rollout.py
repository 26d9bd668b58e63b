"""The choice of a task's player, and the calls through which scripts use it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trierl.core.batch import Sample
from trierl.core.curriculum import Stages
from trierl.core.errors import SharedError, UserError
from trierl.core.trajectory import Trajectories, Trajectory
from trierl.data.files import Row
from trierl.model.policy import Policy
from trierl.rollouts.agents.player import AgentPlayer
from trierl.rollouts.games.player import EnvironmentPlayer
from trierl.rollouts.mixture_player import MixturePlayer
from trierl.rollouts.one_turn.player import OneTurnPlayer
from trierl.rollouts.player import Player, RolloutOptions
from trierl.rollouts.tools.player import ToolPlayer
from trierl.tasks.task import Task

PLAYERS: dict[str, Callable[[Task], Player]] = {  # by `Task.interaction`
    "one turn": OneTurnPlayer,
    "environment": EnvironmentPlayer,
    "tools": ToolPlayer,
    "agent": AgentPlayer,
    "mixture": lambda task: MixturePlayer(task, player_of),
}


def player_of(task: Task) -> Player:
    return PLAYERS[task.interaction](task)


def roll_out(
    policy: Policy, task: Task, rows: Sequence[Row], *, stage: Stages = -1, **options: Any
) -> Trajectories:
    """Scored trajectories for the rows. `options` are the fields of `RolloutOptions`.

    `stage` is that of an environment's curriculum. Under torchrun each rank makes a share of the
    trajectories, and all get the whole list.
    """
    return player_of(task).roll_out(policy, rows, RolloutOptions(**options), stage)


def attempts(
    policy: Policy, task: Task, rows: Sequence[Row], options: RolloutOptions
) -> list[Trajectory]:
    """One scored trajectory for each of any number of rows. Every score comes from here."""
    player = player_of(task)
    trajectories: list[Trajectory] = []
    for start in range(0, len(rows), player.most_at_once):
        part = rows[start : start + player.most_at_once]
        own_options = replace(options, first_index=options.first_index + start)
        trajectories += player.roll_out(policy, part, own_options)
    return trajectories


def demonstrate(
    policy: Policy, task: Task, rows: Sequence[Row], rng: np.random.Generator, max_new_tokens: int
) -> list[Sample]:
    """The samples that SFT trains on: a solution of each row, or each turn of a right episode."""
    try:
        return player_of(task).demonstrate(policy, rows, rng, max_new_tokens)
    except UserError as error:  # every rank makes all the samples
        raise SharedError(str(error)) from error
