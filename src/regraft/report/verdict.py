"""What a report opens with: the verdict, what it leaves unasked, and the command that would settle it."""

import shlex
from typing import NamedTuple

from regraft.evaluation.gate import gate_lines
from regraft.evaluation.metrics import Figures
from regraft.evaluation.verdict import Verdict, verdict

_USUAL_QUESTIONS = 600
_UNASKED = Verdict("No question was asked at long context.", "Recall from far back is what a hybrid loses first.")


class Opening(NamedTuple):
    verdict: Verdict
    aim: str
    """Whether the share of the score that the run was asked to keep is shown."""
    command: str | None
    """The evaluation that would settle the matter, if it is open."""


def opening(quality: Figures, wanted: int, model: str, teacher: str) -> Opening:
    """Judge a hybrid that was made for a context of `wanted` tokens. `model` and `teacher` go into the command."""
    found = verdict(quality) or _UNASKED
    gate, unsettled = quality.get("fail_under"), "FAILED" if found.is_lost else "UNSETTLED"
    aim = " ".join(map(str.strip, gate_lines(gate, "the hybrid", unsettled))) if gate else ""
    if found.is_lost or quality.get("tasks"):
        return Opening(found, aim, None)

    longest = max((tally["length"] for tally in quality.get("long_suite", {}).get("by_length", [])), default=0)
    if 0 < longest < wanted:
        unasked = f"The goal is {wanted:,} tokens, where a hybrid loses more, and no question was asked there."
        found = found._replace(reading=f"{found.reading} {unasked}")
    if longest >= wanted and not found.questions_needed:
        return Opening(found, aim, None)
    limit = found.questions_needed or _USUAL_QUESTIONS
    flags = ["--teacher", teacher, "--task", f"long={max(longest, wanted)}", "--limit", str(limit)]
    return Opening(found, aim, shlex.join(["regraft", "eval", model, *flags]))
