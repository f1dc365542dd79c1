"""Text files, which have no rows: they are sampled as excerpts, each long enough to fill a row of tokens."""

import codecs
import hashlib
import math
import re
from pathlib import Path

from regraft.checkpoint.digest import spans
from regraft.data.documents import BadRow, Document
from regraft.data.readers.rows import NOT_UTF8, Line
from regraft.errors import UserError

_PERIOD, _MOST_PERIODS = 1 << 20, 64
_LONG_ROW_BYTES = 48 << 10  # 5% of a period is held out, or up to an eighth to make room for 8,000 tokens
_SPACE = re.compile(rb"\s")


class TextFile:
    """With `keep`, the text is held in memory. Otherwise it is read on demand, and up to 64 MiB of it are checked."""

    def __init__(self, path: Path, keep: bool) -> None:
        self.path, self._kept, digest = path, None, hashlib.blake2b(digest_size=8)
        for start, data in [(0, path.read_bytes())] if keep else spans(path):
            try:
                text = data.decode() if keep else _decoded(data)
            except UnicodeDecodeError as error:
                raise UserError(f"{Line(path, start + error.start)}: {NOT_UTF8}.") from error
            if b"\0" in data:
                line = Line(path, start + data.index(0))
                raise UserError(f"{line}: text cannot hold a NUL byte. Save the file as UTF-8.")
            clean = _with_line_feeds(text.removeprefix("\ufeff")).strip().encode()
            digest.update(clean)
            self._kept = clean if keep else None
        self.key = int.from_bytes(digest.digest())
        self.size = path.stat().st_size if self._kept is None else len(self._kept)

    def stretches(self, held_out: bool) -> list[range]:
        """One split's bytes. The middle of each period is held out, since the ends of a file are seldom typical."""
        periods = min(max(round(self.size / _PERIOD), 1), _MOST_PERIODS)
        period = self.size // periods
        half = max(period // 20, min(period // 8, _LONG_ROW_BYTES)) // 2
        middles = (self.size * (2 * index + 1) // (2 * periods) for index in range(periods))
        edges = [0, *(middle + side * half for middle in middles for side in (-1, 1)), self.size]
        return [range(edges[at], edges[at + 1]) for at in range(held_out, len(edges) - 1, 2)]

    def excerpt(self, stretch: range, index: int, stride: int) -> Document:
        """Excerpt number `index` of a stretch. Its excerpts are evenly spaced, and each overlaps the next."""
        size = stride * 3 // 2
        spare = max(len(stretch) - stride * 5 // 4, 0)
        start = stretch.start + spare * index // max(count_excerpts(stretch, stride) - 1, 1)
        data = self.read(start, min(start + size, stretch.stop))
        if start and (space := _SPACE.search(data, 0, len(data) // 16)):  # begin with a whole word
            data = data[space.end() :]
        try:
            text = _with_line_feeds(_decoded(data).removeprefix("\ufeff"))
        except UnicodeDecodeError as error:
            raise BadRow(NOT_UTF8) from error
        return Document(self.path, text=text, finished=start + size >= stretch.stop == self.size, excerpt=True)

    def read(self, start: int, end: int) -> bytes:
        if self._kept is not None:
            return self._kept[start:end]
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(end - start)


def count_excerpts(stretch: range, stride: int) -> int:
    return max(math.ceil(len(stretch) / stride - 1 / 4), 1) if stretch else 0


def _decoded(data: bytes) -> str:
    """Decode bytes whose first and last characters may be cut."""
    whole = re.sub(rb"\A[\x80-\xbf]{1,3}", b"", data)
    return codecs.getincrementaldecoder("utf-8")().decode(whole, final=False)


def _with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
