"""One source's share of a stream: its documents in a shuffled order that can be resumed, packed into rows."""

import math
import random
from collections.abc import Iterator
from itertools import count, islice
from typing import Any, NamedTuple

from regraft.data.batches import Piece
from regraft.data.corpus import Blocks
from regraft.data.documents import Document
from regraft.data.encoding import Encoder

_POOL = 24  # pieces to choose from when filling a row
_TOKENISED_TOGETHER = 16
_PATIENCE = 20_000  # documents in a row that may yield nothing


class Cursor(NamedTuple):
    epoch: int = 0
    step: int = 0  # in the epoch's order of blocks
    document: int = 0  # in the block
    piece: int = 0  # of the document


class Feed:
    def __init__(self, blocks: Blocks, encoder: Encoder, seed: str, repeat: bool) -> None:
        self._blocks, self._encoder, self._seed, self._repeat = blocks, encoder, seed, repeat
        self._has_prompts = True
        self.load_state_dict({"tokens": 0, "cursor": Cursor(), "pool": []})

    def state_dict(self) -> dict[str, Any]:
        return {"tokens": self.tokens, "cursor": list(self._cursor), "pool": [list(piece) for piece in self._pool]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tokens: int = state["tokens"]
        self._cursor = Cursor(*state["cursor"])
        self._pool = [Piece(*piece) for piece in state["pool"]]
        self._coming = self._pieces(self._cursor)

    def has_rows(self) -> bool:
        """Top up the pool, and tell whether there is anything in it."""
        while self._wants_more() and (found := next(self._coming, None)):
            self._cursor, piece = found
            self._pool.append(piece)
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
        for cursor, document in islice(self._documents(self._cursor), _PATIENCE):
            if prompt := self._encoder.prompt(document):
                self._cursor = cursor._replace(document=cursor.document + 1)
                self._coming = self._pieces(self._cursor)
                self.tokens += self._encoder.length
                return prompt
            if cursor.epoch > self._cursor.epoch + 1:
                break
        self._has_prompts = False
        return []

    def _wants_more(self) -> bool:
        return len(self._pool) < _POOL and sum(len(piece.tokens) for piece in self._pool) < 6 * self._encoder.length

    def _pieces(self, start: Cursor) -> Iterator[tuple[Cursor, Piece]]:
        """Each piece from `start` on, with the cursor that follows it."""
        documents = self._documents(start)
        fruitful_epoch, barren = start.epoch, 0
        while group := list(islice(documents, _TOKENISED_TOGETHER)):
            encoded = self._encoder.pieces([document for _, document in group])
            for (cursor, _), pieces in zip(group, encoded, strict=True):
                fruitful_epoch, barren = (cursor.epoch, 0) if pieces else (fruitful_epoch, barren + 1)
                if cursor.epoch > fruitful_epoch + 1 or barren > _PATIENCE:
                    return
                for index in range(start.piece if cursor[:3] == start[:3] else 0, len(pieces)):
                    yield cursor._replace(piece=index + 1), pieces[index]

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
