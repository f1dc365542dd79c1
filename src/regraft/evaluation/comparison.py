"""How much of one model's score another keeps on the same questions, and how sure that is.

The interval is the score interval for a ratio of paired proportions (Nam and Blackwelder, 2002). With a answers that
both have, g that only ours has and l that only theirs has, a ratio φ is tested by

    z = (a + g − φ (a + l)) / √(d ((1 + φ) x + (a + g + l)(φ − 1))),

where x is the likeliest l under φ, and d is the design effect of questions that share a text. It stays wide when the
two models never differ, as an interval from the observed variance would not.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from regraft.evaluation.estimates import Estimate, Z, design_effect

FEWEST_ANSWERS = 5  # that the teacher must find, for a share of its score to mean anything
_BISECTIONS = 60


@dataclass(frozen=True)
class Comparison:
    questions: int
    lost: int
    """Questions on which our score is the lower."""
    gained: int
    both: float
    """The score that both earn. A question with several answers may earn part of a point."""
    only_ours: float
    only_theirs: float
    design_effect: float

    @classmethod
    def of(cls, ours: Sequence[float], theirs: Sequence[float], texts: Sequence[Hashable]) -> Self:
        """Compare scores from 0 to 1. `texts` names the text that each question is about."""
        we, they = np.array(ours, dtype=float), np.array(theirs, dtype=float)
        both = np.minimum(we, they)
        effect = design_effect(we - they * we.sum() / they.sum(), texts) if they.any() else 1.0
        scores = float(both.sum()), float((we - both).sum()), float((they - both).sum())
        return cls(len(we), int((we < they).sum()), int((we > they).sum()), *scores, effect)

    @property
    def teacher_total(self) -> float:
        return self.both + self.only_theirs

    @property
    def kept(self) -> Estimate | None:
        """Our score over theirs, or None if they find too few answers."""
        if self.teacher_total < FEWEST_ANSWERS:
            return None
        ratio = (self.both + self.only_ours) / self.teacher_total
        low = self._crossing(Z, 0.0, ratio)
        high = self._crossing(-Z, ratio, self.questions / self.teacher_total)
        return Estimate(ratio, low, high)

    @property
    def on_these_texts(self) -> Self:
        """The comparison that speaks only for other questions about the same texts."""
        return replace(self, design_effect=1.0)

    @property
    def differs(self) -> bool:
        """Whether the two scores are shown to differ, by McNemar's test with its continuity correction."""
        discordant = self.only_ours + self.only_theirs
        return abs(self.only_ours - self.only_theirs) - 1 > Z * math.sqrt(self.design_effect * discordant)

    def passes(self, share: float) -> bool:
        """Whether the whole interval is at or above `share`."""
        return self.teacher_total >= FEWEST_ANSWERS and (share <= 0 or self._z(share) >= Z)

    def fails(self, share: float) -> bool:
        """Whether the whole interval is below `share`."""
        return self.teacher_total >= FEWEST_ANSWERS and self._z(share) < -Z

    def more_questions(self, share: float) -> int | None:
        """Estimate how many more would settle `share`, if they went as these did. None if no number would."""
        if self.passes(share) or self.fails(share):
            return 0
        if not self.teacher_total or (share > 0 and abs(self._z(share)) < 1e-6):
            return None
        growth = max((Z / self._z(share)) ** 2 if share > 0 else 0, FEWEST_ANSWERS / self.teacher_total)
        return max(math.ceil(self.questions * (growth - 1)), 1)

    def to_json(self) -> dict[str, Any]:
        kept = self.kept
        return {"kept": kept and kept.to_json(), "lost": self.lost, "gained": self.gained, "pairs": asdict(self)}

    def _z(self, ratio: float) -> float:
        ours, total = self.both + self.only_ours, self.teacher_total + self.only_ours
        linear = self.teacher_total * ratio**2 - total - self.only_theirs
        constant = self.only_theirs * (1 - ratio) * total
        lost = (math.sqrt(max(linear**2 - 4 * (1 + ratio) * constant, 0)) - linear) / (2 * (1 + ratio))
        variance = self.design_effect * ((1 + ratio) * lost + total * (ratio - 1))
        return (ours - ratio * self.teacher_total) / math.sqrt(max(variance, 1e-12))

    def _crossing(self, z: float, low: float, high: float) -> float:
        """Return the ratio between `low` and `high` at which the statistic, which only falls, comes nearest to `z`."""
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if self._z(middle) > z else (low, middle)
        return low if z > 0 else high


def answers_needed(share: float) -> int | None:
    """Return how many of the teacher's answers show `share` if none is lost. No number shows that all are kept."""
    return None if share >= 1 else max(math.ceil(Z**2 * share / (1 - share)), FEWEST_ANSWERS)
