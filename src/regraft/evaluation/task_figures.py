"""A task's figures as JSON: accuracy, how it compares with the teacher's, and the replies to a user's own."""

from statistics import median_high
from typing import Any

from regraft.evaluation.asking import Marks
from regraft.evaluation.estimates import difference, side_by_side
from regraft.evaluation.panel import Panel, PanelMarks
from regraft.evaluation.tasks import ChoiceTask, Task


def task_figures(task: Task | ChoiceTask, panel: Panel, marks: PanelMarks) -> dict[str, Any]:
    ours, theirs, _ = marks
    lengths = [mark.length for mark in ours.each]
    figures = panel.figures(marks, "accuracy", median_high(lengths))
    figures |= {"texts": len({mark.text for mark in ours.each}), "shots": task.shots, "longest_text": max(lengths)}
    if theirs is not None and "accuracy" in figures:
        texts = [ours.each[at].text for at in ours.counted]
        figures["difference"] = difference(ours.scores(theirs), theirs.scores(theirs), texts).to_json()
    if isinstance(task, Task) and task.match:
        figures |= {"match": task.match, "replies": _replies(task, ours, theirs)}
    elif isinstance(task, Task):
        ended = [mark.ended for mark in theirs.each] if theirs else None
        figures |= side_by_side("ended", [mark.ended for mark in ours.each], ended)
    return figures


def _replies(task: Task, ours: Marks, theirs: Marks | None) -> list[dict[str, Any]]:
    replies = []
    for at, (question, mark) in enumerate(zip(task.questions, ours.each, strict=True)):
        reply: dict[str, Any] = {"row": question.row, "question": question.text, "answers": question.answers}
        reply |= {"reply": mark.reply, "correct": None if mark.score is None else bool(mark.score)}
        if theirs is not None:
            teacher = theirs.each[at]
            is_lost = mark.score_beside(teacher) < teacher.score_beside(teacher)
            reply["teacher_reply"] = teacher.reply
            reply["teacher_correct"] = None if teacher.score is None else bool(teacher.score)
            reply["lost"] = is_lost and (mark.score is not None or not task.has_answers)
        replies.append(reply)
    return replies
