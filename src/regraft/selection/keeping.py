"""`--keep`: judges layouts by their replies to the user's own questions."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from regraft.evaluation.asking import Marks
from regraft.evaluation.comparison import FEWEST_ANSWERS
from regraft.evaluation.requests import Reply
from regraft.selection.context import SearchContext
from regraft.selection.losses import Changes, estimated_loss
from regraft.selection.menu import Layout
from regraft.selection.own_tasks import OwnTasks
from regraft.selection.problem import MOST_TASK_TRIALS
from regraft.selection.result import Score, TaskTrial
from regraft.selection.saved import TrialChanges, check_result
from regraft.selection.trials import Ruling
from regraft.surgery.blueprint import Blueprint
from regraft.terminal import say_once

_LEAST_LOG = -100.0  # of a probability, since a generation config may rule a token out


class KeptShare:
    """Accepts a layout that is estimated to keep the share `keep` of every task's score."""

    resolution = 1.15  # the counts cannot tell finer steps apart
    most_trials: float = MOST_TASK_TRIALS - 1

    def __init__(self, context: SearchContext, own: OwnTasks, keep: float) -> None:
        self._context, self._own, self._keep = context, own, keep

    def rule(self, layouts: Sequence[Layout]) -> dict[Layout, Ruling]:
        found = [self._trial(layout, number) for number, layout in enumerate(layouts, 1)]
        by_task = list(zip(*found, strict=True))
        return {layout: self._ruling(trial, by_task) for layout, trial in zip(layouts, found, strict=True)}

    def validate(self, student: Blueprint) -> Score:
        return _score(self._changes(student, "trained"))

    def _ruling(self, trial: Sequence[Changes], by_task: Sequence[Sequence[Changes]]) -> Ruling:
        tasks = [
            TaskTrial(
                questions=each.questions,
                teacher_right=round(each.teacher_score),
                lost=len(each.lost),
                gained=len(each.gained),
                kl=each.kl,
                estimated_kept=1 - estimated_loss(each, trials),
            )
            for each, trials in zip(trial, by_task, strict=True)
        ]
        summary = "; ".join(f"{parts.name} {task}" for parts, task in zip(self._own.tasks, tasks, strict=True))
        loss = 1 - min(task.estimated_kept for task in tasks)
        return Ruling(_score(trial), (loss / (1 - self._keep)) ** 2, summary, tasks)

    def _trial(self, layout: Layout, number: int) -> list[Changes]:
        """Ask the layout's hybrid, unless the journal has its changes. Those serve any other --keep too."""
        context, key = self._context, f"questions {layout}"
        if (entry := context.journal.read(key)) is None:
            changes = self._changes(context.student(layout), f"trial {number}")
            tokens = sum(each.trials.tokens for each in self._own.tasks)
            entry = context.journal.write(key, [{"tasks": [each.model_dump() for each in changes]}, tokens, 0])
            context.spend(tokens)
        check_result(entry[0], TrialChanges, context.journal.folder)
        return list(TrialChanges(**entry[0]).tasks)

    def _changes(self, student: Blueprint, name: str) -> list[Changes]:
        parts = [each.trials for each in self._own.tasks]
        teachers = [self._own.teacher_marks(part) for part in parts]
        marks = self._own.marks(student, name, [part.task for part in parts])
        return [changes(part.task.name, *pair) for part, *pair in zip(parts, marks, teachers, strict=True)]


def changes(name: str, ours: Marks, teacher: Marks) -> Changes:
    if sum(teacher.scores(teacher)) < FEWEST_ANSWERS and any(mark.score is not None for mark in teacher.each):
        say_once(f"{name}: the teacher finds too few answers to choose by, so the trials count agreement with it.")
        ours, teacher = (Marks([mark._replace(score=None) for mark in marks.each]) for marks in (ours, teacher))
    scores = list(enumerate(zip(ours.scores(teacher), teacher.scores(teacher), strict=True)))
    pairs = zip(ours.each, teacher.each, strict=True)
    return Changes(
        questions=len(scores),
        teacher_score=sum(theirs for _, (_, theirs) in scores),
        lost=tuple(at for at, (own, theirs) in scores if own < theirs),
        gained=tuple(at for at, (own, theirs) in scores if own > theirs),
        kl=fmean(kl for own, theirs in pairs for kl in step_kls(own.written, theirs.written)),
    )


def step_kls(ours: Reply, teacher: Reply) -> Iterator[float]:
    """Yield KL(teacher ‖ ours) at each step that follows the same tokens in both, so up to where the replies part.

    A reply records only its likeliest tokens. One that it lacks is taken to be as near to the other reply's
    probability as it can be. Each term p log(p / q) − p + q is positive, so the sum is a lower bound.
    """
    for own, theirs, q, p in zip(ours.tokens, teacher.tokens, ours.likeliest, teacher.likeliest, strict=False):
        least_p, least_q = min(p.values()), min(q.values())
        pairs = [(p[token], q.get(token, min(p[token], least_q))) for token in p]
        pairs += [(min(q[token], least_p), q[token]) for token in q if token not in p]
        finite = ((max(one, _LEAST_LOG), max(other, _LEAST_LOG)) for one, other in pairs)
        yield max(sum(math.exp(one) * (one - other - 1) + math.exp(other) for one, other in finite), 0)
        if own != theirs:
            return


def _score(trial: Sequence[Changes]) -> Score:
    kl = fmean(each.kl for each in trial)
    return Score(kl=kl, recall_kl=kl)
