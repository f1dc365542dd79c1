"""An evaluation's results as rows, which the terminal, the report's page and the model card all render.

To show a new metric everywhere, yield a `Metric` for it in its section here. A new section also joins `sections`.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from regraft.evaluation.long.questions import TASKS
from regraft.plan.cache_flags import FLAGS

Figures = dict[str, Any]
"""What `regraft eval --json` prints, or any group of figures within that."""
Style = Callable[[float], str]

HARNESS_PREFIX, KEPT = "lm-eval:", "kept_"
_RECALL_TITLES = {"pass_key": "pass key", "several_keys": "several keys"}
_MATCHES = {"auto": "the answer given", "exact": "exact match", "contains": "containment", "choice": "choice"}
_WHOLE_PERCENT, _PERCENT = "{:.0%}".format, "{:.1%}".format


class Reading(NamedTuple):
    """A figure as text, with the ends of its interval if it has one."""

    value: str
    low: str = ""
    high: str = ""

    @classmethod
    def of(cls, estimate: Figures, style: Style = _WHOLE_PERCENT) -> "Reading":
        if estimate["low"] is None:
            return cls(style(estimate["value"]))
        return cls(style(estimate["value"]), style(estimate["low"]), style(estimate["high"]))

    @property
    def interval(self) -> str:
        return f"{self.low}–{self.high}" if self.low else ""

    def __str__(self) -> str:
        return f"{self.value} ({self.interval})" if self.low else self.value


class ScoreKept(NamedTuple):
    """How much of its teacher's score a model keeps, and the answers on which the two differ."""

    share: Reading | None
    """None where the teacher finds too few answers."""
    lost: int
    gained: int

    @classmethod
    def of(cls, tally: Figures) -> "ScoreKept | None":
        """Return None if there was no teacher."""
        if "kept" not in tally:
            return None
        share = Reading.of(tally["kept"], _PERCENT) if tally["kept"] else None
        return cls(share, tally["lost"], tally["gained"])

    @property
    def changes(self) -> str:
        return f"{self.lost} lost, {self.gained} gained"


class Metric(NamedTuple):
    name: str
    model: Reading
    teacher: Reading | None = None
    """None without a teacher, and for a figure that already compares the two."""
    kept: ScoreKept | None = None
    inside_windows: bool = False
    """Whether its texts are so short that no window dropped a token."""
    is_breakdown: bool = False
    """Whether it covers a part of what an earlier row covers. Summaries leave it out."""


class MetricSection(NamedTuple):
    title: str
    detail: str
    """What its metrics were measured on."""
    metrics: list[Metric]

    @property
    def has_scores_kept(self) -> bool:
        return any(metric.kept for metric in self.metrics)


def sections(results: Figures) -> list[MetricSection]:
    """Return everything that was measured on one model."""
    parts = _likelihood, _recall, _long_suite, _generation, _tasks, _lm_eval
    return [section for part in parts for section in part(results)]


def _likelihood(results: Figures) -> Iterator[MetricSection]:
    for key, title in (("likelihood", "Likelihood"), ("long_context", "Long context")):
        if key not in results:
            continue
        figures = results[key]
        text = f"the replies in {figures['text']}" if figures.get("replies_only") else figures["text"]
        if figures.get("trained_on"):
            text += " (the model was made from this data)"
        bands = figures["by_position"] if key == "long_context" else []
        metrics = [_metric("perplexity", figures, "perplexity", _perplexity)]
        if "kl" in figures:
            metrics.append(_metric("KL from the teacher", figures, "kl", nats))
            metrics += _by_position("KL", bands, "kl", nats)
            metrics.append(_metric("top-1 agreement", figures, "agreement"))
            metrics += _by_position("agreement", bands, "agreement")
        else:
            metrics += _by_position("perplexity", bands, "perplexity", _perplexity)
        yield MetricSection(
            title, f"{figures['tokens']:,} tokens of {text}, up to position {figures['end']:,}", metrics
        )


def _by_position(name: str, bands: list[Figures], key: str, style: Style = _PERCENT) -> Iterator[Metric]:
    for band in bands:
        yield _metric(f"{name} at {band['start']:,}–{band['end']:,}", band, key, style, is_breakdown=True)


def _recall(results: Figures) -> Iterator[MetricSection]:
    for kind, figures in results.get("recall", {}).items():
        metrics = []
        for tally in figures["by_length"]:
            metric = _metric(f"{tally['length']:,} tokens", tally, "recall", _WHOLE_PERCENT)
            ours = _with_dots(metric.model, figures["cells"], tally["length"], "recall")
            theirs = metric.teacher and _with_dots(metric.teacher, figures["cells"], tally["length"], "teacher_recall")
            metrics.append(metric._replace(model=ours, teacher=theirs))
        detail = f"{counted(figures['trials'], 'trial')}; ● found or ○ lost, from start to end"
        yield MetricSection(f"Recall, {_RECALL_TITLES[kind]}", detail, metrics)


def _with_dots(reading: Reading, cells: list[Figures], length: int, key: str) -> Reading:
    """Put a dot for each depth before the share of keys that were recalled."""
    shares = {cell["depth"]: cell[key]["value"] for cell in cells if cell["length"] == length}
    dots = "".join({0: "○", 1: "●"}.get(shares[depth], "◐") for depth in sorted(shares))
    return reading._replace(value=f"{dots} {reading.value}")


def _long_suite(results: Figures) -> Iterator[MetricSection]:
    lengths, detail = results.get("long_suite", {}).get("by_length", []), "in brackets, the questions or the tokens"
    for tally in lengths:
        metrics = [_score("All tasks", tally)]
        metrics += [_score(TASKS[task], part, is_breakdown=True) for task, part in tally["tasks"].items()]
        for kind, text in tally["texts"].items():
            metrics += [*_on_text(kind, text), *_on_text(f"{kind}'s key tokens", text["key_tokens"])]
        metrics = [metric._replace(inside_windows=fits_windows(tally)) for metric in metrics]
        yield MetricSection(f"Long-context suite at {tally['length']:,} tokens", detail, metrics)
    if len(lengths) > 1:
        yield MetricSection("Long-context suite at every length", "", [_score("All tasks", results["long_suite"])])


def _score(name: str, tally: Figures, is_breakdown: bool = False) -> Metric:
    metric = _metric(f"{name} ({tally['questions']:,})", tally, "score", _WHOLE_PERCENT, is_breakdown)
    return metric._replace(kept=ScoreKept.of(tally))


def _on_text(name: str, figures: Figures) -> Iterator[Metric]:
    if "kl" in figures:
        yield _metric(f"KL on {name} ({figures['tokens']:,})", figures, "kl", nats)
    elif figures["tokens"]:
        yield _metric(f"perplexity on {name} ({figures['tokens']:,})", figures, "perplexity", _perplexity)


def _generation(results: Figures) -> Iterator[MetricSection]:
    if figures := results.get("generation"):
        metrics = [_metric(f"right, of {figures['questions']} questions", figures, "correct", _WHOLE_PERCENT)]
        if "replies" in figures:
            metrics.append(_metric(f"ends within {figures['reply_tokens']} tokens", figures, "ended", _WHOLE_PERCENT))
            metrics.append(_metric("loops", figures, "looping", _WHOLE_PERCENT))
        yield MetricSection("Generation", "greedy replies to short prompts", metrics)


def _tasks(results: Figures) -> Iterator[MetricSection]:
    for name, figures in results.get("tasks", {}).items():
        if "accuracy" not in figures:
            continue
        metrics = [_metric("accuracy", figures, "accuracy")]
        if "difference" in figures:
            difference = _metric("minus the teacher's", figures, "difference", "{:+.1%}".format)
            metrics.append(difference._replace(kept=ScoreKept.of(figures)))
        if "ended" in figures:
            metrics.append(_metric("replies that end", figures, "ended"))
        how = f"by {_MATCHES[figures['match']]}" if "match" in figures else f"{figures['shots']}-shot"
        yield MetricSection(name, f"{counted(figures['questions'], 'question')}, {how}", metrics)


def _lm_eval(results: Figures) -> Iterator[MetricSection]:
    for name, figures in results.get("lm_eval", {}).items():
        metrics = []
        for key, estimate in figures.items():
            if isinstance(estimate, dict) and "value" in estimate and not key.startswith(("teacher_", KEPT)):
                metrics.append(_metric(key, figures, key, "{:.4f}".format))
                if figures.get(KEPT + key):
                    metrics.append(_metric(f"share of {key} kept", figures, KEPT + key))
                for flag in FLAGS:
                    if (flagged := figures.get("flags", {}).get(flag.name, {})).get(KEPT + key):
                        metrics.append(_metric(f"by the {flag.title}", flagged, KEPT + key, is_breakdown=True))
        yield MetricSection(f"{name}, by lm-eval", "", metrics)


def _metric(name: str, figures: Figures, key: str, style: Style = _PERCENT, is_breakdown: bool = False) -> Metric:
    """Read the estimate under `key`, and the teacher's beside it."""
    theirs = figures.get(f"teacher_{key}")
    readings = Reading.of(figures[key], style), Reading.of(theirs, style) if theirs else None
    return Metric(name, *readings, inside_windows=fits_windows(figures), is_breakdown=is_breakdown)


def fits_windows(figures: Figures) -> bool:
    """Whether the texts behind these figures are so short that no window dropped a token."""
    return bool(figures.get("inside_windows"))


def percent(share: float) -> str:
    return f"{share:.1%}" if share < 0.095 else f"{share:.0%}"


def nats(value: float) -> str:
    return f"{value:.4f}" if value < 0.01 else f"{value:.3f}"


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _perplexity(value: float) -> str:
    return f"{value:.2f}" if value < 100_000 else f"{value:.1e}"
