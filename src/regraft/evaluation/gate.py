"""`--fail-under`: whether a model is shown to keep enough of its teacher's score, on every task that has one."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from regraft.errors import UserError
from regraft.evaluation.comparison import Comparison, answers_needed
from regraft.evaluation.metrics import HARNESS_PREFIX, KEPT, Figures, counted, fits_windows

_MOST_QUESTIONS = 2000


class Finding(NamedTuple):
    outcome: Literal["shown", "lower", "unsettled", "inside_windows", "no_answers"]
    kept: Figures | None = None
    more_questions: int | None = None
    """About how many would settle it. None where no number is known to."""
    only_beyond_windows: bool = False
    """Whether this is about those of the task's questions whose texts outgrow the windows."""


def check_threshold(threshold: float, has_teacher: bool) -> None:
    if not 0 <= threshold <= 1:
        raise UserError(f"--fail-under is a share of the teacher's score from 0 to 1, such as 0.99, not {threshold:g}.")
    if not has_teacher:
        raise UserError("--fail-under compares scores with the teacher's. Add --teacher.")


def questions_to_ask(threshold: float) -> int:
    """Return a number of questions that leaves room for the teacher's wrong answers, and for a few that are lost."""
    return min(3 * (answers_needed(threshold) or _MOST_QUESTIONS), _MOST_QUESTIONS)


def judge(results: Figures, threshold: float, wants_long: bool = False) -> Figures:
    """Judge each task, and each length of the long-context suite. Only what is shown passes."""
    findings = dict(_findings(results, threshold))
    if wants_long and "long_suite" not in results:
        findings["long"] = Finding("no_answers")
    short = [name for name, finding in findings.items() if finding.outcome != "shown"]
    return {
        "threshold": threshold,
        "passed": bool(findings) and not short,
        "kept": {name: finding.kept and finding.kept["value"] for name, finding in findings.items()},
        "short": short,
        "findings": {name: finding._asdict() for name, finding in findings.items()},
    }


def gate_lines(gate: Figures, model: str, unsettled: str = "FAILED") -> list[str]:
    """Say whether the model passes, and why not on each task where it does not.

    `unsettled` heads a result that the questions show neither way.
    """
    goal = f"{100 * gate['threshold']:g}% of the teacher's score"
    if gate["passed"]:
        return [f"PASSED: {model} is shown to keep at least {goal} on {', '.join(gate['kept'])}."]
    findings = {name: Finding(**gate["findings"][name]) for name in gate["short"]}
    is_lower = any(each.outcome == "lower" for each in findings.values())
    claim = f"FAILED: {model} does not keep" if is_lower else f"{unsettled}: {model} is not shown to keep"
    return [f"{claim} {goal}.", *(f"  {name} {_reason(each)}" for name, each in findings.items())]


def _findings(results: Figures, threshold: float) -> Iterator[tuple[str, Finding]]:
    for tally in results.get("long_suite", {}).get("by_length", []):
        yield f"long={tally['length']}", _on_tally(tally, threshold)
    for name, tally in results.get("tasks", {}).items():
        yield name, _on_tally(tally, threshold)
    for name, figures in results.get("lm_eval", {}).items():
        for metric in (key.removeprefix(KEPT) for key in figures if key.startswith(KEPT)):
            kept, pairs = figures[KEPT + metric], figures["pairs"].get(metric)
            if fits_windows(figures):
                finding = Finding("inside_windows", kept)
            else:
                finding = _on_pairs(pairs, threshold) if pairs else _on_interval(kept, threshold)
            yield f"{HARNESS_PREFIX}{name} {metric}", finding


def _on_tally(tally: Figures, threshold: float) -> Finding:
    """Short questions must not make up for long ones, so those that outgrow the windows must also pass alone."""
    whole = _on_pairs(tally["pairs"], threshold)
    if whole.outcome == "lower" or "beyond_windows" not in tally:
        return whole
    if not tally["beyond_windows"]["questions"]:
        return Finding("inside_windows", tally["kept"])
    beyond = _on_pairs(tally["beyond_windows"]["pairs"], threshold)
    return whole if beyond.outcome == "shown" else beyond._replace(only_beyond_windows=True)


def _on_pairs(pairs: Figures, threshold: float) -> Finding:
    comparison = Comparison(**pairs)
    kept = comparison.to_json()["kept"]
    if comparison.passes(threshold) or comparison.fails(threshold):
        return Finding("shown" if comparison.passes(threshold) else "lower", kept, 0)
    return Finding("unsettled" if kept else "no_answers", kept, comparison.more_questions(threshold))


def _on_interval(kept: Figures | None, threshold: float) -> Finding:
    if kept is None:
        return Finding("no_answers")
    if kept["low"] is None or kept["low"] == kept["high"] or kept["low"] < threshold <= kept["high"]:
        return Finding("unsettled", kept)
    return Finding("shown" if kept["low"] >= threshold else "lower", kept, 0)


def _reason(finding: Finding) -> str:
    if finding.outcome == "inside_windows":
        return "tests nothing: its texts fit inside what the model sees exactly. Ask about longer ones."
    where = " on the texts that outgrow the windows" if finding.only_beyond_windows else ""
    if finding.kept is None:
        found = f"cannot be judged: the teacher finds too few answers{where}."
    else:
        value, low, high = (finding.kept[key] for key in ("value", "low", "high"))
        interval = "" if low is None else f" [{_rounded_down(low)}, {_rounded_down(high)}]"
        found = f"keeps {_rounded_down(value)}{interval}{where}."
    if finding.outcome == "lower":
        return found
    if finding.more_questions is None:
        return f"{found} No number of questions like these is known to settle it."
    return f"{found} About {counted(finding.more_questions, 'more question')} like these would settle it."


def _rounded_down(share: float) -> str:
    """A share just under the threshold must not read as reaching it."""
    return f"{math.floor(round(1000 * share, 6)) / 10:g}%"
