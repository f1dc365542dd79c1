"""The few figures that stand under the verdict: what the hybrid gains, and how far it strays."""

from collections.abc import Iterator
from typing import NamedTuple

from regraft.checkpoint.sizes import format_size
from regraft.perf.goal import Goal
from regraft.report.readings import (
    TESTS_NOTHING,
    Figures,
    Reading,
    fits_windows,
    nats,
    percent,
    workload,
)
from regraft.report.record import Report


class Headline(NamedTuple):
    name: str
    value: str
    detail: str


def headlines(report: Report) -> list[Headline]:
    cache = report.cache[-1]
    sizes = f"{format_size(cache.bytes)} a sequence, against {format_size(cache.teacher_bytes)}"
    memory = Headline("KV cache", percent(report.cache_ratio), f"of the teacher’s at {cache.context:,} tokens: {sizes}")
    return [decoding(report), memory, *_worst_kl(report.quality)]


def decoding(report: Report) -> Headline:
    if speed := report.speed:
        timed = f"the teacher’s speed, timed at {workload(speed['batch'], speed['context'])}"
        return Headline("Decoding", f"{speed['decode_speedup']:.2f}×", timed)
    predicted = f"the teacher’s speed, predicted and not timed, at {predicted_for(report, report.goal)}"
    return Headline("Decoding", f"{report.predicted_speedup:.2f}×", predicted)


def predicted_for(report: Report, goal: Goal) -> str:
    return workload(goal.batch, goal.context) + (f", on {report.device}" if report.device else "")


def aim(report: Report) -> str | None:
    """What the run was asked for, to follow "The goal was"."""
    goal = report.goal
    if goal.max_kl is not None:
        return f"the fastest hybrid with a KL of at most {goal.max_kl:g} at {goal.context:,} tokens"
    if goal.cache is not None:
        return f"{percent(goal.cache)} of the teacher’s KV cache at {goal.context:,} tokens"
    if goal.layers is not None:
        return f"to convert {goal.layers} of its layers"
    return f"{goal.speedup:.3g}× the teacher’s speed at {predicted_for(report, goal)}" if goal.speedup else None


def _worst_kl(quality: Figures) -> Iterator[Headline]:
    """The highest that was measured. One that tests nothing stands here only if there is no other."""
    texts = [(quality[key]["text"], quality[key]) for key in ("likelihood", "long_context") if key in quality]
    for tally in quality.get("long_suite", {}).get("by_length", []):
        whole = {"end": tally["length"] - 1, "inside_windows": fits_windows(tally)}
        texts += [(kind, text | whole) for kind, text in tally["texts"].items() if text["tokens"]]
    if texts:
        name, text = max(texts, key=lambda entry: (not fits_windows(entry[1]), entry[1]["kl"]["value"]))
        kl = Reading.of(text["kl"], nats)
        details = [f"nats a token on {name}, in texts of up to {text['end'] + 1:,} tokens"]
        details += [f"95% interval {kl.interval}"] * bool(kl.interval)
        details += [TESTS_NOTHING] if fits_windows(text) else ["the highest measured"] * (len(texts) > 1)
        yield Headline("KL from the teacher", kl.value, "; ".join(details))
