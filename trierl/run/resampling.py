"""More groups within a step, as DAPO's dynamic sampling needs."""

from collections.abc import Sequence

from trierl.config import RLConfig
from trierl.core.trajectory import Trajectories
from trierl.data.files import Row
from trierl.model.policy import Policy
from trierl.rollouts.rollout import roll_out
from trierl.run.training_run import TrainingRun


def sample_groups(
    config: RLConfig, run: TrainingRun, policy: Policy, rows: Sequence[Row], attempt: int = 0
) -> Trajectories:
    """A scored group for each row. Each `attempt` of a step has random numbers of its own."""
    size = config.num_samples_per_prompt
    with run.timer("sample"):
        return roll_out(
            policy,
            run.task,
            rows,
            max_new_tokens=config.token_limit,
            samples_per_prompt=size,
            top_k=config.top_k,
            top_p=config.top_p,
            seed=config.seed,
            step=run.step + 1,
            first_index=attempt * len(rows) * size,
        )
