import ctypes

import pytest

PR_SET_THP_DISABLE = 41


@pytest.fixture
def small_pages():
    """At any moment Linux may fill the holes of the heap, to make a huge page of what is left."""

    def set_disabled(is_disabled):
        ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (is_disabled, 0, 0, 0)))

    set_disabled(True)
    yield
    set_disabled(False)
