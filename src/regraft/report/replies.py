"""Which of the replies to long prompts are shown, with the hybrid's beside the teacher's."""

from collections import Counter
from typing import NamedTuple

from regraft.data.facts import Question
from regraft.evaluation.long.questions import TASKS
from regraft.report.readings import Figures, counted, fits_windows

_SHOWN = 6
_MOST = {"lost": 4, "gained": 1}


class Reply(NamedTuple):
    text: str
    found: list[bool]
    """For each answer."""

    @property
    def mark(self) -> str:
        if len(self.found) > 1:
            return f"{sum(self.found)} of {len(self.found)}"
        return "right" if self.found[0] else "wrong"


class Exchange(NamedTuple):
    task: str
    length: int
    inside_windows: bool
    question: str
    answers: list[str]
    hybrid: Reply
    teacher: Reply

    @property
    def outcome(self) -> str:
        """A question with several answers is lost if any one is, whatever others it gains."""
        changes = {ours - theirs for ours, theirs in zip(self.hybrid.found, self.teacher.found, strict=True)}
        return "lost" if -1 in changes else "gained" if 1 in changes else "same"


class Selection(NamedTuple):
    exchanges: list[Exchange]
    method: str
    """How they were picked, in words."""


def exchanges(suite: Figures) -> list[Exchange]:
    """From the longest contexts down, and within a length one of each task in turn."""
    untested = {tally["length"] for tally in suite["by_length"] if fits_windows(tally)}
    turns, ranked = Counter[tuple[int, str, str]](), []
    for each in (_exchange(reply, reply["length"] in untested) for reply in suite["replies"]):
        turns[kind := (each.length, each.task, each.outcome)] += 1
        ranked.append((-each.length, turns[kind], each))
    return [each for *_, each in sorted(ranked, key=lambda entry: entry[:2])]


def long_replies(quality: Figures) -> Selection | None:
    """Lost answers first, then a gained one, then questions on which the two models got the same marks."""
    if not (suite := quality.get("long_suite")):
        return None
    asked, picked, shares = exchanges(suite), list[Exchange](), []
    for outcome, words in (("lost", "that lost an answer"), ("gained", "that gained one"), ("same", "marked alike")):
        alike = [each for each in asked if each.outcome == outcome]
        taken = alike[: _MOST.get(outcome, _SHOWN - len(picked))]
        picked += taken
        shares += [f"{len(taken)} of the {len(alike):,} {words}"] * bool(alike)
    none_lost = "" if picked[0].outcome == "lost" else "No answer was lost. "
    method = (
        f"{none_lost}Of {counted(len(asked), 'question')} at all lengths, these are {', then '.join(shares)}. "
        "Each kind is taken from the longest contexts first, one task after another, so this is not a random sample."
    )
    return Selection(picked, method)


def _exchange(reply: Figures, inside_windows: bool) -> Exchange:
    # Marking asks only whether a reply was begun for the model, as it is in every task but one.
    opening = "" if reply["task"] == "facts" else "…"
    question = Question(reply["task"], reply["question"], tuple(reply["answers"]), opening)
    hybrid, teacher = (Reply(reply[key].strip(), question.found(reply[key])) for key in ("reply", "teacher_reply"))
    task = TASKS[question.task]
    return Exchange(task, reply["length"], inside_windows, question.text, reply["answers"], hybrid, teacher)
