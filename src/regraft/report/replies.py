"""Which of the replies to long prompts are shown, with the hybrid's beside the teacher's."""

from collections import Counter
from typing import NamedTuple

from regraft.evaluation.long.questions import TASKS
from regraft.evaluation.metrics import Figures, counted, fits_windows

_SHOWN = 6
_MOST = {"lost": 4, "gained": 1}


class MarkedReply(NamedTuple):
    text: str
    found: int
    """How many of the question's answers it has."""
    answers: int

    @property
    def is_right(self) -> bool:
        return self.found == self.answers

    @property
    def mark(self) -> str:
        if self.answers > 1:
            return f"{self.found} of {self.answers}"
        return "right" if self.found else "wrong"


class Exchange(NamedTuple):
    task: str
    length: int
    inside_windows: bool
    question: str
    answers: list[str]
    hybrid: MarkedReply
    teacher: MarkedReply

    @property
    def change(self) -> str:
        if self.hybrid.found == self.teacher.found:
            return "same"
        return "lost" if self.hybrid.found < self.teacher.found else "gained"


class ShownReplies(NamedTuple):
    exchanges: list[Exchange]
    method: str
    """How they were picked, in words."""


def exchanges(suite: Figures) -> list[Exchange]:
    """Order the questions from the longest contexts down and, within a length, one of each task in turn."""
    untested = {tally["length"] for tally in suite["by_length"] if fits_windows(tally)}
    turns, ranked = Counter[tuple[int, str, str]](), []
    for each in (_exchange(reply, reply["length"] in untested) for reply in suite["replies"]):
        kind = each.length, each.task, each.change
        turns[kind] += 1
        ranked.append((-each.length, turns[kind], each))
    return [each for *_, each in sorted(ranked, key=lambda entry: entry[:2])]


def long_replies(quality: Figures) -> ShownReplies | None:
    """Pick lost answers first, then a gained one, then questions on which the two models got the same marks."""
    if "long_suite" not in quality:
        return None
    asked, picked, shares = exchanges(quality["long_suite"]), list[Exchange](), []
    for change, words in (("lost", "that lost an answer"), ("gained", "that gained one"), ("same", "marked alike")):
        alike = [each for each in asked if each.change == change]
        taken = alike[: _MOST.get(change, _SHOWN - len(picked))]
        picked += taken
        if alike:
            shares.append(f"{len(taken)} of the {len(alike):,} {words}")
    none_lost = "" if picked[0].change == "lost" else "No answer was lost. "
    method = (
        f"{none_lost}Of {counted(len(asked), 'question')} at all lengths, these are {', then '.join(shares)}. "
        "Each kind is taken from the longest contexts first, one task after another, so this is not a random sample."
    )
    return ShownReplies(picked, method)


def _exchange(reply: Figures, inside_windows: bool) -> Exchange:
    count = len(reply["answers"])
    hybrid, teacher = (
        MarkedReply(reply[f"{prefix}reply"].strip(), round(count * reply[f"{prefix}score"]), count)
        for prefix in ("", "teacher_")
    )
    question = reply["question"], reply["answers"]
    return Exchange(TASKS[reply["task"]], reply["length"], inside_windows, *question, hybrid, teacher)
