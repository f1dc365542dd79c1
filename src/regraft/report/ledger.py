"""Where the tokens and the time went."""

from typing import NamedTuple

from regraft.report.record import Report
from regraft.training.summary import StageSummary


class Entry(NamedTuple):
    name: str
    detail: str
    tokens: int
    """Trained on."""
    seconds: float
    kl: tuple[float, float] | None = None
    """On the training's held-out rows, before the stage and after it."""


def ledger(report: Report) -> list[Entry]:
    """Its tokens and its seconds add up to the report's."""
    entries = []
    for number, step in enumerate(report.steps, 1):
        if search := step.search:
            effort, name = search.effort, titled(report, number, "search")
            detail = f"by {search.method}; {effort.scored_tokens:,} tokens scored"
            entries.append(Entry(name, detail, effort.trained_tokens, effort.seconds))
        if training := step.training:
            before = training.before.kl if training.before else None
            for stage in training.stages:
                after = stage.held_out.kl if stage.held_out else None
                name = titled(report, number, stage.type)
                kl = None if before is None or after is None else (before, after)
                entries.append(Entry(name, _detail(stage, step.discarded), stage.tokens, stage.seconds, kl))
                before = after
    rest = max(report.seconds - sum(entry.seconds for entry in entries), 0)
    if not report.generated_tokens:
        return [*entries, Entry("Measure", "for this report", 0, rest)]
    return [*entries, Entry("Generate and measure", f"the teacher wrote {report.generated_tokens:,} tokens", 0, rest)]


def titled(report: Report, step: int, part: str) -> str:
    """The name of a part of a step. Steps are numbered only where there are several."""
    part = "SFT" if part == "sft" else part.replace("_", "-")
    earlier = ", in an earlier run" * (step <= report.earlier_steps)
    return f"Step {step}: {part}{earlier}" if len(report.steps) > 1 else part[0].upper() + part[1:]


def _detail(stage: StageSummary, discarded: bool) -> str:
    skipped = [f"{stage.skipped_steps:,} of {stage.steps:,} steps skipped"] * bool(stage.skipped_steps)
    return "; ".join([stage.trains, *skipped, *["discarded"] * discarded])
