"""A step's rows are the same however many ranks there are. Each data rank takes its share, a few rows at a time."""

import math

from regraft.data.batches import IGNORED, Batch, Piece
from regraft.training.ranks import Ranks, index, size


def own_rows(rows: int, ranks: Ranks) -> slice:
    each = math.ceil(rows / size(ranks.data))
    return slice(index(ranks.data) * each, (index(ranks.data) + 1) * each)


def micro_batches(own: Batch, rows: int, micro_tokens: int, ranks: Ranks) -> list[Batch]:
    """`own` is this rank's share of `rows` rows. Every rank gets as many pieces, since FSDP2 runs them in step."""
    micro_rows = max(1, micro_tokens // own.input_ids.shape[1])
    count = math.ceil(math.ceil(rows / size(ranks.data)) / micro_rows)
    pieces = own.split(micro_rows)
    if len(pieces) < count:
        idle = Batch.from_rows([[Piece([0, 0], [IGNORED, IGNORED])]])
        idle.real[:] = False
        pieces += [idle] * (count - len(pieces))
    return [piece.to(ranks.device) for piece in pieces]


def share_batch(batch: Batch, micro_tokens: int, ranks: Ranks) -> list[Batch]:
    """This rank's micro-batches of a batch that every rank has."""
    return micro_batches(batch[own_rows(len(batch), ranks)], len(batch), micro_tokens, ranks)
