import errno
import subprocess
import sys

import pytest

from regraft.checkpoint.output import check_output, staged
from regraft.errors import UserError


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def earlier(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/stale").write_text("old")
    return tmp_path / "out"


def test_an_output_is_replaced_only_on_request_and_then_wholly(tmp_path, earlier):
    with pytest.raises(UserError, match="--overwrite"):
        check_output(earlier, overwrite=False)
    with staged(earlier, overwrite=True) as folder:
        (folder / "fresh").write_text("new")
        assert contents(earlier) == {"stale": "old"}
    assert contents(tmp_path) == {"out/fresh": "new"}
    assert list(tmp_path.iterdir()) == [earlier]


def test_a_full_disk_harms_nothing(tmp_path, earlier):
    with pytest.raises(UserError, match="disk is full"), staged(earlier, overwrite=True) as folder:
        (folder / "half").write_text("ne")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert contents(tmp_path) == {"out/stale": "old"}


KILLED = """
import os, pathlib, signal, sys
from regraft.checkpoint.output import staged

def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)

rename = pathlib.Path.rename
pathlib.Path.rename = lambda old, new: die() if old.name == "new" else rename(old, new)
with staged(sys.argv[1], overwrite=True) as folder:
    (folder / "half").write_text("ne")
    if sys.argv[2] == "while writing":
        die()
"""


@pytest.mark.parametrize("moment", ["while writing", "between the renames"])
def test_after_a_kill_the_next_run_finds_the_earlier_output(tmp_path, earlier, moment):
    assert subprocess.run([sys.executable, "-c", KILLED, earlier, moment]).returncode == -9
    assert contents(earlier) == ({"stale": "old"} if moment == "while writing" else {})
    with pytest.raises(UserError, match="already exists"), staged(earlier, overwrite=False):
        pass
    assert contents(earlier) == {"stale": "old"}
    with staged(earlier, overwrite=True) as folder:
        (folder / "fresh").write_text("new")
    assert contents(tmp_path) == {"out/fresh": "new"}


def test_two_runs_cannot_write_one_output(tmp_path):
    with staged(tmp_path / "out", overwrite=True) as folder:
        (folder / "first").write_text("1")
        with pytest.raises(UserError, match="another process"), staged(tmp_path / "out", overwrite=True):
            pass
    assert contents(tmp_path) == {"out/first": "1"}


@pytest.mark.parametrize("out", ["models/source", "link", "models", "models/source/inner", "blobs", "link/../source"])
def test_the_source_is_never_the_output(tmp_path, out):
    (source := tmp_path / "models/source").mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs/weights").write_text("precious")
    (source / "weights").symlink_to(tmp_path / "blobs/weights")
    (tmp_path / "link").symlink_to(source)
    with pytest.raises(UserError, match="is an input"):
        check_output(tmp_path / out, overwrite=True, sources=[source])


def test_files_and_the_working_folder_are_never_replaced(earlier, monkeypatch):
    monkeypatch.chdir(earlier)
    for out, message in {".": "working or home", "stale": "is a file", "stale/out": "not a folder"}.items():
        with pytest.raises(UserError, match=message):
            check_output(out, overwrite=True)
