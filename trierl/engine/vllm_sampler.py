"""The `Sampler` that asks vLLM, and the handle on vLLM's process."""

import hashlib
import json
import mmap
import os
import socket
import tempfile
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from trierl.core.batch import Sample
from trierl.core.errors import UserError
from trierl.core.processes import ChildProcess, nameless_file
from trierl.core.trie import Indices, Tokens
from trierl.engine.requests import Requests, check_prompt_ids
from trierl.engine.sampler import SamplingParams, Uniforms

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

    @classmethod
    def start(
        cls,
        config: PreTrainedConfig,
        dtype: torch.dtype,
        settings: Mapping[str, Any],
        variables: Mapping[str, str],
    ) -> "VLLMClient":
        """`settings` are arguments of `vllm.LLM`, and `variables` go into its environment."""
        with ExitStack() as stack, socket.socket(socket.AF_UNIX) as listener:
            folder = stack.enter_context(tempfile.TemporaryDirectory())  # which only we can enter
            config.to_json_file(Path(folder, "config.json"), use_diff=False)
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

    def generate(self, shared: dict[str, Any], requests: list[dict[str, Any]]) -> list[Any]:
        return self.ask(
            "generate", "sample", weights=self._weights, shared=shared, requests=requests
        )


class VLLMSampler:
    """vLLM gives no entropies, so a sample's is estimated as minus its log-probability.

    With `is_shared`, vLLM has GPUs of its own and serves the main rank, which samples for all: the
    others have no `client`. Otherwise it is on the trainer's GPU, and sleeps between batches.
    """

    def __init__(
        self,
        client: VLLMClient | None,
        tokenizer: PreTrainedTokenizerBase,
        device: torch.device,  # where LoRA is merged
        *,
        is_shared: bool,
    ) -> None:
        self.client, self.device, self.is_shared = client, device, is_shared
        self._tokenizer, self._version = tokenizer, 0
        self._failure: UserError | None = None

    def load_weights(self, policy_weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """All of them, named as in the model's checkpoint."""
        self._version = version
        if self.client:
            self.client.write_weights(policy_weights)
        for _ in policy_weights:  # under FSDP, every rank takes part in gathering each
            pass
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # the update's memory is vLLM's now

    def sleep(self) -> None:
        if self.client and not self.is_shared:
            try:
                self.client.ask("sleep", "sleep")
            except UserError as error:  # the next batch raises it, on all ranks together
                self._failure = error

    def generate(
        self,
        prompts: Sequence[Tokens],
        params: SamplingParams,
        uniforms_of: Uniforms | None = None,
        *,
        choices: Indices | None = None,
        progress: str | None = None,
    ) -> list[Sample]:
        if not prompts:
            return []
        if self._failure:
            raise self._failure
        assert self.client
        check_prompt_ids(prompts, params.max_new_tokens, self.client.context_length)
        cpu = torch.device("cpu")
        requests = Requests(prompts, params, None, choices, self._tokenizer, cpu)
        top_k = 0 if choices is not None else params.top_k
        shared = {
            "max_tokens": params.max_new_tokens if choices is None else 1,
            "temperature": params.temperature if uniforms_of else 0.0,
            "top_k": top_k,
            "top_p": params.top_p,
            "logprobs": top_k,  # the k that it was drawn from, or with 0 the token alone
            "stop_token_ids": list(params.stop_token_ids),
            "ignore_eos": True,
            "detokenize": False,
        }
        asked: list[dict[str, Any]] = [{"prompt": list(prompt)} for prompt in prompts]
        for index, own in enumerate(asked):
            if uniforms_of:
                digest = hashlib.sha256(np.asarray(uniforms_of(index), "f4").tobytes()).digest()
                own["seed"] = int.from_bytes(digest[:7], "big")
            if choices is not None:
                own["allowed_token_ids"] = [x for x in choices[index].tolist() if x >= 0]
        replies = self.client.generate(shared, asked)
        for request, (tokens, tops) in zip(requests.all, replies, strict=True):
            logprobs = [dict(top)[token] for token, top in zip(tokens, tops, strict=True)]
            candidates = None if choices is None else choices[request.index][None]
            if top_k:
                candidates = np.array(
                    [_candidates(*x, top_k) for x in zip(tokens, tops, strict=True)]
                )
            requests.add(request, tokens, logprobs, [-x for x in logprobs], candidates)
        return requests.samples(self._version)


def _candidates(drawn: int, top: list[tuple[int, float]], k: int) -> list[int]:
    """In token order. After a tie for the last place, vLLM lists the drawn token as one more."""
    ranked = sorted(top, key=lambda pair: (pair[0] != drawn, -pair[1]))
    return sorted(token for token, _ in ranked[:k])
