"""report.json: what a retrofit did, what it cost, and how the result measures beside its teacher."""

import textwrap
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, computed_field

from regraft.checkpoint.sizes import format_size
from regraft.evaluation.metrics import Metric, MetricSection, Reading, fits_windows, percent, sections
from regraft.evaluation.summary import (
    format_exchange,
    format_losses,
    format_metrics,
    format_scoreboards,
    format_verdict,
)
from regraft.perf.goal import Goal
from regraft.report.layout import HeadMixer, MixerGrid
from regraft.report.replies import long_replies
from regraft.report.verdict import opening
from regraft.schema import Record
from regraft.selection.result import Score, SearchResult
from regraft.terminal import printable
from regraft.training.summary import Summary

_WIDTH = 100
_LONGEST_MAP = 16  # in lines; a longer one would push the verdict off the screen


class StepReport(BaseModel):
    search: SearchResult | None = None
    training: Summary | None = None
    trained_score: Score | None = None
    """Measured on the search's held-out rows, in a step that keeps its training only if that helps."""
    discarded: bool = False
    checkpoint: str | None = None
    """The step's folder within OUT, if it was kept."""


class CacheSize(BaseModel):
    """The KV cache of one sequence, in the checkpoint's dtype."""

    context: int
    bytes: int
    teacher_bytes: int


class Report(Record):
    format_version: Literal[1] = 1
    version: str
    command: str
    teacher: str
    teacher_fingerprint: Annotated[str, Field(pattern="^[0-9a-f]+$")] | None = None
    """A digest of the teacher's config and weights."""
    out: str = "."
    """Where the hybrid was written."""
    recipe: str
    goal: Goal
    layers: list[str]
    """The label of each layer's mixer."""
    mixers: list[list[HeadMixer]] = Field(default_factory=list)
    """By layer and KV head. Reports of earlier releases have none."""
    layer_map: str
    context_limit: int = 0
    """The most tokens that the model accepts."""
    has_vision_tower: bool = False
    cache: list[CacheSize]
    """At several contexts, of which the last is the goal's."""
    predicted_speedup: float
    device: str | None = None
    """The device that speed-ups are predicted for."""
    speed: dict[str, Any] | None
    """As one decode case of `regraft bench --json`. None if the weights do not fit on the device."""
    quality: dict[str, Any]
    """As `regraft eval --json`, on held-out data."""
    steps: list[StepReport]
    earlier_steps: int = 0
    """How many of `steps` made the hybrid that `regraft distill` went on from."""
    reuse_command: str | None = None
    """The command that builds another point of the search's frontier, with no new search."""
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

    def predicted_for(self, goal: Goal) -> str:
        """Name the batch, the context and the device of a speed-up that was predicted for `goal`."""
        setting = workload(goal.batch, goal.context)
        return f"{setting}, on {self.device}" if self.device else setting

    def speed_section(self) -> MetricSection:
        """Return the metrics that a report adds to those of `regraft eval`."""
        cache, metrics, details = self.cache[-1], [], []
        if self.speed:
            speed = self.speed
            metrics += [
                Metric("decoding, tokens a second", _throughput(speed, "model"), _throughput(speed, "teacher")),
                Metric("speed-up, timed", Reading(f"{speed['decode_speedup']:.2f}×")),
            ]
            setting = workload(speed["batch"], speed["context"])
            details.append(f"timed at {setting}, in {speed['dtype']} (median and range)")
        details.append(f"predicted{'' if self.speed else ' and not timed,'} at {self.predicted_for(self.goal)}")
        ours = Reading(f"{format_size(cache.bytes)} ({percent(self.cache_ratio)})")
        metrics += [
            Metric("speed-up, predicted", Reading(f"{self.predicted_speedup:.2f}×")),
            Metric(f"KV cache of {cache.context:,} tokens", ours, Reading(format_size(cache.teacher_bytes))),
        ]
        return MetricSection("Speed and memory", "; ".join(details), metrics)

    def __str__(self) -> str:
        """Return the summary that `regraft retrofit` prints."""
        lead = opening(self.quality, self.goal.context, self.out, self.teacher)
        settling = lead.command and f"To settle it: {lead.command}"
        brief = [
            section._replace(metrics=[metric for metric in section.metrics if not metric.is_breakdown])
            for section in (self.speed_section(), *sections(self.quality))
            if not section.has_scores_kept
        ]
        use = "trained" if any(step.training for step in self.steps) else "calibrated"
        tokens = f"{self.trained_tokens:,} tokens {use} on, {self.generated_tokens:,} generated"
        cost = f"Cost: {tokens}, {duration(self.seconds)}"
        is_long = len(self.layer_map.splitlines()) > _LONGEST_MAP
        parts = [
            "\n".join(filter(None, [format_verdict(lead.verdict), textwrap.fill(lead.aim, _WIDTH), settling])),
            format_scoreboards({"hybrid": self.quality}),
            format_metrics(brief, "hybrid", self.quality.get("smallest_window")),
            f"{cost}, earlier runs included" if self.earlier_steps else cost,
            MixerGrid(self.mixers).sentence if is_long and self.mixers else self.layer_map,
            *(list(format_losses(self.quality, "hybrid")) or [_sample_exchange(self.quality)]),
            *dict.fromkeys(self.notes),
        ]
        if self.reuse_command:
            parts.append(f"Another point of the frontier, with no new search: {self.reuse_command}")
        return printable("\n\n".join(filter(None, parts)))


def workload(batch: int, context: int) -> str:
    return f"batch {batch:,} and {context:,} tokens"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


def _throughput(speed: dict[str, Any], engine: str) -> Reading:
    seconds = speed[engine]["step_seconds"]
    return Reading(*(f"{speed['batch'] / seconds[name]:,.1f}" for name in ("median", "max", "min")))


def _sample_exchange(quality: dict[str, Any]) -> str:
    """Show a lost answer if there is one, and otherwise a reply to a short prompt."""
    selection = long_replies(quality)
    if selection and selection.exchanges[0].change == "lost":
        lost = selection.exchanges[0]
        said = {"answer": ", ".join(lost.answers), "teacher": lost.teacher.text, "hybrid": lost.hybrid.text}
        return f"A lost answer, at {lost.length:,} tokens:\n{format_exchange(lost.question, said)}"
    generation = quality.get("generation", {})
    if not generation.get("replies"):
        return ""
    sample = generation["replies"][0]
    title = "A short prompt, which tests nothing of the windows" if fits_windows(generation) else "A short prompt"
    said = {"teacher": sample["teacher_reply"], "hybrid": sample["reply"]}
    return f"{title}:\n{format_exchange(sample['prompt'], said)}"
