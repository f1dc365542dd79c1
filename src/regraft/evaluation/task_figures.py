"""A task's figures as JSON: accuracy, the share of the teacher's that is kept, and the replies to a user's own."""

from typing import Any

from regraft.evaluation.asking import Marks
from regraft.evaluation.estimates import clustered_ratio, difference, side_by_side
from regraft.evaluation.tasks import ChoiceTask, Task


def task_figures(task: Task | ChoiceTask, ours: Marks, theirs: Marks | None) -> dict[str, Any]:
    figures: dict[str, Any] = {"questions": len(ours.correct), "shots": task.shots, "longest_text": ours.longest_text}
    figures |= side_by_side("accuracy", ours.correct, None if theirs is None else theirs.correct)
    if isinstance(task, Task) and not task.match:
        figures |= side_by_side("ended", ours.ended, None if theirs is None else theirs.ended)
    if theirs is not None:
        figures |= _paired(ours.correct, theirs.correct)
    if isinstance(task, Task) and task.match:
        figures |= {"match": task.match, "replies": _replies(task, ours, theirs)}
    return figures


def _paired(ours: list[bool], theirs: list[bool]) -> dict[str, Any]:
    kept, pairs = None, list(zip(ours, theirs, strict=True))
    if any(theirs):
        each_alone = [(0, number) for number in range(len(pairs))]
        kept = clustered_ratio(ours, theirs, each_alone, at_most=len(theirs) / sum(theirs)).to_json()
    changes = {"lost": pairs.count((False, True)), "gained": pairs.count((True, False))}
    return {"difference": difference(ours, theirs).to_json(), "kept": kept, **changes}


def _replies(task: Task, ours: Marks, theirs: Marks | None) -> list[dict[str, Any]]:
    def marked(prefix: str, marks: Marks | None, at: int) -> dict[str, Any]:
        return {} if marks is None else {f"{prefix}reply": marks.replies[at], f"{prefix}correct": marks.correct[at]}

    return [
        {"row": each.row, "question": each.text, "answers": each.answers}
        | marked("", ours, at)
        | marked("teacher_", theirs, at)
        for at, each in enumerate(task.questions)
    ]
