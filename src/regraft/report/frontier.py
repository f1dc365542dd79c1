"""The plot of KL against speed: the layouts that a search measured, and its estimate of the Pareto frontier."""

from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from regraft.perf.goal import Goal
from regraft.report import canvas
from regraft.report.canvas import Plot
from regraft.report.record import Report, workload
from regraft.selection.result import Candidate

Point = tuple[float, float]

_GOAL_LINE: dict[str, Any] = {"color": canvas.TEACHER, "linewidth": 0.8, "linestyle": (0, (3, 3))}


def frontier_plot(report: Report) -> Plot | None:
    if not any(step.search for step in report.steps):
        return None
    caption = "Lower and further right is better."
    return canvas.plot("KL against speed", caption, partial(_draw, report), height=3.9, spans=True)


def _draw(report: Report, axes: Axes) -> None:
    """The teacher is not drawn, since a logarithmic axis has no place for its KL of zero."""
    searches = [step.search for step in report.steps if step.search]
    candidates = [each for search in searches for each in search.candidates]
    kls = [report.goal.max_kl] if report.goal.max_kl else []

    def mark(label: str, points: list[Point], marker: str, size: float, **style: Any) -> None:
        if points:
            speedups, heights = zip(*points, strict=True)
            kls.extend(heights)
            axes.plot(speedups, canvas.floored(heights), marker, markersize=size, label=label, clip_on=False, **style)

    estimated = [(point.predicted_speedup, point.estimated_kl) for point in searches[-1].frontier]
    mark("Estimated frontier", sorted(estimated), ".-", 5, color=canvas.TEACHER, linewidth=1)
    others = [_point(each) for each in candidates if not (each.chosen or each.baseline)]
    mark("Candidate", others, "o", 7, color=canvas.MUTED, markeredgecolor="white")
    uniform = [_point(each) for each in candidates if each.baseline]
    mark("Uniform baseline", uniform, "D", 10, color=canvas.BASELINE, fillstyle="none", mew=1.6)
    chosen = [_point(search.chosen) for search in searches]
    mark("Chosen" if len(chosen) == 1 else "Chosen at each step", chosen, "o", 10, color=canvas.HYBRID, mec="white")
    mark("After training", _trained(report, discarded=False), "*", 11, color=canvas.INK, markeredgewidth=0)
    mark("Trained, then discarded", _trained(report, discarded=True), "x", 7, color=canvas.INK)
    _draw_goal(report.goal, axes)

    canvas.log_scale(axes, kls)
    axes.set_xlim(left=min(1, *(each.predicted_speedup for each in candidates)))
    axes.set_xlabel(f"Predicted speed-up at {workload(report.goal.batch, report.goal.context)}")
    axes.set_ylabel("KL, nats a token")
    axes.xaxis.set(major_locator=MaxNLocator("auto", steps=[1, 2, 5, 10]), major_formatter="{x:.4g}×")


def _draw_goal(goal: Goal, axes: Axes) -> None:
    if goal.max_kl:
        axes.axhline(goal.max_kl, **_GOAL_LINE)
        label, along = f"goal: at most {goal.max_kl:g}", axes.get_yaxis_transform()
        axes.text(0.01, goal.max_kl * 1.06, label, transform=along, va="bottom", color=canvas.MUTED)
    elif goal.speedup:
        axes.axvline(goal.speedup, **_GOAL_LINE)
        label, along = f"goal {goal.speedup:.3g}×\N{EN SPACE}", axes.get_xaxis_transform()
        axes.text(goal.speedup, 0.01, label, transform=along, ha="right", va="bottom", color=canvas.MUTED)


def _point(candidate: Candidate) -> Point:
    return candidate.predicted_speedup, candidate.kl


def _trained(report: Report, discarded: bool) -> list[Point]:
    """Only results that were measured on their search's own rows can stand beside its candidates."""
    return [
        (step.search.chosen.predicted_speedup, step.trained_score.kl)
        for step in report.steps
        if step.search and step.trained_score and step.discarded == discarded
    ]
