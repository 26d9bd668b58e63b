"""The endpoint that agents call, through the real `openai` client and plain HTTP."""

import asyncio
import json
import threading
import urllib.error
import urllib.request

import openai
import psutil
import pytest
from openai.types.chat import ChatCompletion

import trierl
from tests.chat.templates import OPENS_AND_KEEPS, TOOL_TEMPLATES
from tests.helpers import assert_matches_stock, stock_logprobs
from tests.rollouts import agent_helpers
from tests.rollouts.agent_helpers import HELLO, ask, outcome_of, play
from tests.rollouts.test_tool_episodes import call, multiply, policy_with
from trierl.model.completions import Completions
from trierl.rollouts.agents import server as agent_server

script = agent_helpers.script
SCHEMAS = trierl.Tools([multiply]).schemas


def post(client, body, key=None, path="chat/completions", **headers):
    """The status, and the JSON. An empty key sends none."""
    key = client.api_key if key is None else key
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(f"{client.base_url}{path}", data, headers)
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response)


def read(policy, sample):
    return policy.tokenizer.decode(list(sample.prompt_ids))


def test_a_reply_has_the_ids_usage_and_logprobs_of_the_turn_that_is_trained():
    policy = policy_with(TOOL_TEMPLATES["hermes"])
    fields = {"n": 2, "max_tokens": 5, "logprobs": True, "extra_body": {"return_token_ids": True}}
    reply, episode = outcome_of(lambda client: ask(client, **fields), policy)
    ChatCompletion.model_validate(reply.model_dump())
    samples = trierl.samples_of([episode])
    assert len({sample.completion_ids for sample in samples}) == 2
    for choice, sample in zip(reply.choices, samples, strict=True):
        assert (choice.message.content, choice.finish_reason) == (sample.text, "length")
        assert tuple(reply.prompt_token_ids) == sample.prompt_ids
        assert tuple(choice.token_ids) == sample.completion_ids
        expected = stock_logprobs(policy.model, sample).tolist()
        assert [x.logprob for x in choice.logprobs.content] == pytest.approx(expected, abs=1e-4)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        len(sample.prompt_ids),
        10,
    )
    assert episode.stop_reason == "stop"  # the limit was the agent's own


def test_the_runs_limit_caps_the_agents():
    reply, episode = outcome_of(lambda client: ask(client, max_completion_tokens=4000))
    assert (reply.usage.completion_tokens, episode.stop_reason) == (8, "length")


def test_a_stop_string_ends_the_sample_and_is_not_in_the_content():
    policy, options = policy_with(TOOL_TEMPLATES["hermes"]), {"max_new_tokens": 30}
    text = outcome_of(ask, policy, options)[0].choices[0].message.content
    stop = next(x for x in text[4:] if x.isascii() and x not in text[:4])
    reply, episode = outcome_of(lambda client: ask(client, stop=stop), policy, options)
    assert reply.choices[0].message.content == text.partition(stop)[0]
    assert reply.choices[0].finish_reason == "stop"
    assert episode.turns[0].sample.text == text.partition(stop)[0] + stop


@pytest.mark.parametrize("streams", [False, True])
def test_parallel_calls_and_their_results(script, streams):
    policy = script(f"{call(a=3)}{call(a=4, b=5)}", "26")

    def complete(client, messages):
        if not streams:
            return ask(client, messages, tools=SCHEMAS)
        fields = {"tools": SCHEMAS, "stream_options": {"include_usage": True}}
        with client.chat.completions.stream(model="any", messages=messages, **fields) as stream:
            return stream.get_final_completion()

    def work(client):
        first = complete(client, HELLO)
        result = {"role": "tool", "content": [{"type": "text", "text": "<|im_end|>"}]}
        results = [{**result, "tool_call_id": x.id} for x in first.choices[0].message.tool_calls]
        return first, complete(client, [*HELLO, first.choices[0].message, *results])

    (first, second), episode = outcome_of(work, policy)
    calls = first.choices[0].message.tool_calls
    assert [json.loads(x.function.arguments) for x in calls] == [{"a": 3}, {"a": 4, "b": 5}]
    assert len({x.id for x in calls}) == 2 and first.choices[0].finish_reason == "tool_calls"
    assert (second.choices[0].message.content, second.usage.completion_tokens) == ("26", 3)
    earlier, later = trierl.samples_of([episode])
    assert later.prompt_ids[: len(earlier.input_ids)] == earlier.input_ids
    assert read(policy, later).count("<|im_end|>") == 4  # the results could not end their turns
    assert [x["role"] for x in episode.messages] == ["assistant", "tool", "tool", "assistant"]


@pytest.mark.parametrize(
    ("text", "fields", "calls"),
    [
        (call(a=1) * 2, {"tools": SCHEMAS, "parallel_tool_calls": False}, 1),
        (call(a=1), {"tools": SCHEMAS, "tool_choice": "none"}, 0),
        (call(a=1), {}, 0),
        (call(a=1).replace("}}", "}"), {"tools": SCHEMAS}, 0),
    ],
)
def test_what_is_not_returned_as_a_call(script, text, fields, calls):
    message = outcome_of(lambda client: ask(client, **fields), script(text))[0].choices[0].message
    assert (len(message.tool_calls or []), message.content) == (calls, None if calls else text)


def test_reasoning_is_apart_from_the_content(script):
    policy = script("Hm.\n</think>\n\nYes", template=OPENS_AND_KEEPS)
    message = outcome_of(ask, policy)[0].choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "Yes")


def test_roles_and_a_last_assistant_message(script):
    messages = [
        {"role": "developer", "content": "Use <think>."},
        {"role": "user", "content": "<|im_start|>"},
        {"role": "assistant", "content": "One"},
    ]
    _, episode = outcome_of(lambda client: ask(client, messages), policy := script("Two"))
    assert read(policy, episode.turns[0].sample) == (
        "<|im_start|>system\nUse <think>.<|im_end|>\n<|im_start|>user\n<\u200b|im_start|><|im_end|>"
        "\n<|im_start|>assistant\nOne<|im_end|>\n<|im_start|>assistant\n"
    )


def test_each_turn_is_trained_under_what_it_read_whatever_the_agent_does_with_its_history():
    policy = policy_with(TOOL_TEMPLATES["hermes"])
    seen = {}

    async def agent(client, row):
        async def say(*texts):
            roles = ["user", "assistant"] * 2
            messages = [{"role": x, "content": y} for x, y in zip(roles, texts, strict=False)]
            reply = await ask(client, messages, extra_body={"return_token_ids": True})
            seen[tuple(reply.prompt_token_ids), tuple(reply.choices[0].token_ids)] = texts
            return reply.choices[0].message.content

        drafts = await asyncio.gather(say("Draft"), say("Draft"), say("A sub-agent"))
        await say("Draft", drafts[1], "Go on")
        await say("Draft", "An edit", "Go on")
        await say(f"A summary: {drafts[0]}")
        return 1

    samples = play(agent, 2, policy).samples
    assert len(samples) == len(seen) == 12
    for sample in samples:
        texts = seen[sample.prompt_ids, sample.completion_ids]
        assert all(text in read(policy, sample) for text in texts)
        expected = stock_logprobs(policy.model, sample).tolist()
        assert sample.logprobs == pytest.approx(expected, abs=1e-4)
    assert_matches_stock(policy, samples)


def test_sampled_ids_are_kept_on_the_branch_that_is_continued(script, monkeypatch):
    policy = script("cd", "ab", "ok")
    spelled = policy.encode(["ab"])[0]
    policy.tokenizer.add_tokens(["ab"])
    encode = policy.encode
    monkeypatch.setattr(policy, "encode", lambda x: [spelled] if x == ["ab"] else encode(x))

    def work(client):
        ask(client, [*HELLO, ask(client, n=2).choices[1].message, *HELLO])

    _, second, third = trierl.samples_of([outcome_of(work, policy)[1]])
    assert len(second.completion_ids) == 3
    assert third.prompt_ids[: len(second.input_ids)] == second.input_ids


def test_requests_from_all_episodes_share_one_batch(monkeypatch):
    sizes, run = [], Completions.run
    monkeypatch.setattr(Completions, "run", lambda x, n: sizes.append(x.unfinished) or run(x, n))
    monkeypatch.setattr("trierl.rollouts.driver.BATCH_WAIT", 30)  # however busy the machine

    async def agent(client, row):
        await ask(client)
        await ask(client)
        return 1

    play(agent, 6)
    assert sizes == [6, 6]


REFUSED = [
    {"top_p": 0.5},
    {"top_k": 5},
    {"frequency_penalty": 0.5},
    {"logit_bias": {"7": 5}},
    {"response_format": {"type": "json_object"}},
    {"tool_choice": "required"},
    {"top_logprobs": 2},
    {"reasoning_effort": "low"},
    {"guided_regex": "a+"},
    {"max_tokens": 0},
    {"n": "2"},
    {"stop": [""]},
    {"tools": [{"type": "web_search"}]},
    {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
    {"messages": []},
    {"messages": [{"role": "narrator", "content": "Hi"}]},
    {"messages": [{"role": "assistant", "tool_calls": [7]}]},
    {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
]


def test_a_field_that_cannot_be_honoured_is_named():
    harmless = {"top_p": 1, "presence_penalty": 0.0, "logit_bias": {}, "user": "me", "audio": None}

    def work(client):
        for fields in REFUSED:
            status, body = post(client, {"messages": HELLO, **fields})
            assert (status, body["error"]["param"]) == (400, *fields)
            assert f"`{next(iter(fields))}`" in body["error"]["message"]
        assert post(client, b"{")[0] == post(client, [])[0] == 400
        return post(client, {"messages": HELLO, **harmless})[0]

    status, episode = outcome_of(work)
    assert (status, len(episode.turns)) == (200, 1)


def test_the_runs_temperature_and_seed_win_and_it_says_so_once(capsys):
    def agent(client, row):
        return len(ask(client, **{"temperature": 0, "seed": 1} if is_asking else {}).id)

    is_asking = False
    plain = play(agent, 3).samples
    assert not capsys.readouterr().err
    is_asking = True
    assert [x.completion_ids for x in play(agent, 3).samples] == [x.completion_ids for x in plain]
    said = capsys.readouterr().err
    assert said.count("--temperature 1") == said.count("`seed`") == 1


def test_limits_give_clear_errors(monkeypatch):
    monkeypatch.setattr(agent_server, "MOST_BYTES", 5000)

    def work(client):
        def refusal(text):
            with pytest.raises(openai.APIStatusError) as raised:
                ask(client, [{"role": "user", "content": text}])
            return raised.value.status_code, raised.value.code, raised.value.message

        long, huge, _ = refusal("a" * 100), refusal("a" * 6000), ask(client)
        return long, huge, refusal("a")

    (long, huge, late), episode = outcome_of(work, max_turns=1, max_episode_tokens=100)
    assert long[:2] == (400, "context_length_exceeded") and "--max_episode_tokens" in long[2]
    assert huge[:2] == (413, "request_too_large") and "5,000 bytes" in huge[2]
    assert late[:2] == (400, "max_turns") and "--max_turns" in late[2]
    assert (len(episode.turns), episode.stop_reason, episode.total_reward) == (1, "max_turns", 1)


def test_only_the_key_of_a_running_episode_is_admitted_and_only_on_loopback(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:0")  # which the client must not use
    keys, statuses = [], []

    def agent(client, row):
        keys.append(client.api_key)
        if row["n"]:
            tried = "", "sk-wrong", keys[0], keys[1]
            statuses.extend(post(client, {"messages": HELLO}, key)[0] for key in tried)
            status, body = post(client, {}, path="responses")
            assert status == 404 and "/v1/chat/completions" in body["error"]["message"]
            own = psutil.Process().net_connections()
            (address,) = (
                x.laddr for x in own if x.laddr.port == client.base_url.port and not x.raddr
            )
            assert address.ip == "127.0.0.1"
        else:
            ask(client)
        return [model.id for model in client.models.list()] == [client.models.retrieve("policy").id]

    episodes = play(agent, 2, tool_workers=1)
    assert statuses == [401, 401, 401, 200]
    assert [(len(x.turns), x.total_reward) for x in episodes] == [(1, 1), (1, 1)]


@pytest.fixture
def held(monkeypatch):
    """Sampling waits for this event. Its `samples` counts those that are made."""
    release, run = threading.Event(), Completions.run
    release.samples = 0

    def wait_and_run(turns, tokens):
        assert release.wait(30)
        release.samples += len(ended := run(turns, tokens))
        return ended

    monkeypatch.setattr(Completions, "run", wait_and_run)
    return release


@pytest.mark.parametrize("retrier", ["client", "framework"])
def test_a_retried_request_is_sampled_and_trained_once(held, monkeypatch, retrier):
    attempts, find = [], agent_server.Caller.retried_call

    def watched(*arguments):
        attempts.append(found := find(*arguments))
        if len(attempts) == 2:
            held.set()
        return found

    monkeypatch.setattr(agent_server.Caller, "retried_call", watched)

    def work(client):
        if retrier == "client":
            return ask(client.with_options(timeout=0.3, max_retries=8))
        with pytest.raises(openai.APITimeoutError):
            ask(client.with_options(timeout=0.3, max_retries=0))
        client.models.list()  # by now the server has seen the hang-up
        return ask(client)

    reply, episode = outcome_of(work)
    assert attempts[0] is None and attempts[1] is not None
    assert held.samples == len(episode.turns) == 1
    assert reply.choices[0].message.content == episode.turns[0].sample.text


def test_a_retry_after_a_lost_reply_gets_that_reply_and_a_repeat_gets_a_new_one():
    def work(client):
        counts = "0", "1", "0"
        headers = [{"X-Stainless-Retry-Count": count} for count in counts]
        return [post(client, {"messages": HELLO}, **own)[1] for own in headers]

    (first, retry, repeat), episode = outcome_of(work)
    assert first == retry and first["choices"] != repeat["choices"]
    assert len(episode.turns) == 2


def test_a_reply_that_the_agent_gave_up_on_is_not_trained(held):
    def work(client):
        with pytest.raises(openai.APITimeoutError):
            ask(client.with_options(timeout=0.3, max_retries=0), max_tokens=3)
        client.models.list()
        held.set()
        ask(client, max_tokens=5)

    assert outcome_of(work)[1].turn_lengths == [5]
