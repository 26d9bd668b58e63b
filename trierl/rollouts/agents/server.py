"""The HTTP server that agents call. It admits requests, and leaves sampling to another thread."""

import asyncio
import hashlib
import os
import secrets
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from trierl.calls.event_loop import EventLoop
from trierl.rollouts.agents.chat_api import MODEL, APIError, ChatRequest, read_request, write_events

MOST_BYTES = 4 * 2**20  # in a request's body
MOST_BYTES_WITH_IMAGES = 32 * 2**20  # as each request holds the earlier turns' images too
BACKLOG = 4096  # connections that wait to be accepted; every episode may connect at once
MODEL_CARD = {"id": MODEL, "object": "model", "created": 0, "owned_by": "trierl"}


def refused_key() -> APIError:
    problem = "the key is missing or wrong, or its episode has ended: use this episode's"
    return APIError(401, "invalid_api_key", f"{problem} `client.api_key`")


@dataclass(eq=False)
class ModelCall:
    """A request, with any retries of it."""

    digest: bytes  # of its body
    request: ChatRequest
    reply: Future = field(default_factory=Future)  # its result is a JSON object or an `APIError`
    listeners: int = 0  # clients that are connected, and wait for the reply
    is_delivered: bool = False


@dataclass
class Caller:
    """What the server knows of the holder of a key."""

    key: str
    on_call: Callable[[ModelCall], None]  # is given each new call, on the server's thread
    calls: list[ModelCall] = field(default_factory=list)
    refusals: list[APIError] = field(default_factory=list)  # that it was given

    def retried_call(self, digest: bytes, says_it_retries: bool) -> ModelCall | None:
        """The call that this request repeats, if it is a retry.

        An agent may ask the same thing twice to get two samples. So a request is a retry only if
        the earlier one's client hung up before the reply, or if a header says so.
        """
        same = [call for call in self.calls if call.digest == digest]
        abandoned = [call for call in same if not call.listeners and not call.is_delivered]
        if abandoned:
            return abandoned[0]
        return same[-1] if same and says_it_retries else None


class AgentServer:
    """It passes each new call to the episode that holds its key, and awaits the call's `reply`."""

    def __init__(self, takes_images: bool = False) -> None:
        self._most_bytes = MOST_BYTES_WITH_IMAGES if takes_images else MOST_BYTES
        self.base_url = ""  # known once it listens
        self._callers: dict[str, Caller] = {}  # by key

    def admit(self, on_call: Callable[[ModelCall], None]) -> Caller:
        caller = Caller(f"sk-{secrets.token_hex(24)}", on_call)
        self._callers[caller.key] = caller
        return caller

    def revoke(self, caller: Caller) -> None:
        self._callers.pop(caller.key, None)

    @contextmanager
    def listening(self) -> Iterator["AgentServer"]:
        """The server has a loop of its own, which no agent can block."""
        app = web.Application(client_max_size=self._most_bytes, middlewares=[self._guard])
        app.router.add_post("/v1/chat/completions", self._complete)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_get("/v1/models/{name:.+}", self._show_model)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)

        async def start() -> None:
            await runner.setup()
            await web.SockSite(runner, listener, backlog=BACKLOG).start()

        own = EventLoop()
        with socket.create_server(("127.0.0.1", 0)) as listener, own.running(), _without_proxy():
            try:
                own.wait_for(start())
                self.base_url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
                yield self
            finally:
                own.wait_for(runner.cleanup())
        own.close()

    def _caller_of(self, request: web.Request) -> Caller:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        caller = self._callers.get(key.strip())
        if scheme.lower() != "bearer" or not caller:
            raise refused_key()
        return caller

    @web.middleware
    async def _guard(self, request: web.Request, handler: Any) -> web.StreamResponse:
        """Checks the key before the body is read, and gives every error OpenAI's form."""
        caller = None
        try:
            caller = self._caller_of(request)
            response = await handler(request)
        except (APIError, web.HTTPClientError) as error:
            refusal = error if isinstance(error, APIError) else _explained(error, request)
            if caller:
                caller.refusals.append(refusal)
            response = web.json_response(refusal.body(), status=refusal.status)
        response.force_close()  # or a framework's cached client would keep a socket for each step
        return response

    async def _complete(self, request: web.Request) -> web.Response:
        body = await request.read()
        caller = self._caller_of(request)
        digest = hashlib.sha256(body).digest()
        says_it_retries = request.headers.get("X-Stainless-Retry-Count", "0") != "0"
        call = caller.retried_call(digest, says_it_retries)
        if not call:
            call = ModelCall(digest, read_request(body))
            caller.calls.append(call)
            caller.on_call(call)
        call.listeners += 1
        try:  # a client that hangs up cancels this, and the sample is kept for its retry
            reply = await asyncio.shield(asyncio.wrap_future(call.reply))
        finally:
            call.listeners -= 1
        call.is_delivered = True
        if isinstance(reply, APIError):
            caller.calls = [other for other in caller.calls if other is not call]
            raise reply
        if not call.request.stream:
            return web.json_response(reply)
        events = write_events(call.request, reply)
        return web.Response(text=events, content_type="text/event-stream")

    async def _list_models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [MODEL_CARD]})

    async def _show_model(self, request: web.Request) -> web.Response:
        return web.json_response({**MODEL_CARD, "id": request.match_info["name"]})


@contextmanager
def _without_proxy() -> Iterator[None]:
    """A framework may make its own client, which would send our requests to HTTP_PROXY."""
    before = {name: os.environ.get(name) for name in ("NO_PROXY", "no_proxy")}
    hosts = before["no_proxy"] or before["NO_PROXY"]
    if hosts != "*":
        os.environ.update(dict.fromkeys(before, f"{hosts},127.0.0.1" if hosts else "127.0.0.1"))
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


def _explained(error: web.HTTPClientError, request: web.Request) -> APIError:
    if isinstance(error, web.HTTPRequestEntityTooLarge):
        limit = request.client_max_size
        return APIError(413, "request_too_large", f"a request may have {limit:,} bytes")
    return APIError(
        error.status,
        "unknown_url",
        f"{request.method} {request.path:.80} is not served: set the agent to use Chat "
        "Completions, which is POST /v1/chat/completions",
    )
