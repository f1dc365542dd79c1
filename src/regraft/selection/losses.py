"""What share of a task's score a layout loses, estimated from few and noisy counts. Imports no torch.

A small cache adds noise to the logits, and an answer changes where that noise passes the teacher's margin. The KL grows
as the square of the noise, so the share that is lost is about c √KL. (docs/results.md has replies changed against KL.)
The KL is smooth, and only the task's c has to be counted. For one trial it is counted in every trial whose KL is at
most four times as large:

    c = (max(lost − gained, 0) + standard error + 1) / (Σ teacher's score · √KL + 1 / c₀)

The standard error is over questions, so one that is lost in every trial is not taken for several. The last terms are
one lost answer at a usual rate c₀, which decides where the questions are few. So a trial cannot pass on a lucky count
alone: its gains only cancel losses, and the losses of the larger caches count against it. Nor can it pass on
its KL alone, since the estimate is never below its own count.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from regraft.schema import Count, Strict

_USUAL_RATE = 0.3  # Granite 350M lost 3% of its answers at a KL of 0.01
_NEAR = 4  # further off, a cache that has lost its documents would say little of one that has not

_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Changes(Strict):
    """One layout's replies to one task, beside the teacher's. Questions are known by their places in the trials."""

    questions: Count
    teacher_score: _Amount
    lost: tuple[Count, ...]
    gained: tuple[Count, ...]
    kl: _Amount
    """On the teacher's replies, in nats a token."""


def estimated_loss(trial: Changes, trials: Sequence[Changes]) -> float:
    """Return a cautious estimate of the share of the score that `trial` loses. It is one of the task's `trials`."""
    near = [each for each in trials if each.kl <= _NEAR * trial.kl]
    net = Counter[int]()
    for each in near:
        net.update(each.lost)
        net.subtract(each.gained)
    lost = max(net.total(), 0) + math.hypot(*net.values()) + 1
    exposure = sum(each.teacher_score * math.sqrt(each.kl) for each in near) + 1 / _USUAL_RATE
    counted = (len(trial.lost) - len(trial.gained)) / max(trial.teacher_score, 1)
    return min(max(lost / exposure * math.sqrt(trial.kl), counted), 1)
