"""`bench`'s figures as a table and as a plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from regraft.checkpoint.output import check_output_file, staged_file
from regraft.checkpoint.sizes import format_size
from regraft.checkpoint.unmarked import PLOT_CREATOR
from regraft.errors import UserError
from regraft.evaluation.metrics import counted
from regraft.terminal import format_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Result = Mapping[str, Any]

_LABELS = {"model": "model", "teacher": "teacher", "transformers": "teacher in transformers"}
_SPEEDUPS = {"teacher": "speedup", "transformers": "speedup_vs_transformers"}
_LINES = "-", "--", ":", "-."


def format_bench(result: Result) -> str:
    decode = [["batch", "context", "", "step, ms", "tokens/s", "cache", "speed-up", "over floor"]]
    for case in result["decode"]:
        for name in _engines(case):
            own = name == "model"
            decode.append(
                [
                    *(f"{case[key]:,}" if own else "" for key in ("batch", "context")),
                    _LABELS[name],
                    _spread(case[name]["step_seconds"]),
                    f"{case[name]['tokens_per_second']:,.1f}",
                    format_size(case[name]["cache_bytes"]),
                    "" if own else f"{case['decode_' + _SPEEDUPS[name]]:.2f}×",
                    f"{case['decode_over_floor']:.2f}×" if own else "",
                ]
            )
    prefill = [["context", "", "first token, ms", "tokens/s", "peak memory", "speed-up"]]
    for case in result["prefill"]:
        for name in _engines(case):
            own = name == "model"
            prefill.append(
                [
                    f"{case['context']:,}" if own else "",
                    _LABELS[name],
                    _spread(case[name]["first_token_seconds"]),
                    f"{case[name]['tokens_per_second']:,.0f}",
                    format_size(case[name]["peak_bytes"]),
                    "" if own else f"{case['prefill_' + _SPEEDUPS[name]]:.2f}×",
                ]
            )
    return "\n\n".join(
        [
            f"{_setting(result)}. Memory reads at {format_size(result['memory_bytes_per_second'])}/s.",
            "Decode, from a synthetic cache\n" + _table(decode),
            "Prefill of one prompt\n" + _table(prefill),
            "Times are medians (fastest to slowest). A speed-up is the model's over that row.",
        ]
    )


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot {path} should end in .png, .svg or .pdf.")
    if path.is_dir() or not path.parent.is_dir():
        raise UserError(f"--plot {path} should be a file in a folder that exists.")
    check_output_file(path, overwrite=True)


def save_plot(result: Result, path: Path) -> None:
    """Draw `result` into `path`, which may hold an earlier plot of `bench` but no other file."""
    with staged_file(path, overwrite=True) as draft:
        plot_bench(result).savefig(draft, dpi=150, metadata={"Creator": PLOT_CREATOR})


def plot_bench(result: Result) -> "Figure":
    """Plot a decode step's time, the cache, the time to the first token and the peak memory against the context."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 7), layout="constrained")
    figure.suptitle(_setting(result))
    (step, cache), (first, peak) = figure.subplots(2, 2)
    batches = sorted({case["batch"] for case in result["decode"]})
    for index, batch in enumerate(batches):
        cases = [case for case in result["decode"] if case["batch"] == batch]
        style = {"linestyle": _LINES[index % len(_LINES)], "suffix": f", batch {batch}"}
        _draw(step, "Decode step (ms)", cases, "step_seconds", 1e3, **style)
        _draw(cache, "Cache (MB)", cases, "cache_bytes", 1e-6, **style)
    _draw(first, "Time to first token (s)", result["prefill"], "first_token_seconds", 1)
    _draw(peak, "Peak memory in prefill (MB)", result["prefill"], "peak_bytes", 1e-6)
    for axes in step, cache, first, peak:
        axes.set(xlabel="Context (tokens)", xlim=(0, None), ylim=(0, None))
    for axes in step, first:
        axes.legend(frameon=False, fontsize="small")
    return figure


def _draw(
    axes: Any, title: str, cases: Sequence[Result], key: str, scale: float, linestyle: str = "-", suffix: str = ""
) -> None:
    contexts = [case["context"] for case in cases]
    for colour, name in enumerate(_engines(cases[0])):
        values = [case[name][key] for case in cases]
        if isinstance(values[0], Mapping):
            lows, highs = ([value[end] * scale for value in values] for end in ("min", "max"))
            axes.fill_between(contexts, lows, highs, color=f"C{colour}", alpha=0.15, linewidth=0)
            values = [value["median"] for value in values]
        style = {"color": f"C{colour}", "linestyle": linestyle, "marker": "o", "label": _LABELS[name] + suffix}
        axes.plot(contexts, [value * scale for value in values], **style)
    axes.set_title(title)


def _engines(case: Result) -> list[str]:
    return [name for name in _LABELS if name in case]


def _setting(result: Result) -> str:
    return f"{result['device']}, {counted(result['threads'], 'thread')}, {result['dtype']}"


def _spread(seconds: Result) -> str:
    digits = 0 if seconds["median"] >= 0.1 else 1
    median, low, high = (f"{seconds[key] * 1e3:,.{digits}f}" for key in ("median", "min", "max"))
    return f"{median} ({low} to {high})"


def _table(rows: list[list[str]]) -> str:
    """Leave out the empty columns. Those with a heading hold figures, which are aligned to the right."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return format_table(zip(*columns, strict=True), right=[at for at, column in enumerate(columns) if column[0]])
