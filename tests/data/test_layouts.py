"""Nothing with content is dropped in silence."""

import bz2
import gzip
import json
import lzma
import re
import shutil

import pytest

from regraft.data.readers.files import held_out_files
from regraft.data.sources import DataSource, check_sources
from regraft.data.stream import TokenStream
from regraft.errors import UserError
from tests.data.samples import chat, documents_in, read_all, sums, supervised, write_jsonl
from tests.tiny import tiny_tokenizer

ASKED, GOOD, BAD = chat("Q"), chat("Q", "A")[1:], chat("Q", "wrong")[1:]
SUMS = [chat(*row.values()) for row in sums(50)]


def tally_of(source):
    return DataSource.model_validate(source).open().tally


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question": "Q", "reply": "A"}, chat("Q", "A")),
        ({"messages": ASKED, "response": "A"}, chat("Q", "A")),
        ({"prompt": "Q", "chosen": "A", "rejected": "wrong"}, chat("Q", "A")),
        ({"prompt": ASKED, "chosen": GOOD, "rejected": BAD}, chat("Q", "A")),
        ({"chosen": ASKED + GOOD, "rejected": ASKED + BAD}, chat("Q", "A")),
        ({"prompt": "Q", "chosen": ASKED + GOOD}, chat("Q", "A")),
        ({"conversations": [{"from": "human", "value": "Q"}], "chosen": {"from": "gpt", "value": "A"}}, chat("Q", "A")),
        ({"input": {"messages": ASKED}, "preferred_output": GOOD, "non_preferred_output": BAD}, chat("Q", "A")),
        ({"instruction": "Q", "output": ["A", "wrong"]}, chat("Q", "A")),
        ({"prompt": "Q", "completion": "A", "label": True}, chat("Q", "A")),
        ({"question": "Q", "answer": "A", "label": 0}, chat("Q", "A")),
        ({"question": "Q", "label": False}, ASKED),
        ({"prompt": "Q", "completions": ["A", "B"], "labels": [True, True]}, chat("Q", "A\nB")),
        ({"instruction": "Q", "input": "", "output": "A", "history": [["P", "B"]]}, chat("P", "B", "Q", "A")),
        ({"instruction": "Q", "context": "C", "response": "A"}, chat("C\n\nQ", "A")),
        ({"context": "C", "question": "Q", "answers": {"text": ["A"], "answer_start": [0]}}, chat("C\n\nQ", "A")),
        ({"prompt": "P", "query": "Q", "response": "A"}, chat("P\n\nQ", "A")),
        ({"article": "C", "summary": "A"}, chat("C", "A")),
        ({"system_prompt": "S", "question": "Q", "response": "A"}, [{"role": "system", "content": "S"}, *ASKED, *GOOD]),
        ({"prompt": "Q", "completion": float("nan")}, ASKED),
    ],
)
def test_layouts(tmp_path, row, expected):
    assert read_all(write_jsonl(tmp_path / "rows.jsonl", [row])) == [expected]


def test_the_older_form_of_a_call_and_arrow_s_nulls(tmp_path):
    call = {"role": "assistant", "function_call": {"name": "f", "arguments": {"city": "Oslo", "word": None}}}
    meant = {"role": "assistant", "function_call": {"name": "f", "arguments": '{"word": null}'}}
    row = {"messages": [*ASKED, call, meant], "functions": [{"name": "f", "parameters": {"word": None}}]}
    (document,) = DataSource(path=str(write_jsonl(tmp_path / "a.jsonl", [row]))).open().blocks("all", set(), 1).read(0)
    arguments = [each["tool_calls"][0]["function"]["arguments"] for each in document.messages[1:]]
    assert arguments == [{"city": "Oslo"}, {"word": None}]
    assert document.tools == [{"type": "function", "function": {"name": "f", "parameters": {}}}]


@pytest.mark.parametrize("loss_on", ["all", "replies"])
@pytest.mark.parametrize("mask", [{"weight": 0}, {"train": False}, {"train_detail": [{"train": False}]}])
def test_a_masked_reply_is_context_only(tmp_path, tokenizer, mask, loss_on):
    messages = chat("One?", "Nine.", "No.", "Seven.")
    messages[1] |= mask
    path = write_jsonl(tmp_path / "a.jsonl", [messages])
    batch = TokenStream([path], tokenizer, length=200, loss_on=loss_on, repeat=False).take(1)
    assert supervised(batch, tokenizer) == "Seven.<|end|>" and "Nine." in documents_in(batch, tokenizer)[0]


def test_segments_are_learnt_as_they_are_labelled(tmp_path, tokenizer):
    row = {"segments": [{"label": False, "text": "Hello "}, {"label": True, "text": "there"}]}
    batch = TokenStream([write_jsonl(tmp_path / "a.jsonl", [row])], tokenizer, length=99, repeat=False).take(1)
    assert supervised(batch, tokenizer) == "there"


def test_a_formatted_text_keeps_one_first_and_one_last_token(tmp_path):
    from tokenizers.processors import TemplateProcessing

    tokenizer, text = tiny_tokenizer(), "<|start|>Hi<|end|>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", 1)])
    stream = TokenStream([write_jsonl(tmp_path / "a.jsonl", [{"text": text}])], tokenizer, length=99, repeat=False)
    assert documents_in(stream.take(1), tokenizer) == [text]


def test_what_is_ignored_and_skipped_is_counted(tmp_path):
    rows = [{"question": "Q", "antwort": "A", "id": 1}, {"text": " "}, {"messages": [ASKED[0] | {"mood": "calm"}]}]
    rows += [
        {"prompt": "Q", "completion": "wrong", "label": False},
        {"prompt": "Q", "output": "no", "kto_tag": "false"},
    ]
    tally = tally_of(write_jsonl(tmp_path / "a.jsonl", rows))
    assert (tally.fields, tally.fields_ignored) == ({"question", "messages"}, {"antwort", "id", "messages.mood"})
    assert tally.rows == 5 and tally.skipped == {"it is blank": 1, "it is labelled as a bad reply": 2}


def test_columns_are_mapped_after_the_path(tmp_path):
    (path := tmp_path / "own.csv").write_text("Frage,Lange Antwort\nWer?,Ich.\n")
    source = f"{path}#prompt=Frage,completion=Lange Antwort"
    assert read_all(source) == [chat("Wer?", "Ich.")] and str(DataSource.model_validate(source)) == source
    with pytest.raises(UserError, match="Did you mean 'prompt'"):
        check_sources([f"{path}#promt=Frage"])


def test_a_cell_keeps_its_indent_unless_the_header_is_padded_too(tmp_path):
    (tmp_path / "code.csv").write_text("prompt,completion\ndef f():,    return 1\n")
    (tmp_path / "typed.csv").write_text('prompt, completion\nSay, "hi, you"\n')
    assert read_all(tmp_path) == [chat("def f():", "    return 1"), chat("Say", "hi, you")]


def test_a_stray_quotation_mark_does_not_merge_rows(tmp_path):
    (tmp_path / "a.tsv").write_text('question\tanswer\nQ1\t"Be brave\nQ2\tA2\nQ3\tIt is 5"\n')
    with pytest.raises(UserError, match="line 2: a quotation mark"):
        check_sources([tmp_path / "a.tsv"])


def test_a_large_text_that_is_not_utf8_further_on_is_refused(tmp_path, either_size):
    (tmp_path / "a.txt").write_bytes(b"plain\n" * 100_000 + "café au lait".encode("cp1252"))
    with pytest.raises(UserError, match="line 100001: this is not UTF-8"):
        check_sources([tmp_path / "a.txt"])


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst", "lz4"])
def test_compressed_files(tmp_path, either_size, suffix):
    import pyarrow

    plain = write_jsonl(tmp_path / "a.jsonl", sums(50)).read_bytes()
    codecs = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
    compress = codecs.get(suffix) or (lambda data: pyarrow.compress(data, suffix.replace("zst", "zstd"), asbytes=True))
    (path := tmp_path / f"b.jsonl.{suffix}").write_bytes(compress(plain))
    assert read_all(path) == SUMS


@pytest.mark.parametrize("format", ["zip", "gztar", "tgz"])
def test_an_archive_is_read_as_a_folder_is(tmp_path, format):
    (folder := tmp_path / "set").mkdir()
    write_jsonl(folder / "train.jsonl", sums(50))
    write_jsonl(folder / "test.jsonl", sums(2, 99))
    path = shutil.make_archive(tmp_path / "packed", format.replace("tgz", "gztar"), folder)
    assert read_all(shutil.move(path, tmp_path / "packed.tgz") if format == "tgz" else path) == SUMS


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("regraft.data.readers.archives.MAX_UNPACKED_BYTES", 1000)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a" * 2000))
    with pytest.raises(UserError, match="unpacks to more than"):
        check_sources([tmp_path / "a.txt.gz"])


def test_a_data_set_that_was_saved_to_disk(tmp_path, either_size):
    from datasets import Dataset, DatasetDict

    splits = {"train": Dataset.from_list(sums(50)), "test": Dataset.from_list(sums(2, 99))}
    DatasetDict(splits).save_to_disk(tmp_path)
    assert read_all(tmp_path) == SUMS and "train/state.json" in tally_of(tmp_path).files_left_out


@pytest.mark.parametrize(
    ("read", "left_out"),
    [
        ("train_sft-00000-of-00003.parquet", "test_sft-00000-of-00001.parquet"),
        ("train.jsonl extra.jsonl", "dev.jsonl test_hard.jsonl"),
        ("wiki.train.raw", "wiki.valid.raw"),
        ("en/train/a.txt", "en/validation/b.txt"),
        ("training_data.csv", "test_data.csv val.csv"),
        ("the_night_train.txt train_robbery.txt test_pilot.txt the_final_test.txt contest.txt", ""),
    ],
)
def test_a_split_is_told_only_by_its_twin(read, left_out):
    assert held_out_files(f"{read} {left_out}".split()) == set(left_out.split())


def test_texts_with_one_header_are_held_out_by_all_they_hold(tmp_path, tokenizer):
    for number in range(30):
        (tmp_path / f"{number}.txt").write_text("A header. " * 500 + str(number))
    assert len(TokenStream([tmp_path], tokenizer, length=64, split="held_out").take(1)) == 1


@pytest.mark.parametrize("as_chat", [False, True])
def test_long_rows_share_the_budget_and_only_what_is_read_is_tokenised(tmp_path, either_size, as_chat):
    books = [f"w{book:02} " * 50_000 for book in range(40)]
    path = write_jsonl(tmp_path / "books.jsonl", [chat("Go", text) if as_chat else {"text": text} for text in books])
    tokenizer, characters = tiny_tokenizer(), []
    encode = tokenizer._encode_plus
    tokenizer._encode_plus = lambda text, **rest: characters.append(len(text)) or encode(text, **rest)
    rows = documents_in(TokenStream([path], tokenizer, length=1024).take(80), tokenizer)
    assert len(set(re.findall(r"w\d\d", " ".join(rows)))) >= 9 and sum(characters) < 120 * 1024


def test_one_pass_gives_all_of_every_long_row_and_resumes_anywhere(tmp_path, tokenizer, either_size):
    words = [f"w{number:05}" for number in range(9000)]
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": " ".join(words[at::3])} for at in range(3)])
    short, other = (TokenStream([path], tokenizer, length=256, split="all", repeat=False) for _ in range(2))
    start = short.take(40)
    other.load_state_dict(json.loads(json.dumps(short.state_dict())))
    assert (rest := short.take(999)).input_ids.equal(other.take(999).input_ids)
    assert int(start.real.sum() + rest.real.sum()) in range(7 * 9000 - 30, 7 * 9000 + 1)


def test_bad_rows_are_counted_and_only_the_first_are_located(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("regraft.data.corpus.KEPT_BYTES", 0)
    monkeypatch.setattr("regraft.data.readers.json_rows.MAX_ROW_BYTES", 1000)
    path = write_jsonl(tmp_path / "a.jsonl", [*sums(200), *[7] * 5000, {"text": "long " * 4000}, *sums(1)])
    assert [len(read_all(path)), len(read_all(path))] == [201, 201]
    assert sorted(tally_of(path).skipped.values()) == [1, 5000] and capsys.readouterr().err.count("Skipping") == 3


def test_preview_shows_the_scored_tokens_and_the_counts(cli, tiny_llama, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": "Q", "answer": "A\x1b", "id": 1}, {"text": ""}])
    status, out, _ = cli("preview", tiny_llama, "--data", path, "--replies-only")
    assert status == 0 and "user\nQ<|end|>\n<|start|>assistant\n⟦A\\x1b<|end|>⟧" in out
    assert "fields ignored: id" in out and "rows skipped: 1 (1 since it is blank)" in out
