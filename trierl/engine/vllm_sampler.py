"""The `Sampler` that asks vLLM, and the handle on vLLM's process."""

import hashlib
import json
import mmap
import os
import socket
import tempfile
import uuid
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from trierl.calls.processes import ChildProcess, nameless_file
from trierl.core.errors import UserError
from trierl.engine.requests import Request, Requests
from trierl.engine.stepped import Step, SteppedSampler

LOWEST_TEMPERATURE = 0.01  # vLLM silently raises a lower one to this
FIXED_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_DO_NOT_TRACK": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # it has a process already
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}
DEFAULT_VARIABLES = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "PYTHONWARNINGS": "ignore",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
# vLLM would take torchrun's for its own, and its sleep mode refuses some allocator settings.
DROPPED_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_"),
    *("TORCHELASTIC_", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"),
)


class VLLMClient:
    """A connection to vLLM's process, and the host memory through which it is sent weights."""

    def __init__(self, address: str, dtype: torch.dtype) -> None:
        self.address, self.dtype, self.cleanup = address, dtype, ExitStack()
        self.context_length: int | None = None
        self._process: ChildProcess | None = None  # if this client started it
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(address)
            self._connection = self.cleanup.enter_context(Connection(client.detach()))
        self.cleanup.callback(os.close, file := nameless_file())
        self._file, self._flat = file, torch.empty(0, dtype=dtype)
        self._weights: dict[str, Any] = {}
        self._name = uuid.uuid4().hex
        self._cancelled: list[str] = []  # vLLM hears of them with the next message

    @classmethod
    def start(
        cls,
        config: PreTrainedConfig,
        dtype: torch.dtype,
        settings: Mapping[str, Any],
        variables: Mapping[str, str],
        files: Mapping[str, bytes],
    ) -> "VLLMClient":
        """Start vLLM's process, with `variables` in its environment and `files` beside the config.

        `settings` are arguments of `vllm.LLM`.
        """
        with ExitStack() as stack, socket.socket(socket.AF_UNIX) as listener:
            folder = stack.enter_context(tempfile.TemporaryDirectory())  # which only we can enter
            config.to_json_file(Path(folder, "config.json"), use_diff=False)
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            listener.bind(address := str(Path(folder, "socket")))
            listener.listen()
            own = {k: x for k, x in os.environ.items() if not k.startswith(DROPPED_VARIABLES)}
            environment = {**DEFAULT_VARIABLES, **own, **FIXED_VARIABLES, **variables}
            process = ChildProcess("trierl.engine.vllm_server", [listener.fileno()], environment)
            stack.callback(process.end)
            client = cls(address, dtype)
            stack.enter_context(client.cleanup)
            listener.close()  # so that its death ends the connection
            client._process = process
            settings = {"model": folder, "dtype": str(dtype).removeprefix("torch."), **settings}
            client.context_length = client.ask("context_length", "start", settings=settings)
            client.cleanup = stack.pop_all()
        return client

    def ask(self, method: str, doing: str, **arguments: Any) -> Any:
        try:
            self._connection.send_bytes(json.dumps([method, arguments]).encode())
            reply = json.loads(self._connection.recv_bytes())
        except (EOFError, OSError) as error:
            cause = f" ({self._process.cause_of_death()})" if self._process else ""
            raise UserError(f"vLLM died{cause}") from error
        if "error" in reply:
            raise UserError(
                f"vLLM failed to {doing} ({reply['error']}); --sampler builtin needs no vLLM"
            )
        return reply["result"]

    def write_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """One at a time, so that no GPU holds a second copy. vLLM reads them later."""
        layout, start = [], 0
        for name, weight in weights:
            if (end := start + weight.numel()) > len(self._flat):  # unused pages take no memory
                os.ftruncate(self._file, size := 2 * end * self.dtype.itemsize)
                self._flat = torch.frombuffer(mmap.mmap(self._file, size), dtype=self.dtype)
            self._flat[start:end].view(weight.shape).copy_(weight.detach())
            layout.append([name, list(weight.shape), start])
            start = end
        path, dtype = f"/proc/{os.getpid()}/fd/{self._file}", str(self.dtype).removeprefix("torch.")
        where = {"path": path, "dtype": dtype, "layout": layout}
        self._weights = {"id": uuid.uuid4().hex, "where": where}

    def step(self, requests: dict[int, dict[str, Any]]) -> tuple[int, list[Any]]:
        """Add requests by their ids. Returns the steps run, and (id, tokens, log-probs) outputs."""
        named = [{"name": f"{self._name}:{number}", **x} for number, x in requests.items()]
        reply = self._tell(
            "step", "sample", client=self._name, weights=self._weights, requests=named
        )
        outputs = [(int(name.partition(":")[2]), *rest) for name, *rest in reply["outputs"]]
        return reply["steps"], outputs

    def cancel(self, request_ids: Iterable[int]) -> None:
        self._cancelled += [f"{self._name}:{number}" for number in request_ids]

    def sleep(self) -> None:
        self._tell("sleep", "sleep")

    def wake(self) -> None:
        if self._weights:
            self._tell("wake", "wake", weights=self._weights)

    def _tell(self, method: str, doing: str, **arguments: Any) -> Any:
        """`ask`, with the requests that have been cancelled since the last message."""
        cancelled, self._cancelled = self._cancelled, []
        return self.ask(method, doing, cancelled=cancelled, **arguments)

    @property
    def is_closed(self) -> bool:
        return self._connection.closed

    def close(self) -> None:
        """The client that started vLLM also ends it."""
        self.cleanup.close()


class VLLMSampler(SteppedSampler):
    """A sampler that asks vLLM. That gives no entropies, so a token's is minus its log-prob.

    With `is_shared`, vLLM has GPUs of its own and serves the main rank, which samples for all: the
    others have no `client`. Otherwise it is on the trainer's GPU, and sleeps between batches.
    """

    name = "vLLM"

    def __init__(
        self,
        client: VLLMClient | None,
        tokenizer: PreTrainedTokenizerBase,
        device: torch.device,  # where LoRA is merged
        *,
        is_shared: bool,
    ) -> None:
        super().__init__(device, client.context_length if client else None)
        self.client, self.is_shared = client, is_shared
        self._requests, self._version = Requests(tokenizer, torch.device("cpu")), 0
        self._running: dict[int, Request] = {}
        self._failure: UserError | None = None

    def _load_weights(self, policy_weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """All of them, named as in the model's checkpoint."""
        self._version = version
        if self.client:
            self.client.write_weights(policy_weights)
        for _ in policy_weights:  # under FSDP, every rank takes part in gathering each
            pass
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # the update's memory is vLLM's now

    def cancel(self) -> None:
        if self.client:
            self.client.cancel(self._running)
        self._running = {}
        super().cancel()

    def sleep(self) -> None:
        super().sleep()
        if self.client and not self.is_shared:
            try:
                self.client.sleep()
            except UserError as error:  # the next batch raises it, on all ranks together
                self._failure = error

    def wake(self) -> None:
        if self.client:
            self.client.wake()

    def close(self) -> None:
        super().close()
        if self.client:
            self.client.close()

    def _step(self) -> Step:
        if self._failure:
            raise self._failure
        assert self.client
        new, self._submitted = {request.id: request for request in self._submitted}, []
        self._running |= new
        steps, outputs = self.client.step({number: _asked(x) for number, x in new.items()})
        ended = []
        for number, tokens, tops in outputs:
            if request := self._running.get(number):  # else it has ended, or been cancelled
                self._add_tokens(request, tokens, tops)
                if request.stop_reason:
                    ended.append(self._running.pop(number))
        self.client.cancel(request.id for request in ended if request.params.stop)
        return Step(self._requests.samples(ended, self._version), steps)

    def _add_tokens(self, request: Request, tokens: list[int], tops: list[Any]) -> None:
        drawn = list(zip(tokens, tops, strict=True))
        logprobs = [dict(top)[token] for token, top in drawn]
        candidates = None if request.choices is None else request.choices[None]
        if top_k := _top_k(request):
            candidates = np.array([_candidates(token, top, top_k) for token, top in drawn])
        self._requests.add(request, tokens, logprobs, [-x for x in logprobs], candidates)


def _top_k(request: Request) -> int:
    return request.params.top_k if request.choices is None else 0


def _asked(request: Request) -> dict[str, Any]:
    """The request as the server takes it."""
    own = request.params
    params: dict[str, Any] = {
        "max_tokens": own.max_new_tokens if request.choices is None else 1,
        "temperature": 0.0 if request.uniforms is None else own.temperature,
        "top_k": _top_k(request),
        "top_p": own.top_p,
        "logprobs": _top_k(request),  # the k that it was drawn from, or with 0 the token alone
        "stop_token_ids": list(own.stop_token_ids),
        "ignore_eos": True,
        "detokenize": False,
    }
    if request.uniforms is not None:
        digest = hashlib.sha256(np.asarray(request.uniforms, "f4").tobytes()).digest()
        params["seed"] = int.from_bytes(digest[:7], "big")
    if request.choices is not None:
        params["allowed_token_ids"] = [x for x in request.choices.tolist() if x >= 0]
    # vLLM has no tokenizer, so stop strings are looked for here, as the tokens come.
    return {"prompt": list(request.prompt), "streams": bool(own.stop), "params": params}


def _candidates(drawn: int, top: list[tuple[int, float]], k: int) -> list[int]:
    """In token order. After a tie for the last place, vLLM lists the drawn token as one more."""
    ranked = sorted(top, key=lambda pair: (pair[0] != drawn, -pair[1]))
    return sorted(token for token, _ in ranked[:k])
