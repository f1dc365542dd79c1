"""What the training loop asks of a stage that descends a gradient."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from regraft.data.stream import TokenStream
from regraft.training.config import Hardware
from regraft.training.pair import Pair
from regraft.training.parts import Part
from regraft.training.sharding import Weight


@dataclass
class Objective(ABC):
    pair: Pair
    parts: Sequence[Part]
    weights: Sequence[Weight]
    stream: TokenStream
    hardware: Hardware
    seed: str

    @abstractmethod
    def rates(self) -> dict[str, float]:
        """The peak rate of each weight."""

    @abstractmethod
    def backward(self, step: int) -> tuple[int, dict[str, float]]:
        """Leave a step's gradients on the weights. Returns its tokens and its losses, with the total under "loss"."""

    def can_resume(self, step: int) -> bool:
        """Whether the weights, the optimiser and the stream are all that it takes to go on from this step."""
        return True

    def finish(self) -> int:
        """Runs after the last step, and returns the tokens that it read."""
        return 0
