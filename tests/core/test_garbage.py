import gc

import pytest

from trierl.core.garbage import rare_full_gc, without_gc


@pytest.mark.parametrize("is_enabled", [True, False])
@pytest.mark.parametrize("is_frozen", [True, False])
def test_the_collector_is_left_as_the_program_set_it(is_enabled, is_frozen):
    (gc.enable if is_enabled else gc.disable)()
    (gc.freeze if is_frozen else gc.unfreeze)()
    try:
        with pytest.raises(ImportError), without_gc():
            assert not gc.isenabled()
            raise ImportError
        assert (gc.isenabled(), gc.get_freeze_count() > 0) == (is_enabled, is_frozen)
    finally:
        gc.enable()
        gc.unfreeze()


def test_only_young_garbage_is_searched_for_until_the_pass_ends():
    before, generations = gc.get_threshold(), set()
    gc.callbacks.append(lambda _, info: generations.add(info["generation"]))
    try:
        with pytest.raises(ValueError, match="a bad row"), rare_full_gc():
            rows = [[] for _ in range(500_000)]
            searched = set(generations)
            raise ValueError(f"a bad row among {len(rows)}")
    finally:
        gc.callbacks.pop()
    assert searched and 2 not in searched
    assert gc.get_threshold() == before


def test_a_full_collection_is_put_off_however_long_ago_the_last_one_was():
    gc.collect()
    for _ in range(2000):
        gc.collect(1)
    with rare_full_gc():
        before = gc.get_stats()[2]["collections"]
        rows = [[] for _ in range(500_000)]
        assert rows and gc.get_stats()[2]["collections"] == before
