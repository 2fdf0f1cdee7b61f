from collections.abc import Iterator

import pytest
import standin_control


@pytest.fixture
def revived() -> Iterator[None]:
    """Clears the sticky fault that a test provokes."""
    yield
    standin_control.clear_fault()
