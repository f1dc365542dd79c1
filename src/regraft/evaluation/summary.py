"""Metrics and replies as text for a terminal: one table, of one model or of several."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from regraft.evaluation.metrics import Figures, Metric, MetricSection, Reading, ScoreKept, sections
from regraft.evaluation.scoreboard import COLUMNS, scoreboards
from regraft.evaluation.verdict import Verdict, verdict
from regraft.terminal import format_table, printable

_Groups = Sequence[tuple[str, Sequence[Sequence[str]]]]  # headings, each with its rows of cells

_INSIDE_WINDOWS = "†"
_SHOWN_REPLIES, _SHOWN_LOSSES, _WIDTH = 2, 3, 100


def summarise(results: Figures) -> str:
    """Return what `regraft eval` prints: the verdict, the tables and some replies."""
    if "models" in results:
        models = dict(zip(_names(results["models"]), results["models"], strict=True))
        verdicts = [format_verdict(verdict(found, f"model {name}")) for name, found in models.items()]
        parts = [*verdicts, format_scoreboards(models), _several_models(results["models"])]
    else:
        table = format_metrics(sections(results), "model", results.get("smallest_window"))
        opening = format_verdict(verdict(results, "model")), format_scoreboards({"model": results})
        parts = [*opening, table, *_samples(results), *format_losses(results, "model")]
    return printable("\n\n".join(filter(None, parts)))


def format_verdict(found: Verdict | None) -> str:
    sentences = [] if found is None else [found.headline, found.reading, found.choice]
    return "\n".join(textwrap.fill(each, _WIDTH, break_on_hyphens=False) for each in sentences if each)


def format_scoreboards(models: Mapping[str, Figures]) -> str:
    """Lay out the models, given by name, beside the flags and the teacher."""
    groups = []
    for board in scoreboards(models):
        heading = f"{board.title}: {board.detail}{f' {_INSIDE_WINDOWS}' if board.inside_windows else ''}"
        groups.append((heading, [[f"  {row.name}", *map(_with_interval, row.cells)] for row in board.rows]))
    return _format_groups(["", *COLUMNS], groups) if groups else ""


def format_metrics(shown: Sequence[MetricSection], model: str, smallest_window: int | None) -> str:
    """Lay out one model's metrics beside its teacher's. `model` heads its column."""

    def cells(metric: Metric) -> list[str]:
        ours = _marked(_with_interval(metric.model), metric)
        return [_label(metric), ours, _with_interval(metric.teacher), _in_words(metric.kept) if metric.kept else ""]

    metrics = [metric for section in shown for metric in section.metrics]
    header = ["", f"{model} [95% interval]", "teacher" if any(metric.teacher for metric in metrics) else ""]
    table = _format_groups(header, [(_heading(section), [*map(cells, section.metrics)]) for section in shown])
    if smallest_window and any(metric.inside_windows for metric in metrics):
        return f"{table}\n\n{_windows_note(f'{smallest_window:,} tokens')}"
    return table


def format_exchange(prompt: str, said: Mapping[str, str | None]) -> str:
    """Lay out a prompt, and what each speaker said to it."""
    turns = [[f"  {speaker}:", text] for speaker, text in said.items() if text is not None]
    return f"> {prompt}\n{format_table(turns)}"


def _several_models(models: Sequence[Figures]) -> str:
    """Lay out a column for the teacher, and one for each model."""
    names, windows = _names(models), []
    groups: dict[str, dict[str, list[str]]] = {}  # by heading, and then by label
    for column, (name, results) in enumerate(zip(names, models, strict=True), 2):
        shown = sections(results)
        for section in shown:
            rows = groups.setdefault(_heading(section), {})
            for label, ours, theirs in _narrow_rows(section):
                rows.setdefault(label, [label, theirs, *[""] * len(models)])[column] = ours
        if any(metric.inside_windows for section in shown for metric in section.metrics):
            windows.append(f"{results['smallest_window']:,} tokens in {name}")
    has_teacher = any(cells[1] for rows in groups.values() for cells in rows.values())
    header = ["", "teacher" if has_teacher else "", *names]
    table = _format_groups(header, [(heading, [*rows.values()]) for heading, rows in groups.items()])
    return f"{table}\n\n{_windows_note(', '.join(windows))}" if windows else table


def _narrow_rows(section: MetricSection) -> Iterator[tuple[str, str, str]]:
    """Yield each row's label, the model's figure and the teacher's."""
    for metric in section.metrics:
        yield _label(metric), _marked(metric.model.value, metric), metric.teacher.value if metric.teacher else ""


def _format_groups(header: Sequence[str], groups: _Groups) -> str:
    """Align the rows of all groups as one table. A heading stands outside it, and may be wider than any column."""
    rows = [row for _, group in groups for row in group]
    aligned = iter(format_table([[" ".join(cell.split()) for cell in header], *rows]).split("\n"))
    lines = [next(aligned, "")]
    for heading, group in groups:
        lines += [heading, *(next(aligned) for _ in group)]
    return "\n".join(lines)


def _heading(section: MetricSection) -> str:
    return f"{section.title}: {section.detail}" if section.detail else section.title


def _label(metric: Metric) -> str:
    return f"    {metric.name}" if metric.is_breakdown else f"  {metric.name}"


def _with_interval(reading: Reading | None) -> str:
    if reading is None:
        return ""
    return f"{reading.value} [{reading.low}, {reading.high}]" if reading.low else reading.value


def _marked(text: str, metric: Metric) -> str:
    return f"{text} {_INSIDE_WINDOWS}" if metric.inside_windows else text


def _in_words(kept: ScoreKept) -> str:
    share = f"keeps {_with_interval(kept.share)}" if kept.share else "the teacher finds too few answers for a share"
    return f"{share}; {kept.changes}"


def _windows_note(sizes: str) -> str:
    return (
        f"{_INSIDE_WINDOWS} This tests nothing of the windows: its texts fit inside the smallest ({sizes}).\n"
        "  It can still show a change from training."
    )


def _samples(results: Figures) -> Iterator[str]:
    for sample in results.get("generation", {}).get("replies", [])[:_SHOWN_REPLIES]:
        yield format_exchange(sample["prompt"], {"model": sample["reply"], "teacher": sample.get("teacher_reply")})


def format_losses(results: Figures, model: str) -> Iterator[str]:
    """Show the first answers that were lost in each of the user's own tasks."""
    for name, figures in results.get("tasks", {}).items():
        if lost := [each for each in figures.get("replies", ()) if each.get("lost")]:
            which = f", the first {_SHOWN_LOSSES} of {len(lost):,}" if len(lost) > _SHOWN_LOSSES else ""
            yield f"Answers lost in {name}{which} (`regraft eval --json` has every reply in full):"
        for each in lost[:_SHOWN_LOSSES]:
            said = {"answer": " | ".join(each["answers"]), model: each["reply"], "teacher": each["teacher_reply"]}
            shortened = {speaker: _one_line(text) for speaker, text in said.items() if text or speaker != "answer"}
            yield format_exchange(f"row {each['row']}: {_one_line(each['question'])}", shortened)


def _one_line(text: str) -> str:
    """Keep a long text's start and end, since a prompt ends with its question, and a trace with its answer."""
    text = " ".join(text.split())
    return text if len(text) <= _WIDTH else f"{text[: _WIDTH // 3]} … {text[-2 * _WIDTH // 3 :]}"


def _names(models: Sequence[Figures]) -> list[str]:
    """Name the models by the last parts of their paths, if those tell them apart."""
    whole = [each["model"] for each in models]
    short = [Path(name).name or name for name in whole]
    if len({*short, "teacher"}) > len(short):
        return short
    return [name if whole.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(whole, 1)]
