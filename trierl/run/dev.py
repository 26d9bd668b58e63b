"""Scores on the dev rows during training, and which of them makes a model the best so far."""

import math
from collections.abc import Mapping
from statistics import fmean

from trierl.config import RLConfig, TrainConfig
from trierl.core.errors import UserError
from trierl.core.run_folder import Origin
from trierl.core.stats import mean_interval
from trierl.data.files import Row
from trierl.model.policy import Policy
from trierl.rollouts.rollout import roll_out
from trierl.tasks.task import Task


def check_best_metric(config: TrainConfig, task: Task) -> None:
    names = ["accuracy", "reward", *task.reward_set.names]
    if config.best_metric not in names:
        raise UserError(f"--best_metric {config.best_metric}: expected one of {', '.join(names)}")


def dev_scores(
    config: TrainConfig, task: Task, policy: Policy, rows: list[Row]
) -> dict[str, float]:
    """`accuracy`, `reward` and each `reward/NAME`. SCORE_margin is half a 95% interval's width."""
    sampling = config.part(RLConfig)
    trajectories = roll_out(
        policy,
        task,
        rows,
        max_new_tokens=config.token_limit,
        greedy=sampling.dev_decoding == "greedy",
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        seed=config.seed,  # the same draws each time, so that checkpoints compare closely
    )
    columns = {"reward": [trajectory.total_reward for trajectory in trajectories]}
    for name in task.reward_set.names if len(task.reward_set.names) > 1 else ():
        columns[f"reward/{name}"] = [trajectory.reward_parts[name] for trajectory in trajectories]
    scores = {"accuracy": fmean(trajectory.success for trajectory in trajectories)}
    for name, column in columns.items():
        if values := [value for value in column if not math.isnan(value)]:
            scores[name], interval = mean_interval(values)
            if interval:
                scores[f"{name}_margin"] = interval[1] - scores[name]
    return scores


def is_best(metric: str, scores: Mapping[str, float], best: Origin) -> bool:
    """The later model wins a tie. One from format 1 has recorded its accuracy alone."""
    earlier = best.dev_scores or {"accuracy": best.dev_accuracy or 0.0}
    preferred = [f"reward/{metric}", metric, "reward", "accuracy"]
    name = next(name for name in preferred if name in scores and name in earlier)
    return scores[name] >= earlier[name]
