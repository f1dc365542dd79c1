"""What every report leads with: the share of the teacher's score that is kept at long context, and how sure that is."""

import math
import shlex
from typing import NamedTuple

from regraft.evaluation.metrics import Figures, Reading, counted, fits_windows

# An interval that reaches further than this from its estimate cannot tell a sound hybrid from a damaged one.
_WIDEST_MARGIN = 0.05
# About how many answers the teacher must find for that margin, if the two models differ on one in seven.
_ENOUGH_ANSWERS = 300
_MOST_QUESTIONS = 2000


class Verdict(NamedTuple):
    share: str | None
    """The share of the score that is kept, or None if the questions give none that can be trusted."""
    claim: str
    """What follows the share in its sentence, or a whole sentence where there is no share."""
    evidence: str
    reading: str
    """What may be concluded."""
    command: str | None
    """The evaluation that would settle the question, if it is open."""

    @property
    def headline(self) -> str:
        return f"{self.share} {self.claim}" if self.share else self.claim


def verdict(quality: Figures, wanted: int, model: str, teacher: str) -> Verdict:
    """Judge a hybrid that was made for a context of `wanted` tokens. `model` and `teacher` go into the command.

    Only the suite's longest length counts. A hybrid loses less in shorter contexts, which would flatter it.
    """
    lengths = quality.get("long_suite", {}).get("by_length")
    if not lengths:
        reading = "Recall from far back is what a hybrid loses first."
        settling = _eval_command(model, teacher, wanted, 2 * _ENOUGH_ANSWERS)
        return Verdict(None, "No question was asked at long context.", "", reading, settling)

    tally = lengths[-1]
    length, questions = tally["length"], tally["questions"]
    reading, settled = _conclusion(tally)
    if length < wanted:
        reading += f" The goal is {wanted:,} tokens, where a hybrid loses more, and no question was asked there."
    settling = _eval_command(model, teacher, max(length, wanted), _questions_needed(tally))
    command = None if settled and length >= wanted else settling

    scores = f"the hybrid scores {tally['score']['value']:.0%} and the teacher {tally['teacher_score']['value']:.0%}"
    changes = f"{counted(tally['lost'], 'answer')} lost and {tally['gained']:,} gained"
    evidence = f"{changes}, on {counted(questions, 'question')} in {counted(tally['contexts'], 'context')}: {scores}."
    if fits_windows(tally):
        claim = f"The questions at {length:,} tokens test nothing of the windows."
        return Verdict(None, claim, evidence, reading, command)
    if not tally["kept"]:
        claim = f"At {length:,} tokens the teacher finds too few answers for a share of its score."
        return Verdict(None, claim, evidence, reading, command)
    kept = Reading.of(tally["kept"])
    interval = f" (95% interval {kept.interval})" if kept.interval else ""
    claim = f"of the teacher’s score is kept at {length:,} tokens{interval}."
    return Verdict(kept.value, claim, evidence, reading, command)


def _conclusion(tally: Figures) -> tuple[str, bool]:
    """Return what may be concluded, and whether the questions were enough to settle it."""
    kept = tally["kept"]
    if fits_windows(tally):
        return "Their contexts fit inside every window, so no token was dropped.", False
    if not kept:
        return "So these questions cannot tell whether the hybrid has lost anything.", False
    if kept["low"] is None:
        return "One context gives no interval, so this is too little to tell.", False
    is_narrow = max(kept["value"] - kept["low"], kept["high"] - kept["value"]) <= _WIDEST_MARGIN
    if kept["high"] < 1:
        but = "" if is_narrow else ", but the interval is too wide to tell by how much"
        return f"The hybrid is worse than its teacher here{but}.", is_narrow
    if not is_narrow:
        return "The interval is too wide to tell whether the hybrid matches its teacher.", False
    if kept["low"] >= 1:
        return "On these tasks the hybrid is no worse than its teacher.", True
    return f"On these tasks the hybrid loses at most {math.ceil(100 * (1 - kept['low']))}% of the score.", True


def _questions_needed(tally: Figures) -> int:
    """Return a number of questions, in round hundreds, that at least halves the interval."""
    for_answers = _ENOUGH_ANSWERS / max(tally["teacher_score"]["value"], _ENOUGH_ANSWERS / _MOST_QUESTIONS)
    return 100 * math.ceil(max(for_answers, 4 * tally["questions"]) / 100)


def _eval_command(model: str, teacher: str, length: int, limit: int) -> str:
    flags = ["--teacher", teacher, "--task", f"long={length}", "--limit", str(limit)]
    return shlex.join(["regraft", "eval", model, *flags])
