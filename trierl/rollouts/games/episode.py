"""One episode in an environment with `reset` and `step`. A batch takes each turn together."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trierl.core.batch import Sample
from trierl.core.trajectory import Trajectory, Turn
from trierl.core.trie import Tokens
from trierl.engine.sampler import SamplingParams
from trierl.model.completions import Request
from trierl.model.policy import Policy
from trierl.rollouts.driver import Ask, Episode
from trierl.rollouts.games.transcript import Transcript, read_turns, turn_prompt
from trierl.tasks.environments import Game


class GameEpisode(Episode):
    """With no `stream` of random numbers, decoding is greedy."""

    def __init__(
        self,
        game: Game,
        stage: int,
        policy: Policy,
        transcript: Transcript,
        params: SamplingParams,
        stream: np.random.Generator | None,
    ) -> None:
        self.trajectory = Trajectory(game.row, stage=stage)
        self._game = game
        self._policy = policy
        self._transcript = transcript
        self._params = params
        self._stream = stream
        self._prompt: str | None = None  # of the turn that is being sampled

    @property
    def is_over(self) -> bool:
        return self._game.terminated or self.trajectory.next_turn is not None

    @property
    def is_ready(self) -> bool:
        return self._prompt is None

    def advance(self) -> list[Ask]:
        return self.advance_all([self])

    @classmethod
    def advance_all(cls, episodes: Sequence["GameEpisode"]) -> list[Ask]:
        """Reflections and tokenising are quicker in a batch, and menus are drawn from in one."""
        policy = episodes[0]._policy
        games = [episode._game for episode in episodes]
        observations = [game.observation for game in games]
        reflections = policy.reflect(observations) if policy.reflect else [""] * len(games)
        prompts = list(map(turn_prompt, games, reflections))
        contexts = read_turns(policy, games, [x._transcript for x in episodes], prompts)

        widest_menu = max((len(game.actions) for game in games if not game.truncated), default=0)
        # Row n has the labels of a menu of n actions, padded with -1.
        is_listed = np.tri(widest_menu + 1, widest_menu, -1, dtype=bool)
        menus = np.where(is_listed, policy.renderer.label_ids(widest_menu), -1)
        one_token = replace(episodes[0]._params, max_new_tokens=1)
        asks = []
        for episode, prompt, context in zip(episodes, prompts, contexts, strict=True):
            episode._prompt = prompt
            if episode._game.truncated:  # this turn is only for a critic to value
                episode.trajectory.next_turn = Sample(context, (policy.stop_ids[0],))
            else:
                request = episode._request(context, menus, one_token)
                asks.append(Ask(episode, request, episode._act))
        return sorted(asks, key=lambda ask: ask.request.choices is None)

    def _request(self, context: Tokens, menus: np.ndarray, one_token: SamplingParams) -> Request:
        """For one token from the menu, or else for a line of free text."""
        params, choices = self._params, None
        if self._game.actions:
            params, choices = one_token, menus[len(self._game.actions)]
        uniforms = self._stream.random(params.max_new_tokens, "f4") if self._stream else None
        return Request(context, params, uniforms, choices)

    def _act(self, sample: Sample) -> None:
        assert self._prompt is not None
        action = _action_of(sample, self._game.actions)
        self._transcript.act(sample.completion_ids)
        reward = self._game.step(action)
        self.trajectory.turns.append(Turn(sample, self._prompt, action, reward))
        self._prompt = None

    def finish(self, correct_reward: float) -> Trajectory:
        trajectory = self.trajectory
        is_paid_enough = trajectory.total_reward >= correct_reward
        trajectory.success = bool(self._game.info.get("is_success", is_paid_enough))
        trajectory.last_observation = self._game.observation
        return trajectory


def _action_of(sample: Sample, actions: list[str]) -> str:
    """The chosen action's name, or the line that was written."""
    if actions and sample.candidates is not None:
        return actions[sample.candidates[0].tolist().index(sample.completion_ids[0])]
    return sample.text.partition("\n")[0].strip()
