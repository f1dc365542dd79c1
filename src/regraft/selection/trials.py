"""Closes in on the smallest share of the KV cache that a judge accepts. Each trial reads all of the judge's texts.

A trial's excess is its KL over the largest KL that would pass. The KL falls about as the square of the odds
share / (1 − share): near 0, where a compressed cache lies, and near 1, where few units are converted. So one trial
places the next. Later ones interpolate, and bisection takes over where that proves a poor guide.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from regraft.selection.context import SearchContext
from regraft.selection.menu import Layout
from regraft.selection.problem import SearchProblem
from regraft.selection.result import Score, TaskTrial
from regraft.surgery.blueprint import Blueprint
from regraft.terminal import say

_KL_SLOPE = 2
_GUIDED_TRIALS = 4
_WHOLE = 1.05  # times the largest share, so that its odds are finite


class Ruling(NamedTuple):
    score: Score
    excess: float
    """The layout passes if this is at most 1."""
    summary: str
    tasks: Sequence[TaskTrial] = ()


class Judge(Protocol):
    resolution: float
    """The share is found to within this factor."""
    most_trials: float
    """If none of them passes, the largest share is tried too."""

    def rule(self, layouts: Sequence[Layout]) -> dict[Layout, Ruling]:
        """Judge every layout that has been tried. A later one may change the ruling on an earlier one."""

    def validate(self, student: Blueprint) -> Score:
        """Score any model as the layouts were scored."""


class KlBound:
    """Accepts a layout whose KLs on the held-out rows are within `bound`."""

    resolution = 1.08  # so small a step changes the KL by about its noise
    most_trials = math.inf

    def __init__(self, context: SearchContext, bound: Score) -> None:
        self._context, self._bound = context, bound
        self._rulings: dict[Layout, Ruling] = {}

    def rule(self, layouts: Sequence[Layout]) -> dict[Layout, Ruling]:
        if new := [layout for layout in layouts if layout not in self._rulings]:
            scores = self._context.scores("Measuring on held-out text", new, held_out=True)
            for layout, score in zip(new, scores, strict=True):
                summary = f"the KL is {score.kl:.4f}, and {score.recall_kl:.4f} on answers"
                self._rulings[layout] = Ruling(score, score.over(self._bound), summary)
        return {layout: self._rulings[layout] for layout in layouts}

    def validate(self, student: Blueprint) -> Score:
        return self._context.validate(student)


def run_trials(
    problem: SearchProblem, propose: Callable[[SearchProblem], Sequence[Layout]], judge: Judge
) -> dict[float, Sequence[Layout]]:
    """Return the layouts that were tried at each share, in order. `propose` solves the problem at one share."""
    tried: dict[float, Sequence[Layout]] = {}
    rulings: dict[Layout, Ruling] = {}
    share, most_trials = problem.share, judge.most_trials
    while share is not None:
        tried[share] = propose(problem.keeping(share))
        new = [layout for layout in tried[share] if layout not in rulings]
        before, rulings = rulings, judge.rule([*rulings, *new])
        if new:
            best = min(new, key=lambda layout: rulings[layout].excess)
            say(f"With {problem.share_of(best):.1%} of the KV cache, {rulings[best].summary}")
        else:  # few units make coarse steps, and a layout that comes again has cost nothing
            most_trials += 1
        for layout, ruling in before.items():
            if (passes := rulings[layout].excess <= 1) != (ruling.excess <= 1):
                change = "passes after all" if passes else "no longer passes"
                say(f"With that trial counted too, the one at {problem.share_of(layout):.1%} {change}")
        excesses = {each: min(rulings[layout].excess for layout in tried[each]) for each in tried}
        share = next_share(excesses, problem.smallest_share, problem.largest_share, judge.resolution, most_trials)
    return tried


def next_share(
    excesses: Mapping[float, float], smallest: float, largest: float, resolution: float, most_trials: float = math.inf
) -> float | None:
    """Return the share to try next, or None if the search is over. Unless a trial passes, `largest` is the last."""
    enough = min((share for share, excess in excesses.items() if excess <= 1), default=None)
    high = largest if enough is None else enough
    too_small = max((share for share in excesses if share < high), default=None)
    low = smallest if too_small is None else too_small
    if enough is None:
        if largest in excesses:
            return None
        if len(excesses) >= most_trials or high / low <= resolution:
            return largest
    elif len(excesses) >= most_trials or high / low <= resolution or excesses[enough] >= resolution**-_KL_SLOPE:
        return None

    # Follow the slope that the two ends of the bracket show, or else the usual one. Aim a little inside the bound.
    whole, start, slope = max(_WHOLE * largest, 1), low if enough is None else high, float(_KL_SLOPE)
    if enough is not None and too_small is not None and excesses[enough] > 0:
        slope = math.log(excesses[low] / excesses[high]) / math.log(high / (whole - high) * (whole - low) / low)
    odds = start / (whole - start) * excesses[start] ** (1 / slope) * resolution**0.5
    guess = whole * odds / (1 + odds)
    if enough is None and guess * resolution**0.5 >= largest:
        return largest
    if too_small is None and guess <= smallest:
        return smallest
    return guess if low < guess < high and len(excesses) < _GUIDED_TRIALS else math.sqrt(low * high)
