"""`--fail-under`: whether a model keeps enough of its teacher's score on every task that has one."""

import math
from collections.abc import Iterator

from regraft.errors import UserError
from regraft.evaluation.harness import KEPT, PREFIX
from regraft.evaluation.metrics import Figures
from regraft.evaluation.task_list import TaskList


def check_threshold(threshold: float, tasks: TaskList, has_teacher: bool) -> None:
    if not 0 <= threshold <= 1:
        raise UserError(f"--fail-under is a share of the teacher's score from 0 to 1, such as 0.99, not {threshold:g}.")
    if not has_teacher:
        raise UserError("--fail-under compares scores with the teacher's. Add --teacher.")
    if not tasks.has_scores:
        raise UserError("--fail-under needs a task with a score. Add --task long, a benchmark, or --task NAME=FILE.")


def verdict(results: Figures, threshold: float, tasks: TaskList) -> Figures:
    """Judge each task, and each length of the long-context suite. A share that could not be measured falls short."""
    kept = dict(_shares(results))
    if "long" in tasks.built_in and "long_suite" not in results:
        kept["long"] = None
    short = [name for name, share in kept.items() if share is None or share < threshold]
    return {"threshold": threshold, "passed": bool(kept) and not short, "kept": kept, "short": short}


def verdict_lines(results: Figures) -> Iterator[str]:
    """Say for each model whether it passes, and on which tasks it falls short."""
    if "fail_under" not in results:
        return
    for found in results.get("models", [results]):
        gate, model = found["fail_under"], found.get("model", "The model")
        goal = f"{100 * gate['threshold']:g}% of the teacher's score"
        if gate["passed"]:
            yield f"PASSED: {model} keeps at least {goal} on {', '.join(gate['kept'])}."
        else:
            short = "; ".join(f"{task} {_shortfall(gate['kept'][task])}" for task in gate["short"])
            yield f"FAILED: {model} does not keep {goal}: {short or 'no share could be measured'}."


def _shortfall(share: float | None) -> str:
    """The share is rounded down, so that one just under the threshold does not read as reaching it."""
    return "has no share to measure" if share is None else f"keeps {math.floor(round(1000 * share, 6)) / 10:g}%"


def _shares(results: Figures) -> Iterator[tuple[str, float | None]]:
    def value(estimate: Figures | None) -> float | None:
        return None if estimate is None else estimate["value"]

    for at in results.get("long_suite", {}).get("by_length", []):
        yield f"long={at['length']}", value(at["kept"])
    for name, figures in results.get("tasks", {}).items():
        yield name, value(figures["kept"])
    for name, figures in results.get("lm_eval", {}).items():
        for key in (key for key in figures if key.startswith(KEPT)):
            yield f"{PREFIX}{name} {key.removeprefix(KEPT)}", value(figures[key])
