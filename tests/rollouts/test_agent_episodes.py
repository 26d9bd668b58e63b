"""How an agent's episode ends, what it earns, and what it leaves behind."""

import asyncio
import gc
import math
import os
import socket
import subprocess
import sys
import threading
import time
from collections import Counter

import openai
import psutil
import pytest

import trierl
from tests.chat.templates import TOOL_TEMPLATES
from tests.rollouts.agent_helpers import ask, play
from tests.rollouts.test_tool_episodes import policy_with
from trierl import UserError

SLEEP = [sys.executable, "-S", "-c", "import time; time.sleep(600)"]


def held_by_process():
    own = psutil.Process()
    return {*threading.enumerate()}, {x.fd for x in own.net_connections()}, {*own.children(True)}


def assert_nothing_is_left(before):
    def added():
        return [now - then for now, then in zip(held_by_process(), before, strict=True)]

    deadline = time.monotonic() + 10  # for idle threads to exit
    while any(added()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(added())


def test_each_kind_of_agent_gets_its_kind_of_client_and_a_row_of_its_own():
    def plain(client, row):
        ask(client)
        return type(client) is openai.OpenAI and row.pop("n") == 0

    async def awaited(client, row):
        async with client:  # closing it harms no other episode
            await ask(client)
        return type(client) is openai.AsyncOpenAI and row.pop("n") == 0

    for agent in (plain, awaited):
        episodes = play(agent, options={"samples_per_prompt": 3})
        assert episodes.rewards.tolist() == [[1, 1, 1]] and episodes.correct.all()


def test_a_reward_judges_the_returned_text():
    def agent(client, row):
        ask(client)
        return ["right", "wrong", None, 1.0][row["n"]]

    episodes = play(agent, 4, reward=lambda row, text: {"right": 1, "wrong": -1, "": -2}[text])
    assert episodes.rewards.flatten().tolist() == [1, -1, -2, -2]
    assert episodes[3].stop_reason == "bad_return"

    def count_replies(prompts, completions):
        assert prompts == [[{"role": "user", "content": "Hello"}]]
        return [len(messages) for messages in completions]

    assert play(agent, reward=count_replies).rewards.item() == 1


@pytest.mark.parametrize(
    ("others", "earned"), [([1, 0.5], 0), ([-1, -3], -3), ([None, None], math.nan)]
)
def test_raising_never_pays(others, earned):
    returns = iter(others)

    def agent(client, row):
        ask(client)
        return next(returns)

    *_, failed = play(agent, options={"samples_per_prompt": 3}, tool_workers=1)
    assert failed.total_reward == pytest.approx(earned, nan_ok=True)
    assert (failed.stop_reason, failed.success, failed.truncated) == ("agent_error", False, True)
    assert "StopIteration" in failed.extra["error"] and __file__ in failed.extra["error"]


def test_each_way_to_fail_costs_one_episode():
    async def agent(client, row):
        if (way := ways[row["n"]]) == "no_request":
            return 1.0
        await ask(client, **{"top_p": 0.5} if way == "bad_request" else {})
        while way == "max_turns":
            await ask(client)
        if way == "agent_error":
            sys.exit(0)
        return math.nan if way == "bad_return" else 1

    ways = ["stop", "no_request", "bad_request", "max_turns", "agent_error", "bad_return"]
    episodes = play(agent, len(ways), max_turns=2)
    assert [x.stop_reason for x in episodes] == ["length", *ways[1:]]
    expected = [1, math.nan, math.nan, 0, 0, 0]
    assert episodes.rewards.flatten().tolist() == pytest.approx(expected, nan_ok=True)
    assert episodes.lengths.flatten().tolist() == [8, 0, 0, 16, 8, 8]
    assert episodes.correct.sum() == 1


@pytest.mark.slow
@pytest.mark.parametrize("is_async", [True, False])
def test_256_episodes_of_which_one_in_ten_raises_or_hangs_leave_nothing(is_async):
    started, all_started = [], threading.Event()

    def start(row):
        started.append(row)
        if len(started) == 256:
            all_started.set()

    async def awaited(client, row):
        start(row)
        await asyncio.to_thread(all_started.wait, 60)
        await ask(client)
        if row["n"] % 20 == 0:
            raise ValueError
        if row["n"] % 40 == 10:
            await (await asyncio.create_subprocess_exec(*SLEEP)).wait()
        if row["n"] % 40 == 30:
            await asyncio.Event().wait()
        await ask(client)
        return all_started.is_set()

    def plain(client, row):
        start(row)
        all_started.wait(60)
        ask(client)
        if row["n"] % 20 == 0:
            raise ValueError
        if row["n"] % 40 == 10:
            subprocess.run(SLEEP)
        while row["n"] % 40 == 30:
            time.sleep(0.1)
        ask(client)
        return all_started.is_set()

    policy = policy_with(TOOL_TEMPLATES["hermes"])
    play(lambda client, row: ask(client), policy=policy)  # libraries start what they keep
    gc.collect()
    before = held_by_process()
    episodes = play(awaited if is_async else plain, 256, policy, tool_timeout=20)
    failures = Counter(x.stop_reason for x in episodes if not x.success)
    assert failures == {"agent_error": 13, "agent_timeout": 13}
    assert len(episodes.samples) == 2 * 230 + 26
    assert_nothing_is_left(before)


@pytest.mark.slow
def test_an_async_agent_that_blocks_the_loop_costs_its_own_episode(capsys):
    release = threading.Event()

    async def agent(client, row):
        await ask(client)
        if row["n"] == 1:
            release.wait()
        await ask(client)
        return 1

    try:
        episodes = play(agent, 3, tool_timeout=3)
    finally:
        release.set()
    assert episodes.rewards.flatten().tolist() == [1, 0, 1]
    assert [len(episode.turns) for episode in episodes] == [2, 1, 2]
    said = capsys.readouterr().err
    assert "blocked the event loop" in said and "keeps a thread" in said


def test_an_interrupt_stops_the_agents_and_the_server(monkeypatch):
    exits = []

    async def agent(client, row):
        try:
            await ask(client)
        finally:
            exits.append(row)

    def interrupted(turns, tokens):
        raise KeyboardInterrupt

    play(agent, 1)
    before = held_by_process()
    monkeypatch.setattr("trierl.model.completions.Completions.run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        play(agent, 3)
    assert len(exits) == 4
    assert_nothing_is_left(before)


def test_an_agent_is_checked_when_its_task_is_made():
    with pytest.raises(UserError, match=r"f\(client, row\)"):
        trierl.agent_task(lambda row: 1)
    with pytest.raises(UserError, match="--tool_workers 0"):
        trierl.agent_task(lambda client, row: 1, tool_workers=0)


def test_a_refusal_is_named_even_if_the_agent_wraps_or_catches_it(capsys):
    def agent(client, row):
        ask(client)
        try:
            ask(client, **[{"logit_bias": {"7": 3}}, {"frequency_penalty": 0.5}][row["n"] > 0])
        except openai.BadRequestError as error:
            if row["n"] == 0:
                raise RuntimeError(f"The step failed:\n{error}") from error
        return 0

    wrapped, *_ = play(agent, 3)
    assert wrapped.stop_reason == "bad_request" and "`logit_bias`" in wrapped.extra["error"]
    assert capsys.readouterr().err.count("`frequency_penalty`") == 1


def test_a_cache_is_blamed_only_if_other_episodes_reach_the_model():
    replies = []

    def agent(client, row):
        return len(replies) or replies.append(ask(client)) or 1

    _, cached = play(agent, options={"samples_per_prompt": 2}, tool_workers=1)
    assert "if it caches replies" in cached.extra["error"]
    assert "the episode's `client`" in play(agent)[0].extra["error"]


def test_a_second_model_is_refused_and_not_trained():
    def agent(client, row):
        ask(client, reasoning_effort="none", verbosity="low", functions=[])
        client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "?"}])

    (episode,) = play(agent)
    assert (episode.stop_reason, len(episode.turns)) == ("bad_request", 1)
    assert "`model` is 'gpt-4o'" in episode.extra["error"]


def test_a_frameworks_own_client_goes_to_no_proxy(monkeypatch):
    def agent(client, row):
        with openai.OpenAI(base_url=client.base_url, api_key=client.api_key, timeout=20) as own:
            return bool(ask(own))

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("http_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert play(agent).rewards.item() == 1
    assert "no_proxy" not in os.environ


def test_tracing_is_off_unless_the_user_has_turned_it_on(monkeypatch):
    name = "OPENAI_AGENTS_DISABLE_TRACING"
    monkeypatch.setenv(name, "0")
    trierl.agent_task(lambda client, row: 1)
    assert os.environ.pop(name) == "0"
    trierl.agent_task(lambda client, row: 1)
    assert os.environ[name] == "true"


@pytest.mark.parametrize("can_raise", [True, False])
def test_too_few_file_handles_cost_no_episode(can_raise, monkeypatch, capsys):
    resource = pytest.importorskip("resource")

    async def agent(client, row):
        return bool(await ask(client))

    play(agent)  # which imports what it needs
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    low = psutil.Process().num_fds() + 60
    resource.setrlimit(resource.RLIMIT_NOFILE, (low, limits[1]))
    try:
        with monkeypatch.context() as patch:
            if not can_raise:  # lowering the real hard limit could not be undone
                patch.setattr(resource, "getrlimit", lambda _: (low, low))
                patch.setattr(resource, "setrlimit", lambda *_: None)
            assert play(agent, 40).rewards.sum() == 40
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert capsys.readouterr().err.count("ulimit -n") == (not can_raise)
