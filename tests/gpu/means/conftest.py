from collections.abc import Iterator

import pytest
import standin_control


@pytest.fixture
def revived() -> Iterator[None]:
    """Clears the sticky fault that a test provokes."""
    yield
    standin_control.clear_fault()


@pytest.fixture(autouse=True)
def modules_go_unsaved(monkeypatch: pytest.MonkeyPatch) -> None:
    """The kernels here are Triton's, CUTLASS's or wrong on purpose, and not the compiler's."""
    monkeypatch.delenv("STANDIN_MODULES", raising=False)
