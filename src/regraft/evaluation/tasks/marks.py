"""How a model did on a task."""

from dataclasses import dataclass

from regraft.evaluation.estimates import Estimate, proportion


@dataclass(frozen=True)
class Marks:
    correct: list[bool]
    # For multiple choice, the mean of -log p(right choice | one of the choices). It moves smoothly, so it can rank
    # models that a few hundred right and wrong answers cannot.
    loss: float | None = None

    @property
    def accuracy(self) -> Estimate:
        return proportion(sum(self.correct), len(self.correct))
