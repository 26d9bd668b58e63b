"""Calling the user's agent with an `openai` client of its own, which reaches our server."""

import copy
import ssl
from collections.abc import Callable
from functools import cache
from typing import Any

import openai

from trierl.core.image_store import with_pil_images
from trierl.data.files import Row
from trierl.data.values import as_in_file
from trierl.rewards.scores import is_async


@cache
def _transport() -> dict[str, Any]:
    """No proxy may take a loopback request. Loading certificates for each client would be slow."""
    return {"trust_env": False, "verify": ssl.create_default_context()}


def bind_agent(agent: Callable[..., Any], row: Row, base_url: str, key: str) -> Callable[[], Any]:
    """A function that plays the episode. It is async if the agent is."""
    own_row = with_pil_images(copy.deepcopy(as_in_file(row)))
    # No timeout: a reply may take long on a CPU, and is sure to come.
    settings: dict[str, Any] = {"base_url": base_url, "api_key": key, "timeout": None}

    async def play_async() -> Any:
        async with openai.DefaultAsyncHttpxClient(**_transport()) as http:
            return await agent(openai.AsyncOpenAI(**settings, http_client=http), own_row)

    def play() -> Any:
        with openai.DefaultHttpxClient(**_transport()) as http:
            return agent(openai.OpenAI(**settings, http_client=http), own_row)

    return play_async if is_async(agent) else play
