"""What a model can be asked for: a greedy reply to a prompt, or its predictions for a passage."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

_NEAR_TIE = math.log(2)


class Reply(NamedTuple):
    tokens: list[int]
    likeliest: list[dict[int, float]]
    """For each step, the log-probabilities of its few likeliest tokens."""

    def follows(self, teacher: "Reply") -> bool:
        """Whether this is the teacher's reply, or first parts from it at a token that was at least half as likely.

        The slightest rounding tips such a near tie, so it says nothing against a model.
        """
        for ours, theirs, odds in zip(self.tokens, teacher.tokens, teacher.likeliest, strict=False):
            if ours != theirs:
                return odds.get(ours, -math.inf) >= odds.get(theirs, 0.0) - _NEAR_TIE
        return True


@dataclass(frozen=True)
class Prompt:
    """Asks for a `Reply`."""

    tokens: list[int]
    max_new_tokens: int
    is_settled: Callable[[Sequence[int]], bool] | None = None
    """Whether a reply has gone far enough to be marked."""

    def is_answered_by(self, reply: Sequence[int], stop: Collection[int]) -> bool:
        if reply[-1] in stop or len(reply) >= self.max_new_tokens:
            return True
        return self.is_settled is not None and self.is_settled(reply)

    def after(self, written: list[int]) -> "Prompt":
        """Return the request for the rest of a reply that has begun."""
        is_settled = self.is_settled
        on_the_rest = None if is_settled is None else lambda rest: is_settled([*written, *rest])
        return Prompt(self.tokens + written, self.max_new_tokens - len(written), on_the_rest)


@dataclass(frozen=True)
class Passage:
    """Asks for the log-probabilities [n] of the `scored` tokens or, if `hidden`, for the head's inputs [n, D]."""

    tokens: list[int]
    scored: range
    hidden: bool = False


Request = Prompt | Passage
Response = Reply | Tensor
