"""The report's figures in words and grids, the hybrid's beside its teacher's. They fill the page and the card."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from regraft.checkpoint.sizes import format_size
from regraft.evaluation.long.questions import TASKS
from regraft.report import palette
from regraft.report.headlines import predicted_for
from regraft.report.palette import Paint
from regraft.report.readings import Figures, Reading, counted, fits_windows, nats, workload
from regraft.report.record import Report, hits

RECALL_TITLES = {"pass_key": "Pass key", "several_keys": "One of several keys"}


class Measure(NamedTuple):
    name: str
    detail: str
    hybrid: Reading
    teacher: Reading | None = None
    """None for a figure that already compares the two."""
    inside_windows: bool = False


class TaskScore(NamedTuple):
    name: str
    questions: int
    hybrid: str
    teacher: str
    kept: Reading | None
    """None where the teacher finds too few answers."""
    lost: int
    gained: int


class TaskScores(NamedTuple):
    length: int
    inside_windows: bool
    rows: list[TaskScore]
    """All of the tasks together, and then each."""


class Cell(NamedTuple):
    text: str
    paint: Paint


class HeatMap(NamedTuple):
    title: str
    depths: list[float]
    rows: dict[int, list[Cell | None]]
    """By length. None where no probe was that long and that deep."""
    inside_windows: list[int]
    """The lengths that test nothing."""


def measures(report: Report) -> dict[str, list[Measure]]:
    """By topic. A topic that was not measured is left out."""
    topics = {
        "Speed and memory": _speed(report),
        "Long-context suite": _long_suite(report.quality.get("long_suite")),
        "Long texts": _likelihood(report.quality.get("long_context")),
        "Recall": _recall(report.quality.get("recall", {})),
        "Short texts": _likelihood(report.quality.get("likelihood")),
        "Short prompts": _generation(report.quality.get("generation")),
    }
    return {topic: found for topic, rows in topics.items() if (found := list(rows))}


def task_scores(report: Report) -> list[TaskScores]:
    """The long-context suite by length, from the longest."""

    def row(name: str, tally: Figures) -> TaskScore:
        hybrid, teacher = (f"{tally[key]['value']:.0%}" for key in ("score", "teacher_score"))
        kept = tally["kept"] and Reading.of(tally["kept"])
        return TaskScore(name, tally["questions"], hybrid, teacher, kept, tally["lost"], tally["gained"])

    def rows(at: Figures) -> list[TaskScore]:
        return [row("All tasks", at), *(row(TASKS[task], tally) for task, tally in at["tasks"].items())]

    lengths = report.quality.get("long_suite", {}).get("by_length", [])
    return [TaskScores(at["length"], fits_windows(at), rows(at)) for at in reversed(lengths)]


def heat_maps(report: Report) -> list[HeatMap]:
    """Recall by length and depth: for each kind of probe, the hybrid's and then the teacher's."""
    return [
        _heat_map(f"{RECALL_TITLES[kind]}: {model}", figures, name)
        for kind, figures in report.quality.get("recall", {}).items()
        for model, name in (("hybrid", "recall"), ("teacher", "teacher_recall"))
    ]


def _speed(report: Report) -> Iterator[Measure]:
    yield from _timings(report.speed) if report.speed else ()
    predicted = Reading(f"{report.predicted_speedup:.2f}×")
    yield Measure("Speed-up, predicted", f"at {predicted_for(report, report.goal)}", predicted)
    cache = report.cache[-1]
    sizes = Reading(format_size(cache.bytes)), Reading(format_size(cache.teacher_bytes))
    yield Measure("KV cache", f"one sequence of {cache.context:,} tokens", *sizes)


def _timings(speed: Figures) -> Iterator[Measure]:
    def throughput(engine: str) -> Reading:
        seconds = speed[engine]["step_seconds"]
        value, low, high = (speed["batch"] / seconds[name] for name in ("median", "max", "min"))
        return Reading.of({"value": value, "low": low, "high": high}, "{:,.1f}".format)

    setting = f"at {workload(speed['batch'], speed['context'])}, in {speed['dtype']}"
    timings = f"median and range of {speed['model']['step_seconds']['runs']} timings"
    yield Measure("Decoding, tokens a second", f"{setting}; {timings}", throughput("model"), throughput("teacher"))
    yield Measure("Speed-up, timed", setting, Reading(f"{speed['decode_speedup']:.2f}×"))


def _likelihood(figures: Figures | None) -> Iterator[Measure]:
    if figures:
        text = f"nats a token, on {figures['tokens']:,} tokens of {figures['text']}, up to position {figures['end']:,}"
        yield _measure("KL from the teacher", text, figures, "kl", nats)
        yield _measure("Same top token", "", figures, "agreement", "{:.1%}".format)
        yield _measure("Perplexity", "", figures, "perplexity", _perplexity)


def _long_suite(suite: Figures | None) -> Iterator[Measure]:
    """Each length apart, from the longest."""
    for at in reversed(suite["by_length"] if suite else []):
        yield from (row._replace(inside_windows=fits_windows(at)) for row in _at_length(at))


def _at_length(at: Figures) -> Iterator[Measure]:
    length, changes = f"{at['length']:,} tokens", f"answers: {at['lost']} lost, {at['gained']} gained"
    asked = f"on {counted(at['questions'], 'question')} in {counted(at['contexts'], 'context')}"
    yield _measure(f"Score at {length}", asked, at, "score")
    if at["kept"]:
        yield _measure(f"Share kept at {length}", changes, at, "kept")
    else:
        yield Measure(f"Share kept at {length}", f"the teacher finds too few answers; {changes}", Reading("–"))
    for kind, text in at["texts"].items():
        if text["tokens"]:
            yield _measure(f"KL on {kind}", f"on {text['tokens']:,} tokens at the end of {length}", text, "kl", nats)
        if (key := text["key_tokens"])["tokens"]:
            yield _measure("KL on its key tokens", f"{key['tokens']:,} that depend on far context", key, "kl", nats)


def _recall(kinds: dict[str, Figures]) -> Iterator[Measure]:
    for kind, figures in kinds.items():
        for tally in figures["by_length"]:
            name = f"{RECALL_TITLES[kind]}, {tally['length']:,} tokens"
            yield _measure(name, counted(tally["trials"], "trial"), tally, "recall")


def _generation(figures: Figures | None) -> Iterator[Measure]:
    if figures:
        yield _measure("Right answers", f"of {figures['questions']} short questions", figures, "correct")
    if figures and "replies" in figures:
        detail = f"of {len(figures['replies'])}, within {figures['reply_tokens']} tokens"
        yield _measure("Replies that end", detail, figures, "ended")
        yield _measure("Replies that loop", "", figures, "looping")


def _heat_map(title: str, figures: Figures, name: str) -> HeatMap:
    cells = {
        (tally["length"], tally["depth"]): Cell(
            f"{hits(tally, name)}/{tally['trials']}", Paint.along(palette.RECALLED, tally[name]["value"])
        )
        for tally in figures["cells"]
    }
    lengths, depths = (sorted(set(axis)) for axis in zip(*cells, strict=True))
    rows = {length: [cells.get((length, depth)) for depth in depths] for length in lengths}
    return HeatMap(title, depths, rows, [tally["length"] for tally in figures["by_length"] if fits_windows(tally)])


def _measure(
    name: str, detail: str, figures: Figures, key: str, style: Callable[[float], str] = "{:.0%}".format
) -> Measure:
    teacher = figures.get(f"teacher_{key}")
    readings = Reading.of(figures[key], style), teacher and Reading.of(teacher, style)
    return Measure(name, detail, *readings, inside_windows=fits_windows(figures))


def _perplexity(value: float) -> str:
    return f"{value:.2f}" if value < 1000 else f"{value:.1e}"
