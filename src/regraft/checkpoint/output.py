"""Outputs that appear whole or not at all, and replace only what regraft wrote.

An output is built in a hidden workspace, and then renamed into place. Whatever a killed process leaves in the
workspace, the next one can undo or finish:

    unplaced   a marker: this command has not put its output in place yet
    new/       the output, while it is written
    old/       the earlier output, on its way out
    ready/     the finished output, while the earlier one's files leave a folder that cannot be renamed
    moving/    the same, while its files move in
"""

import errno
import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from regraft.checkpoint.manifest import MANIFEST, describe, digest, foreign_files, format_manifest, read_manifest
from regraft.checkpoint.unmarked import is_our_file
from regraft.errors import UserError, check_name
from regraft.schema import Record

_WORK_PREFIX = ".regraft-"
DRAFT = f"{_WORK_PREFIX}writing"
_UNPLACED = "unplaced"
_WORKSPACE_ENTRIES = {_UNPLACED, "new", "old", "ready", "moving"}
_SHOWN_FILES = 5


def check_output(out: str | Path, overwrite: bool, sources: Iterable[str | Path] = ()) -> None:
    """Refuse an output folder that may not be written. A source that is not on disk, such as a Hub id, is skipped."""
    target = _real(out)
    for source in (Path(source).expanduser() for source in sources):
        # A source's files may be links into the output, as well as the source itself.
        used = [source, *source.iterdir()] if source.is_dir() else [source]
        if source.exists() and (_within(target, source) or any(_within(_real(path), target) for path in used)):
            raise UserError(f"writing {out} would change {source}, which is an input. Choose another output.")
    _check_workspace(out)
    if not target.exists():
        return
    if not target.is_dir():
        raise UserError(f"{out} is a file, and the output is a folder. Choose another name.")
    contents = _contents(target)
    if (contents or not _is_fixed(target)) and (_within(Path.cwd(), target) or _within(Path.home(), target)):
        raise UserError(f"{out} holds your working or home folder, which is never replaced. Name a new folder.")
    if contents and not is_half_moved(target):  # `staged` finishes the move, and then checks again
        _refuse_foreign(out, foreign_files(target, contents))
        if not (overwrite or _may_be_placed(target)):
            raise _exists(out)


def check_output_file(out: Path, overwrite: bool) -> None:
    """Refuse an output file that may not be written."""
    target = _real(out)
    _check_workspace(out)
    if target.is_dir():
        raise UserError(f"{out} is a folder, and a name that ends in {out.suffix} is for a file. Choose another name.")
    if target.exists():
        if not is_our_file(target):
            raise UserError(f"{out} exists, and bears no mark of regraft's. Move it away, or choose another name.")
        if not (overwrite or _may_be_placed(target)):
            raise _exists(out)


@contextmanager
def staged(out: str | Path, overwrite: bool, sources: Iterable[str | Path] = ()) -> Iterator[Path]:
    """Yield an empty folder, which becomes `out` once the block has finished and its files are on disk."""
    sources, target = list(sources), _real(out)
    check_output(out, overwrite, sources)
    with naming_failures(out), _workspace(target) as workspace:
        check_output(out, overwrite, sources)  # an earlier output may have been put back
        new = workspace / "new"
        yield new
        manifest = describe(new)
        (new / MANIFEST).write_text(format_manifest(manifest))
        for path in [*new.rglob("*"), new]:
            sync(path)
        check_output(out, overwrite, sources)  # files may have appeared meanwhile
        if not overwrite and target.exists() and _contents(target) and read_manifest(target) != manifest:
            raise _exists(out)
        (workspace / _UNPLACED).unlink(missing_ok=True)
        if _is_fixed(target):
            new.rename(workspace / "ready")
            _move(_contents(target), workspace / "old")
            (workspace / "ready").rename(workspace / "moving")
            _move((workspace / "moving").iterdir(), target, config_last=True)
        else:
            if target.exists():
                target.rename(workspace / "old")
            new.rename(target)


@contextmanager
def staged_file(out: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a path to write, which becomes the file `out` once the block has finished."""
    target = _real(out)
    check_output_file(out, overwrite)
    with naming_failures(out), _workspace(target) as workspace:
        new = workspace / "new" / out.name
        yield new
        sync(new)
        check_output_file(out, overwrite)  # it may have appeared meanwhile
        if not overwrite and target.exists() and digest(target) != digest(new):
            raise _exists(out)
        (workspace / _UNPLACED).unlink(missing_ok=True)
        new.replace(target)


def add_to_output(out: Path, texts: Mapping[str, str]) -> None:
    """Add or replace text files, by name and in order, in an output folder that is already in place."""
    target = _real(out)
    present = [target / name for name in texts if os.path.lexists(target / name)]
    _refuse_foreign(out, foreign_files(target, present))
    earlier = read_manifest(target)
    added = {name: [hashlib.sha256(text.encode()).hexdigest()] for name, text in texts.items()}
    # Until all are written, a kill may leave either version of each.
    either = {name: earlier.get(name, []) + digests for name, digests in added.items()}
    write_whole(target / MANIFEST, format_manifest(earlier | either))
    for name, text in texts.items():
        write_whole(target / name, text)
    write_whole(target / MANIFEST, format_manifest(earlier | added))


def finish_output(out: Path) -> None:
    """Finish what a stopped `staged` left undone after it had filled its folder, and remove its workspace."""
    if _workspace_of(target := _real(out)).exists():
        _check_workspace(out)
        with _workspace(target):
            pass


def write_whole(path: Path, text: str) -> None:
    """Write a file that has its old content or all of `text`, whenever the process is killed."""
    draft = path.with_name(DRAFT)
    with naming_failures(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(text, encoding="utf-8")
            sync(draft)
            draft.replace(path)
        except OSError:
            draft.unlink(missing_ok=True)
            raise


def write_record(path: Path, record: Record) -> None:
    write_whole(path, format_record(record))


def format_record(record: Record) -> str:
    return record.model_dump_json(indent=2) + "\n"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def work_folder(out: Path, suffix: str, hidden: bool = False) -> Path:
    """A folder beside `out` or, if that is a container's volume, inside it, where it outlives the container."""
    if _is_fixed(out):
        return out / f"{_WORK_PREFIX}{suffix}"
    return out.with_name(f".{out.name}.{suffix}" if hidden else f"{out.name}.{suffix}")


def cache_folder() -> Path:
    """The folder for what regraft remembers of this machine."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "regraft").expanduser()


def is_half_moved(out: Path) -> bool:
    """Whether a process was killed while it replaced the files of a folder that cannot be renamed."""
    return any((_workspace_of(out) / phase).exists() for phase in ("ready", "moving"))


def _exists(out: str | Path) -> UserError:
    return UserError(f"{out} already exists. Add --overwrite to replace it.")


def _refuse_foreign(out: str | Path, names: list[str]) -> None:
    if not names:
        return
    shown = ", ".join(names[:_SHOWN_FILES])
    if len(names) > _SHOWN_FILES:
        shown += f" and {len(names) - _SHOWN_FILES:,} more"
    raise UserError(
        f"{out} holds files that regraft did not write, and never replaces: {shown}. "
        "Move them away, or choose another output."
    )


@contextmanager
def naming_failures(out: str | Path) -> Iterator[None]:
    """Name the output when a write fails, since an error on an open file names no path."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UserError(f"the disk is full, so {out} was not written ({error.strerror}).") from None
        if error.filename is None or error.errno == errno.EFBIG:
            raise UserError(f"{out} was not written ({error.strerror or error}).") from None
        raise


def _workspace_of(target: Path) -> Path:
    return work_folder(target, "staging", hidden=True)


def _check_workspace(out: str | Path) -> None:
    check_name(_real(out))
    workspace = _workspace_of(_real(out))
    parent = next(parent for parent in workspace.parents if parent.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise UserError(f"cannot write {out}: {parent} is not a folder that you can write to.")
    if workspace.is_symlink() or workspace.is_file() or (workspace.exists() and _names(workspace) - _WORKSPACE_ENTRIES):
        raise UserError(f"{workspace} is in the way: {out} is built there. Move it, or choose another output.")


def _may_be_placed(target: Path) -> bool:
    """Whether a command may have been stopped just after it put `target` in place.

    Running it again needs no --overwrite, provided that it writes the same files.
    """
    workspace = _workspace_of(target)
    return workspace.is_dir() and not (workspace / _UNPLACED).exists()


@contextmanager
def _workspace(target: Path) -> Iterator[Path]:
    """Yield the workspace of `target`, locked for this process, with an empty `new` in it."""
    workspace = _workspace_of(target)
    is_fresh = not workspace.exists()
    workspace.mkdir(parents=True, exist_ok=True)
    lock = os.open(workspace, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise UserError(f"another process is writing {target}.") from None
    finished = False
    try:
        if is_fresh:
            (workspace / _UNPLACED).touch()
        _recover(workspace, target)
        (workspace / "new").mkdir()
        yield workspace
        sync(workspace.parent)
        finished = True
    finally:
        try:
            _recover(workspace, target)
            if finished or not target.exists() or not _may_be_placed(target):
                shutil.rmtree(workspace)
        finally:
            os.close(lock)


def _recover(workspace: Path, target: Path) -> None:
    """Make `target` whole again if a swap was stopped halfway, and delete the workspace's folders."""
    phases, old = _names(workspace), workspace / "old"
    if "moving" in phases:
        _move((workspace / "moving").iterdir(), target, config_last=True)
    elif {"ready", "old"} <= phases:
        _move(old.iterdir(), target, config_last=True)
    elif {"new", "old"} <= phases and not target.exists():
        old.rename(target)
    for name in _names(workspace) & _WORKSPACE_ENTRIES - {_UNPLACED}:
        shutil.rmtree(workspace / name)


def _move(paths: Iterable[Path], folder: Path, config_last: bool = False) -> None:
    """Move `paths` into `folder`. config.json leaves first and arrives last, so that half of a model never loads."""
    folder.mkdir(exist_ok=True)
    for path in sorted(paths, key=lambda path: path.name != "config.json", reverse=config_last):
        path.rename(folder / path.name)


def _is_fixed(folder: Path) -> bool:
    """Whether `folder` cannot be renamed: it is a mount point, or its parent is read-only."""
    if not folder.is_dir():
        return False
    # `is_mount` misses a bind mount within one file system. The table spells a space as \040.
    table = Path("/proc/self/mounts")
    spelled = re.sub(r"[\s\\]", lambda match: f"\\{ord(match[0]):03o}", str(folder))
    is_listed = table.exists() and f" {spelled} " in os.fsdecode(table.read_bytes())
    return is_listed or folder.is_mount() or not os.access(folder.parent, os.W_OK)


def _contents(target: Path) -> list[Path]:
    """The entries that a new output takes the place of. A volume's work folders and lost+found stay where they are."""
    entries = [path for path in target.iterdir() if path.name != DRAFT]
    if _is_fixed(target):
        return [path for path in entries if _WORK_PREFIX not in path.name and path.name != "lost+found"]
    return entries


def _names(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir()}


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(Path(path).expanduser()))


def _within(path: Path, folder: Path) -> bool:
    """Whether `path` is `folder` or lies in it. Comparing inodes sees through links, mounts and letter case."""
    return folder.exists() and any(step.exists() and step.samefile(folder) for step in (path, *path.parents))
