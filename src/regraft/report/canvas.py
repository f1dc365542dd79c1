"""One look for every plot, and its SVG. A caller's own matplotlib settings are neither used nor changed."""

import io
import math
import re
from collections.abc import Callable, Iterable
from html import escape
from typing import NamedTuple

import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FixedLocator, FuncFormatter, NullLocator

from regraft.report import palette

Draw = Callable[[Axes], None]

# In inches, at which they are shown: the page's width, and half of it, which is also about a phone's.
WIDE, NARROW = 10.0, 4.4
# Fixed, since a layout engine draws everything twice, and the browser's font is not the one that it would measure.
_LEFT, _RIGHT, _BOTTOM, _TOP, _LEGEND_ROW = 0.62, 0.2, 0.55, 0.14, 0.25
# Where a logarithmic axis ends. A KL below it is rounding error, and may be zero.
_FLOOR = 1e-5

_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.sans-serif": ["Inter", "Segoe UI", "Helvetica Neue", "Arial", "DejaVu Sans"],
    "font.size": 10,
    "text.color": palette.INK,
    "axes.edgecolor": palette.TEACHER,
    "axes.labelcolor": palette.MUTED,
    "axes.labelpad": 7,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": palette.RULE,
    "xtick.major.pad": 5,
    "xtick.color": palette.TEACHER,
    "xtick.labelcolor": palette.MUTED,
    "ytick.labelcolor": palette.MUTED,
    "ytick.left": False,
    "lines.linewidth": 1.8,
    "lines.solid_capstyle": "round",
    "legend.frameon": False,
    "legend.borderpad": 0,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.4,
}


class Plot(NamedTuple):
    title: str
    caption: str
    svg: Markup
    wide_svg: Markup | None = None
    """For a plot that spans the page: shown in place of the other wherever there is room."""


def plot(title: str, caption: str, draw: Draw, height: float = 2.8, spans: bool = False) -> Plot:
    label = f"{title}. {caption}"
    wide = Markup(svg(draw, label, WIDE, height)) if spans else None
    return Plot(title, caption, Markup(svg(draw, label, NARROW, height)), wide)


def svg(draw: Draw, label: str, width: float, height: float) -> str:
    """An <svg> element, whole enough to be a file. What `draw` labels is listed in a legend above the axes."""
    with matplotlib.style.context(["default", _STYLE | {"svg.hashsalt": f"{label} {width}"}]):
        figure = Figure()
        draw(axes := figure.add_axes((0, 0, 1, 1)))
        entries, top = len(axes.get_legend_handles_labels()[1]), _TOP
        if entries:
            columns = 6 if width == WIDE else 2
            axes.legend(loc="lower left", bbox_to_anchor=(-0.01, 1.03), ncols=columns)
            top += _LEGEND_ROW * -(-entries // columns)
        left = _LEFT + 0.2 * bool(axes.get_ylabel())
        figure.set_size_inches(width, whole := height + top)
        axes.set_position((left / width, _BOTTOM / whole, 1 - (left + _RIGHT) / width, (height - _BOTTOM) / whole))
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    # Every figure numbers its groups alike, and a page may hold each id only once.
    element = re.sub(r'<g id="\w[\w.]*"', "<g", text.getvalue().partition("<svg ")[2])
    return f'<svg role="img" aria-label="{escape(label)}" {element}'


def floored(values: Iterable[float]) -> list[float]:
    """As `log_scale` has room for them."""
    return [max(value, _FLOOR) for value in values]


def log_scale(axes: Axes, values: Iterable[float]) -> None:
    """Ends the y axis at round numbers. They are powers of ten, with 2 and 5 between them where there is room."""
    drawn = floored(filter(math.isfinite, values)) or [1.0]
    low, high = max(min(drawn) / 1.1, _FLOOR), max(drawn) * 1.1
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    steps = (1, 2, 5) if high < 100 * low else (1,)
    ticks = [float(f"{step}e{power}") for power in powers for step in steps]
    axes.set_yscale("log")
    axes.set_ylim(max(tick for tick in ticks if tick <= low), min(tick for tick in ticks if tick >= high))
    axes.yaxis.set(major_locator=FixedLocator(ticks), minor_locator=NullLocator())
    axes.yaxis.set_major_formatter(lambda value, _: "≤1e-5" if value == _FLOOR else f"{value:.4g}")


def plain() -> FuncFormatter:
    return FuncFormatter(lambda value, _: f"{value:.4g}")


def abbreviated() -> EngFormatter:
    return EngFormatter(sep="")
