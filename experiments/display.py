"""Tables for docs/results.md, and plots for docs/plots."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from regraft.report import canvas

_COLUMNS = {
    "tokens": ("Tokens", ",.0f"),
    "minutes": ("Minutes", ".1f"),
    "speedup": ("Speed-up", ".2f"),
    "maths": ("Maths", ".3f"),
    "chat": ("Chat", ".3f"),
    "prose": ("Prose", ".3f"),
    "kl": ("KL", ".3f"),
    "text_kl": ("KL on text", ".4f"),
    "answers_kl": ("KL on answers", ".4f"),
    "accuracy": ("GSM8K", ".1%"),
    "score": ("Right", ".0%"),
    "difference": ("Paired difference", "+.1%"),
    "kept": ("Share kept", ".0%"),
    "ended": ("Replies that end", ".0%"),
    "looping": ("Replies that loop", ".0%"),
    "length": ("Tokens in a reply", ",.0f"),
    "longer": ("Over the teacher's", "+.0%"),
    "long": ("Long-context score", ".0%"),
    "long_kept": ("Share kept", ".0%"),
    "bytes": ("KV cache", ".1%"),
    "error": ("Layers' error, over the cache's", ".0%"),
    "questions": ("Questions", "d"),
    "same": ("Same reply", ".0%"),
    "right": ("Right", "d"),
    "lost": ("Lost", "d"),
    "gained": ("Gained", "d"),
    "estimate": ("Share kept, estimated", ".1%"),
    "cache": ("KV cache", ".0%"),
}


def print_table(title: str, rows: Mapping[str, Mapping[str, Any]], *columns: str) -> None:
    lines = [[title, *(_COLUMNS[column][0] for column in columns)], ["---"] * (1 + len(columns))]
    for name, figures in rows.items():
        lines.append([name, *(_cell(figures.get(column), _COLUMNS[column][1]) for column in columns)])
    print(*(f"| {' | '.join(line)} |" for line in lines), sep="\n", end="\n\n", flush=True)


def _cell(figure: Any, form: str) -> str:
    """A figure is a number, an estimate with its interval, or None."""
    if figure is None:
        return ""
    if not isinstance(figure, Mapping):
        return format(figure, form)
    interval = "" if figure["low"] is None else f" ({figure['low']:{form}}–{figure['high']:{form}})"
    return f"{figure['value']:{form}}{interval}"


def save_plot(path: Path, label: str, draw: canvas.Draw, width: float = canvas.NARROW, height: float = 3.2) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(canvas.svg(draw, label, width, height), encoding="utf-8")
