"""The player of a mixture, which hands each row to its source's own player."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from trierl.config import ModelConfig
from trierl.core.batch import Sample
from trierl.core.curriculum import Stages
from trierl.core.errors import UserError
from trierl.core.run_folder import Origin
from trierl.core.trajectory import Trajectories
from trierl.data.files import Row
from trierl.model.policy import Policy
from trierl.rollouts.one_turn.player import OneTurnPlayer
from trierl.rollouts.player import Player, Record, RolloutOptions, add_scores
from trierl.tasks.sources import SourceLimits, limit_of, naming_source
from trierl.tasks.task import Task


class MixturePlayer(Player):
    """Its `max_new_tokens` may be `SourceLimits`."""

    def __init__(self, task: Task, player_of: Callable[[Task], Player]) -> None:
        super().__init__(task)
        players = {name: player_of(source) for name, source in task.sources.items()}
        self.players = players
        self.most_at_once = min(x.most_at_once for x in players.values())
        self.scores_while_playing = any(x.scores_while_playing for x in players.values())
        self.has_prompts = all(x.has_prompts for x in players.values())
        self.can_spell = all(x.can_spell for x in players.values())

    # Playing

    def prompts(self, rows: Sequence[Row]) -> list[str]:
        """Empty for a row whose prompt is not known yet."""
        return self.task.map_rows(
            rows, lambda name, own, _: self.players[name].prompts(own) or [""] * len(own)
        )

    def play(
        self,
        policy: Policy,
        rows: Sequence[Row],
        prompts: Sequence[str],
        options: RolloutOptions,
        stage: Stages = -1,
    ) -> Trajectories:
        """Random numbers go by a row's place once the rows are sorted by source, as in a step."""
        by_source, groups = self.task.places(rows), dict[int, Trajectories]()
        for names in self._batches(list(by_source), options):
            places = [place for name in names for place in by_source[name]]
            first_index = options.first_index + len(groups) * options.samples_per_prompt
            own_options = replace(self._options(options, names[0]), first_index=first_index)
            own_rows = [rows[place]["row"] for place in places]
            own_prompts = [prompts[place] for place in places]
            with naming_source(names[0]) if len(names) == 1 else nullcontext():
                played = self.players[names[0]].play(
                    policy, own_rows, own_prompts, own_options, stage
                )
            groups.update(zip(places, played.groups, strict=True))
        for place, group in groups.items():
            for trajectory in group:
                trajectory.row = rows[place]
        trajectories = Trajectories.of_groups([groups[place] for place in range(len(rows))])
        if self.scores_while_playing:  # the caller then expects every reward
            self._score_the_rest(trajectories)
        return trajectories

    def _batches(self, names: list[str], options: RolloutOptions) -> list[list[str]]:
        """Adjacent sources of one turn, under the same limit, are sampled together."""

        def kind(name: str) -> int | str:
            is_one_turn = isinstance(self.players[name], OneTurnPlayer)
            return limit_of(options.max_new_tokens, name) if is_one_turn else name

        return [list(together) for _, together in groupby(names, key=kind)]

    def _options(self, options: RolloutOptions, name: str) -> RolloutOptions:
        return replace(options, max_new_tokens=limit_of(options.max_new_tokens, name))

    def _score_the_rest(self, trajectories: Trajectories) -> None:
        """Score those whose own players leave that to the caller."""
        unscored = (x for x in trajectories if not self._player_of(x.row).scores_while_playing)
        rest = Trajectories(unscored, trajectories.group_size)
        if rest:
            add_scores(rest, self.task.assess(rest.rows, rest.samples))

    def _player_of(self, row: Row) -> Player:
        return self.players[row["source"]]

    def demonstrate(
        self, policy: Policy, rows: Sequence[Row], rng: np.random.Generator, max_new_tokens: int
    ) -> list[Sample]:
        samples = []
        for name, own in self.task.split(rows).items():
            with naming_source(name):
                limit = limit_of(max_new_tokens, name)
                samples += self.players[name].demonstrate(policy, own, rng, limit)
        return samples

    @property
    def can_demonstrate(self) -> bool:
        """`check_demonstrations` names a source that is to be trained on, and cannot."""
        return any(player.can_demonstrate for player in self.players.values())

    # Before training

    def check_script(self, config: Any, multi_turn: bool) -> None:
        for name, player in self.players.items():
            with naming_source(name):
                player.check_script(config, multi_turn)

    def check_start(self, source: str, origin: Origin) -> None:
        for player in self.players.values():
            player.check_start(source, origin)

    def equip(self, config: ModelConfig, policy: Policy, origin: Origin) -> None:
        for player in self.players.values():
            player.equip(config, policy, origin)

    def fit_lengths(
        self, policy: Policy, rows: list[Row], requested: int | None
    ) -> tuple[int, int]:
        longest_prompts, limits = {}, {}
        for name, own in self.task.split(rows).items():
            with naming_source(name):
                fitted = self.players[name].fit_lengths(policy, own, limit_of(requested, name))
            longest_prompts[name], limits[name] = fitted
        return SourceLimits(longest_prompts), SourceLimits(limits)

    def episode_tokens(self, policy: Policy, longest_prompt: int, limit: int) -> int:
        return max(
            player.episode_tokens(policy, longest_prompt, limit_of(limit, name))
            for name, player in self.players.items()
        )

    def check_demonstrations(self, policy: Policy, rows: Sequence[Row], limit: int) -> None:
        by_source = self.task.split(rows)
        for name in self.task.weights_for(rows):
            with naming_source(name):
                if not self.players[name].can_demonstrate:
                    raise UserError("it has no `solution` for SFT: give it one, or a weight of 0")
                self.players[name].check_demonstrations(
                    policy, by_source[name], limit_of(limit, name)
                )
        if self.task.is_multi_turn:  # or else the script does
            self.task.check_solutions(rows)

    def check_worker(self, policy: Policy) -> None:
        """The worker gets a source only by loading the whole mixture."""
        for name, player in self.players.items():
            as_defined = player.task.code if self.task.is_as_defined else ()
            with naming_source(name):
                type(player)(replace(player.task, as_defined=as_defined)).check_worker(policy)

    # Storing

    @property
    def limits(self) -> dict[str, Any] | None:
        """Those of its sources, which all have the same or none."""
        return next(filter(None, (player.limits for player in self.players.values())), None)

    def with_limits(self, limits: Mapping[str, Any] | None) -> Task:
        if not self.task.tools:
            return self.task
        return replace(self.task, tools=replace(self.task.toolbox, **limits or {}))

    def to_records(self, trajectories: Trajectories) -> list[Record]:
        if self.scores_while_playing:
            return super().to_records(trajectories)
        return OneTurnPlayer(self.task).to_records(trajectories)

    def from_records(self, rows: Sequence[Row], records: list[Record]) -> Trajectories:
        if self.scores_while_playing:
            return super().from_records(rows, records)
        return OneTurnPlayer(self.task).from_records(rows, records)

    # Logging. Evaluation takes each source alone.

    def log(self, log: Any, trajectories: Trajectories) -> None:
        """`log` is a whole `TrainingRun`, which has each source's player log its own."""
        log.log_sources(trajectories)
