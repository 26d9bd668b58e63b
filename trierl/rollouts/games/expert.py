"""Supervised data for an environment: the moves of its expert."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from trierl.core.batch import Sample
from trierl.core.errors import UserError
from trierl.data.files import Row
from trierl.model.policy import Policy
from trierl.rollouts.games.transcript import new_transcripts, read_turns, turn_prompt
from trierl.tasks.environments import Environment, Game
from trierl.tasks.task import Task

DETOUR_SHARE = 0.2  # of turns, so that the data shows how to recover from a wrong move
REFLECTING_SHARE = 0.5  # of episodes, so that one model plays with a reflection model or without


class Move(NamedTuple):
    best: str  # which is taught
    taken: str  # which the episode goes on with


@contextmanager
def start_games(
    env: Environment, rows: Sequence[Row], rng: np.random.Generator
) -> Iterator[list[Game]]:
    """A game from each row. Those that have not ended are closed with the block."""
    with ExitStack() as stack:
        yield [stack.enter_context(Game(env, row, -1, int(rng.integers(2**31)))) for row in rows]


def expert_move(game: Game, rng: np.random.Generator) -> Move:
    with game.reporting():
        best, detours = game.names("expert"), game.names("detours")
        if not best:
            raise UserError("gave no info['expert'] for SFT to train on")
        if game.actions and (unknown := {*best, *detours} - {*game.actions}):
            raise UserError(f"gave the expert {min(unknown)!r}, which is not in info['actions']")
    move = best[rng.integers(len(best))]
    is_detour = detours and rng.random() < DETOUR_SHARE
    return Move(move, detours[rng.integers(len(detours))] if is_detour else move)


def expert_episodes(
    policy: Policy, task: Task, rows: Sequence[Row], rng: np.random.Generator, max_new_tokens: int
) -> list[Sample]:
    """A sample for each turn of an expert's episode from each row, written as `roll_out` would."""
    with start_games(task.environment, rows, rng) as games:
        return _expert_turns(policy, task, games, rng, max_new_tokens)


def _expert_turns(
    policy: Policy, task: Task, games: list[Game], rng: np.random.Generator, max_new_tokens: int
) -> list[Sample]:
    transcripts = new_transcripts(policy, len(games), task.environment, max_new_tokens)
    reflects = rng.random(len(games)) < REFLECTING_SHARE
    samples = []
    while live := [i for i, game in enumerate(games) if not game.is_over]:
        thoughts = {i: str(games[i].info.get("reflection", "")) * int(reflects[i]) for i in live}
        prompts = [turn_prompt(games[i], thoughts[i]) for i in live]
        contexts = read_turns(
            policy, [games[i] for i in live], [transcripts[i] for i in live], prompts
        )
        for i, context in zip(live, contexts, strict=True):
            move, actions = expert_move(games[i], rng), games[i].actions
            if actions:
                labels = policy.renderer.label_ids(len(actions))
                best, taken = (tuple(labels[[actions.index(x)]].tolist()) for x in move)
                samples.append(Sample(context, best, move.best, candidates=labels[None]))
            else:
                best, taken = ((*ids, policy.stop_ids[0]) for ids in policy.encode(move))
                if len(best) > max_new_tokens:
                    raise UserError(
                        f"the expert's action {move.best!r:.200} is {len(best)} tokens with its "
                        "ending: raise --max_new_tokens"
                    )
                samples.append(Sample(context, best, move.best))
            transcripts[i].act(taken)
            games[i].step(move.taken)
    return samples
