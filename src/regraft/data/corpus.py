"""One source, opened and checked: its documents, in blocks that can be read in any order, for either split."""

import functools
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from itertools import accumulate, islice
from pathlib import Path
from typing import Literal, NamedTuple

from regraft.data.documents import BadRow, Document, SkippedRow, at_place
from regraft.data.layouts import CONTENT_COLUMNS, parse_document, row_fields
from regraft.data.readers.arrow_rows import HubDataset
from regraft.data.readers.files import TEXT_SUFFIXES, all_files, is_dataset, open_rows, training_files
from regraft.data.readers.rows import Reader, Row, all_rows
from regraft.data.readers.running_text import TextFile, count_excerpts
from regraft.data.tally import Tally
from regraft.errors import UserError

Split = Literal["train", "held_out", "all"]

# This much of a source is checked whole and kept in memory. The rest is read as it is needed.
KEPT_BYTES = 16 << 20
_CHECKED_ROWS = 200  # at the start of each file that is not kept
_HELD_OUT_KEYS = 2**64 // 20
_MANY_TEXTS = 20  # with so many text files, whole files are held out instead of stretches of each


class Blocks(NamedTuple):
    """Documents in `size` groups, any of which can be read without the others."""

    size: int
    read: Callable[[int], Iterable[Document]]

    @classmethod
    def joined(cls, parts: Sequence["Blocks"]) -> "Blocks":
        firsts = list(accumulate((part.size for part in parts), initial=0))

        def read(block: int) -> Iterable[Document]:
            part = bisect_right(firsts, block) - 1
            return parts[part].read(block - firsts[part])

        return cls(firsts[-1], read)


class Corpus:
    def __init__(self, name: str, columns: Mapping[str, str]) -> None:
        self.name, self._columns = name, columns
        files, left_out = ({}, []) if is_dataset(name) else training_files(name)
        self.tally = Tally(source=name, files=list(files), files_left_out=left_out)
        self.texts: list[TextFile] = []
        self._kept: list[Document] = []
        self._streamed: list[Reader] = []
        self._first_streamed: list[Document] = []
        room = KEPT_BYTES
        for path in files.values():
            # Parquet is compressed, to about a quarter.
            size = path.stat().st_size * (4 if path.suffix.lower() == ".parquet" else 1)
            keep = size <= room
            if keep:
                room -= size
            if path.suffix.lower() not in TEXT_SUFFIXES:
                wanted = {name.strip().lower() for name in columns.values()} or CONTENT_COLUMNS
                self._add(open_rows(path, wanted), keep)
            else:
                self.texts.append(TextFile(path, keep))
        self.texts = [text for text in self.texts if text.size]
        if not files:
            self._add(HubDataset(name, "train"), keep=False)
        if not (self.texts or self.checked):
            reasons = "".join(f" A row is skipped if {reason}." for reason in self.tally.skipped)
            raise UserError(f"{name} is empty: it holds no text and no rows to learn from.{reasons}")
        self._first_tally = self.tally.model_copy(deep=True)

    def reset_tally(self) -> None:
        """Forget what streams have counted, since the next job may have another template or row length."""
        self.tally = self._first_tally.model_copy(deep=True)

    @property
    def checked(self) -> list[Document]:
        """The rows that were parsed at the start: all of a small source, and the first of a large one."""
        return self._kept + self._first_streamed

    @property
    def has_replies(self) -> bool:
        return any(turn["role"] == "assistant" for each in self.checked for turn in each.messages)

    @property
    def holds_prompts(self) -> bool:
        """Whether most of its rows wait for a reply. A few of any collection of chats end on the user's turn."""
        documents = self.checked
        return not self.texts and 2 * sum(each.is_prompt for each in documents) > len(documents)

    def keys_to_move(self) -> set[int]:
        """The key to move if all of a small source hashes to one split. A lone document goes to training."""
        keys = {document.key for document in self.checked}
        if len(self.texts) >= _MANY_TEXTS:
            keys |= {text.key for text in self.texts}
        if keys and max(keys) < _HELD_OUT_KEYS:
            return {max(keys)}
        return {min(keys)} if len(keys) > 1 and min(keys) >= _HELD_OUT_KEYS else set()

    def blocks(self, split: Split, moved: AbstractSet[int], stride: int) -> Blocks:
        """The documents of `split`, with running text as an excerpt every `stride` bytes."""

        def belongs(key: int) -> bool:
            return split == "all" or is_held_out(key, moved) == (split == "held_out")

        def streamed(reader: Reader, block: int) -> Iterator[Document]:
            documents = (self._document(row, checking=False) for row in reader.rows(block))
            return (document for document in documents if document and belongs(document.key))

        def excerpt(text: TextFile, stretch: range, index: int) -> list[Document]:
            try:
                return [text.excerpt(stretch, index, stride)]
            except BadRow as error:
                self.tally.skip(f"{text.path}, excerpt {index + 1} from byte {stretch.start}", error)
                return []

        def excerpts(text: TextFile, stretch: range) -> Blocks:
            return Blocks(count_excerpts(stretch, stride), functools.partial(excerpt, text, stretch))

        kept = [document for document in self._kept if belongs(document.key)]
        parts = [Blocks(len(kept), lambda index: [kept[index]])]
        parts += [Blocks(reader.blocks, functools.partial(streamed, reader)) for reader in self._streamed]
        for text in self.texts:
            if split != "all" and len(self.texts) < _MANY_TEXTS:
                parts += [excerpts(text, stretch) for stretch in text.stretches(split == "held_out")]
            elif belongs(text.key):
                parts.append(excerpts(text, range(text.size)))
        return Blocks.joined(parts)

    def _add(self, reader: Reader, keep: bool) -> None:
        rows = islice(all_rows(reader), None if keep else _CHECKED_ROWS)
        documents = [document for row in rows if (document := self._document(row, checking=True))]
        if keep:
            self._kept += documents
        else:
            self._streamed.append(reader)
            self._first_streamed = self._first_streamed or documents
            self.tally.checked_all = False

    def _document(self, row: Row, checking: bool) -> Document | None:
        """Parse a row. A bad one stops the command while `checking`; later it is skipped, so as not to end a run."""
        tally = self.tally
        if checking:
            tally.rows += 1
        try:
            fields = row_fields(row.value(), self._columns)
            document = parse_document(fields, row.place)
        except BadRow as error:
            if checking and not isinstance(error, SkippedRow):
                raise UserError(at_place(row.place, error)) from error
            tally.skip(row.place, error)
            return None
        tally.fields.update(fields.read)
        tally.fields_ignored.update(fields.ignored)
        return document


def is_held_out(key: int, moved: AbstractSet[int]) -> bool:
    return (key < _HELD_OUT_KEYS) != (key in moved)


def moved_keys(corpora: Iterable[Corpus]) -> set[int]:
    """The keys that change splits. Sources that are read together share them, so that copies stay in one split."""
    return {key for corpus in corpora for key in corpus.keys_to_move()}


def open_corpus(name: str, columns: tuple[tuple[str, str], ...]) -> Corpus:
    """Open a source, or return the open one if its files have not changed. Every stage of a job opens the same."""
    stats = ((path, path.stat()) for path in ([] if is_dataset(name) else all_files(name).values()))
    return _open(name, columns, tuple((path.resolve(), stat.st_size, stat.st_mtime_ns) for path, stat in stats))


@functools.lru_cache(maxsize=16)
def _open(name: str, columns: tuple[tuple[str, str], ...], stamps: tuple[tuple[Path, int, int], ...]) -> Corpus:
    return Corpus(name, dict(columns))
