"""Secrets in the errors of users' code reach no file, no console and no model."""

import random
import string
import traceback
from pathlib import Path

import pytest

import trierl
from tests.every_script import write_calling_model
from trierl.core.secrets import masked
from trierl.model.completions import Completions

ROWS = [{"question": f"Q{n}", "answer": "a"} for n in range(20)]
RUN = {"model_name": "model", "max_steps": 1, "batch_size": 2, "num_samples_per_prompt": 4}
RUN |= {"max_new_tokens": 2, "eval_limit": 1, "test_limit": 1, "log_samples": "all"}
RUN |= {"report_to": "none", "output_dir": "run", "data": ROWS}


@pytest.mark.parametrize(
    "text",
    [
        "https://example.com/a?page_token=abcdefgh12&key=colour&q=password",
        "mailto:ann@example.com, ssh://git@example.com:22/a, http://localhost:8000/@ann",
        "x = 3; the task-based-approach-to-learning-it; a Bearer bond; true",
    ],
)
def test_ordinary_text_is_kept(text, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    monkeypatch.setenv("KEYBOARD_LAYOUT", "password")
    assert masked(text) == text


def plant(rng, monkeypatch):
    """Some secrets, and a short text that holds them all."""
    secrets = ["".join(rng.choices(string.ascii_letters, k=9)) + "7" for _ in range(4)]
    monkeypatch.setenv(
        rng.choice(["MY_API_KEY", "HF_TOKEN", "PGPASSWORD", "app_secret"]), secrets[0]
    )
    monkeypatch.setenv("DATABASE_URL", f"postgres://me:{secrets[1]}@db/x")
    name = rng.choice(["key", "api_key", "access_token", "sig"])
    parts = [*secrets[:2], f"db://u:{secrets[2]}@h", f"/v1?a=1&{name}={secrets[3]}"]
    rng.shuffle(parts)
    return secrets, " ".join(parts)


def options_with(place, text):
    def ping() -> str:
        """Ping."""
        if place == "tool result":
            return f"Failed: {text}"
        raise OSError(text)

    class Room:
        def reset(self, **row):
            raise OSError(text)

        def look(self) -> str:
            """Look."""

    def agent(client, row):
        messages = [{"role": "user", "content": f"Failed: {text}"}]
        client.chat.completions.create(model="policy", messages=messages)
        if int(row["question"][1:]) % 2:
            raise OSError(text)
        return 1

    def raises(row, completion):
        raise OSError(text)

    def logs(completions, log_extra, **_):
        log_extra("error", [text] * len(completions))
        return [0] * len(completions)

    with_tools = {"script": "grpo_tools", "max_turns": 2, "max_new_tokens": 4, "batch_size": 8}
    return {
        "tool error": {**with_tools, "tools": [ping], "reward": "exact"},
        "tool result": {**with_tools, "tools": [ping], "reward": "exact"},
        "environment": {**with_tools, "environment": Room, "reward": "exact"},
        "agent": {**with_tools, "agent": agent},
        "reward": {"reward": raises},
        "logged": {"reward": logs},
    }[place]


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "place", ["tool error", "tool result", "environment", "agent", "reward", "logged"]
)
def test_planted_secrets_are_found_nowhere(place, seed, monkeypatch, capsys):
    secrets, text = plant(random.Random(f"{place} {seed}"), monkeypatch)
    write_calling_model(max_position_embeddings=2048)
    contexts, submit = [], Completions.submit

    def watched(completions, key, request):
        contexts.append(completions._policy.tokenizer.decode(list(request.context)))
        submit(completions, key, request)

    monkeypatch.setattr(Completions, "submit", watched)
    raised = ""
    try:
        trierl.train(**RUN | options_with(place, text))
    except trierl.UserError:
        raised = traceback.format_exc()
    files = [x.read_bytes().decode("latin-1") for x in Path("run").rglob("*") if x.is_file()]
    everything = "".join([*files, *capsys.readouterr(), *contexts, raised])
    assert bool(raised) == (place in ("environment", "reward"))
    assert everything.count("[secret]") >= 4
    assert not [secret for secret in secrets if secret in everything]
