"""What joins the trainer to its rollout worker: a channel for messages, and memory for weights."""

import json
import mmap
import os
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from trierl.model import lora, sharding
from trierl.model.policy import Policy


class Channel:
    """JSON messages. Threads do the reading and writing, so a stuck peer blocks neither."""

    def __init__(self, connection: Connection) -> None:
        self.inbox: SimpleQueue[Any] = SimpleQueue()  # ends with None, when the peer has gone
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._connection = connection
        for work in (self._read, self._write):
            threading.Thread(target=work, daemon=True).start()

    def send(self, message: Any) -> None:
        self._outbox.put(json.dumps(message).encode())

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self.inbox.put(json.loads(self._connection.recv_bytes()))
        self.inbox.put(None)
        self._outbox.put(None)

    def _write(self) -> None:
        with suppress(OSError):
            for message in iter(self._outbox.get, None):
                self._connection.send_bytes(message)


def changing_weights(policy: Policy) -> list[Tensor]:
    has_lora = lora.has_lora(policy.model)
    named = policy.model.named_parameters()
    return [weight for name, weight in named if not has_lora or lora.is_adapter_weight(name)]


class WeightSlots:
    """Copies of a policy's weights that both processes can read, one for each waiting rollout."""

    def __init__(self, file: int, policy: Policy, slots: int) -> None:
        self._policy = policy
        self.sizes = [weight.numel() for weight in changing_weights(policy)]
        dtype = policy.dtype
        length = slots * sum(self.sizes) * dtype.itemsize
        if os.fstat(file).st_size < length:
            os.ftruncate(file, length)
        self._slots = torch.frombuffer(mmap.mmap(file, length), dtype=dtype).view(slots, -1)

    def _pairs(self, step: int) -> list[tuple[Tensor, Tensor]]:
        stored = self._slots[step % len(self._slots)].split(self.sizes)
        pairs = zip(changing_weights(self._policy), stored, strict=True)
        return [(weight.detach(), flat.view(weight.shape)) for weight, flat in pairs]

    def write(self, step: int) -> None:
        for weight, stored in self._pairs(step):
            stored.copy_(sharding.whole(weight))

    def read(self, step: int) -> None:
        for weight, stored in self._pairs(step):
            weight.copy_(stored)
