import errno
import itertools
import json
import os
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import gguf
import pytest
from matplotlib.figure import Figure

import regraft
from regraft.checkpoint.manifest import MANIFEST
from regraft.checkpoint.output import add_to_output, check_output, staged, staged_file, write_whole
from regraft.errors import UserError
from regraft.perf import display

EARLIER = {"config.json": "old", "stale": "old", "search/scores.json": "old"}
LATER = {"config.json": "new", "fresh": "new"}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST)
    return {str(path.relative_to(folder)): path.read_text(errors="replace") for path in files}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def write(out, files, overwrite=False):
    with staged(out, overwrite) as folder:
        fill(folder, files)


@pytest.fixture
def earlier(tmp_path):
    write(tmp_path / "out", EARLIER)
    return tmp_path / "out"


def assert_refused(out, name):
    before = contents(out.parent)
    for overwrite in (False, True):
        with pytest.raises(UserError) as refusal:
            write(out, LATER, overwrite)
        assert name in str(refusal.value) and "--overwrite" not in str(refusal.value)
    assert contents(out.parent) == before


def test_an_output_is_replaced_only_on_request_and_then_wholly(tmp_path, earlier):
    with pytest.raises(UserError, match="--overwrite"):
        check_output(earlier, overwrite=False)
    with staged(earlier, overwrite=True) as folder:
        fill(folder, LATER)
        assert contents(earlier) == EARLIER
    assert contents(earlier) == LATER and list(tmp_path.iterdir()) == [earlier]
    assert str(tmp_path) not in (earlier / MANIFEST).read_text()


def test_an_output_stays_ours_when_it_is_copied_thinned_or_browsed(tmp_path, earlier):
    copy = shutil.copytree(earlier, tmp_path / "copy", copy_function=shutil.copyfile)
    (copy / "search/scores.json").unlink()
    (copy / ".DS_Store").touch()
    write(copy, LATER, overwrite=True)
    assert contents(copy) == LATER


def test_an_empty_folder_needs_no_overwrite(tmp_path):
    write(tmp_path, LATER)
    assert contents(tmp_path) == LATER


@pytest.mark.parametrize(
    ("file", "named"),
    [
        ("notes.txt", "notes.txt"),
        (".git/refs/HEAD", ".git/"),
        ("search/mine.json", "search/mine.json"),
        ("config.json", "config.json (edited)"),
        (MANIFEST, "damaged"),
        ("../.out.staging/notes/today", "in the way"),
    ],
)
def test_a_users_file_is_refused_by_name(earlier, file, named):
    fill(earlier, {file: "own"})
    assert_refused(earlier, named)


def test_links_and_empty_folders_are_the_users_too(tmp_path, earlier):
    (earlier / "stale").rename(tmp_path / "moved")
    (earlier / "stale").symlink_to(tmp_path / "moved")
    (earlier / "plans").mkdir()
    assert_refused(earlier, "plans/, stale")


def test_a_file_that_appears_during_the_run_is_kept(earlier):
    with pytest.raises(UserError, match="notes"), staged(earlier, overwrite=True):
        fill(earlier, {"notes": "own"})
    assert contents(earlier) == EARLIER | {"notes": "own"}


def test_a_change_at_the_end_of_a_large_file_is_seen(tmp_path):
    with staged(tmp_path / "out", overwrite=False) as folder, (folder / "weights").open("wb") as file:
        file.truncate(2**27)
    with (tmp_path / "out/weights").open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"1")
    with pytest.raises(UserError, match="edited"):
        check_output(tmp_path / "out", overwrite=True)


def test_somebody_elses_model_is_not_ours(tiny_llama, tmp_path):
    assert_refused(shutil.copytree(tiny_llama, tmp_path / "llama"), "model.safetensors")


def test_files_that_are_added_later_are_ours_and_replace_no_others(earlier):
    add_to_output(earlier, {"README.md": "card", "stale": "again"})
    check_output(earlier, overwrite=True)
    fill(earlier, {"README.md": "own"})
    with pytest.raises(UserError, match=r"README\.md \(edited\)"):
        add_to_output(earlier, {"README.md": "card"})
    assert contents(earlier) == EARLIER | {"README.md": "own", "stale": "again"}


@pytest.fixture
def unmarked(tmp_path):
    """A retrofit's OUT as release 9dcccf3 left it, a minute ago."""
    config = json.dumps(dict.fromkeys(["model_type", "format_version", "architectures", "auto_map", "head", "dtype"]))
    checkpoint = {"config.json": config, "model.safetensors": "", "tokenizer_config.json": "{}", "LICENSE": ""}
    fill(out := tmp_path / "out", checkpoint | {f"search/{'0' * 32}.json": "[]"})
    fill(out / "steps/1-2-of-4", checkpoint)
    card = "---\n\n## How it was made\n\nIt trained on 1,024 tokens, and the teacher generated 0.\n"
    fill(out, {"README.md": card, "report.json": '{"recipe": "auto", "layer_map": ""}'})
    for path in out.rglob("*"):
        os.utime(path, (path.stat().st_mtime - 60,) * 2)
    return out


def test_what_an_early_release_wrote_is_replaced(unmarked):
    write(unmarked, LATER, overwrite=True)
    assert contents(unmarked) == LATER


@pytest.mark.parametrize("file", ["README.md", "LICENSE", "notes", "search/mine.json", "steps/1-2-of-4/notes"])
def test_a_users_file_among_an_early_releases_is_refused(unmarked, file):
    with (unmarked / file).open("a") as opened:
        opened.write("\n")
    assert_refused(unmarked, file)


def test_only_our_own_gguf_is_replaced(tiny_llama, tmp_path):
    out = tmp_path / "model.gguf"
    regraft.export(tiny_llama, out, "gguf")
    with pytest.raises(UserError, match="--overwrite"):
        regraft.export(tiny_llama, out, "gguf")
    size = out.stat().st_size
    regraft.export(tiny_llama, out, "gguf", dtype="bfloat16", overwrite=True)
    assert out.stat().st_size < size

    writer = gguf.GGUFWriter(out, "llama")
    writer.add_block_count(2)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with pytest.raises(UserError, match="no mark"):
        regraft.export(tiny_llama, out, "gguf", overwrite=True)
    assert_refused(tmp_path, "model.gguf")


@pytest.mark.parametrize("name", ["plot.png", "plot.svg", "plot.pdf"])
def test_a_plot_replaces_only_a_plot_of_ours(tmp_path, monkeypatch, name):
    monkeypatch.setattr(display, "plot_bench", lambda result: Figure(figsize=(1, 1)))
    for _ in range(2):
        display.save_plot({}, tmp_path / name)
    Figure(figsize=(1, 1)).savefig(tmp_path / name)
    with pytest.raises(UserError, match="no mark"):
        display.check_plot_path(tmp_path / name)


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("size", [100, 30_000])
@pytest.mark.parametrize(("name", "format"), [("out", "transformers"), ("out", "gguf"), ("out.gguf", "gguf")])
def test_a_failed_write_names_the_output_and_leaves_nothing(tiny_llama, tmp_path, name, format, size):
    with pytest.raises(UserError, match=f"{name} was not written"), files_limited_to(size):
        regraft.export(tiny_llama, tmp_path / name, format)
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_named_and_harms_nothing(tmp_path, earlier, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UserError, match=f"disk is full, so {earlier} was"):
        write(earlier, LATER, overwrite=True)
    with pytest.raises(UserError, match=f"disk is full, so {earlier}/stale was"):
        write_whole(earlier / "stale", "new")
    assert contents(earlier) == EARLIER and list(tmp_path.iterdir()) == [earlier]


def is_stopped(command, moment, how):
    """Run `command` in a child that stops before its `moment`-th change to a folder. False if it finishes first."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 9)
        return status == 9
    calls, status = itertools.count(), 1

    def stopping(function):
        def call(*arguments, **keywords):
            if next(calls) == moment:
                if how == "kill":
                    os._exit(9)
                raise KeyboardInterrupt
            return function(*arguments, **keywords)

        return call

    try:
        for name in ("mkdir", "rename", "replace", "unlink", "rmdir"):
            setattr(os, name, stopping(getattr(os, name)))
        command()
        status = 0
    except KeyboardInterrupt:
        status = 9
    finally:
        os._exit(status)


@pytest.mark.parametrize("how", ["kill", "interrupt"])
@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("on_volume", [False, True])
def test_a_stop_at_any_point_is_finished_by_the_same_command(tmp_path, monkeypatch, on_volume, overwrite, how):
    out = tmp_path / "out"
    monkeypatch.setattr(Path, "is_mount", lambda path: on_volume and path == out)
    for moment in itertools.count():
        out.mkdir()
        if overwrite:
            write(out, EARLIER)
        if not is_stopped(lambda: write(out, LATER, overwrite), moment, how):
            break
        if (out / "config.json").exists():
            assert {name: text for name, text in contents(out).items() if ".regraft-" not in name} in (EARLIER, LATER)
        write(out, LATER, overwrite)
        assert contents(out) == LATER and list(tmp_path.iterdir()) == [out] and not list(out.glob(".regraft-*"))
        shutil.rmtree(out)
    assert moment > 5


def test_a_stop_gives_no_other_command_leave_to_overwrite(tmp_path, earlier):
    (tmp_path / ".out.staging").mkdir()  # as a kill just before the last step leaves it
    with pytest.raises(UserError, match="--overwrite"):
        write(earlier, LATER)
    write(earlier, EARLIER)
    assert list(tmp_path.iterdir()) == [earlier]


def test_a_stop_at_any_point_of_a_single_file_is_finished(tiny_llama, tmp_path):
    exported = Path(regraft.export(tiny_llama, tmp_path / "model.gguf", "gguf").path)
    out = tmp_path / "copies/model.gguf"

    def copy():
        with staged_file(out, overwrite=False) as draft:
            shutil.copyfile(exported, draft)

    for moment in itertools.count():
        if not is_stopped(copy, moment, "kill"):
            break
        copy()
        assert list(out.parent.iterdir()) == [out] and out.read_bytes() == exported.read_bytes()
        out.unlink()
    assert moment > 3


def test_a_stop_while_files_are_added_leaves_the_output_ours(earlier):
    for moment in itertools.count():
        if not is_stopped(lambda: add_to_output(earlier, {"stale": "again", "report": "new"}), moment, "kill"):
            break
        write(earlier, EARLIER, overwrite=True)
    assert moment > 3


def test_two_runs_cannot_write_one_output(tmp_path):
    with staged(tmp_path / "out", overwrite=True) as folder:
        fill(folder, LATER)
        with pytest.raises(UserError, match="another process"):
            write(tmp_path / "out", EARLIER, overwrite=True)
    assert contents(tmp_path / "out") == LATER


@pytest.mark.parametrize("out", ["models/source", "link", "models", "models/source/inner", "blobs", "link/../source"])
def test_the_source_is_never_the_output(tmp_path, out):
    (source := tmp_path / "models/source").mkdir(parents=True)
    fill(tmp_path, {"blobs/weights": "precious"})
    (source / "weights").symlink_to(tmp_path / "blobs/weights")
    (tmp_path / "link").symlink_to(source)
    with pytest.raises(UserError, match="is an input"):
        check_output(tmp_path / out, overwrite=True, sources=[source])


def test_files_and_the_working_folder_are_never_replaced(earlier, monkeypatch):
    monkeypatch.chdir(earlier)
    for out, message in {".": "working or home", "stale": "is a file", "stale/out": "not a folder"}.items():
        with pytest.raises(UserError, match=message):
            check_output(out, overwrite=True)
