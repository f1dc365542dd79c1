import csv
import io
import json
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from regraft.data.readers.json_rows import open_json
from regraft.data.readers.rows import all_rows
from regraft.data.sources import DataSource, check_sources, fingerprint
from regraft.data.stream import TokenStream
from regraft.errors import UserError
from tests.data.samples import chat, read_all, sums, write_jsonl

ROWS = [{"question": 'Is "café" a word, or; not?', "answer": "Yes.\nIt is."}, *sums(400)]
CHATS = [chat(row["question"], row["answer"]) for row in ROWS]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def table(separator=",", header=("question", "answer"), ending="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue().replace("\n", ending)


FILES = {
    "plain.jsonl": "\n".join(LINES),
    "windows.jsonl": "\ufeff" + "\r\n".join(LINES) + "\r\n",
    "old_mac.jsonl": "\r".join(LINES),
    "blank_lines.JSONL": "\n\n" + "\n  \n".join(LINES),
    "capitals.jsonl": "\n".join(LINES).replace('"question"', '"Question "'),
    "array.jsonl": json.dumps(ROWS),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "lines.json": "\n".join(LINES),
    "array.json": "\ufeff" + json.dumps(ROWS, indent=2, ensure_ascii=False),
    "row_a_line.json": "[" + ",\n".join(LINES) + "]",
    "wrapped.json": json.dumps({"data": ROWS, "version": 2}),
    "plain.csv": table(),
    "excel.csv": "\ufeffsep=;\r\n" + table(";", ("Question", " ANSWER"), "\r\n") + ";\r\n",
    "titled.csv": "Sums, by question\n\n,\n" + table(),
    "tabs.tsv": table("\t"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_rows_gives_the_same_documents(tmp_path, either_size, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert read_all(tmp_path / name) == CHATS


def test_parquet_gives_each_row_once_whatever_its_groups(tmp_path, either_size):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "rows.parquet", row_group_size=390)
    assert read_all(tmp_path / "rows.parquet") == CHATS


def test_a_data_set_folder_is_streamed_by_subset_and_split(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "set"
    folder.mkdir()
    for name, rows in {"a0": ROWS[:3], "a1": ROWS[3:5], "b": ROWS[5:7]}.items():
        write_jsonl(folder / f"{name}.jsonl", rows)
    files = [{"split": "train", "path": "a*.jsonl"}, {"split": "test", "path": "b.jsonl"}]
    (folder / "README.md").write_text(
        f"---\nconfigs: {json.dumps([{'config_name': 'main', 'data_files': files}])}\n---"
    )
    assert read_all(str(folder)) == CHATS[:5]
    assert read_all(f"{folder}:main:test") == CHATS[5:7]
    with pytest.raises(UserError, match=r"cannot be opened as a data set.*other"):
        check_sources([f"{folder}:other"])


def data_set(folder, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", folder.parent / "cache")
    folder.mkdir()
    write_jsonl(folder / "a.jsonl", ROWS[:3])
    (folder / "README.md").write_text("---\nconfigs: [{config_name: main, data_files: a.jsonl}]\n---")
    return folder


@pytest.mark.parametrize("name", ["json", "pandas"])
def test_a_data_set_named_like_a_loader_is_read_from_its_own_folder(tmp_path, monkeypatch, name):
    data_set(tmp_path / name, monkeypatch)
    write_jsonl(tmp_path / "train.jsonl", ROWS[5:7])
    monkeypatch.chdir(tmp_path)
    assert read_all(name) == CHATS[:3]


def test_a_data_sets_loading_script_is_not_run(tmp_path, monkeypatch):
    folder = data_set(tmp_path / "scripted", monkeypatch)
    (folder / "scripted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="scripts are no longer supported"):
        check_sources([folder])
    assert not (tmp_path / "ran").exists()


def test_parquet_with_a_damaged_page_is_refused_by_name(tmp_path):
    path = tmp_path / "rows.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path)
    path.write_bytes(b"PAR1" + bytes(60) + path.read_bytes()[64:])
    with pytest.raises(UserError, match=r"rows\.parquet is not a readable Parquet file"):
        check_sources([path])


def test_a_folder_gives_its_training_files_alone(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", ROWS[:2])
    write_jsonl(tmp_path / "test.jsonl", ROWS[2:4])
    assert read_all(tmp_path) == CHATS[:2]
    (tmp_path / "train.jsonl").rename(tmp_path / "more.jsonl")
    (tmp_path / "README.md").write_text("Not data.")
    assert read_all(tmp_path) == CHATS[:4]


def test_text_is_the_same_with_a_byte_order_mark_and_other_line_ends(tmp_path):
    (tmp_path / "windows.txt").write_bytes("\ufeffOne café.\r\n\r\nTwo.\r\n".encode())
    assert read_all(tmp_path / "windows.txt") == ["One café.\n\nTwo."]


def test_columns_map_a_sources_own_names(tmp_path):
    (tmp_path / "own.csv").write_text("id,Frage,Antwort,text\n1,Wer?,Ich.,ignored\n")
    source = {"path": tmp_path / "own.csv", "columns": {"prompt": "Frage", "completion": "Antwort"}}
    assert read_all(source) == [chat("Wer?", "Ich.")]


@settings(max_examples=8)
@given(st.lists(st.dictionaries(st.text(max_size=3), st.text(), min_size=1), max_size=5), st.sampled_from([None, 1]))
def test_an_array_is_split_into_its_values_whatever_they_contain(tmp_path_factory, rows, indent):
    rows = [{"filler": "]," * 20_000}, *rows, {"filler": "é" * 9_000}, *rows]
    path = tmp_path_factory.getbasetemp() / "array.json"
    path.write_text(json.dumps(rows, indent=indent, ensure_ascii=False), encoding="utf-8")
    assert [row.value() for row in all_rows(open_json(path))] == rows


GOOD = b'{"text": "fine"}'
BAD = {
    "syntax.jsonl": (GOOD + b"\n\n{oops}\n", "line 3: this is not valid JSON"),
    "first.jsonl": (b"{oops\n" + GOOD, "line 1: this is not valid JSON"),
    "number.jsonl": (GOOD + b"\n7\n", "line 2: expected an object"),
    "deep.jsonl": (GOOD + b"\n" + b"[" * 100_000, "line 2: this is not valid JSON"),
    "fields.jsonl": (b'{"body": "x", "id": 1}', r"line 1: its fields \(body, id\) are none of"),
    "role.jsonl": (b'{"messages": [{"role": "asistant", "content": "x"}]}', "line 1: .*Did you mean 'assistant'\\?$"),
    "content.jsonl": (b'{"messages": [{"role": "user"}]}', "line 1: a message from 'user' has no content"),
    "question.jsonl": (b'{"question": " ", "answer": "4"}', "line 1: it has an answer but its question is empty"),
    "surrogate.jsonl": (GOOD + b'\n{"text": "\\ud83d"}', "line 2: it holds half of a character"),
    "latin.jsonl": (GOOD + b'\n{"text": "caf\xe9"}', "line 2: this is not UTF-8"),
    "wide.jsonl": (GOOD.decode().encode("utf-16"), "not UTF-8"),
    "syntax.json": (b"[\n" + GOOD + b',\n{"text":\n oops}]', "line 4: this is not valid JSON"),
    "joined.json": (b"[\n" + GOOD + b"\n]\n[" + GOOD + b"]", "line 3: more rows follow the end of the array"),
    "message.jsonl": (b'{"content": "Hi", "role": "user"}', "line 1: it is a single message"),
    "cut.json": (b"[\n" + GOOD + b",\n", "the array is never closed"),
    "ragged.csv": (b'text\n"two\nlines"\none, two\n', "line 4: it has 2 cells but the header has 1"),
    "footer.csv": (b"question,answer\nWhy?,So.\nOne row in all\n", "line 3: it has one cell"),
    "wide.txt": ("text".encode("utf-16-le"), "line 1: text cannot hold a NUL"),
    "quote.csv": (b'text,id\nfine,1\n"open,2\nmore,3\n', "line 3: this is not valid CSV"),
    "headless.csv": (b"a,b\n1,2\n", "no header row"),
    "twice.csv": (b"text,Text\na,b\n", "two columns are named 'text'"),
    "latin.txt": (b"fine\ncaf\xe9 au lait", "line 2: this is not UTF-8"),
    "broken.parquet": (b"not parquet", "not a readable Parquet file"),
    "packed.jsonl.gz": (b"\x1f\x8b", "cannot be unpacked"),
    "empty.txt": (b" \n\n", "is empty"),
    "empty.jsonl": (b"", "is empty"),
    "empty.json": (b"[]", "is empty"),
    "empty.csv": (b"text\n", "is empty"),
    "blank.jsonl": (b'{"text": " "}\n{"messages": []}', "is empty"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_files_are_refused_by_name_and_line(tmp_path, name):
    content, message = BAD[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message) as refusal:
        check_sources([tmp_path / name])
    assert name in str(refusal.value)


@pytest.mark.parametrize("name", ["missing.jsonl", "nowhere/missing.jsonl", "here/missing", "/no/such/folder"])
def test_a_mistyped_path_is_not_taken_for_a_hub_data_set(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    with pytest.raises(UserError, match="does not exist"):
        check_sources([name])


def test_a_bad_row_past_the_checked_part_is_reported_and_skipped(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("regraft.data.corpus.KEPT_BYTES", 0)
    (tmp_path / "big.jsonl").write_text("\n".join([*LINES[:300], "{oops}", *LINES[300:]]))
    assert read_all(tmp_path / "big.jsonl") == CHATS
    assert "big.jsonl, line 301: this is not valid JSON" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["txt", "jsonl", "json", "csv"])
def test_memory_is_flat_at_ten_times_the_data(tmp_path, tokenizer, monkeypatch, suffix):
    monkeypatch.setattr("regraft.data.corpus.KEPT_BYTES", 0)

    def peak(rows):
        texts = [f"{n} {'word ' * 400}" for n in range(rows)]
        objects = [json.dumps({"text": text}) for text in texts]
        forms = {"txt": " ".join(texts), "jsonl": "\n".join(objects), "json": f"[{','.join(objects)}]"}
        path = tmp_path / f"{rows}.{suffix}"
        path.write_text(forms.get(suffix, "\n".join(["text", *texts])))
        tracemalloc.start()
        TokenStream([path], tokenizer, length=64).take(4)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(3000) < 1.2 * peak(300) + 100_000  # the larger file has 6 MB


def test_a_fingerprint_follows_the_content_and_an_edited_file_is_read_again(tmp_path):
    one, other = write_jsonl(tmp_path / "one.jsonl", sums(3)), write_jsonl(tmp_path / "other.jsonl", sums(3))
    before = fingerprint([one, other])
    assert before[str(one)] == before[str(other)]
    assert len(read_all(one)) == 3
    write_jsonl(one, sums(4))
    assert [name for name, digest in fingerprint([one, other]).items() if digest != before[name]] == [str(one)]
    assert len(read_all(one)) == 4


def test_checking_sources_does_not_load_torch(tmp_path):
    code = "import sys, regraft.data.sources as s; s.check_sources(sys.argv[1:]); print('torch' in sys.modules)"
    path = write_jsonl(tmp_path / "sums.jsonl", sums(2))
    assert subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize(
    ("name", "documents"), [("gsm8k", 7473), ("math500/test.jsonl", 500), ("chat/oasst_messages.jsonl", 95)]
)
def test_real_files_are_read_whole(shared, name, documents):
    chats = read_all(shared / "data" / name)
    assert len(chats) == documents
    assert all(messages[0]["role"] == "user" and messages[-1]["role"] == "assistant" for messages in chats)


def test_real_sharegpt_keeps_its_tool_calls(shared):
    chats = read_all(DataSource(path=str(shared / "data/chat/glaive_sharegpt.json")))
    assert len(chats) == 100
    assert sum(any("tool_calls" in message for message in messages) for messages in chats) == 53


def test_a_revision_of_a_data_set_is_read_and_fingerprinted(monkeypatch):
    import datasets

    def load(repository, subset, split, revision, streaming):
        rows = {"text": [f"{repository} {subset} {split} {revision}"]}
        return datasets.Dataset.from_dict(rows).to_iterable_dataset()

    monkeypatch.setattr(datasets, "load_dataset", load)
    monkeypatch.setattr("huggingface_hub.dataset_info", lambda repository, revision: SimpleNamespace(sha=revision))
    name = "lab/notes@refs/pr/2:main:test"
    assert read_all(name) == ["lab/notes main test refs/pr/2"]
    assert fingerprint([name]) == {name: "refs/pr/2"}
