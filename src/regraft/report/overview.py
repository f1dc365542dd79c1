"""The run at a glance: the figures that stand under the verdict, what was asked for, and where the time went."""

from collections.abc import Iterator
from typing import NamedTuple

from regraft.checkpoint.sizes import format_size
from regraft.evaluation.metrics import Figures, Reading, fits_windows, nats, percent
from regraft.report.record import Report, workload
from regraft.training.summary import StageSummary

TESTS_NOTHING = "fits inside the windows, so it tests nothing"


class Headline(NamedTuple):
    name: str
    value: str
    detail: str


class LedgerEntry(NamedTuple):
    name: str
    detail: str
    tokens: int
    """Those that were trained on."""
    seconds: float
    kl: tuple[float, float] | None = None
    """On the training's held-out rows, before the stage and after it."""


def headlines(report: Report) -> list[Headline]:
    cache = report.cache[-1]
    sizes = f"{format_size(cache.bytes)} a sequence, against {format_size(cache.teacher_bytes)}"
    memory = Headline("KV cache", percent(report.cache_ratio), f"of the teacher’s at {cache.context:,} tokens: {sizes}")
    return [_decoding(report), memory, *_kl(report.quality)]


def aim(report: Report) -> str | None:
    """Say what the run was asked for, in words that follow "The goal was"."""
    goal = report.goal
    if goal.keep is not None:
        return f"the smallest KV cache that keeps {100 * goal.keep:g}% of the score on its maker’s own tasks"
    if goal.max_kl is not None:
        return f"the smallest KV cache with a KL of at most {goal.max_kl:g} at {goal.context:,} tokens"
    if floors := [step.search.floor for step in report.steps if step.search and step.search.floor]:
        bounds = f"{floors[-1].kl:g} on text and {floors[-1].recall_kl:g} on answers"
        return f"the smallest KV cache with a KL of at most {bounds}, at {goal.context:,} tokens"
    size = goal.cache and f"{percent(goal.cache)} of the teacher’s KV cache at {goal.context:,} tokens"
    if goal.recurrent is not None:
        heads = f"to make {percent(goal.recurrent)} of the KV heads recurrent, and to compress the others"
        return f"{heads}, within {size}" if size else heads
    if size:
        return size
    if goal.layers is not None:
        return f"to convert {goal.layers} of its layers"
    return f"{goal.speedup:.3g}× the teacher’s speed at {report.predicted_for(goal)}" if goal.speedup else None


def ledger(report: Report) -> list[LedgerEntry]:
    """List the stages of the run. Their tokens and their seconds add up to the report's."""
    entries = []
    for number, step in enumerate(report.steps, 1):
        if step.search:
            effort, name = step.search.effort, stage_title(report, number, "search")
            detail = f"by {step.search.method}; {effort.scored_tokens:,} tokens scored"
            entries.append(LedgerEntry(name, detail, effort.trained_tokens, effort.seconds))
        if step.training:
            before = step.training.before.kl if step.training.before else None
            for stage in step.training.stages:
                after = stage.held_out.kl if stage.held_out else None
                name = stage_title(report, number, stage.type)
                kl = None if before is None or after is None else (before, after)
                entries.append(LedgerEntry(name, _detail(stage, step.discarded), stage.tokens, stage.seconds, kl))
                before = after
    rest = max(report.seconds - sum(entry.seconds for entry in entries), 0)
    if report.generated_tokens:
        last = LedgerEntry("Generate and measure", f"the teacher wrote {report.generated_tokens:,} tokens", 0, rest)
    else:
        last = LedgerEntry("Measure", "for this report", 0, rest)
    return [*entries, last]


def stage_title(report: Report, step: int, stage: str) -> str:
    """Name a stage of a step. Steps are numbered only where there are several."""
    stage = "SFT" if stage == "sft" else stage.replace("_", "-")
    if len(report.steps) == 1:
        return stage[0].upper() + stage[1:]
    return f"Step {step}: {stage}, in an earlier run" if step <= report.earlier_steps else f"Step {step}: {stage}"


def _decoding(report: Report) -> Headline:
    if speed := report.speed:
        timed = f"the teacher’s speed, timed at {workload(speed['batch'], speed['context'])}"
        return Headline("Decoding", f"{speed['decode_speedup']:.2f}×", timed)
    predicted = f"the teacher’s speed, predicted and not timed, at {report.predicted_for(report.goal)}"
    return Headline("Decoding", f"{report.predicted_speedup:.2f}×", predicted)


def _kl(quality: Figures) -> Iterator[Headline]:
    """Yield the KL at the suite's longest length or, without that, the highest on any text that tests something."""
    if tallies := [tally for tally in quality.get("long_suite", {}).get("by_length", []) if "kl" in tally]:
        text, where = tallies[-1], f"at the end of real texts of {tallies[-1]['length']:,} tokens"
    elif texts := [quality[key] for key in ("likelihood", "long_context") if key in quality]:
        text = max(texts, key=lambda each: (not fits_windows(each), each["kl"]["value"]))
        where = f"on {text['text']}, in texts of up to {text['end'] + 1:,} tokens"
    else:
        return
    kl, details = Reading.of(text["kl"], nats), [f"nats a token {where}"]
    if kl.interval:
        details.append(f"95% interval {kl.interval}")
    if fits_windows(text):
        details.append(TESTS_NOTHING)
    elif on_key_tokens := text.get("key_tokens", {}).get("kl"):
        details.append(f"{nats(on_key_tokens['value'])} on the tokens that depend on far context")
    yield Headline("KL from the teacher", kl.value, "; ".join(details))


def _detail(stage: StageSummary, discarded: bool) -> str:
    details = [stage.trains]
    if stage.skipped_steps:
        details.append(f"{stage.skipped_steps:,} of {stage.steps:,} steps skipped")
    if discarded:
        details.append("discarded")
    return "; ".join(details)
