"""What the user's own tasks have shown, in notes. OUT may be published, so a task is known by its number."""

from collections.abc import Sequence

from regraft.evaluation.comparison import Comparison
from regraft.evaluation.metrics import Figures
from regraft.report.record import StepReport


def falls_short(quality: Figures) -> bool:
    """Whether a held-out task has kept less than --keep, by the count alone."""
    gate = quality.get("fail_under", {})
    return any(kept is not None and kept < gate["threshold"] for kept in gate.get("kept", {}).values())


def notes_on_trials(steps: Sequence[StepReport], quality: Figures) -> list[str]:
    """Say what --keep chose on, and whether the held-out questions disagree."""
    chosen = next((step.search.chosen for step in reversed(steps) if step.search), None)
    if chosen is None or not chosen.tasks:
        return []
    names = ["it"] if len(chosen.tasks) == 1 else [f"task {number}" for number in range(1, len(chosen.tasks) + 1)]
    found = "; ".join(f"{name} {task}" for name, task in zip(names, chosen.tasks, strict=True))
    notes = [f"On the questions that this size was chosen on, {found}."]
    if chosen.meets_goal and falls_short(quality):
        notes.append(
            "The held-out questions disagree: they keep less than --keep. Go by them, and take a larger cache."
        )
    return notes


def held_out_finding(number: int, comparison: Comparison, keep: float | None) -> str:
    """Say what the held-out questions of one task show."""
    kept, changes = comparison.kept, f"{comparison.lost:,} lost and {comparison.gained:,} gained"
    found = f"On the {comparison.questions:,} held-out questions of task {number}, with {changes},"
    if kept is None:
        return f"{found} the teacher finds too few answers for a share of its score."
    found += f" {kept.value:.1%} of the score is kept ({kept.low:.1%}–{kept.high:.1%})."
    if keep is None or comparison.passes(keep):
        return found
    if comparison.fails(keep):
        return f"{found} That is less than --keep {keep:g}."
    return f"{found} That does not {'show' if kept.value >= keep else 'reach'} --keep {keep:g}."
