"""Recurrences on a trie, and on one new token of each sequence.

A trie is cut into segments, each of which goes on from the last state of the one above it. Those
at one depth run together, and gradients flow back through the states.

    Name: emma ─┬─ am ─┬─ me        level 0   Name: emma
                │      └─ em        level 1   am me │ am em │ ma me
                └─ ma ─── me

A cut costs a state, so a short shared part (`am`) is scanned again for each branch instead. The
rest of the layer, which is nearly all of its work, still runs once for each node.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trierl.core.trie import Indices, Trie
from trierl.engine.hybrid.recurrence import Recurrence
from trierl.engine.hybrid.state_manager import EMPTY, PrefillStates

MIN_SAVING = 64  # tokens of scanning that a cut must save
MAX_ROWS = 64  # in a stack, as a scan makes several copies of each row's state
CPU_STATE_BYTES = 2**21  # decoded at once, so that the step's passes over them stay in the cache
FREE_PADDING = 16  # tokens. Beyond that, padding is at most a third of a row


class Segment(NamedTuple):
    nodes: Indices  # by their places among the nodes that run
    start: int  # the node whose state it goes on from, or at level 0 a slot of the cache


class Stack(NamedTuple):
    """Segments of about one length, as the padded rows of one scan."""

    starts: Tensor  # [rows] which of the states that the level begins with
    is_real: Tensor  # [rows, time]
    kept: Tensor  # the rows whose last states are needed


class Level(NamedTuple):
    stacks: list[Stack]
    stored: Tensor  # which of the kept states go into the cache
    slots: Tensor  # and where


class ScanLayout(NamedTuple):
    levels: list[Level]
    first_slots: Tensor  # in the cache, of the states that level 0 begins with
    input_rows: Tensor  # the stacks' nodes, end to end
    output_rows: Tensor  # where each node's output is among those of the stacks

    def run(self, recurrence: Recurrence, pool: Tensor | None = None) -> Tensor:
        sizes = [stack.is_real.numel() for level in self.levels for stack in level.stacks]
        parts = (x[0].index_select(0, self.input_rows).split(sizes) for x in recurrence.inputs)
        inputs, first = zip(*parts, strict=True), recurrence.inputs[0]
        if pool is None:
            states = first.new_zeros(
                1, *recurrence.spec.shape, dtype=recurrence.spec.dtype(first.dtype)
            )
        else:
            states = pool.index_select(0, self.first_slots)  # before any slot is overwritten
        scan = partial(_scan, recurrence)
        if recurrence.recomputes and torch.is_grad_enabled():
            scan = partial(checkpoint, scan, use_reentrant=False, preserve_rng_state=False)
        outputs = []
        for level in self.levels:
            results = [scan(stack, states, *next(inputs)) for stack in level.stacks]
            outputs += [output for output, _ in results]
            states = _joined([kept for _, kept in results])
            if pool is not None:
                pool.index_copy_(
                    0, level.slots, states.index_select(0, level.stored).to(pool.dtype)
                )
        return _joined(outputs).index_select(0, self.output_rows)[None]


def _scan(
    recurrence: Recurrence, stack: Stack, states: Tensor, *inputs: Tensor
) -> tuple[Tensor, Tensor]:
    rows = (x.unflatten(0, stack.is_real.shape) for x in inputs)
    # Autocast would round the states, which the stock functions mean to keep in fp32.
    with torch.autocast(states.device.type, enabled=False):
        output, last = recurrence.scan(states.index_select(0, stack.starts), stack.is_real, *rows)
    return output.flatten(0, 1), last.index_select(0, stack.kept)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class StepLayout(NamedTuple):
    """One new token per sequence. Rows that read one slot, and write several, have parted."""

    sources: Tensor  # [sequences] slots of the cache
    targets: Tensor

    def run(self, recurrence: Recurrence, pool: Tensor) -> Tensor:
        rows = [self.targets, pool.index_select(0, self.sources)]
        rows += [x.transpose(0, 1) for x in recurrence.inputs]
        size = max(1, CPU_STATE_BYTES // pool[0].nbytes) if pool.is_cpu else len(self.targets)
        outputs = []
        for targets, *inputs in zip(*(x.split(size) for x in rows), strict=True):
            with torch.autocast(pool.device.type, enabled=False):
                output, states = recurrence.step(*inputs)
            pool.index_copy_(0, targets, states.to(pool.dtype))
            outputs.append(output)
        return _joined(outputs).transpose(0, 1)


def scan_layout(
    trie: Trie,
    device: torch.device,
    new: Indices | None = None,  # the nodes to run, when the others are in a cache
    cached: PrefillStates | None = None,
    min_saving: float | None = None,
) -> ScanLayout:
    new = np.arange(len(trie)) if new is None else new
    places = np.full(len(trie) + 1, -1)  # the last stands for a root's parent
    places[new] = np.arange(len(new))
    parents = trie.parents()[new]
    sources, targets = cached or ({}, [])
    sources = {**sources, -1: EMPTY}
    roots = np.flatnonzero(places[parents] < 0).tolist()
    first_slots = {place: sources[int(parents[place])] for place in roots}
    stored = defaultdict(list)
    for node, slot in targets:
        stored[int(places[node])].append(slot)
    saving = MIN_SAVING if min_saving is None else min_saving
    levels = _cut(places[parents], first_slots, [*stored], saving)
    return _stack_levels(levels, stored, device)


def _cut(
    parents: Indices, first_slots: Mapping[int, int], stored: list[int], min_saving: float
) -> list[list[Segment]]:
    """The segments of each level. One ends at a leaf, a stored node, or a fork worth a cut."""
    count = len(parents)
    children = np.bincount(parents[parents >= 0], minlength=count)
    must_end = children == 0
    must_end[stored] = True
    runs_on = (children == 1) & ~must_end & (np.append(parents[1:], -1) == np.arange(count))
    levels: list[list[Segment]] = []
    below: dict[int, tuple[int, Segment]] = {}  # what a node's children begin with, and its level
    for first, end in pairwise([0, *(np.flatnonzero(~runs_on) + 1).tolist()]):
        if first in first_slots:
            level, segment = 0, Segment(np.arange(first, end), first_slots[first])
        else:
            level, shared = below[int(parents[first])]
            segment = Segment(np.append(shared.nodes, np.arange(first, end)), shared.start)
        last = end - 1
        if must_end[last] or (children[last] - 1) * len(segment.nodes) >= min_saving:
            if level == len(levels):
                levels.append([])
            levels[level].append(segment)
            level, segment = level + 1, Segment(segment.nodes[:0], last)
        below[last] = level, segment
    return levels


def _alike(segments: Sequence[Segment]) -> Iterator[list[Segment]]:
    """Group segments of about one length, the longest first."""
    group: list[Segment] = []
    for segment in sorted(segments, key=lambda x: -len(x.nodes)):
        width = len(group[0].nodes) if group else 0
        if len(group) == MAX_ROWS or width - len(segment.nodes) > max(FREE_PADDING, width // 3):
            yield group
            group = []
        group.append(segment)
    yield group


def _stack_levels(
    levels: list[list[Segment]], stored: Mapping[int, list[int]], device: torch.device
) -> ScanLayout:
    def tensor(values: Any) -> Tensor:
        return torch.as_tensor(np.asarray(values, dtype=np.int64), device=device)

    needed = {*stored, *(segment.start for level in levels[1:] for segment in level)}
    first_slots = starts = sorted({segment.start for segment in levels[0]})
    stacked, rows = [], []
    for level in levels:
        stacks, ends = [], []
        order = {start: number for number, start in enumerate(starts)}
        for group in _alike(level):
            width = len(group[0].nodes)
            rows += [np.pad(x.nodes, (0, width - len(x.nodes)), "edge") for x in group]
            lengths = tensor([len(x.nodes) for x in group])
            kept = [row for row, x in enumerate(group) if x.nodes[-1] in needed]
            ends += [int(group[row].nodes[-1]) for row in kept]
            is_real = torch.arange(width, device=device) < lengths[:, None]
            stacks.append(Stack(tensor([order[x.start] for x in group]), is_real, tensor(kept)))
        writes = [(number, slot) for number, end in enumerate(ends) for slot in stored.get(end, ())]
        stacked.append(Level(stacks, *(tensor([x[side] for x in writes]) for side in (0, 1))))
        starts = ends
    input_rows = np.concatenate(rows)
    _, output_rows = np.unique(input_rows, return_index=True)  # the first, so never padding
    return ScanLayout(stacked, tensor(first_slots), tensor(input_rows), tensor(output_rows))
