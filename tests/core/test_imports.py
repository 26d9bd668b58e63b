import gc

import pytest

from trierl.core.imports import without_gc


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
