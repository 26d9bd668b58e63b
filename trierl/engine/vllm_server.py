"""vLLM, in a process of its own, for the trainer and its rollout worker.

There it cannot disturb their random state, threads or process group, and its death is only a closed
socket. Each message is JSON. Weights come through a client's shared memory.
"""

import json
import math
import mmap
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trierl.core.errors import summarize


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
    def __init__(self, settings: dict[str, Any]) -> None:
        from vllm import LLM

        self._llm = LLM(
            load_format="dummy",  # the folder has a config alone
            skip_tokenizer_init=True,
            generation_config="vllm",  # and not the model's own top-k, penalties and so on
            logprobs_mode="processed_logprobs",  # after temperature and top-k
            max_logprobs=-1,
            enable_prefix_caching=True,
            worker_extension_cls=f"{__name__}.WeightLoader",
            **settings,
        )
        self._weights_id: str | None = None
        self._is_asleep = False

    def context_length(self) -> int:
        return self._llm.llm_engine.model_config.max_model_len

    def sleep(self) -> None:
        if not self._is_asleep:
            self._llm.sleep(level=2)  # frees the cache and the weights
        self._weights_id, self._is_asleep = None, True

    def _load(self, weights: dict[str, Any]) -> None:
        if self._is_asleep:
            self._llm.wake_up(tags=["weights"])
        self._llm.collective_rpc("load_shared_weights", kwargs=weights["where"])
        if self._is_asleep:
            self._llm.wake_up()
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("it kept the prefix cache of the old weights")
        self._weights_id, self._is_asleep = weights["id"], False

    def generate(
        self, weights: dict[str, Any], shared: dict[str, Any], requests: list[dict[str, Any]]
    ) -> list[Any]:
        """For each request its tokens, and for each of those the (token, log-prob)s asked for."""
        from vllm import SamplingParams

        if weights["id"] != self._weights_id:
            self._load(weights)
        prompts = [{"prompt_token_ids": request.pop("prompt")} for request in requests]
        params = [SamplingParams(**shared, **request) for request in requests]
        outputs = [x.outputs[0] for x in self._llm.generate(prompts, params, use_tqdm=False)]
        return [
            [
                list(x.token_ids),
                [[(k, one.logprob) for k, one in top.items()] for top in x.logprobs],
            ]
            for x in outputs
        ]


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
