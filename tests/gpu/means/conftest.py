from collections.abc import Iterator

import pytest
import standin_control


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "slow: takes half a minute or more on its first run")


@pytest.fixture
def revived() -> Iterator[None]:
    """Clears the sticky fault that a test provokes."""
    yield
    standin_control.clear_fault()
