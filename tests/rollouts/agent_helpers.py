"""Agents played through the real server, against a tiny model or against scripted replies."""

import pytest

import trierl
from tests.chat.templates import TOOL_TEMPLATES
from tests.rollouts.test_tool_episodes import policy_with
from trierl import Sample
from trierl.model.completions import Completions

HELLO = [{"role": "user", "content": "Hello"}]


def ask(client, messages=HELLO, **fields):
    return client.chat.completions.create(model="policy", messages=messages, **fields)


def play(agent, rows=1, policy=None, options=None, **task_fields):
    """An episode for each row. A row is {"n": its number}."""
    policy = policy or policy_with(TOOL_TEMPLATES["hermes"])
    task, rows = trierl.agent_task(agent, **task_fields), [{"n": n} for n in range(rows)]
    return trierl.roll_out(policy, task, rows, **{"max_new_tokens": 8, **(options or {})})


def outcome_of(work, policy=None, options=None, **limits):
    """What `work(client)` returns as a plain agent, and its episode. What it raises is raised."""
    outcomes = []

    def agent(client, row):
        try:
            outcomes.append(work(client))
        except BaseException as error:
            outcomes.append(error)
        return 1

    (episode,) = play(agent, 1, policy, options, **limits)
    if isinstance(outcomes[0], BaseException):
        raise outcomes[0]
    return outcomes[0], episode


@pytest.fixture
def script(monkeypatch):
    """`script(*texts)` gives a policy that writes these, one for each sample."""

    def scripted(*texts, template=TOOL_TEMPLATES["hermes"]):
        policy, left = policy_with(template), list(texts)

        def say(context):
            text = left.pop(0)
            return Sample(context, (*policy.encode([text])[0], policy.stop_ids[0]), text)

        def say_all(turns, tokens):
            asked, turns._unfinished = turns._unfinished, {}
            return {key: say(context) for key, (context, *_) in asked.items()}

        monkeypatch.setattr(Completions, "run", say_all)
        return policy

    return scripted
