"""From rows to trajectories, in this process. Training, its worker and dev scores all come here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trierl.core.batch import Sample
from trierl.core.curriculum import Stages
from trierl.core.trajectory import Trajectories, Trajectory
from trierl.data.files import Row
from trierl.model.policy import Policy
from trierl.model.sampling import sample
from trierl.rollouts.episodes import play_episodes
from trierl.rollouts.tool_episodes import play_with_tools
from trierl.tasks.scores import Scores
from trierl.tasks.task import Task


@dataclass(frozen=True)
class RolloutOptions:
    """A trajectory's random numbers depend on (seed, step, first_index + its place) alone."""

    max_new_tokens: int  # in each turn
    samples_per_prompt: int = 1
    top_k: int = 0
    greedy: bool = False
    seed: int = 0
    step: int = 0
    first_index: int = 0
    top_p: float = 1.0


def roll_out(
    policy: Policy, task: Task, rows: Sequence[Row], *, stage: Stages = -1, **options: Any
) -> Trajectories:
    """Scored trajectories for the rows. `options` are the fields of `RolloutOptions`.

    `stage` is that of an environment's curriculum. Under torchrun each rank makes a share of the
    trajectories, and all get the whole list.
    """
    trajectories = generate(policy, task, rows, RolloutOptions(**options), stage)
    if not task.is_multi_turn:
        add_scores(trajectories, task.assess(rows, trajectories.samples))
    return trajectories


def generate(
    policy: Policy,
    task: Task,
    rows: Sequence[Row],
    options: RolloutOptions,
    stage: Stages = -1,
    prompts: Sequence[str] | None = None,  # if they have been made already
) -> Trajectories:
    """Episodes are paid as they are played. Single turns are left for `add_scores`."""
    how = dict(vars(options))
    if task.env:
        size = how.pop("samples_per_prompt")
        repeated = [row for row in rows for _ in range(size)]
        return Trajectories(play_episodes(policy, task, repeated, stage=stage, **how), size)
    prompts = prompts or task.prompts(rows)
    if task.tools:
        episodes = play_with_tools(policy, task, rows, prompts, **how)
        return Trajectories(episodes, options.samples_per_prompt)
    return Trajectories.of_one_turn(rows, prompts, sample(policy, prompts, **how))


def add_scores(trajectories: Trajectories, scores: Scores) -> None:
    rewards, correct = scores.rewards.flatten().tolist(), scores.correct.flatten().tolist()
    for index, trajectory in enumerate(trajectories):
        trajectory.turns[-1].reward, trajectory.success = rewards[index], correct[index]
        trajectory.reward_parts = scores.parts[index] if scores.parts else {}
    trajectories.metrics, trajectories.extras = scores.metrics, scores.extras


def to_records(task: Task, trajectories: Trajectories) -> list[dict[str, Any]]:
    """As JSON holds them. Single turns are just their samples, as the rest can be made again."""
    return [x.to_record() for x in (trajectories if task.is_multi_turn else trajectories.samples)]


def from_records(task: Task, rows: Sequence[Row], records: list[dict[str, Any]]) -> Trajectories:
    if task.is_multi_turn:
        return Trajectories(map(Trajectory.from_record, records), len(records) // len(rows))
    samples = [Sample.from_record(record) for record in records]
    return Trajectories.of_one_turn(rows, task.prompts(rows), samples)
