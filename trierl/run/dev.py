"""Scores on the dev rows during training, and which of them makes a model the best so far."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from trierl.config import RLConfig, TrainConfig
from trierl.core.errors import UserError, note, warn
from trierl.core.run_folder import RUN_FILE, Origin, read_record
from trierl.core.stats import margin_of_mean
from trierl.core.trajectory import Trajectory
from trierl.core.trends import Change
from trierl.data.files import Row
from trierl.model.policy import Policy
from trierl.rollouts.items import none_if_nan
from trierl.rollouts.player import RolloutOptions
from trierl.rollouts.rollout import attempts
from trierl.run.metrics import LOWER_THE_RATE, UNSCORED_SHARE, WHY_UNSCORED, unscored_shares
from trierl.tasks.sources import metric_of_source
from trierl.tasks.splits import Splits
from trierl.tasks.task import Task

# Means over different rows do not compare. These are differences in the share of unscored rows.
FEWER_ROWS, FAR_MORE_ROWS = 0.1, 0.5
LOGGED_ROWS = 4  # of each source, whose answers are kept at every evaluation


def check_best_metric(config: TrainConfig, task: Task) -> None:
    names = ["accuracy", "reward", *task.reward_names]
    names += [metric_of_source(x, name) for name in task.sources for x in names[:2]]
    if config.best_metric not in names:
        raise UserError(f"--best_metric {config.best_metric}: expected one of {', '.join(names)}")


def dev_rows_of(config: TrainConfig, task: Task, splits: Splits) -> list[Row]:
    rows = splits.dev[: config.eval_limit]
    return [variant for row in rows for variant in task.variants_of(row)]


def dev_attempts(
    config: TrainConfig, task: Task, policy: Policy, rows: list[Row]
) -> Sequence[Trajectory]:
    sampling = config.part(RLConfig)
    options = RolloutOptions(
        config.token_limit,
        greedy=sampling.dev_decoding == "greedy",
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        seed=config.seed,  # the same draws each time, so that checkpoints compare closely
    )
    return attempts(policy, task, rows, options)


def dev_samples(
    task: Task, rows: list[Row], trajectories: Sequence[Trajectory]
) -> list[dict[str, Any]]:
    """Lines of dev_samples.jsonl. They are of the same rows each time, so that steps compare."""
    lines = []
    for source, places in task.places(rows).items():
        stride = max(1, len(places) // LOGGED_ROWS)  # neighbours may be variants of one row
        for place in places[::stride][:LOGGED_ROWS]:
            trajectory = trajectories[place]
            line = {
                "group": place,
                "source": source or None,
                "prompt": str(trajectory.prompt),
                "completion": trajectory.actions,
                "messages": trajectory.messages,
                "reward": none_if_nan(trajectory.total_reward),
                "correct": bool(trajectory.success),
                "stop_reason": trajectory.joined().stop_reason,
            }
            lines.append(line)
    return lines


def dev_scores(task: Task, rows: list[Row], trajectories: Sequence[Trajectory]) -> dict[str, float]:
    """`accuracy`, `reward` and each `reward/NAME`, with the `unscored_share` that each leaves out.

    SCORE_margin is half a 95% interval's width. A mixture also has each as SCORE/source/NAME.
    """
    scores = _scores_of(trajectories, task.reward_names)
    if scores["unscored_share"] >= UNSCORED_SHARE:
        warn(f"{scores['unscored_share']:.0%} of the dev rows are unscored: {WHY_UNSCORED}")
    places = task.places(rows)
    for name, source in task.sources.items():
        if name in places:
            own = _scores_of([trajectories[i] for i in places[name]], source.reward_names)
            scores |= {metric_of_source(score, name): x for score, x in own.items()}
    return scores


def _scores_of(trajectories: Sequence[Trajectory], reward_names: list[str]) -> dict[str, float]:
    columns = {"reward": [trajectory.total_reward for trajectory in trajectories]}
    for name in reward_names if len(reward_names) > 1 else ():
        columns[f"reward/{name}"] = [trajectory.reward_parts[name] for trajectory in trajectories]
    scores = {"accuracy": fmean(trajectory.success for trajectory in trajectories)}
    for name, column in columns.items():
        values = [value for value in column if not math.isnan(value)]
        if values:
            scores[name] = fmean(values)
            margin = margin_of_mean(values)
            if margin:
                scores[f"{name}_margin"] = margin
    scores["unscored_share"] = fmean(map(math.isnan, columns["reward"]))
    return scores | (unscored_shares(trajectories) if reward_names else {})


def scores_enough_rows(scores: Mapping[str, float], best: Origin) -> bool:
    """False during a reward's outage, when clearly fewer rows are scored than for the best."""
    rises = _rises_in_unscored(scores, best.dev_scores or {})
    return scores.get("unscored_share") != 1 and max(rises, default=0) <= FEWER_ROWS


def is_best(metric: str, scores: Mapping[str, float], best: Origin) -> bool:
    """The later model wins a tie. One that was scored on clearly fewer rows never wins."""
    if not scores_enough_rows(scores, best):
        return False
    earlier = best.dev_scores
    if not earlier:
        return True
    if min(_rises_in_unscored(scores, earlier), default=0) < -FAR_MORE_ROWS:
        return True  # the best so far was scored during an outage
    preferred = [f"reward/{metric}", metric, "reward", "accuracy"]
    name = next(name for name in preferred if name in scores and name in earlier)
    return scores[name] >= earlier[name]


def _rises_in_unscored(scores: Mapping[str, float], earlier: Mapping[str, float]) -> list[float]:
    """How the share of unscored rows has changed, for the whole reward and for each part."""
    rises = []
    for name in (name for name in scores if name.startswith("unscored_share")):
        mean = name.replace("unscored_share", "reward", 1)
        if name in earlier:
            rises.append(scores[name] - earlier[name])
        elif mean in earlier and mean not in scores:  # it had scored rows, and now has none
            rises.append(1.0)
    return rises


def say_how_it_went(run_dir: Path, step: int, best: Origin, metric: str) -> None:
    """A run's last message: its best dev score, beside the one that it started at."""
    finished = f"finished {run_dir} at step {step}"
    scores = best.dev_scores
    if not scores:
        note(finished)
        return
    start = start_scores(run_dir)
    name = next(x for x in (f"reward/{metric}", metric, "accuracy") if x in scores)
    spec = ".1%" if name.startswith("accuracy") else ".3g"
    started = f" ({start[name]:{spec}} at step 0)" if name in start else ""
    note(f"{finished}; best/ is step {best.step}, with dev {name} {scores[name]:{spec}}{started}")
    reward = _change_in_reward(start, scores)
    if reward and reward.fell:
        warn(f"the reward on dev fell {reward}, even at its best step. {LOWER_THE_RATE}")


def last_rescoring(run_dir: Path) -> dict[str, Any]:
    """Its `after_step`, and the `start`'s new scores. Empty if no resume has scored again."""
    return read_record(run_dir / RUN_FILE).get("rescored", {})


def start_scores(run_dir: Path) -> dict[str, float]:
    rescored = last_rescoring(run_dir)
    return rescored["start"] if rescored else logged_scores(run_dir, 1, "dev/start_")


def logged_scores(run_dir: Path, step: int | None, prefix: str) -> dict[str, float]:
    """The metrics of this step whose names have `prefix`, without it."""
    logged = {}
    with (run_dir / "metrics.jsonl").open() as file, suppress(StopIteration, ValueError):
        logged = json.loads(next(x for x in file if x.startswith(f'{{"step": {step},')))
    return {name.removeprefix(prefix): x for name, x in logged.items() if name.startswith(prefix)}


def _change_in_reward(start: Mapping[str, float], best: Mapping[str, float]) -> Change | None:
    """None if neither has a margin, as with one row, or with equal rewards on all rows."""
    margins = [x["reward_margin"] for x in (start, best) if "reward_margin" in x]
    if not (margins and "reward" in start and "reward" in best):
        return None
    return Change(start["reward"], best["reward"], math.hypot(*margins))
