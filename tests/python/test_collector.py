"""A pause of the garbage collector leaves it as the user had it."""

import gc
import os

import pytest

from vitrify import collector


@pytest.mark.parametrize("was_enabled", [True, False])
def test_a_pause_ends_even_by_an_error(was_enabled):
    gc.enable() if was_enabled else gc.disable()
    try:
        with pytest.raises(KeyError), collector.paused():
            with collector.paused():
                pass
            assert not gc.isenabled()
            raise KeyError
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()


def test_a_child_that_is_forked_during_a_pause_collects():
    with collector.paused():
        if (child := os.fork()) == 0:
            os._exit(0 if gc.isenabled() else 1)
    assert os.waitpid(child, 0)[1] == 0
