"""More groups within a step, as DAPO's dynamic sampling needs."""

from collections.abc import Sequence

from trierl.config import RLConfig
from trierl.core.trajectory import Trajectories
from trierl.data.files import Row
from trierl.model.policy import Policy
from trierl.rollouts.collector import Collector
from trierl.rollouts.player import RolloutOptions
from trierl.rollouts.rollout import player_of
from trierl.run.training_run import TrainingRun


def refill_groups(
    config: RLConfig, run: TrainingRun, collector: Collector, groups: Trajectories, rounds: int
) -> Trajectories:
    """DAPO's dynamic sampling (Yu et al. 2025). With no `rounds`, every group is kept.

    It drops each group whose rewards are all equal, and samples new rows until the batch is full
    again. After `rounds` more batches of rows, it stays short.
    """
    if rounds == 0:
        return groups
    wanted = len(groups.rows)
    latest = groups
    kept = [group for group in latest.groups if group.has_signal]
    for attempt in range(1, rounds + 1):
        if len(kept) >= wanted:
            break
        latest = sample_groups(config, run, collector.old_policy, run.extra_rows(attempt), attempt)
        kept += [group for group in latest.groups if group.has_signal]
    if not kept:  # a length or KL penalty may still give the last round a gradient
        return latest
    return Trajectories.of_groups(kept[:wanted])


def sample_groups(
    config: RLConfig, run: TrainingRun, policy: Policy, rows: Sequence[Row], attempt: int = 0
) -> Trajectories:
    """A scored group for each row. Each `attempt` of a step has random numbers of its own."""
    options = RolloutOptions.for_step(config, run.step + 1, first_row=attempt * len(rows))
    with run.timer("sample"):
        return player_of(run.task).roll_out(policy, rows, options)
