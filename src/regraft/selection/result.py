"""What a search found: the contents of scores.json."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from regraft.perf.goal import Goal
from regraft.plan.ranges import format_ranges
from regraft.schema import Record

# A key's digits are few of a text's tokens, yet a model that loses them has lost what attention is for.
RECALL_WEIGHT = 0.1


class Score(BaseModel):
    """KL(teacher ‖ model) in nats a token: over text, and over the tokens of keys that are asked back."""

    kl: float
    recall_kl: float

    @property
    def damage(self) -> float:
        return self.kl + RECALL_WEIGHT * self.recall_kl


class Candidate(Score):
    """A layout, measured on held-out rows with no training but what the search gives its new mixers."""

    name: str
    layers: list[str]
    """Each layer's mixer."""
    cached_tokens: list[list[int | None]] = []
    """By layer and KV head, as `surgery.heads.cached_tokens` counts them. Earlier releases did not record it."""
    predicted_speedup: float
    cache_ratio: float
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
    """Run forward only, counted once for each layout that they were run through."""
    trained_tokens: int = 0
    generated_tokens: int = 0
    seconds: float = 0


class SearchResult(Record):
    format_version: Literal[1] = 1
    method: str
    goal: Goal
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
        width = max(len(candidate.name) for candidate in self.candidates)
        lines = [f"  {'candidate':<{width}}  speed-up  cache      KL  recall KL  full attention"]
        for each in sorted(self.candidates, key=lambda candidate: candidate.predicted_speedup):
            full = format_ranges(layer for layer, label in enumerate(each.layers) if label == "attention")
            figures = f"{each.predicted_speedup:7.2f}×  {each.cache_ratio:5.0%}  {each.kl:6.3f}  {each.recall_kl:9.3f}"
            lines.append(f"{'*' if each.chosen else ' '} {each.name:<{width}}  {figures}  {full or 'none'}")
        timed = "" if self.decode_speedup is None else f" Timed, it is {self.decode_speedup:.2f}×."
        setting = f"batch {self.goal.batch} and {self.goal.context:,} tokens"
        return "\n".join([*lines, f"* is chosen. Speed-ups are predicted for {setting}.{timed}", *self.notes])
