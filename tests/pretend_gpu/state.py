"""The cards, and what has happened on one."""

import traceback
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tests.helpers import ROOT


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    total_memory: int
    shared_memory_per_block_optin: int
    memory_clock_rate: int  # in kHz. By these two, transformers chooses how experts run
    memory_bus_width: int


T4 = Card("Tesla T4", (7, 5), 15_600_000_000, 64 * 1024, 5_001_000, 256)
A100 = Card("NVIDIA A100", (8, 0), 42_000_000_000, 163 * 1024, 1_215_000, 5120)


@dataclass
class GPU:
    card: Card
    faults: Counter = field(default_factory=Counter)  # what a real one would raise, and where
    operations: Counter = field(default_factory=Counter)  # launched by the host, by name
    waits: int = 0  # of the host for the GPU
    sync_debug_mode: str | int = 0
    recording: list | None = None  # the operations of the graph that is being captured
    has_crashed: bool = False  # after an illegal access, CUDA refuses every call

    def check_alive(self, device=None):
        if self.has_crashed:
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    def fault(self, what):
        frames = reversed(traceback.extract_stack())
        own = (x for x in frames if x.filename.startswith(str(ROOT)))
        site = next(
            x for x in own if not {"pretend_gpu", "site-packages"} & {*x.filename.split("/")}
        )
        self.faults[f"{what}, at {site.filename}:{site.lineno}"] += 1

    def wait(self, why):
        self.waits += 1
        if self.sync_debug_mode == "error" or self.recording is not None:
            raise RuntimeError(f"called a synchronizing CUDA operation ({why})")
