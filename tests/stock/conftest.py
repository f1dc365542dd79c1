import pytest
import torch


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield
