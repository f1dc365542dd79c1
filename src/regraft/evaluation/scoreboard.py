"""The table that every display leads with: the model, its teacher and both flags, on the same questions."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from regraft.evaluation.metrics import Figures, Reading, Style, counted, fits_windows, nats, percent
from regraft.plan.cache_flags import FLAGS

COLUMNS = ("KV cache", "Right", "Lost", "Gained", "Same replies", "Score kept", "KL")
LEGEND = (
    "The 8-bit and 4-bit caches are the teacher under vLLM’s --kv-cache-dtype fp8 and int4_per_token_head. "
    "Lost and gained count the questions on which a model scores below and above the teacher. Same replies are those "
    "that are the teacher’s own. Ranges are 95% intervals, which allow for questions that share a text."
)


class Tally(NamedTuple):
    """The figures of one task, or of the long-context suite at one length."""

    title: str
    where: str
    """Opens a sentence about it."""
    figures: Figures
    score: str
    """The key of the model's score, which a task with no answers lacks."""
    texts: int

    @property
    def detail(self) -> str:
        asked = counted(self.figures["questions"], "question")
        if self.texts < self.figures["questions"]:
            asked += f" about {counted(self.texts, 'text')}"
        if self.score == "accuracy":
            asked += f", with a median of {self.figures['cache_length']:,} tokens"
        return asked if self.score in self.figures else f"{asked}, scored by following the teacher"


class ScoreRow(NamedTuple):
    name: str
    is_model: bool
    cells: list[Reading | None]
    """One for each of `COLUMNS`."""


class Scoreboard(NamedTuple):
    title: str
    detail: str
    inside_windows: bool
    rows: list[ScoreRow]


def tallies(results: Figures) -> list[Tally]:
    """List what was compared with a teacher: the tasks, and then the suite from its longest length down."""
    found = [
        Tally(name, f"On {name}", figures, "accuracy", figures["texts"])
        for name, figures in results.get("tasks", {}).items()
    ]
    for figures in reversed(results.get("long_suite", {}).get("by_length", [])):
        title = f"At {figures['length']:,} tokens"
        found.append(Tally(title, title, figures, "score", figures["contexts"]))
    return [tally for tally in found if "kept" in tally.figures]


def scoreboards(models: Mapping[str, Figures]) -> list[Scoreboard]:
    """Return a table for each tally. `models` has the results of each model by its name."""
    boards = []
    for alike in zip(*map(tallies, models.values()), strict=True):
        first = alike[0]
        ours = [ScoreRow(name, True, _cells(each.figures, first)) for name, each in zip(models, alike, strict=True)]
        inside_windows = all(fits_windows(each.figures) for each in alike)
        boards.append(Scoreboard(first.title, first.detail, inside_windows, [*ours, *_alternatives(first)]))
    return boards


def _alternatives(tally: Tally) -> Iterator[ScoreRow]:
    for flag in FLAGS:
        if figures := tally.figures["flags"].get(flag.name):
            yield ScoreRow(flag.title, False, _cells(figures, tally))
    right = _plain(tally.figures.get(f"teacher_{tally.score}"), "{:.0%}".format)
    yield ScoreRow("teacher", False, [Reading("100%"), right, *[None] * (len(COLUMNS) - 2)])


def _cells(figures: Figures, tally: Tally) -> list[Reading | None]:
    return [
        Reading(percent(figures["cache_ratio"])),
        _plain(figures.get(tally.score), "{:.0%}".format),
        Reading(f"{figures['lost']:,}"),
        Reading(f"{figures['gained']:,}"),
        Reading.of(figures["same"]),
        Reading.of(figures["kept"], "{:.1%}".format) if figures["kept"] else Reading("–"),
        _plain(figures.get("kl"), nats),
    ]


def _plain(estimate: Figures | None, style: Style) -> Reading | None:
    return None if estimate is None else Reading(style(estimate["value"]))
