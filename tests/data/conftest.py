import pytest

from tests.tiny import tiny_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(params=["kept", "streamed"])
def either_size(request, monkeypatch):
    """Runs a test twice: as small files are read, from memory, and as huge ones are, block by block."""
    if request.param == "streamed":
        monkeypatch.setattr("regraft.data.corpus.KEPT_BYTES", 0)
