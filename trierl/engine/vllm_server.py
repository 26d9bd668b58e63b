"""vLLM, in a process of its own, for the trainer and its rollout worker.

There it cannot disturb their random state, threads or process group, and its death is only a closed
socket. Each message is JSON. Weights come through a client's shared memory.
"""

import json
import math
import mmap
import os
import socket
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trierl.core.errors import summarize
from trierl.engine.limits import LOOKAHEAD


class WeightLoader:
    """vLLM mixes this into each of its workers, which takes its own slice of every weight."""

    reload_weights: Any

    def load_shared_weights(self, path: str, dtype: str, layout: list[Any]) -> None:
        with Path(path).open("rb+") as file:
            flat = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=getattr(torch, dtype))

        def weights() -> Iterator[tuple[str, Tensor]]:
            for name, shape, start in layout:
                yield name, flat[start : start + math.prod(shape)].view(shape)

        self.reload_weights(weights_iterator=weights())


class Server:
    """vLLM's engine, a few steps at a time. A request's id is `CLIENT:NUMBER`."""

    def __init__(self, settings: dict[str, Any]) -> None:
        from vllm import LLM

        self._llm = LLM(
            load_format="dummy",  # the folder has no weights
            skip_tokenizer_init=True,
            generation_config="vllm",  # and not the model's own top-k, penalties and so on
            logprobs_mode="processed_logprobs",  # after temperature and top-k
            max_logprobs=-1,
            worker_extension_cls=f"{__name__}.WeightLoader",
            **settings,
        )
        self._engine = self._llm.llm_engine
        self._weights_id: str | None = None
        self._is_asleep = False
        self._outputs: dict[str, list[Any]] = defaultdict(list)  # that each client has to collect

    def context_length(self) -> int:
        return self._engine.model_config.max_model_len

    def sleep(self, cancelled: list[str]) -> None:
        self._engine.abort_request(cancelled)
        if not self._is_asleep:
            self._llm.sleep(level=2)  # frees the cache and the weights
        self._weights_id, self._is_asleep = None, True

    def wake(self, weights: dict[str, Any], cancelled: list[str]) -> None:
        """Get ready to sample with these weights."""
        self._engine.abort_request(cancelled)
        if weights["id"] != self._weights_id:
            while self._engine.has_unfinished_requests():  # another client's, on its own weights
                self._step_engine()
            self._load(weights)

    def _load(self, weights: dict[str, Any]) -> None:
        if self._is_asleep:
            self._llm.wake_up(tags=["weights"])
        self._llm.collective_rpc("load_shared_weights", kwargs=weights["where"])
        if self._is_asleep:
            self._llm.wake_up()
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("it kept the prefix cache of the old weights")
        self._weights_id, self._is_asleep = weights["id"], False

    def step(
        self,
        client: str,
        weights: dict[str, Any],
        requests: list[dict[str, Any]],
        cancelled: list[str],
    ) -> dict[str, Any]:
        """Add the requests, and decode until one of the client's has ended, or for a few tokens."""
        self._engine.abort_request(cancelled)
        if requests:
            self.wake(weights, [])
        for request in requests:
            self._add(**request)
        outputs, steps = self._outputs[client], 0
        while steps < LOOKAHEAD and not any(output.finished for output in outputs):
            if not self._engine.has_unfinished_requests():
                raise RuntimeError("it has lost a request")
            self._step_engine()
            steps += 1
        return {"steps": steps, "outputs": [*map(_as_json, self._outputs.pop(client))]}

    def _add(self, name: str, prompt: list[int], streams: bool, params: dict[str, Any]) -> None:
        from vllm import SamplingParams
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind

        kind = RequestOutputKind.DELTA if streams else RequestOutputKind.FINAL_ONLY
        self._engine.add_request(
            name, tokens_input(prompt), SamplingParams(**params, output_kind=kind)
        )

    def _step_engine(self) -> None:
        for output in self._engine.step():
            if output.outputs[0].token_ids:
                self._outputs[output.request_id.partition(":")[0]].append(output)


def _as_json(output: Any) -> list[Any]:
    """A request's id, its new tokens, and for each of those the (token, log-prob)s asked for."""
    (completion,) = output.outputs
    tops = [[(token, x.logprob) for token, x in top.items()] for top in completion.logprobs]
    return [output.request_id, list(completion.token_ids), tops]


def main(listening: int) -> None:
    os.dup2(2, 1)  # vLLM logs to stdout, which is for results
    listener = socket.socket(fileno=listening)
    listener.set_inheritable(False)
    clients: list[Connection] = []
    server: Any = None
    while True:
        for ready in wait([listener, *clients]):
            if not isinstance(ready, Connection):
                clients.append(Connection(listener.accept()[0].detach()))
                continue
            try:
                method, arguments = json.loads(ready.recv_bytes())
            except (EOFError, OSError):
                clients.remove(ready)
                continue
            try:
                server = server or Server(arguments.pop("settings"))
                reply = {"result": getattr(server, method)(**arguments)}
            except Exception as error:  # vLLM has many types of its own
                reply = {"error": _cause(error)}
            with suppress(OSError):  # the client has gone
                ready.send_bytes(json.dumps(reply).encode())


def _cause(error: Exception) -> str:
    if hasattr(error, "errors"):  # pydantic's, whose first line only counts them
        return summarize(ValueError(error.errors()[0]["msg"]))
    return summarize(error)
