"""What all readers have in common."""

import json
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from regraft.data.documents import BadRow

MAX_ROW_BYTES = 16 << 20
TOO_LONG = f"a row is longer than {MAX_ROW_BYTES >> 20} MiB"
NOT_UTF8 = "this is not UTF-8 text. Save the file as UTF-8"


class Line(NamedTuple):
    """A byte of a file, which prints as its line. Lines are counted only for a message."""

    path: Path
    offset: int

    def __str__(self) -> str:
        breaks = 0
        with self.path.open("rb") as file:
            while chunk := file.read(min(1 << 20, self.offset - file.tell())):
                breaks += chunk.count(b"\n")
        return f"{self.path}, line {breaks + 1}"


class Row(NamedTuple):
    """One record of a data file."""

    place: object  # prints as the file and the line or row
    content: Any  # bytes are JSON that is yet to be parsed; a `BadRow` says why there is none

    def value(self) -> Any:
        if isinstance(self.content, BadRow):
            raise self.content
        if not isinstance(self.content, bytes):
            return self.content
        try:
            return json.loads(self.content.decode("utf-8-sig"), strict=False)
        except UnicodeDecodeError as error:
            raise BadRow(NOT_UTF8) from error
        except (ValueError, RecursionError) as error:
            raise BadRow(f"this is not valid JSON ({getattr(error, 'msg', error)})") from error


class Reader(Protocol):
    blocks: int

    def rows(self, block: int) -> Iterator[Row]: ...


class IndexedFile:
    """Rows that can be told apart only by reading from an earlier one. One pass finds where the blocks begin."""

    def __init__(self, path: Path, read: Callable[[int], Iterator[tuple[int, Any]]], start: int) -> None:
        """`read(offset)` gives the first byte and the content of each row from there on."""
        self._path, self._read = path, read
        self._starts, size = array("q"), block_bytes(path)
        for offset, _ in read(start):
            if not self._starts or offset - self._starts[-1] >= size:
                self._starts.append(offset)
        self.blocks = len(self._starts)
        self._starts.append(path.stat().st_size)

    def rows(self, block: int) -> Iterator[Row]:
        for offset, content in self._read(self._starts[block]):
            if offset >= self._starts[block + 1]:
                return
            yield Row(Line(self._path, offset), content)


def all_rows(reader: Reader) -> Iterator[Row]:
    for block in range(reader.blocks):
        yield from reader.rows(block)


def block_bytes(path: Path) -> int:
    """The size of a block. It is small so that a short run samples many places, but no file has over 2^18 blocks."""
    return max(8 << 10, path.stat().st_size >> 18)
