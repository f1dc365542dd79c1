"""Tables for docs/results.md, and plots for docs/plots."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from regraft.report import canvas

_COLUMNS = {
    "tokens": ("Tokens", ",.0f"),
    "minutes": ("Minutes", ".1f"),
    "full": ("Full attention", ".0f"),
    "speedup": ("Speed-up", ".2f"),
    "maths": ("Maths", ".3f"),
    "chat": ("Chat", ".3f"),
    "prose": ("Prose", ".3f"),
    "kl": ("KL", ".3f"),
    "recall_kl": ("Recall KL", ".2f"),
    "text_kl": ("KL on text", ".4f"),
    "answers_kl": ("KL on answers", ".4f"),
    "accuracy": ("GSM8K", ".1%"),
    "difference": ("Paired difference", "+.1%"),
    "kept": ("Share kept", ".0%"),
    "ended": ("Replies that end", ".0%"),
    "long": ("Long-context score", ".0%"),
    "long_kept": ("Share kept", ".0%"),
    "cache": ("KV cache", ".0%"),
    "keys": ("Keys of 12", ".0f"),
    "quiz": ("Quiz of 20", ".0f"),
    "loops": ("Loops of 12", ".0f"),
}
_COUNTS = ("keys", "quiz", "loops")

Seeds = Sequence[Mapping[str, Any]]


def print_table(title: str, rows: Mapping[str, Seeds], *columns: str) -> None:
    """A figure is a mean over seeds, the KL with half of their range. Counts are given for each seed."""

    def cell(runs: Seeds, column: str) -> str:
        values, form = [run[column] for run in runs if run.get(column) is not None], _COLUMNS[column][1]
        if column in _COUNTS or not values:
            return ", ".join(map(str, values))
        if isinstance(estimate := values[0], Mapping):
            interval = "" if estimate["low"] is None else f" ({estimate['low']:{form}}–{estimate['high']:{form}})"
            return f"{estimate['value']:{form}}{interval}"
        spread = f" ± {(max(values) - min(values)) / 2:{form}}" if column == "kl" and len(values) > 1 else ""
        return f"{fmean(values):{form}}{spread}"

    lines = [[title, *(_COLUMNS[column][0] for column in columns)], ["---"] * (1 + len(columns))]
    lines += [[name, *(cell(runs, column) for column in columns)] for name, runs in rows.items()]
    print(*(f"| {' | '.join(line)} |" for line in lines), sep="\n", end="\n\n", flush=True)


def save_plot(path: Path, label: str, draw: canvas.Draw, width: float = canvas.NARROW, height: float = 3.2) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(canvas.svg(draw, label, width, height), encoding="utf-8")
