import pytest


@pytest.fixture(autouse=True)
def in_inference(no_gradients):
    pass
