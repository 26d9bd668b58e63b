"""Agents of other libraries, as those libraries' manuals write them. `make test-frameworks`."""

import socket
from pathlib import Path

import psutil
import pytest
import torch

import trierl
from tests.helpers import ROOT, packed_logprobs, read_jsonl
from tests.rollouts import agent_helpers
from tests.rollouts.test_tool_episodes import call, multiply
from trierl.model.completions import Completions

pytestmark = pytest.mark.frameworks
script = agent_helpers.script
ROWS = [{"question": "Double it.", "answer": "6", "id": n} for n in range(20)]
RUN = {"max_steps": 3, "batch_size": 1, "num_samples_per_prompt": 4, "max_new_tokens": 4}
RUN |= {"eval_interval": 0, "test_limit": 0, "log_samples": "all", "learning_rate": 1e-4}
RUN |= {"report_to": "none", "device": "cpu", "tool_timeout": 300}


@pytest.fixture(autouse=True)
def on_loopback_alone(monkeypatch, tmp_path):
    """Tracing is off, and a look-up of any other host, or a connection to one, fails the test."""
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("LANGCHAIN_TRACING_V2", "false")
    monkeypatch.setenv("HOME", str(tmp_path))  # where verifiers keeps its files
    others, connect, look_up = [], socket.socket.connect, socket.getaddrinfo

    def check(host):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            others.append(host)
            raise OSError(f"{host} is not the loopback address")

    monkeypatch.setattr(socket.socket, "connect", lambda x, to: check(to[0]) or connect(x, to))
    monkeypatch.setattr(socket, "getaddrinfo", lambda x, *y, **z: check(x) or look_up(x, *y, **z))
    yield
    assert not others and not psutil.Process().children()


def write_model(policy, task):
    """A tiny model that has learned the scripted episodes: a call of multiply, and its result."""
    episodes = [trierl.roll_out(policy, task, [row], max_new_tokens=4)[0] for row in ROWS[:2]]
    samples = trierl.samples_of(episodes)
    assert len(samples) == 4
    optimizer = torch.optim.Adam(policy.model.parameters(), 1e-2)
    for _ in range(80):
        optimizer.zero_grad()
        (-packed_logprobs(policy, samples).mean()).backward()
        optimizer.step()
    policy.model.save_pretrained("model")
    policy.tokenizer.save_pretrained("model")


@pytest.mark.parametrize("framework", ["agents_sdk", "langchain", "verifiers"])
def test_an_agent_trains_with_the_sampler_gap_of_the_built_in_path(framework, script):
    agent = f"{ROOT}/tests/rollouts/agents/with_{framework}.py:agent"
    reward = None if framework == "verifiers" else ["exact"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Completions, "run", Completions.run)  # so that the script ends with the block
        policy = script(call(a=2), "4", call(a=3), "6")
        policy.tokenizer.add_tokens([call(a=2), call(a=3)])
        policy.model.resize_token_embeddings(len(policy.tokenizer), mean_resizing=False)
        write_model(policy, trierl.custom_task(agent=agent, reward=reward or []))

    run = trierl.train(sft_model_path="model", data=ROWS, agent=agent, reward=reward, **RUN)
    episodes = read_jsonl(run.output_dir / "samples.jsonl")
    assert len(episodes) == 12 and all(step["train/failed_share"] == 0 for step in run.metrics)
    results = [x["content"] for own in episodes for x in own["messages"] if x["role"] == "tool"]
    assert len(results) >= 10 and all("4" in x or "6" in x for x in results)
    assert [x["reward"] for x in episodes] == [x["completion"] == "6" for x in episodes]
    trained = [step for step in run.metrics if step["train/grad_norm"] > 0]
    assert len(trained) >= 2

    def noise(completions, completion_ids):
        return [place % 2 for place in range(len(completions))]

    own = {"tools": [multiply], "reward": noise, "output_dir": Path("built_in")}
    built_in = trierl.train(sft_model_path="model", data=ROWS, **own, **RUN).metrics
    gaps = [max(step["train/sampler_gap"] for step in steps) for steps in (trained, built_in)]
    print(f"sampler_gap: {gaps[0]:.1e}, and built in {gaps[1]:.1e}")
    assert gaps[0] <= max(2 * gaps[1], 1e-6)


def test_the_langchain_example_pays_one_right_value_after_a_look_up(script):
    task = trierl.load_task(str(ROOT / "examples/langchain_agent.py"))
    row = trierl.load_splits(task).train[0]
    name, asker = row["directory"]
    copied = ", ".join(row["directory"][name].values())
    policy = script(name, asker, row["answer"], copied)
    episodes = trierl.roll_out(policy, task, [row], max_new_tokens=8, samples_per_prompt=2)
    assert episodes.rewards.tolist() == [[1, 0]]
    read = [policy.tokenizer.decode(list(x.turns[1].sample.prompt_ids)) for x in episodes]
    assert [row["answer"] in text for text in read] == [True, False]
