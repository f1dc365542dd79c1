"""Recall by length and depth, as grids."""

from typing import NamedTuple

from regraft.recipes.presentation import palette
from regraft.recipes.presentation.measures import RECALL_TITLES, Figures
from regraft.recipes.presentation.palette import Paint
from regraft.recipes.report import Report, hits


class Cell(NamedTuple):
    text: str
    paint: Paint


class HeatMap(NamedTuple):
    title: str
    depths: list[float]
    rows: dict[int, list[Cell | None]]
    """By length. None where no probe was that long and that deep."""


def heat_maps(report: Report) -> list[HeatMap]:
    """For each kind of probe, the hybrid's and then the teacher's."""
    return [
        _heat_map(f"{RECALL_TITLES[kind]}: {model}", figures["cells"], name)
        for kind, figures in report.quality.get("recall", {}).items()
        for model, name in (("hybrid", "recall"), ("teacher", "teacher_recall"))
    ]


def _heat_map(title: str, tallies: list[Figures], name: str) -> HeatMap:
    cells = {
        (tally["length"], tally["depth"]): Cell(
            f"{hits(tally, name)}/{tally['trials']}", Paint.along(palette.RECALLED, tally[name]["value"])
        )
        for tally in tallies
    }
    lengths, depths = (sorted(set(axis)) for axis in zip(*cells, strict=True))
    return HeatMap(title, depths, {length: [cells.get((length, depth)) for depth in depths] for length in lengths})
