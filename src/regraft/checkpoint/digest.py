"""Digests of files by their content, which a copy or a move leaves as they are."""

import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path

_SPANS, _SPAN_BYTES = 256, 256 << 10


def file_digest(path: Path) -> str:
    """A file is read once in a process, unless it changes."""
    status = path.stat()
    return _digest(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def spans(path: Path) -> Iterator[tuple[int, bytes]]:
    """All of a file up to 64 MiB; of a larger one, as many bytes from evenly spaced places. Each with its start."""
    size = path.stat().st_size
    with path.open("rb") as file:
        for start in range(0, size, max(_SPAN_BYTES, size // _SPANS)):
            file.seek(start)
            yield start, file.read(_SPAN_BYTES)


@functools.cache
def _digest(path: Path, *stamp: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
