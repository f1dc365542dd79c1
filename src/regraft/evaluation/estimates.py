"""Measured figures with their 95% intervals."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

Z = 1.959964  # 95% of a normal distribution lies within this many standard deviations


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval. `low` and `high` are None if there was only one sample."""

    value: float
    low: float | None
    high: float | None

    def to_json(self) -> dict[str, float | None]:
        return asdict(self)

    def exp(self) -> "Estimate":
        # Capped, since JSON has no infinity.
        low, high = (None if edge is None else math.exp(min(edge, 700)) for edge in (self.low, self.high))
        return Estimate(math.exp(min(self.value, 700)), low, high)


def around(value: float, standard_error: float | None) -> Estimate:
    if standard_error is None or not math.isfinite(standard_error):
        return Estimate(value, None, None)
    return Estimate(value, value - Z * standard_error, value + Z * standard_error)


def proportion(hits: float, trials: float) -> Estimate:
    """Estimate a share with Wilson's interval, which holds for few trials and for shares near 0 or 1."""
    share, pull = hits / trials, Z**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return Estimate(share, max(min(centre - half, share), 0.0), min(max(centre + half, share), 1.0))


def difference(ours: Sequence[float], theirs: Sequence[float], texts: Sequence[Hashable]) -> Estimate:
    """Estimate our accuracy minus theirs on the same questions, with Agresti and Min's interval for pairs."""
    gained = sum(one > other for one, other in zip(ours, theirs, strict=True))
    lost = sum(one < other for one, other in zip(ours, theirs, strict=True))
    value, pairs = (gained - lost) / len(ours), len(ours) + 2
    centre, half = (gained - lost) / pairs, Z * math.sqrt(gained + lost + 1 - (gained - lost) ** 2 / pairs) / pairs
    half *= math.sqrt(design_effect(np.array(ours, dtype=float) - np.array(theirs, dtype=float) - value, texts))
    return Estimate(value, max(min(centre - half, value), -1.0), min(max(centre + half, value), 1.0))


def side_by_side(name: str, ours: Sequence[bool], theirs: Sequence[bool] | None) -> dict[str, object]:
    """Return our share of hits as JSON under `name`, and the teacher's, if there is one, under `teacher_name`."""
    marks = {name: ours, f"teacher_{name}": theirs}
    return {key: proportion(sum(hits), len(hits)).to_json() for key, hits in marks.items() if hits is not None}


def mean_per_token(totals: Sequence[float], tokens: Sequence[float], at_most: float = math.inf) -> Estimate:
    """The mean of a non-negative figure over all tokens, given its total and the tokens in each document.

    Tokens of one document are not independent, so the error is that of a ratio over documents.
    """
    sums, counts = np.asarray(totals), np.asarray(tokens)
    mean, freedom = float(sums.sum() / counts.sum()), len(sums) - 1
    if not freedom:
        return Estimate(mean, None, None)
    error = math.sqrt(np.square(sums - mean * counts).sum() * len(sums) / freedom) / float(counts.sum())
    half = _student_t(freedom) * error
    return Estimate(mean, max(mean - half, 0.0), min(mean + half, at_most))


def mean_score(scores: Sequence[float], texts: Sequence[Hashable]) -> Estimate:
    """Estimate the mean of scores from 0 to 1. `texts` names the text that each question is about."""
    mean = float(np.mean(scores))
    trials = len(scores) / design_effect(np.asarray(scores) - mean, texts)
    return replace(proportion(mean * trials, trials), value=mean)


def design_effect(residuals: np.ndarray, texts: Sequence[Hashable]) -> float:
    """Return how many questions are worth one independent question, given their errors about an estimate.

    Questions on one text often fail together. The variance is therefore taken over the texts' sums, and widened by
    Student's t where they are few. It is never less than that of independent questions.
    """
    sums: defaultdict[Hashable, float] = defaultdict(float)
    for text, residual in zip(texts, residuals, strict=True):
        sums[text] += residual
    independent, freedom = float(np.square(residuals).sum()), len(sums) - 1
    if not freedom or len(sums) == len(residuals) or independent < 1e-12:
        return 1.0
    clustered = float(np.square(list(sums.values())).sum()) * len(sums) / freedom
    return max((_student_t(freedom) / Z) ** 2 * clustered / independent, 1.0)


def _student_t(freedom: int) -> float:
    """The 97.5th percentile of Student's t: exact up to 2 degrees of freedom, then within 1% by Fisher's expansion."""
    if freedom <= 2:
        return (12.706, 4.303)[freedom - 1]
    return Z + 2.3723 / freedom + 2.8225 / freedom**2 + 2.5558 / freedom**3
