import numpy as np
import pytest

from tests.helpers import random_samples
from trierl.core.trie import build_trie, cut_by_budget


@pytest.mark.parametrize("seed", range(20))
def test_one_node_per_distinct_prefix_which_sees_exactly_its_path(seed):
    sequences = [sample.input_ids for sample in random_samples(seed)]
    trie = build_trie(sequences)
    assert len(trie) == len({ids[: i + 1] for ids in sequences for i in range(len(ids))})
    sees = trie.sees(np.arange(len(trie)), np.arange(len(trie)))
    for ids, path in zip(sequences, trie.paths, strict=True):
        assert tuple(trie.tokens[path]) == ids
        assert trie.positions[path].tolist() == list(range(len(ids)))
        for depth, node in enumerate(path):
            assert np.flatnonzero(sees[node]).tolist() == path[: depth + 1].tolist()


@pytest.mark.parametrize("share_prefixes", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_groups_cover_everything_within_the_budget(seed, share_prefixes):
    sequences = [sample.input_ids for sample in random_samples(seed)]
    budget, reserve = 5 + 15 * seed, seed % 3
    groups = cut_by_budget(sequences, budget, share_prefixes=share_prefixes, reserve=reserve)
    assert sorted(index for group in groups for index in group) == list(range(len(sequences)))
    for group in groups:
        members = [sequences[index] for index in group]
        cost = len(build_trie(members)) if share_prefixes else len(group) * max(map(len, members))
        assert cost + reserve * len(group) <= budget or len(group) == 1


def test_a_shared_prefix_is_paid_for_once():
    sequences = [(1, 2, 3, last) for last in range(5)]
    assert len(cut_by_budget(sequences, 8, share_prefixes=True)) == 1
    assert len(cut_by_budget(sequences, 8, share_prefixes=False)) == 3
