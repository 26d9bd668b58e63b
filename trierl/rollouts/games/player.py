"""The player of environments with Gymnasium's `reset` and `step`."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from trierl.config import ModelConfig, ReflectionConfig
from trierl.core.batch import Sample
from trierl.core.curriculum import Stages
from trierl.core.errors import UserError, join_shares
from trierl.core.run_folder import Origin
from trierl.core.stats import mean_interval
from trierl.core.trajectory import Trajectories, Trajectory
from trierl.data.files import Row
from trierl.model.policy import Policy
from trierl.model.sampling import sampling_from
from trierl.rollouts.driver import Driver, Schedule
from trierl.rollouts.games.episode import GameEpisode
from trierl.rollouts.games.expert import expert_episodes
from trierl.rollouts.games.reflection import load_reflector
from trierl.rollouts.games.transcript import new_transcripts
from trierl.rollouts.items import Item, without_middle
from trierl.rollouts.player import Log, Player, RolloutOptions
from trierl.tasks.environments import Game

NO_SUCCESS = (
    "no episode succeeds: start from more SFT. In your own environment, also check that it gives "
    "info['is_success'], or that a return can reach the correct_reward of environment_task"
)
EQUAL_RETURNS = (
    "every episode has the same return, and nothing is learned: raise --temperature, or reward "
    "progress"
)
LONG_ACTIONS = (
    "most actions are free text that hits the length limit: for a menu, give info['actions']; "
    "else raise --max_new_tokens, or do more SFT"
)


class EnvironmentPlayer(Player):
    has_prompts = False

    def prompts(self, rows: Sequence[Row]) -> list[str]:
        return []  # the environment makes them as it is played

    def play(
        self,
        policy: Policy,
        rows: Sequence[Row],
        prompts: Sequence[str],
        options: RolloutOptions,
        stage: Stages = -1,
    ) -> Trajectories:
        starts = [row for row in rows for _ in range(options.samples_per_prompt)]
        with sampling_from(policy) as fast:
            played = join_shares(lambda: self._play_share(fast, starts, options, stage), Trajectory)
        return Trajectories(played, options.samples_per_prompt)

    def _play_share(
        self, policy: Policy, rows: Sequence[Row], options: RolloutOptions, stages: Stages
    ) -> list[Trajectory]:
        """This rank's episodes. There is one for each row."""
        env = self.task.environment
        params = options.params(policy, stop=["\n"])
        places = range(len(rows))[policy.sampling_share(len(rows))]
        transcripts = new_transcripts(policy, len(places), env, options.max_new_tokens)
        games, episodes = [], []
        with ExitStack() as open_games:
            for place, transcript in zip(places, transcripts, strict=True):
                stage = stages if isinstance(stages, int) else stages[options.first_index + place]
                stream = options.stream(place)
                game = Game(env, rows[place], stage, seed=int(stream.integers(2**31)))
                games.append(open_games.enter_context(game))
                draws = None if options.greedy else stream
                episodes.append(GameEpisode(game, stage, policy, transcript, params, draws))
            if len({id(game.env) for game in games}) < len(games):
                raise UserError(
                    f"{self.task.name}: each episode needs a new environment, and they all got one"
                )
            Driver(policy, Schedule(keeps_cache=env.history)).play(episodes)
        return [episode.finish(self.task.correct_reward) for episode in episodes]

    def demonstrate(
        self, policy: Policy, rows: Sequence[Row], rng: np.random.Generator, max_new_tokens: int
    ) -> list[Sample]:
        return expert_episodes(policy, self.task, rows, rng, max_new_tokens)

    @property
    def can_demonstrate(self) -> bool:
        return True  # whether it has an expert shows only as it is played

    def check_script(self, config: Any, multi_turn: bool) -> None:
        if not multi_turn:
            raise UserError(
                f"the task {self.task.name} takes several turns: train it with ppo_taxi.py "
                "--environment"
            )

    def check_start(self, source: str, origin: Origin) -> None:
        if origin.task_options == {"role": "reflection"}:
            raise UserError(f"{source} is a reflection model: pass it as --reflect_model_path")

    def equip(self, config: ModelConfig, policy: Policy, origin: Origin) -> None:
        """The model of --reflect_model_path, or else the one that the policy was trained with."""
        if isinstance(config, ReflectionConfig):
            given = config.reflect_model_path
            path = origin.reflect_model_path if given is None else given
            if path:
                policy.reflect = load_reflector(config, self.task, path)

    def fit_lengths(
        self, policy: Policy, rows: list[Row], requested: int | None
    ) -> tuple[int, int]:
        """Prompts are checked as they come."""
        return 1, int(requested or self.task.max_new_tokens)

    def check_worker(self, policy: Policy) -> None:
        has_own_reflector = policy.reflect and not hasattr(policy.reflect, "source")
        if has_own_reflector or not self.task.is_as_defined:
            raise UserError(
                "the rollout worker loads an environment from the TASK of its file, and this one "
                "was made or changed elsewhere: define it in a task file, or pass --max_staleness 0"
            )

    def log(self, log: Log, trajectories: Trajectories) -> None:
        episodes, turns = trajectories, trajectories.samples
        log.log(
            reward=fmean(episode.total_reward for episode in episodes),
            accuracy=fmean(episode.success for episode in episodes),
            truncated_share=fmean(episode.truncated for episode in episodes),
            turns=len(turns) / len(episodes),
            entropy=sum(x.entropy for x in turns) / sum(len(x.completion_ids) for x in turns),
        )
        has_success = any(episode.success for episode in episodes)
        are_equal = len({episode.total_reward for episode in episodes}) == 1
        signs = {
            NO_SUCCESS: not has_success,
            EQUAL_RETURNS: are_equal and not has_success and len(episodes) > 1,
            LONG_ACTIONS: fmean(turn.stop_reason == "length" for turn in turns) > 0.5,
        }
        log.warn_if_lasting(signs)
        log.keep_episodes(episodes)

    def answer_of(self, trajectory: Trajectory) -> str:
        return trajectory.actions

    def item(self, trajectory: Trajectory) -> "EpisodeItem":
        return EpisodeItem(
            trajectory.row,
            trajectory.prompt,
            None,
            trajectory.actions,
            trajectory.total_reward,
            trajectory.success,
            trajectory.truncated,
            turns=trajectory.describe()["turns"],
            last_observation=trajectory.last_observation,
        )


@dataclass
class EpisodeItem(Item):
    """`completion` is the greedy episode's actions, `reward` its return, `correct` its success."""

    turns: list[dict[str, Any]] = field(default_factory=list)
    last_observation: str = ""

    @classmethod
    def summarize(cls, items: Sequence[Any]) -> dict[str, Any]:
        mean, interval = mean_interval([item.reward for item in items])
        length = fmean(len(item.turns) for item in items)
        return {"return": mean, "return_ci95": interval, "length": length}

    @classmethod
    def format_examples(cls, name: str, items: Sequence[Item]) -> str:
        return "\n\n".join(item.format_answer(name) for item in items)

    def format_start(self) -> str:
        return without_middle(repr(self.row))

    def format_answer(self, name: str) -> str:
        """Lines that every turn has, such as rules and the menu, are shown in the first alone."""
        prompts = [turn["prompt"].splitlines() for turn in self.turns]
        constant = set.intersection(*map(set, prompts))
        lines = [f"{name}: replay from {self.row!r:.200}"]
        for number, (turn, prompt) in enumerate(zip(self.turns, prompts, strict=True), 1):
            lines += [f"      {repr(x)[1:-1]}" for x in prompt if number == 1 or x not in constant]
            outcome = f"probability {turn['probability']:.2f}, reward {turn['reward']:g}"
            lines.append(f"  turn {number}: {turn['action']!r:.200} ({outcome})")
        last_lines = self.last_observation.splitlines()
        lines += [f"      {repr(x)[1:-1]}" for x in last_lines if x not in constant]
        ending = "success" if self.correct else "out of time" if self.truncated else "failure"
        return "\n".join([*lines, f"  {ending}, with a return of {self.reward:g}"])
