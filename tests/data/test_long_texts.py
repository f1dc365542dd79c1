from itertools import combinations, islice

import pytest

from regraft.data.chat import opening_tokens
from regraft.data.long_texts import KINDS, SPLITS, built_in_documents, built_in_text, long_texts
from regraft.data.sources import as_sources
from regraft.errors import UserError
from tests.data.samples import sums, write_jsonl
from tests.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()


def text(kind, length, split="test", seed=0):
    return TOKENIZER.decode(built_in_text(TOKENIZER, kind, length, split, seed), skip_special_tokens=True)


def paragraphs(texts):
    return [words for one in texts for part in one.split("\n\n") if len(words := " ".join(part.split())) > 200]


@pytest.mark.parametrize("kind", KINDS)
def test_a_text_is_a_stretch_of_one_document_chosen_by_the_seed(kind):
    tokens = built_in_text(TOKENIZER, kind, 3000, "test", 0)
    assert len(tokens) == 3000 and tokens[: len(opening_tokens(TOKENIZER))] == opening_tokens(TOKENIZER)
    assert any(text(kind, 3000)[:-1] in document for document in built_in_documents(kind, "test"))
    assert text(kind, 3000) == text(kind, 3000) != text(kind, 3000, seed=1)


@pytest.mark.parametrize("kind", KINDS)
def test_every_split_has_32768_tokens_of_its_own(kind):
    assert all(sum(map(len, built_in_documents(kind, split))) > 4.2 * 32_768 for split in SPLITS)
    for one, other in combinations([set(paragraphs(built_in_documents(kind, split))) for split in SPLITS], 2):
        assert len(one & other) <= 0.01 * len(one)  # modules share a licence or a helper


def test_other_kinds_follow_when_one_runs_out_and_nothing_recurs():
    found = paragraphs([text("manual", 300_000)])
    assert len(found) == len(set(found))
    assert set(found) >= set(paragraphs(built_in_documents("manual", "test")))
    assert set(found) & set(paragraphs(built_in_documents("prose", "test")))


def test_short_documents_of_the_users_are_joined_into_different_texts(tmp_path):
    sources = as_sources(write_jsonl(tmp_path / "sums.jsonl", sums(200)))
    first, second = islice(long_texts(TOKENIZER, 900, sources, "train", "train", 0), 2)
    assert len(first) == len(second) == 900 and first != second
    assert TOKENIZER.decode(first[-200:]).count("What is") > 2


@pytest.mark.parametrize("rows", [0, 3])
def test_prose_of_the_split_asked_for_fills_what_the_data_cannot_and_no_document_recurs(tmp_path, rows):
    sources = as_sources(write_jsonl(tmp_path / "sums.jsonl", sums(rows))) if rows else []
    first, second = islice(long_texts(TOKENIZER, 900, sources, "all", "test", 0), 2)
    assert len(first) == len(second) == 900 and first[-200:] != second[-200:]
    assert TOKENIZER.decode(first).count("What is 1 + 1?") == bool(rows)
    assert any(TOKENIZER.decode(first[-200:])[3:-3] in book for book in built_in_documents("prose", "test"))


def test_more_than_there_is_is_refused(monkeypatch):
    monkeypatch.setattr("regraft.data.long_texts.built_in_documents", lambda kind, split: ["A short text."])
    with pytest.raises(UserError, match="1,000 are needed"):
        built_in_text(TOKENIZER, "prose", 1000, "test", 0)
