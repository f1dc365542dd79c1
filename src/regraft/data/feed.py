"""One source's share of a stream: its documents in a shuffled order that can be resumed, packed into rows."""

import math
import random
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple

from regraft.data.batches import Piece
from regraft.data.corpus import Blocks
from regraft.data.documents import BadRow, Document
from regraft.data.encoding import Encoder, Section

_POOL = 24  # pieces to choose from when filling a row
_PATIENCE = 20_000  # documents in a row that may yield nothing
_OPEN_DOCUMENTS, _OPEN_CHARACTERS = 256, 128 << 20


class Cursor(NamedTuple):
    epoch: int = 0
    step: int = 0  # in the epoch's order of blocks
    document: int = 0  # in the block


@dataclass
class _Opened:
    """A long document, of which `taken` sections have been read."""

    cursor: Cursor
    sections: list[Section]
    taken: int


class Feed:
    """A long document gives one section when it is met, and then takes turns with other long documents."""

    def __init__(self, blocks: Blocks, encoder: Encoder, seed: str, repeat: bool) -> None:
        self._blocks, self._encoder, self._seed, self._repeat = blocks, encoder, seed, repeat
        self._has_prompts = True
        self.load_state_dict({"tokens": 0, "cursor": Cursor(), "pool": []})

    def state_dict(self) -> dict[str, Any]:
        return {
            "tokens": self.tokens,
            "cursor": list(self._cursor),
            "pool": [list(piece) for piece in self._pool],
            "backlog": [list(piece) for piece in self._backlog],
            "opened": [[*each.cursor, each.taken] for each in self._opened],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tokens: int = state["tokens"]
        self._cursor = Cursor(*state["cursor"][:3])
        self._pool = [Piece(*piece) for piece in state["pool"]]
        self._backlog = [Piece(*piece) for piece in state.get("backlog", ())]
        self._opened = deque(
            _Opened(*self._divided(next(self._documents(Cursor(*at)))), taken) for *at, taken in state.get("opened", ())
        )
        self._coming, self._ran_dry = self._documents(self._cursor), False
        self._ahead = next(self._coming, None)
        # Version 1 has no backlog. Its cursor stays on a document, and counts the pieces that were taken of that.
        if taken := sum(state["cursor"][3:]):
            self._backlog = self._pieces(self._next_section())[taken:]

    def has_rows(self) -> bool:
        """Top up the pool, and tell whether there is anything in it."""
        while self._wants_more() and self._fill_backlog():
            self._pool.append(self._backlog.pop(0))
        return bool(self._pool)

    def row(self) -> list[Piece]:
        """The piece that has waited longest, then the longest that fit. None is cut to fill a gap."""
        row = [self._pool.pop(0)]
        room = self._encoder.length - len(row[0].tokens)
        while self.has_rows() and (fitting := [piece for piece in self._pool if len(piece.tokens) <= room]):
            row.append(max(fitting, key=lambda piece: len(piece.tokens)))
            self._pool.remove(row[-1])
            room -= len(row[-1].tokens)
        self.tokens += self._encoder.length - room
        return row

    def prompt(self) -> list[int]:
        """The next document's prompt, or an empty one if no document has any."""
        if not self._has_prompts:
            return []
        last_epoch = self._cursor.epoch + 1
        for _ in range(_PATIENCE):
            if self._ahead is None or self._ahead[0].epoch > last_epoch:
                break
            _, document = self._advance()
            try:
                if prompt := self._encoder.prompt(document):
                    self.tokens += self._encoder.length
                    return prompt
            except BadRow as error:
                self._encoder.tally.skip(document.place, error)
        self._has_prompts = False
        return []

    def _wants_more(self) -> bool:
        return len(self._pool) < _POOL and sum(len(piece.tokens) for piece in self._pool) < 6 * self._encoder.length

    def _fill_backlog(self) -> bool:
        last_epoch, barren = self._cursor.epoch + 1, 0
        while not (self._backlog or self._ran_dry):
            section = self._next_section()
            self._backlog = self._pieces(section)
            if not self._backlog:
                barren += 1
                self._ran_dry = section is None or self._cursor.epoch > last_epoch or barren > _PATIENCE
        return bool(self._backlog)

    def _pieces(self, section: Section | None) -> list[Piece]:
        if section is None:
            return []
        try:
            return self._encoder.pieces(section)
        except BadRow as error:
            self._encoder.tally.skip(section.document.place, error)
            return []

    def _next_section(self) -> Section | None:
        opened = self._opened
        held = sum(len(each.sections) for each in opened) * self._encoder.section_size
        has_room = len(opened) < _OPEN_DOCUMENTS and held < _OPEN_CHARACTERS
        if self._ahead and has_room and (not opened or opened[0].cursor.epoch == self._ahead[0].epoch):
            opened.appendleft(_Opened(*self._divided(self._advance()), 0))
        if not opened:
            return None
        current = opened.popleft()
        size = len(current.sections)
        first, stride = spread_order(size, self._seed) if size > 1 else (0, 0)
        section = current.sections[(first + current.taken * stride) % size]
        current.taken += 1
        if current.taken < size:
            opened.append(current)
        return section

    def _divided(self, found: tuple[Cursor, Document]) -> tuple[Cursor, list[Section]]:
        return found[0], self._encoder.sections(found[1])

    def _advance(self) -> tuple[Cursor, Document]:
        assert self._ahead is not None
        found, self._ahead = self._ahead, next(self._coming, None)
        self._cursor = found[0]._replace(document=found[0].document + 1)
        return found

    def _documents(self, start: Cursor) -> Iterator[tuple[Cursor, Document]]:
        for epoch in count(start.epoch) if self._repeat else [0]:
            resumed = epoch == start.epoch
            first, stride = spread_order(self._blocks.size, f"{self._seed} {epoch}")
            found = False
            for step in range(start.step if resumed else 0, self._blocks.size):
                skipped = start.document if resumed and step == start.step else 0
                documents = self._blocks.read((first + step * stride) % self._blocks.size)
                for index, document in islice(enumerate(documents), skipped, None):
                    found = True
                    yield Cursor(epoch, step, index), document
            if not (found or resumed):
                return


def spread_order(size: int, seed: str) -> tuple[int, int]:
    """`first` and `stride` such that (first + i·stride) mod size visits all of range(size), evenly at any i.

    Unlike a shuffled list it takes no memory. The visits never bunch, because stride / size is close to a number
    whose continued fraction has only small terms, as the golden ratio does.
    """
    generator = random.Random(seed)
    fraction = 0.0
    for _ in range(32):
        fraction = 1 / (generator.randint(1, 3) + fraction)
    stride = next(stride for stride in count(round(fraction * size)) if math.gcd(stride, size) == 1)
    return int(generator.random() * size), stride
