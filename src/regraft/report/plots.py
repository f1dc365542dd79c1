"""The page's smaller plots."""

import math
from collections.abc import Sequence
from functools import partial

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from regraft.evaluation.metrics import Figures, fits_windows
from regraft.report import canvas
from regraft.report.canvas import Paint, Plot
from regraft.report.overview import stage_title
from regraft.report.record import CacheSize, Report
from regraft.selection.result import SearchResult

_BAR_WIDTH = 0.78
_LOSSES = {"align": "Error in the new mixers’ outputs", "sft": "Cross-entropy"}


def layer_scores(report: Report) -> list[Plot]:
    scored = {
        number: step.search
        for number, step in enumerate(report.steps, 1)
        if step.search and any(score is not None for score in step.search.layer_scores)
    }
    return [
        canvas.plot(
            stage_title(report, number, f"the {search.method} search"),
            f"{search.score_meaning[0].upper()}{search.score_meaning[1:]}.",
            partial(_draw_scores, search),
            height=2.4,
            spans=len(scored) == 1,
        )
        for number, search in scored.items()
    ]


def training_curves(report: Report) -> list[Plot]:
    """Plot each stage that took more than one step. Stages minimise different losses, so they share no axis."""
    stages = [
        (stage_title(report, number, stage.type), stage)
        for number, step in enumerate(report.steps, 1)
        for stage in (step.training.stages if step.training else ())
        if len(stage.curve) > 1
    ]
    return [
        canvas.plot(
            title,
            f"{_LOSSES.get(stage.type, 'Distillation loss')}, on each step’s own batch.",
            partial(_draw_curve, stage.curve),
            height=2.3,
            spans=len(stages) == 1,
        )
        for title, stage in stages
    ]


def kl_by_position(report: Report) -> Plot | None:
    figures = report.quality.get("long_context") or report.quality.get("likelihood")
    if not figures:
        return None
    bands = figures["by_position"]
    caption = f"Nats a token on {figures['text']}"
    caption += ", with 95% intervals." if any(band["kl"]["low"] is not None for band in bands) else "."
    if any(map(fits_windows, bands)):
        caption += " Hollow points fit inside the windows, so they test nothing."
    return canvas.plot("KL by position", caption, partial(_draw_positions, bands), height=3.05)


def cache_by_context(report: Report) -> Plot:
    caption = "One sequence, in the checkpoint’s dtype."
    return canvas.plot("KV cache by context", caption, partial(_draw_cache, report.cache))


def _draw_scores(search: SearchResult, axes: Axes) -> None:
    scores = {layer: score for layer, score in enumerate(search.layer_scores) if score and math.isfinite(score)}
    chosen = dict(enumerate(search.chosen.cached_tokens))  # empty if an earlier release searched
    for layer, score in scores.items():  # a stripe for each KV head
        colours = [Paint.for_mixer(tokens, search.goal.context).fill for tokens in chosen.get(layer, [])]
        colours = colours or [canvas.RULE]
        width = _BAR_WIDTH / len(colours)
        edges = [layer - _BAR_WIDTH / 2 + head * width for head in range(len(colours))]
        axes.bar(edges, score, width=width, align="edge", color=colours)
        axes.bar(layer, score, width=_BAR_WIDTH, fill=False, edgecolor=canvas.TEACHER, linewidth=0.5)
    axes.set(xlabel="Layer", xlim=(-0.7, len(search.layer_scores) - 0.3))
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if min(scores.values(), default=0) > 0:
        canvas.log_scale(axes, scores.values())


def _draw_curve(curve: Sequence[tuple[int, float]], axes: Axes) -> None:
    tokens, losses = zip(*curve, strict=True)
    marker = "o" if len(curve) < 30 else ""
    axes.plot(tokens, canvas.floored(losses), color=canvas.HYBRID, linewidth=1.4, marker=marker, markersize=4)
    _over_tokens(axes, "Tokens")
    canvas.log_scale(axes, losses)


def _draw_positions(bands: list[Figures], axes: Axes) -> None:
    """Bands double in length, so equal widths make that axis logarithmic too."""
    values = canvas.floored(band["kl"]["value"] for band in bands)
    axes.plot(values, color=canvas.HYBRID, linewidth=1)
    for place, band in enumerate(bands):
        if band["kl"]["low"] is not None:
            low, high = canvas.floored([band["kl"]["low"], band["kl"]["high"]])
            axes.vlines(place, low, high, color=canvas.TEACHER, linewidth=1.2)
        face = "white" if fits_windows(band) else canvas.HYBRID
        axes.plot(place, values[place], "o", color=canvas.HYBRID, markerfacecolor=face, clip_on=False, zorder=3)
    edges = [bands[0]["start"], *(band["end"] for band in bands)]
    ticks = [(place - 0.5, f"{edge:,}") for place, edge in enumerate(edges)][:: -math.ceil(len(edges) / 8)]
    axes.set_xticks(*zip(*ticks, strict=True), fontsize=9)
    axes.set(xlabel="Position in the text", xlim=(-0.5, len(bands) - 0.5))
    canvas.log_scale(axes, [*values, *(band["kl"]["high"] for band in bands if band["kl"]["high"])])


def _draw_cache(sizes: list[CacheSize], axes: Axes) -> None:
    line = partial(axes.plot, [size.context for size in sizes], marker="o", markersize=4, clip_on=False)
    line([size.teacher_bytes for size in sizes], color=canvas.TEACHER, label="Teacher")
    line([size.bytes for size in sizes], color=canvas.HYBRID, label="Hybrid")
    _over_tokens(axes, "Tokens of context")
    axes.set_ylim(bottom=0)
    axes.yaxis.set(major_locator=MaxNLocator(5, steps=[1, 2, 5, 10]), major_formatter=EngFormatter("B"))


def _over_tokens(axes: Axes, label: str) -> None:
    axes.set(xlabel=label, xlim=(0, None))
    axes.xaxis.set(
        major_locator=MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]), major_formatter=canvas.abbreviated()
    )
