"""The processes of a torchrun job. In a lone process, every function here is trivial.

Each rank runs the whole script on the whole batch, and the package shares out the work. So every
rank must make the same calls to `gather` and `total`, in the same order.
"""

import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from hashlib import sha256
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

PATIENCE = timedelta(hours=2)  # for a rank that lives but lags; gloo notices a dead one at once
BUCKET_ELEMENTS = 2**24


def _is_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def count() -> int:
    return dist.get_world_size() if _is_joined() else 1


def rank() -> int:
    return dist.get_rank() if _is_joined() else 0


def local_rank() -> int:
    """This rank's place among those of its own machine."""
    return int(os.environ.get("LOCAL_RANK", 0)) if _is_joined() else 0


def is_main() -> bool:
    """The main rank alone writes and prints."""
    return rank() == 0


@contextmanager
def joined() -> Iterator[None]:
    """Join the job that torchrun describes in the environment, if there is one."""
    is_in_job = {"RANK", "MASTER_ADDR"} <= os.environ.keys()
    if _is_joined() or not is_in_job or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo", timeout=PATIENCE)
    yield
    gather(None)  # nobody leaves while the main rank is still writing
    dist.destroy_process_group()  # not after an error: NCCL would wait for ranks that are gone
    time.sleep(0.1)  # gloo's threads free the last tensors, and abort if Python is exiting by then


def share(size: int) -> slice:
    """This rank's part of `size` items. The parts are adjacent, in the order of the ranks."""
    return slice(-(-size * rank() // count()), -(-size * (rank() + 1) // count()))


def gather(value: Any) -> list[Any]:
    """Every rank's value, in order. It travels as JSON, so nothing that is received can run."""
    if count() == 1:
        return [value]
    sent = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    sizes = [torch.zeros((), dtype=torch.int64) for _ in range(count())]
    dist.all_gather(sizes, torch.tensor(len(sent)))
    received = [torch.zeros(max(map(int, sizes)), dtype=torch.uint8) for _ in sizes]
    dist.all_gather(received, torch.cat([sent, received[0][len(sent) :]]))
    return [json.loads(x[:size].numpy().tobytes()) for x, size in zip(received, sizes, strict=True)]


def total(part: Tensor) -> Tensor:
    """The sum over the ranks, on the CPU, of something that each has added up over its batches."""
    summed = part.detach().to("cpu", copy=True)
    if count() > 1:
        dist.all_reduce(summed)
    return summed


def sum_in_place(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its sum over the ranks, sending small ones together."""
    bucket: list[Tensor] = []
    for number, tensor in enumerate(tensors if count() > 1 else (), 1):
        bucket.append(tensor)
        sizes = [x.numel() for x in bucket]
        if sum(sizes) >= BUCKET_ELEMENTS or number == len(tensors):
            flat = torch.cat([x.flatten() for x in bucket])
            dist.all_reduce(flat)
            for target, summed in zip(bucket, flat.split(sizes), strict=True):
                target.copy_(summed.view_as(target))
            bucket = []


def is_first_to_say(message: str) -> bool:
    """True on one of the ranks that have this message. It does not wait for the others."""
    if count() > 1:
        key = sha256(message.encode(errors="replace")).hexdigest()
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        with suppress(RuntimeError):  # the store has gone, with the machine that held it
            return dist.distributed_c10d._get_default_store().add(f"said/{attempt}/{key}", 1) == 1
    return True


def is_lost_connection(error: BaseException) -> bool:
    """gloo reports a rank that has gone as a plain RuntimeError."""
    signs = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")
    return count() > 1 and any(sign in str(error) for sign in signs)
