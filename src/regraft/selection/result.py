"""What a search found: the contents of scores.json."""

import math
from typing import Any, Literal

from pydantic import BaseModel, Field

from regraft.perf.goal import Goal
from regraft.plan.ranges import format_ranges
from regraft.schema import Record
from regraft.terminal import format_table

# The answers are few of a text's tokens, yet a model that loses them has lost what attention is for.
RECALL_WEIGHT = 0.1


class Score(BaseModel):
    """KL(teacher ‖ model) in nats a token: over text, and over the answers to questions on it."""

    kl: float
    recall_kl: float

    @property
    def damage(self) -> float:
        return self.kl + RECALL_WEIGHT * self.recall_kl

    def over(self, bound: "Score") -> float:
        """Return how many times the bound this is, in whichever KL comes nearer to it or passes it further."""
        return max(self.kl / bound.kl, self.recall_kl / bound.recall_kl)


class TaskTrial(BaseModel):
    """A layout's replies to the questions of one task that layouts are chosen on."""

    questions: int
    teacher_right: int
    lost: int
    gained: int
    kl: float
    """On the teacher's replies."""
    estimated_kept: float
    """A cautious estimate of the share of the score that is kept, from this trial and those near it."""

    def __str__(self) -> str:
        changes = f"loses {self.lost:,} and gains {self.gained:,} of the teacher's {self.teacher_right:,} answers"
        return f"{changes}, at a KL of {self.kl:.2g} ({self.kept_in_words} kept, by a cautious estimate)"

    @property
    def kept_in_words(self) -> str:
        """It is rounded down, so that a share just under the aim does not read as reaching it."""
        return f"{math.floor(1000 * self.estimated_kept) / 10:g}%"


class Candidate(Score):
    """A layout, measured on held-out rows with no training but what the search gives its new mixers."""

    name: str
    layers: list[str]
    """Each layer's mixer."""
    cached_tokens: list[list[int | None]] = []
    """By layer and KV head, as `surgery.heads.cached_tokens` counts them. Earlier releases did not record it."""
    predicted_speedup: float
    cache_ratio: float
    tasks: list[TaskTrial] = []
    """Under --keep, for each task in the order given. Both KLs are then on the teacher's replies."""
    meets_goal: bool
    baseline: bool = False
    """Whether its full attention is evenly spaced."""
    chosen: bool = False


class FrontierPoint(BaseModel):
    """The best layout at some size, by the search's estimate. It has not been measured."""

    cache_ratio: float
    predicted_speedup: float
    estimated_kl: float


class Effort(BaseModel):
    scored_tokens: int = 0
    """Tokens that were read without training. Each counts once for every layout that read it."""
    trained_tokens: int = 0
    generated_tokens: int = 0
    seconds: float = 0

    def __add__(self, other: "Effort") -> "Effort":
        return Effort(**{name: value + getattr(other, name) for name, value in self})


class SearchResult(Record):
    format_version: Literal[1] = 1
    method: str
    goal: Goal
    floor: Score | None = None
    """The KLs to stay within, if no aim was given."""
    score_meaning: str
    layer_scores: list[float | None]
    """The harm of converting each layer; None where it was not scored."""
    candidates: list[Candidate]
    frontier: list[FrontierPoint] = Field(default_factory=list)
    """From the smallest KV cache up. The estimates are scaled so that the chosen candidate's is its measured KL."""
    surgery: dict[str, Any]
    """Turns the model into the chosen candidate."""
    decode_speedup: float | None = None
    notes: list[str] = Field(default_factory=list)
    effort: Effort

    @property
    def chosen(self) -> Candidate:
        return next(candidate for candidate in self.candidates if candidate.chosen)

    def __str__(self) -> str:
        rows = [
            [
                "",
                "candidate",
                "speed-up",
                "cache",
                "KL",
                "recall KL",
                "kept" if self.goal.keep else "",
                "full attention",
            ]
        ]
        for each in sorted(self.candidates, key=lambda candidate: candidate.predicted_speedup):
            full = format_ranges(layer for layer, label in enumerate(each.layers) if label == "attention")
            figures = (
                f"{each.predicted_speedup:.2f}×",
                f"{each.cache_ratio:.0%}",
                f"{each.kl:.3f}",
                f"{each.recall_kl:.3f}",
                ", ".join(task.kept_in_words for task in each.tasks),
            )
            rows.append(["*" if each.chosen else "", each.name, *figures, full or "none"])
        key = f"* is chosen. Speed-ups are predicted for batch {self.goal.batch} and {self.goal.context:,} tokens."
        if self.decode_speedup is not None:
            key += f" Timed, it is {self.decode_speedup:.2f}×."
        return "\n".join([format_table(rows, right=range(2, 7)), key, *self.notes])
