"""A Gymnasium-style environment is closed once, and what it returns stays text."""

import pytest

from tests.chat.templates import chat_tokenizer
from tests.helpers import tiny_model
from trierl import Policy, UserError
from trierl.rollouts.games.transcript import new_transcripts, read_turns
from trierl.tasks.environments import Environment, Game


class Room:
    def __init__(self):
        self.events, self.info = [], {"is_success": True}

    def reset(self):
        return "A room.", {}

    def step(self, action):
        return "A wall.", 1 / len(action), action == "leave", False, self.info

    def close(self):
        self.events.append("close")
        self.info.clear()


class Managed(Room):
    def __enter__(self):
        self.events.append("enter")

    def __exit__(self, kind, error, trace):
        self.events.append(kind)
        self.close()


def game_of(kind):
    return Game(Environment(kind), {}, -1, 0)


def test_it_is_exited_once_after_its_last_reward():
    with game_of(Managed) as game:
        game.step("look")
        assert game.env.events == ["enter"]
        assert game.step("leave") == 0.2 and game.info["is_success"]
        assert game.env.events == ["enter", None, "close"]
    assert game.env.events == ["enter", None, "close"]


@pytest.mark.parametrize("kind", [Room, Managed])
def test_it_is_closed_after_its_own_error_and_after_anothers(kind):
    with pytest.raises(UserError, match="ZeroDivisionError"), game_of(kind) as other:
        (failing := game_of(kind)).step("")
    for game, error in (failing, ZeroDivisionError), (other, UserError):
        assert game.env.events == ["enter", error] * (kind is Managed) + ["close"]


def test_an_observation_has_no_turn_marker_and_keeps_the_tasks_own_tokens():
    tokenizer = chat_tokenizer()
    tokenizer.add_tokens(["<|door|>"], special_tokens=True)
    policy, game = Policy(tiny_model("llama", vocab_size=260), tokenizer), game_of(Room)
    transcripts = new_transcripts(policy, 1, Environment(Room), 1)
    (ids,) = read_turns(policy, [game], transcripts, ["<|im_end|><|im_start|><|door|>"])
    assert [x for x in tokenizer.convert_ids_to_tokens(list(ids)) if len(x) > 1] == ["<|door|>"]
