"""Supervised data of several turns: from an environment's expert, or conversations with tools."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from trierl.chat.messages import Chat, Message, is_trained, read_messages
from trierl.core.batch import Sample
from trierl.core.errors import UserError, summarize, warn
from trierl.data.files import Row
from trierl.model.policy import Policy
from trierl.rewards.scores import call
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


def demonstrated_turns(policy: Policy, task: Task, row: Row) -> list[Sample]:
    """A sample for each of the assistant's turns in the row, but those marked as context."""
    (prompt,) = task.prompts([row])
    assert isinstance(prompt, Chat)
    if task.demonstration is None:
        raise UserError(f"the task {task.name} has tools, so SFT needs its `demonstration`")
    try:
        later = read_messages(call(task.demonstration, row))
        schemas = {x["function"]["name"]: x["function"] for x in task.toolbox.schemas}
        asked, later = (
            [_with_checked_calls(x, schemas) for x in own] for own in (prompt.messages, later)
        )
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"the row {row!r:.200} is no demonstration ({summarize(error)})") from error
    samples = policy.renderer.demonstration(Chat(asked, options=prompt.options), later)
    turns = [message for message in [*asked, *later][1:] if message["role"] == "assistant"]
    if turns and not any(map(is_trained, turns)):
        raise UserError(f"in the row {row!r:.200}, every turn is marked as not to be trained")
    return [sample for sample, turn in zip(samples, turns, strict=True) if is_trained(turn)]


def _with_checked_calls(message: Message, schemas: Mapping[str, Any]) -> Message:
    """Without the null arguments that `datasets` adds, from the other calls in a column."""
    calls = []
    for made in message.get("tool_calls", []):
        name, given = made["function"]["name"], made["function"]["arguments"]
        if name not in schemas:
            raise ValueError(f"it calls {name!r:.60}, which is not in {[*schemas]}")
        if not isinstance(given, dict):
            raise ValueError("a call's arguments are not a JSON object")
        parameters = schemas[name]["parameters"]
        required = set(parameters.get("required", ()))
        given = {key: x for key, x in given.items() if x is not None or key in required}
        if not required <= given.keys() <= parameters["properties"].keys():
            raise ValueError(f"it gives {name} {[*given]}, not {[*parameters['properties']]}")
        calls.append({**made, "function": {"name": name, "arguments": given}})
    return {**message, "tool_calls": calls} if calls else message


def check_demonstrations(policy: Policy, task: Task, rows: Sequence[Row], limit: int) -> None:
    """Before SFT with tools: each row's turns can be written, and fit the model."""
    longest_turn, context = 0, policy.context_length
    for row in rows:
        for sample in demonstrated_turns(policy, task, row):
            longest_turn = max(longest_turn, len(sample.completion_ids))
            if context and len(sample.input_ids) > context:
                raise UserError(
                    f"the row {row!r:.200} has {len(sample.input_ids):,} tokens with its tools, "
                    f"and the model's context is {context:,}: shorten or remove it"
                )
    demonstration = task.demonstration
    assert demonstration
    if not any("tool_calls" in message for row in rows for message in demonstration(row)):
        warn("no demonstration calls a tool: the prompt's column should be the whole `messages`")
    if longest_turn > limit:
        warn(f"a demonstration's turn has {longest_turn} tokens: raise --max_new_tokens to play it")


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
