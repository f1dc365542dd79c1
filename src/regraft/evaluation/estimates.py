"""Measured figures with their 95% intervals."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass

import numpy as np

_Z = 1.959964  # 95% of a normal distribution lies within this many standard deviations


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
    return Estimate(value, value - _Z * standard_error, value + _Z * standard_error)


def proportion(hits: int, trials: int) -> Estimate:
    """Estimate a share with Wilson's interval, which holds for few trials and for shares near 0 or 1."""
    share, pull = hits / trials, _Z**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return Estimate(share, max(min(centre - half, share), 0.0), min(max(centre + half, share), 1.0))


def difference(ours: Sequence[bool], theirs: Sequence[bool]) -> Estimate:
    """Estimate our accuracy minus theirs on the same questions, with Agresti and Min's interval for pairs."""
    gained = sum(one > other for one, other in zip(ours, theirs, strict=True))
    lost = sum(one < other for one, other in zip(ours, theirs, strict=True))
    value, pairs = (gained - lost) / len(ours), len(ours) + 2
    centre, half = (gained - lost) / pairs, _Z * math.sqrt(gained + lost + 1 - (gained - lost) ** 2 / pairs) / pairs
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


def clustered_ratio(
    ours: Sequence[float],
    theirs: Sequence[float],
    clusters: Sequence[tuple[Hashable, Hashable]],
    at_most: float = math.inf,
) -> Estimate:
    """Σ ours / Σ theirs for paired scores from 0 to 1. `clusters` has each pair's stratum and its cluster within that.

    The error is that of the residuals ours − ratio · theirs, summed over each cluster. Clusters are compared within
    their strata if every stratum has two, and otherwise all together, which can only widen the interval. A few
    clusters may agree by chance, so it is never narrower than for independent pairs with one more lost and one gained.
    """
    total, ratio = float(np.sum(theirs)), float(np.sum(ours) / np.sum(theirs))
    residuals = np.asarray(ours) - ratio * np.asarray(theirs)
    sums: defaultdict[Hashable, defaultdict[Hashable, float]] = defaultdict(lambda: defaultdict(float))
    for (stratum, cluster), residual in zip(clusters, residuals, strict=True):
        sums[stratum][cluster] += residual
    strata = [list(each.values()) for each in sums.values()]
    if min(map(len, strata)) < 2:
        strata = [[each for stratum in strata for each in stratum]]
    freedom = sum(len(stratum) - 1 for stratum in strata)
    if not freedom:
        return Estimate(ratio, None, None)
    clustered = _student_t(freedom) * math.sqrt(sum(len(stratum) * np.var(stratum, ddof=1) for stratum in strata))
    half = max(clustered, _Z * math.sqrt(np.square(residuals).sum() + 2)) / total
    return Estimate(ratio, max(ratio - half, 0.0), min(ratio + half, at_most))


def _student_t(freedom: int) -> float:
    """The 97.5th percentile of Student's t: exact up to 2 degrees of freedom, then within 1% by Fisher's expansion."""
    if freedom <= 2:
        return (12.706, 4.303)[freedom - 1]
    return _Z + 2.3723 / freedom + 2.8225 / freedom**2 + 2.5558 / freedom**3
