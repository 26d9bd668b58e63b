"""A policy plays a batch of episodes, which take each turn together."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from trierl.core.batch import Sample
from trierl.core.curriculum import Stages
from trierl.core.errors import UserError, join_shares
from trierl.core.seeds import generator
from trierl.core.trajectory import Trajectory, Turn
from trierl.core.trie import Tokens
from trierl.data.files import Row
from trierl.engine.kv_cache import KVCache
from trierl.model.policy import Policy
from trierl.model.sampling import complete, sampling_from
from trierl.rollouts.games.transcript import new_transcripts, read_turns, turn_prompt
from trierl.tasks.environments import Game
from trierl.tasks.task import Task


def play_episodes(
    policy: Policy,
    task: Task,
    rows: Sequence[Row],
    *,
    max_new_tokens: int,
    stage: Stages,
    greedy: bool,
    top_k: int,
    top_p: float,
    seed: int,
    step: int,
    first_index: int,
) -> list[Trajectory]:
    """An episode from each row. `roll_out` describes the arguments."""
    own = policy.sampling_share(len(rows))
    places = range(first_index, first_index + len(rows))[own]
    streams = [generator(seed, "episode", step, index) for index in places]
    stages = [stage if isinstance(stage, int) else stage[index] for index in places]
    with sampling_from(policy) as fast, ExitStack() as open_games:
        how = max_new_tokens, stages, greedy, {"top_k": top_k, "top_p": top_p}, open_games
        return join_shares(partial(_play, fast, task, rows[own], streams, *how), Trajectory)


def _play(
    policy: Policy,
    task: Task,
    rows: Sequence[Row],
    streams: list[np.random.Generator],
    max_new_tokens: int,
    stages: list[int],
    greedy: bool,
    cuts: dict[str, Any],  # top_k and top_p
    open_games: ExitStack,
) -> list[Trajectory]:
    seeds = [int(rng.integers(2**31)) for rng in streams]
    starts = zip(rows, stages, seeds, strict=True)
    games = [open_games.enter_context(Game(task.environment, *start)) for start in starts]
    if len({id(game.env) for game in games}) < len(games):
        raise UserError(f"{task.name}: each episode needs a new environment, and they all got one")
    episodes = [Trajectory(row, stage=stage) for row, stage in zip(rows, stages, strict=True)]
    transcripts = new_transcripts(policy, len(rows), task.environment, max_new_tokens)
    kv_cache = KVCache() if task.environment.history else None  # so that history is run once
    live = list(range(len(rows)))
    while live:
        observations = [games[i].observation for i in live]
        reflections = policy.reflect(observations) if policy.reflect else [""] * len(live)
        prompts = {i: turn_prompt(games[i], x) for i, x in zip(live, reflections, strict=True)}
        read = read_turns(
            policy, [games[i] for i in live], [transcripts[i] for i in live], [*prompts.values()]
        )
        contexts = dict(zip(live, read, strict=True))
        for i in (i for i in live if games[i].truncated):  # it came this far only to be valued
            episodes[i].next_turn = Sample(contexts[i], (policy.stop_ids[0],))
        live = [i for i in live if not games[i].truncated]
        choosing = [i for i in live if games[i].actions]
        writing = [i for i in live if not games[i].actions]
        for group in (choosing, writing):
            counts = [len(games[i].actions) for i in group]
            rngs = None if greedy else [streams[i] for i in group]
            samples = _act(
                policy, [contexts[i] for i in group], counts, rngs, max_new_tokens, cuts, kv_cache
            )
            for i, sample in zip(group, samples, strict=True):
                action = _action_of(sample, games[i].actions)
                transcripts[i].act(sample.completion_ids)
                episodes[i].turns.append(Turn(sample, prompts[i], action, games[i].step(action)))
        live = [i for i in live if not games[i].terminated]
    for episode, game in zip(episodes, games, strict=True):
        by_reward = episode.total_reward >= task.correct_reward
        episode.success = bool(game.info.get("is_success", by_reward))
        episode.last_observation = game.observation
    return episodes


def _act(
    policy: Policy,
    contexts: list[Tokens],
    counts: list[int],  # of valid actions: all 0 for free text
    rngs: list[np.random.Generator] | None,
    max_new_tokens: int,
    cuts: dict[str, Any],
    kv_cache: KVCache | None,
) -> list[Sample]:
    if not contexts:
        return []
    choices = None
    if most := max(counts):
        is_valid = np.arange(most) < np.array(counts)[:, None]
        choices, max_new_tokens = np.where(is_valid, policy.renderer.label_ids(most), -1), 1
    uniforms = [rng.random(max_new_tokens, "f4") for rng in rngs or ()]
    uniforms_of = uniforms.__getitem__ if uniforms else None
    return complete(
        policy,
        contexts,
        max_new_tokens,
        uniforms_of,
        **cuts,
        choices=choices,
        kv_cache=kv_cache,
        stop=["\n"],
    )


def _action_of(sample: Sample, actions: list[str]) -> str:
    """The chosen action's name, or the line that was written."""
    if actions and sample.candidates is not None:
        return actions[sample.candidates[0].tolist().index(sample.completion_ids[0])]
    return sample.text.partition("\n")[0].strip()
