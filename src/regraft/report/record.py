"""report.json: what a retrofit did, what it cost, and how the result measures beside its teacher."""

from typing import Any, Literal

from pydantic import BaseModel, computed_field

from regraft.perf.goal import Goal
from regraft.schema import Record
from regraft.selection.result import Score, SearchResult
from regraft.training.summary import Summary


class StepReport(BaseModel):
    search: SearchResult | None = None
    training: Summary | None = None
    trained_score: Score | None = None
    """On the search's held-out rows, where the step keeps its training only if that is better."""
    discarded: bool = False
    checkpoint: str | None = None
    """Within OUT, if it was kept."""


class CacheSize(BaseModel):
    """For one sequence, in the checkpoint's dtype."""

    context: int
    bytes: int
    teacher_bytes: int


class Report(Record):
    format_version: Literal[1] = 1
    version: str
    command: str
    teacher: str
    out: str = "."
    """Where the hybrid was written."""
    recipe: str
    goal: Goal
    layers: list[str]
    """Each layer's mixer."""
    layer_map: str
    cache: list[CacheSize]
    """By context, the goal's last."""
    predicted_speedup: float
    device: str | None = None
    """What speed-ups are predicted for."""
    speed: dict[str, Any] | None
    """As one decode case of `regraft bench --json`. None if the weights do not fit on the device."""
    quality: dict[str, Any]
    """As `regraft eval --json`, on held-out data."""
    steps: list[StepReport]
    earlier_steps: int = 0
    """How many of `steps` made the hybrid that `regraft distill` went on from."""
    reuse_command: str | None = None
    """Builds another point of the search's frontier, with no new search."""
    generated_tokens: int
    seconds: float
    hardware: str
    notes: list[str]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def trained_tokens(self) -> int:
        """Every token that a fit or a gradient read, the searches' included."""
        searches = sum(step.search.effort.trained_tokens for step in self.steps if step.search)
        return searches + sum(step.training.trained_tokens for step in self.steps if step.training)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def cache_ratio(self) -> float:
        return self.cache[-1].bytes / self.cache[-1].teacher_bytes

    def __str__(self) -> str:
        from regraft.report.summary import summarise  # which imports this module

        return summarise(self)


def hits(tally: dict[str, Any], name: str) -> int:
    return round(tally[name]["value"] * tally["trials"])
