import pytest
import torch

from regraft.execution.weights import load_model
from tests.tiny import save_tiny_llama, tiny_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="session")
def other_llama(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("other_llama"), seed=1, num_hidden_layers=2)


@pytest.fixture(scope="session")
def teacher(tiny_llama):
    return load_model(tiny_llama, dtype=torch.float32)


@pytest.fixture(scope="session")
def student(other_llama):
    return load_model(other_llama, dtype=torch.float32)
