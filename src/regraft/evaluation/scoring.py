"""What the measurements share: scores of given tokens, and a memo of the teacher's results.

Logits are taken a chunk at a time, so that no tensor of tokens × vocabulary is ever held.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from regraft.data.batches import IGNORED, Batch, Piece
from regraft.errors import UserError
from regraft.execution.head import Logits
from regraft.model.decoder import Decoder

_TOKENS_AT_ONCE = 4096

Value = TypeVar("Value")


@dataclass(frozen=True)
class Memo:
    """The teacher's side of a comparison, worked out for the first hybrid and kept for the others.

    Each rank has its own. `share` deals the same jobs to the same ranks, so each finds what it has put in.
    """

    values: dict[Hashable, Any] | None
    """None for a memo that keeps nothing."""
    scope: tuple[Hashable, ...] = ()

    def once(self, key: Hashable, work: Callable[..., Value], *arguments: Any) -> Value:
        if self.values is None:
            return work(*arguments)
        key = (*self.scope, key)
        if key not in self.values:
            self.values[key] = work(*arguments)
        return self.values[key]

    def within(self, scope: Hashable) -> "Memo":
        return Memo(self.values, (*self.scope, scope))


NO_MEMO = Memo(None)


def common_limit(*models: Decoder | None) -> int:
    """The longest context that all of `models` can take."""
    return min(model.architecture.context_limit for model in models if model is not None)


@torch.no_grad()
def scored_logits(model: Decoder, batch: Batch, vocabulary: int) -> Logits:
    """The model's logits at the positions that have a target, row after row."""
    batch = batch.to(model.device)
    used = slice(None), slice(int(batch.real.sum(1).max()))
    batch = Batch(*(tensor[used] for tensor in vars(batch).values()))
    hidden = model.head_inputs(batch.input_ids, batch.real, position_ids=batch.position_ids)
    hidden = finite(hidden[batch.targets != IGNORED])
    return Logits.of(model, hidden, vocabulary)


def finite(hidden: Tensor) -> Tensor:
    if not hidden.isfinite().all():
        raise UserError("The model's output is not finite: its weights are damaged, or overflow in this dtype.")
    return hidden


def score_spans(model: Decoder, spans: Sequence[tuple[Sequence[int], range]]) -> tuple[Tensor, Tensor]:
    """Return the log-probability of a range of each sequence, and whether greedy decoding would write all of it.

    Sequences that differ at most in their last token share a row, so the letters of a question cost one pass.
    """
    sharing: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, (tokens, _) in enumerate(spans):
        sharing[tuple(tokens[:-1])].append(index)
    totals, misses = torch.zeros(len(spans)), torch.zeros(len(spans))
    waiting = sorted(sharing, key=len)
    while waiting:
        size = min(max(_TOKENS_AT_ONCE // len(waiting[-1]), 1), len(waiting))
        group = [waiting.pop() for _ in range(size)]
        lookups = [
            (row, at - 1, spans[index][0][at], index)
            for row, inputs in enumerate(group)
            for index in sharing[inputs]
            for at in spans[index][1]
        ]
        rows, positions, wanted, owners = torch.tensor(lookups).T
        log_probs, likeliest = _look_up(model, group, rows, positions, wanted)
        totals.index_add_(0, owners, log_probs)
        misses.index_add_(0, owners, (likeliest != wanted).float())
    return totals, misses == 0


def _look_up(
    model: Decoder, inputs: Sequence[Sequence[int]], rows: Tensor, positions: Tensor, wanted: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the log-probability of `wanted[i]`, and the likeliest token, after `inputs[rows[i]][positions[i]]`."""
    batch = Batch.from_rows([[Piece.scoring_last(tokens, 0)] for tokens in inputs])
    batch.targets[rows, positions] = 0  # any token will do to mark a position as scored
    ranks = (batch.targets != IGNORED).flatten().cumsum(0).view_as(batch.targets)[rows, positions] - 1
    log_probs, likeliest = torch.empty(len(wanted)), torch.empty_like(wanted)
    for chunk in scored_logits(model, batch, model.architecture.vocab_size).log_probabilities():
        here = (ranks >= 0) & (ranks < len(chunk))
        log_probs[here] = chunk[ranks[here], wanted[here]].cpu()
        likeliest[here] = chunk.argmax(-1).cpu()[ranks[here]]
        ranks -= len(chunk)
    return log_probs, likeliest
