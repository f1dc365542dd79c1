"""Compressed files and archives. Each is unpacked to a temporary folder, where it can be read in any order.

fsspec supplies the codecs. Its file systems for archives are not used: they list members by name, and reading a
compressed tar in that order decompresses it again for each one.
"""

import atexit
import functools
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from regraft.errors import UserError, install_command

MAX_UNPACKED_BYTES = 64 << 30
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".lzma": "lzma", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}


def unpacked(name: str, path: Path) -> dict[str, Path]:
    """The files that `path` holds, or else itself. Each is named as if it had been unpacked where `name` is."""
    if path.suffix.lower() not in (*_CODECS, ".zip", ".tar", ".tgz"):
        return {name: path}
    status = path.stat()
    members = _unpack(path.resolve(), path.name, status.st_size, status.st_mtime_ns)
    return {str(PurePosixPath(name).parent / inside): file for inside, file in members.items()}


@functools.cache
def _unpack(path: Path, name: str, *stamp: int) -> dict[str, Path]:
    """Unpack once in a process. `stamp` is part of the cache's key, so a file that changes is unpacked again."""
    folder, files = Path(tempfile.mkdtemp(prefix="regraft-")), dict[str, Path]()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    room = min(MAX_UNPACKED_BYTES, shutil.disk_usage(folder).free * 9 // 10)
    try:
        with path.open("rb") as file:
            for inside, member in _members(PurePosixPath(name), file):
                # Numbered, so that no name in an archive decides where a file goes.
                (target := folder / str(len(files)) / PurePosixPath(inside).name).parent.mkdir()
                with target.open("wb") as copy:
                    while chunk := member.read(1 << 20):
                        room -= copy.write(chunk)
                        if room < 0:
                            raise UserError(
                                f"{path} unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB, or than {folder.parent} "
                                "has room for. Unpack it yourself, or set TMPDIR."
                            )
                files[inside] = target
    except Exception as error:  # each codec has errors of its own
        shutil.rmtree(folder)
        raise error if isinstance(error, UserError) else UserError(f"{path} cannot be unpacked: {error}.") from None
    return files


def _members(name: PurePosixPath, file: IO[bytes], in_archive: bool = False) -> Iterator[tuple[str, IO[bytes]]]:
    """Each file inside, by name. A member may be compressed too, but an archive within an archive is not opened."""
    import fsspec

    suffix = name.suffix.lower()
    if suffix == ".tgz":
        yield from _members(name.with_suffix(".tar.gz"), file, in_archive)
    elif codec := _CODECS.get(suffix):
        if codec not in fsspec.available_compressions():
            raise UserError(f"Reading {name} needs the 'datasets' extra. Run: {install_command('datasets')}")
        yield from _members(name.with_suffix(""), fsspec.compression.compr[codec](file, mode="rb"), in_archive)
    elif suffix == ".zip" and not in_archive:
        archive = zipfile.ZipFile(file)
        for entry in (entry for entry in archive.infolist() if not entry.is_dir()):
            yield from _members(name.with_suffix("") / entry.filename.lstrip("/"), archive.open(entry), True)
    elif suffix == ".tar" and not in_archive:
        with tarfile.open(fileobj=file, mode="r|") as tar:
            for info in tar:
                if info.isfile() and (member := tar.extractfile(info)):
                    yield from _members(name.with_suffix("") / info.name.lstrip("/"), member, True)
    else:
        yield str(name), file
