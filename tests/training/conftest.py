import pytest

from tests.training import cases


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    return cases.write_chats(tmp_path_factory.mktemp("data") / "chats.jsonl")


@pytest.fixture(scope="session")
def hybrid(tiny_llama, tmp_path_factory):
    """A window, GDN, KDA and Mamba."""
    return cases.convert(tiny_llama, cases.HYBRID, tmp_path_factory.mktemp("students") / "hybrid")


@pytest.fixture(scope="session")
def one_gdn(tiny_llama, tmp_path_factory):
    return cases.convert(tiny_llama, cases.ONE_GDN, tmp_path_factory.mktemp("students") / "one_gdn")


@pytest.fixture(scope="session")
def supernet(tiny_llama, tmp_path_factory):
    return cases.convert(tiny_llama, cases.SUPERNET, tmp_path_factory.mktemp("students") / "supernet")
