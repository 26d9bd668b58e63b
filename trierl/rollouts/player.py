"""The interface of a player, which holds all that differs between kinds of interaction."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from trierl.config import ModelConfig, RLConfig
from trierl.core.batch import Sample
from trierl.core.curriculum import Stages
from trierl.core.errors import UserError
from trierl.core.run_folder import Origin
from trierl.core.seeds import generator
from trierl.core.trajectory import Trajectories, Trajectory
from trierl.data.files import Row
from trierl.engine.sampler import SamplingParams
from trierl.model.policy import Policy
from trierl.model.sampling import sampling_params
from trierl.rewards.scores import Scores
from trierl.rollouts.items import Item
from trierl.tasks.task import Task

T = TypeVar("T")
Record = dict[str, Any]  # as JSON holds it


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
    progress: str | None = None  # the label of a progress bar

    @classmethod
    def for_step(cls, config: RLConfig, step: int, first_row: int = 0) -> "RolloutOptions":
        """Those of a training step's groups, from its row number `first_row` on."""
        size = config.num_samples_per_prompt
        return cls(
            config.token_limit,
            samples_per_prompt=size,
            top_k=config.top_k,
            top_p=config.top_p,
            seed=config.seed,
            step=step,
            first_index=first_row * size,
        )

    def params(self, policy: Policy, stop: Sequence[str] = ()) -> SamplingParams:
        cuts = {"top_k": self.top_k, "top_p": self.top_p}
        return sampling_params(policy, self.max_new_tokens, stop=stop, **cuts)

    def stream(self, place: int) -> np.random.Generator:
        """The random numbers of an episode with several turns."""
        return generator(self.seed, "episode", self.step, self.first_index + place)


class Log(Protocol):
    """What a player needs of a `TrainingRun` to log a step."""

    def log(self, **values: Any) -> None: ...
    def log_as(self, name: str, values: Any) -> None: ...
    def log_completions(self, trajectories: Trajectories, shown: Sequence[str] = ()) -> None: ...
    def keep_episodes(self, episodes: Sequence[Trajectory]) -> None: ...
    def warn_if_lasting(self, signs: Mapping[str, bool]) -> None: ...


class Player(ABC):
    """Plays a task's rows into trajectories, and knows how those are stored, logged and evaluated.

    The defaults suit episodes of several turns, which are paid as they are played.
    """

    scores_while_playing = True  # if not, `play` leaves the rewards to `Task.assess`
    can_measure_limit = False  # can a few samples show what --max_new_tokens should be?
    can_spell = False  # can SFT write its answers with a token for each character?
    most_at_once = 512  # episodes in evaluation, as each may have a thread and an environment
    has_prompts = True  # is a row's prompt known before play begins?
    shown_characters = 1000  # of the first prompt, in the preflight

    def __init__(self, task: Task) -> None:
        self.task = task

    # Playing

    def prompts(self, rows: Sequence[Row]) -> list[str]:
        """Those that are known before play begins."""
        return self.task.prompts(rows)

    @abstractmethod
    def play(
        self,
        policy: Policy,
        rows: Sequence[Row],
        prompts: Sequence[str],
        options: RolloutOptions,
        stage: Stages = -1,
    ) -> Trajectories:
        """Under torchrun each rank makes a share of the trajectories, and all get the whole."""

    def roll_out(
        self, policy: Policy, rows: Sequence[Row], options: RolloutOptions, stage: Stages = -1
    ) -> Trajectories:
        """Trajectories with their rewards."""
        trajectories = self.play(policy, rows, self.prompts(rows), options, stage)
        if not self.scores_while_playing:
            add_scores(trajectories, self.task.assess(rows, trajectories.samples))
        return trajectories

    @abstractmethod
    def demonstrate(
        self, policy: Policy, rows: Sequence[Row], rng: np.random.Generator, max_new_tokens: int
    ) -> list[Sample]:
        """What SFT trains on: a sample for each turn of a right trajectory from each row."""

    @property
    def can_demonstrate(self) -> bool:
        return bool(self.task.solution or self.task.demonstration)

    # Before training

    def check_script(self, config: Any, multi_turn: bool) -> None:  # noqa: B027
        """Refuse a script that cannot train on this kind of task."""

    def check_start(self, source: str, origin: Origin) -> None:  # noqa: B027
        """Refuse a model that RL cannot start from."""

    def equip(self, config: ModelConfig, policy: Policy, origin: Origin) -> None:  # noqa: B027
        """Give a loaded policy any other model that it plays with."""

    def preflight(self, policy: Policy, row: Row, limit: int) -> dict[str, Any] | None:
        """Findings and `warnings` from one episode. None if a batch of samples is to be judged."""
        return None

    @abstractmethod
    def fit_lengths(
        self, policy: Policy, rows: list[Row], requested: int | None
    ) -> tuple[int, int]:
        """The longest prompt, and the limit of a turn. A row that cannot fit is refused."""

    def episode_tokens(self, policy: Policy, longest_prompt: int, limit: int) -> int:
        """The tokens that the memory plan leaves room for after the prompt."""
        return limit

    def check_demonstrations(  # noqa: B027
        self, policy: Policy, rows: Sequence[Row], limit: int
    ) -> None:
        """Before SFT, refuse rows that cannot be trained on."""

    def check_worker(self, policy: Policy) -> None:  # noqa: B027
        """Refuse a task that the rollout worker, in its own process, could not play."""

    # Storing

    @property
    def limits(self) -> dict[str, Any] | None:
        """Settings of play that a checkpoint records, and that the worker is sent."""
        return None

    def with_limits(self, limits: Mapping[str, Any] | None) -> Task:
        """The task, with those settings."""
        return self.task

    def to_records(self, trajectories: Trajectories) -> list[Record]:
        return [trajectory.to_record() for trajectory in trajectories]

    def from_records(self, rows: Sequence[Row], records: list[Record]) -> Trajectories:
        return Trajectories(map(Trajectory.from_record, records), len(records) // len(rows))

    # Logging and evaluating

    @abstractmethod
    def log(self, log: Log, trajectories: Trajectories) -> None:
        """A step's metrics and examples."""

    def item(self, trajectory: Trajectory) -> Item:
        """What evaluation records of a scored trajectory."""
        return Item.of(trajectory, self.task)

    def answer_of(self, trajectory: Trajectory) -> str:
        """What evaluation keeps of a sampled attempt."""
        return trajectory.last_turn.action

    def ask(self, policy: Policy, row: Row, max_new_tokens: int) -> Item:
        """One greedy attempt. A question that comes with no answer may get no verdict."""
        (trajectory,) = self.roll_out(policy, [row], RolloutOptions(max_new_tokens, greedy=True))
        return self.item(trajectory)

    def check_can_score_text(self) -> None:
        """Refuse to judge text that was made elsewhere, if rewards need the episode itself."""
        raise UserError(f"--completions cannot score {self.task.name}, which takes several turns")


def add_scores(trajectories: Trajectories, scores: Scores) -> None:
    rewards, correct = scores.rewards.flatten().tolist(), scores.correct.flatten().tolist()
    for index, trajectory in enumerate(trajectories):
        trajectory.turns[-1].reward, trajectory.success = rewards[index], correct[index]
        trajectory.reward_parts = scores.parts[index] if scores.parts else {}
        if scores.logged:
            logged = scores.logged[index]
            trajectory.metrics, trajectory.extra = logged["metrics"], logged["extra"]
    trajectories.metrics, trajectories.extras = scores.metrics, scores.extras


def in_parts(items: list[T]) -> Iterator[list[T]]:
    """To tokenise a part at a time, as a tokenizer's output is many times the size of its text."""
    return (items[start : start + 1024] for start in range(0, len(items), 1024))
