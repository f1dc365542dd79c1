"""Quality against speed: the teacher, and every layout that a search measured."""

from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from regraft.recipes.presentation import canvas, palette
from regraft.recipes.presentation.canvas import Plot
from regraft.recipes.report import Report
from regraft.selection.result import RECALL_WEIGHT, Candidate

Point = tuple[float, float]

_TITLE = "Quality against speed"
_CAPTION = "Lower and further right is better."
_HEIGHT = 3.9
_GOAL_LABEL: dict[str, Any] = {"ha": "right", "va": "top", "color": palette.MUTED}


def frontier_plot(report: Report) -> Plot | None:
    if not any(step.search for step in report.steps):
        return None
    return canvas.plot(_TITLE, _CAPTION, partial(_draw, report), _HEIGHT, spans=True)


def _draw(report: Report, axes: Axes) -> None:
    searches = [step.search for step in report.steps if step.search]
    candidates = [each for search in searches for each in search.candidates]
    uniform = [each for each in candidates if each.baseline]

    def mark(label: str, points: list[Point], marker: str, size: float, **style: Any) -> None:
        if points:
            axes.plot(
                *zip(*points, strict=True), marker, markersize=size, label=label, clip_on=False, zorder=3, **style
            )

    teacher = (1.0, 0.0)
    axes.plot(*zip(*_unbeaten([teacher, *map(_point, candidates)]), strict=True), color=palette.TEACHER, lw=1)
    if goal := report.goal.speedup:
        axes.axvline(goal, color=palette.TEACHER, linewidth=0.8, linestyle=(0, (3, 3)))
        axes.text(goal, 0.99, f"goal {goal:.3g}×\N{EN SPACE}", transform=axes.get_xaxis_transform(), **_GOAL_LABEL)

    others = [_point(each) for each in candidates if not each.chosen and each not in uniform]
    mark("Teacher", [teacher], "s", 8, color=palette.ATTENTION)
    mark("Candidate", others, "o", 7, color=palette.TEACHER, markeredgecolor="white")
    mark("Uniform baseline", [*map(_point, uniform)], "D", 10, color=palette.BASELINE, fillstyle="none", mew=1.6)
    chosen = [_point(search.chosen) for search in searches]
    mark("Chosen" if len(chosen) == 1 else "Chosen at each step", chosen, "o", 10, color=palette.HYBRID, mec="white")
    mark("After training", _trained(report, discarded=False), "*", 11, color=palette.INK, markeredgewidth=0)
    mark("Trained, then discarded", _trained(report, discarded=True), "x", 7, color=palette.INK)

    axes.set_xlabel(f"Predicted speed-up, batch {report.goal.batch} at {report.goal.context:,} tokens")
    axes.set_ylabel(f"KL + {RECALL_WEIGHT:g} × recall KL")
    axes.set_ylim(bottom=0)
    axes.xaxis.set(major_locator=MaxNLocator("auto", steps=[1, 2, 5, 10]), major_formatter="{x:.4g}×")
    axes.yaxis.set(major_locator=MaxNLocator(6, steps=[1, 2, 5, 10]), major_formatter=canvas.plain())


def _point(candidate: Candidate) -> Point:
    return candidate.predicted_speedup, candidate.damage


def _trained(report: Report, discarded: bool) -> list[Point]:
    """Only results that were measured on their search's own rows can stand beside its candidates."""
    return [
        (step.search.chosen.predicted_speedup, step.trained_score.damage)
        for step in report.steps
        if step.search and step.trained_score and step.discarded == discarded
    ]


def _unbeaten(points: list[Point]) -> list[Point]:
    """Those for which no other is both as fast and better."""
    return sorted(one for one in points if not any(other[0] >= one[0] and other[1] < one[1] for other in points))
