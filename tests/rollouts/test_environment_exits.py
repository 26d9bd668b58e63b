"""Through `roll_out`, every environment is exited: after the rewards, and after an error."""

from contextlib import nullcontext

import numpy as np
import pytest

import trierl
from tests.chat.templates import chat_tokenizer
from tests.helpers import tiny_model, tiny_policy
from trierl.chat.tool_templates import supply_tool_templates


def counting(events):
    class Counted:
        def __enter__(self):
            events.append("enter")

        def __exit__(self, kind, error, trace):
            events.append("exit")

    return Counted


@pytest.mark.parametrize("fails", [False, True])
def test_those_with_tools(fails):
    events = []

    class Shelf(counting(events)):
        def reset(self, **row): ...

        def look(self) -> str:
            """Look."""

        async def get_reward(self):
            events.append("reward")
            return 1 / (not fails)

    policy = trierl.Policy(tiny_model("llama", vocab_size=259), chat_tokenizer())
    supply_tool_templates(policy.renderer, "model")
    tools = trierl.Tools(environment=Shelf)
    task = trierl.Task(prompt=lambda row: "Q", reward=lambda row, completion: 0, tools=tools)
    with pytest.raises(trierl.UserError, match="ZeroDivision") if fails else nullcontext():
        trierl.roll_out(policy, task, [{"n": 0}, {"n": 1}], max_new_tokens=1)
    rewards = ["reward"] * (2 + fails)  # a failing one is called again, to find its row
    assert events == ["enter", "enter", *rewards, "exit", "exit"]


def test_those_with_steps():
    events = []

    class Broken(counting(events)):
        def reset(self):
            return "A room.", {"actions": ["go"], "expert": "go"}

        def step(self, action):
            raise KeyError(action)

    policy, task, rows = tiny_policy(), trierl.environment_task("", Broken), [{"seed": 0}] * 3
    with pytest.raises(trierl.UserError, match="KeyError"):
        trierl.roll_out(policy, task, rows, max_new_tokens=1)
    with pytest.raises(trierl.UserError, match="KeyError"):
        trierl.demonstrate(policy, task, rows, np.random.default_rng(0), 1)
    assert events == (["enter"] * 3 + ["exit"] * 3) * 2
