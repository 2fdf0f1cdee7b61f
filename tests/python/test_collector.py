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


def is_visited(value):
    return any(each is value for each in gc.get_objects())


@pytest.fixture
def thawed():
    """The suite keeps what it has imported frozen."""
    gc.unfreeze()
    yield
    gc.collect()
    gc.freeze()


def test_older_objects_are_spared_only_meanwhile_and_not_in_a_child(thawed):
    older = []
    with pytest.raises(KeyError), collector.sparing_older_objects():
        with collector.sparing_older_objects():
            pass
        assert not is_visited(older) and is_visited([older])
        if (child := os.fork()) == 0:
            os._exit(0 if is_visited(older) else 1)
        raise KeyError
    assert is_visited(older) and os.waitpid(child, 0)[1] == 0


def test_what_the_user_has_frozen_stays_so(thawed):
    older = []
    gc.freeze()
    with collector.sparing_older_objects():
        pass
    assert not is_visited(older)
