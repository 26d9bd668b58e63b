"""Token tries: every distinct prefix of a set of sequences is one node."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Tokens = tuple[int, ...]
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Trie:
    """Nodes in depth-first order: j is i, or an ancestor of i, when j <= i < subtree_end[j]."""

    tokens: Indices  # [nodes]
    positions: Indices  # [nodes] depth, which is the position in the sequence
    subtree_end: Indices  # [nodes]
    paths: list[Indices]  # for each sequence as given, the node of each of its tokens

    def __len__(self) -> int:
        return len(self.tokens)

    def parents(self) -> Indices:
        """[nodes] the node before each, or -1 at position 0."""
        parents = np.full(len(self), -1)
        for path in self.paths:
            parents[path[1:]] = path[:-1]
        return parents

    def sees(self, queries: Indices, keys: Indices) -> NDArray[np.bool_]:
        """[..., Q] and [..., K] nodes to [..., Q, K]: is the key on the query's path?"""
        queries, keys = queries[..., :, None], keys[..., None, :]
        return (keys <= queries) & (queries < self.subtree_end[keys])


def shared_length(first: Tokens, second: Tokens) -> int:
    for length, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return length
    return min(len(first), len(second))


def build_trie(sequences: Sequence[Tokens]) -> Trie:
    tokens: list[int] = []
    positions: list[int] = []
    subtree_end = np.empty(sum(map(len, sequences)), dtype=np.int64)
    paths = {}
    previous: Tokens = ()
    path = np.empty(0, dtype=np.int64)
    # In sorted order, a sequence shares the most with the one just before it.
    for sequence in sorted(set(sequences)):
        shared = shared_length(previous, sequence)
        first_new = len(tokens)
        tokens += sequence[shared:]
        positions += range(shared, len(sequence))
        path = np.concatenate([path[:shared], np.arange(first_new, len(tokens))])
        subtree_end[path] = len(tokens)
        paths[sequence], previous = path, sequence
    return Trie(
        np.array(tokens),
        np.array(positions),
        subtree_end[: len(tokens)],
        [paths[sequence] for sequence in sequences],
    )


def cut_by_budget(
    sequences: Sequence[Tokens], budget: int, *, share_prefixes: bool, reserve: int = 0
) -> list[list[int]]:
    """Group the sequences' indices so that a group costs at most `budget` positions.

    The cost is the group's trie nodes, or with `share_prefixes` off its padded rectangle, plus
    `reserve` per sequence for tokens still to come. A sequence over the budget goes alone.
    """
    groups: list[list[int]] = []
    cost = 0
    previous: Tokens = ()
    sort_key = sequences.__getitem__ if share_prefixes else lambda index: (len(sequences[index]),)
    for index in sorted(range(len(sequences)), key=sort_key):
        sequence = sequences[index]
        alone = len(sequence) + reserve
        if share_prefixes:
            cost += alone - shared_length(previous, sequence)
        elif groups:
            cost = alone * (len(groups[-1]) + 1)
        if not groups or cost > budget:
            groups.append([])
            cost = alone
        groups[-1].append(index)
        previous = sequence
    return groups


def cut_between_branches(sequences: Sequence[Tokens], budget: int) -> list[list[int]]:
    """Like `cut_by_budget`, but it cuts where little is shared, as that part must run again.

    A shared prefix of over half the budget may have half a budget more under it. Otherwise a long
    prompt would run once for each of its samples.
    """
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    shared = [0, *(shared_length(sequences[a], sequences[b]) for a, b in pairwise(order)), 0]
    groups, start = [], 0
    while start < len(order):
        cost, waste = shared[start], {}
        for place in range(start, len(order)):
            cost += len(sequences[order[place]]) - shared[place]
            if place > start and cost > max(budget, shared[place] + budget // 2):
                break
            # Per node that is gained. A pass has a cost of its own too, so small ones do not pay.
            waste[place + 1] = (shared[place + 1] + budget / 8) / max(1, cost - shared[start])
        end = len(order) if len(order) in waste else min(reversed(waste), key=waste.__getitem__)
        groups.append(order[start:end])
        start = end
    return groups


def cut_evenly(sequences: Sequence[Tokens], parts: int) -> list[list[int]]:
    """Share the sequences' indices out so that the parts' tries are of about one size."""
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    ordered = [(), *(sequences[index] for index in order)]
    costs = np.array([len(new) - shared_length(old, new) for old, new in pairwise(ordered)])
    owners = (costs.cumsum() - costs / 2) * parts // (costs.sum() + 1)
    return [[order[i] for i in np.flatnonzero(owners == part)] for part in range(parts)]
