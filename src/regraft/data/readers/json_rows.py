"""JSON Lines, and JSON arrays of any size."""

import codecs
import json
import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from regraft.data.documents import SkippedRow
from regraft.data.readers.rows import MAX_ROW_BYTES, NOT_UTF8, TOO_LONG, IndexedFile, Line, Reader, Row, block_bytes
from regraft.errors import UserError

# An array of rows, bare or as the first value of a wrapper, or the next after its version. An array of messages is
# itself one row.
_ARRAY = re.compile(
    rb'\s*(\{\s*(?:"version"\s*:\s*[^,{\[]+,\s*)?"(?:data|rows|train|examples|items|records)"\s*:\s*)?'
    rb'\[(?!\s*\{\s*"(?:role|from)")'
)
_ONE_LINE_VALUE = re.compile(rb'\s*[\[{"].*[\]}"][ \t\r]*\n\s*[\[{"]')
_NOT_LINES = re.compile(rb"\s*\{\s*\n|[^\n]*\r[^\n]")  # indented objects, or lines that end in a bare CR
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder(strict=False)


def open_json(path: Path) -> Reader:
    """Open lines of JSON or an array. The content decides which, since either may have either suffix."""
    with path.open("rb") as file:
        head = file.read(1 << 16)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UserError(f"{path}: {NOT_UTF8}.")
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    if _ONE_LINE_VALUE.match(head, start):
        return JsonLines(path)
    if opening := _ARRAY.match(head, start):
        return IndexedFile(path, partial(_values, path, in_array=True), opening.end())
    if path.suffix.lower() == ".json" or _NOT_LINES.match(head, start):
        return IndexedFile(path, partial(_values, path, in_array=False), start)
    return JsonLines(path)


class JsonLines:
    """A block is the lines that begin in a range of bytes, so a file of any size needs no index."""

    def __init__(self, path: Path) -> None:
        self._path, self._block_bytes = path, block_bytes(path)
        self.blocks = math.ceil(path.stat().st_size / self._block_bytes)

    def rows(self, block: int) -> Iterator[Row]:
        start, end = block * self._block_bytes, (block + 1) * self._block_bytes
        with self._path.open("rb") as file:
            if start:
                file.seek(start - 1)
                file.readline(self._block_bytes + 1)
            while (offset := file.tell()) < end and (line := file.readline(MAX_ROW_BYTES)):
                if len(line) == MAX_ROW_BYTES:
                    yield Row(Line(self._path, offset), SkippedRow(f"it is longer than {MAX_ROW_BYTES >> 20} MiB"))
                    return
                if line.removeprefix(codecs.BOM_UTF8).strip():
                    yield Row(Line(self._path, offset), line)


def _values(path: Path, offset: int, in_array: bool) -> Iterator[tuple[int, bytes]]:
    """The first byte and the source of values that follow each other, in an array or not."""
    # Read as Latin-1, the structure is intact and a character is a byte.
    with path.open("rb") as file:
        file.seek(offset)
        buffer, at = "", 0
        while True:
            at = _BETWEEN_VALUES.match(buffer, at).end()  # type: ignore[union-attr]
            if in_array and buffer.startswith("]", at):
                if buffer[at + 1 :].lstrip().startswith(("[", "{")):
                    raise UserError(f"{Line(path, offset + at)}: more rows follow the end of the array.")
                return
            try:
                _, end = _DECODER.raw_decode(buffer, at)
            except (ValueError, RecursionError) as error:  # malformed, or only cut off by the end of the buffer
                left = len(buffer) - at
                if left < MAX_ROW_BYTES and (more := file.read(max(left, 1 << 15))):
                    offset, buffer, at = offset + at, buffer[at:] + more.decode("latin-1"), 0
                    continue
                if not left and not in_array:
                    return
                cause = getattr(error, "msg", error) if left else "the array is never closed"
                limit = f", or {TOO_LONG}" if left >= MAX_ROW_BYTES else ""
                line = Line(path, offset + getattr(error, "pos", at))
                raise UserError(f"{line}: this is not valid JSON ({cause}){limit}.") from error
            yield offset + at, buffer[at:end].encode("latin-1")
            at = end
