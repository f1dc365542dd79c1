"""One new mixer while it is fitted or aligned, and the teacher's activations that it learns from."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple, cast

import torch
from torch import Tensor

from regraft.execution.ranks import Ranks
from regraft.execution.weights import Loader
from regraft.mixers.layer import Mixer
from regraft.mixers.span import Span
from regraft.surgery.parts import Part
from regraft.training.projections import Projections
from regraft.training.sharding import load_part, trained_parameters, unfreeze
from regraft.training.state import TrainingState


class Example(NamedTuple):
    """The input and output [B, T, D] of the teacher's mixer on a micro-batch."""

    inputs: Tensor
    target: Tensor
    span: Span
    real: Tensor


Steps = Mapping[int, Sequence[Example]]


@dataclass
class Outcome:
    """What a round made of one mixer."""

    file: str | None = None
    """None if the mixer did better before the stage."""
    proposal: str | None = None
    """A file with a new output projection, which counts only if it lowers the whole model's KL."""
    error: float = math.nan
    """After the output projection was solved, as a share of the targets' energy."""
    steps: list[tuple[float, float]] = field(default_factory=list)
    """Each step's loss and gradient norm."""
    learning_rates: dict[str, float] = field(default_factory=dict)


class NewMixer:
    """One of the student's mixers, whole and in float32, as the last round left it."""

    def __init__(self, part: Part, state: TrainingState, loader: Loader) -> None:
        files, hidden_size = state.position.files, state.student.architecture.hidden_size
        model = state.model({part.name: files[part.name]} if part.name in files else {})
        with torch.device("meta"):
            empty = part.spec.build(hidden_size)
        self.state, self.loader, self.alone = state, loader, Ranks(loader.device)
        self.module = cast(Mixer, load_part(empty, model, part, torch.float32, self.alone))
        unfreeze(self.module, part)
        self.parameters = trained_parameters(self.module, part, hidden_size, self.alone)
        self.part, self.saved = part, state.extras(part.name, loader.device)
        self._frozen = [self.module.members[index] for index in part.frozen]
        self._new = new = [member for member in self.module.members if member not in self._frozen]
        self.gated, self._ungated = [each for each in new if each.gated], [each for each in new if not each.gated]
        self._projections = Projections(new, loader.device)
        for name, tensor in self._projections.regression.tensors().items():
            tensor += self.saved.pop(name, 0)

    @torch.no_grad()
    def own_share(self, steps: Steps) -> Steps:
        """With what its frozen groups of KV heads give taken from the targets, so that those run only once."""

        def rest(example: Example) -> Example:
            return example._replace(target=example.target - self._output(self._frozen, example))

        return {step: list(map(rest, examples)) for step, examples in steps.items()} if self._frozen else steps

    def error(self, example: Example) -> Tensor:
        """[2]: the new groups' squared error, and their target's energy, over the real tokens."""
        output, target = (
            each.float() * example.real[..., None] for each in (self._output(self._new, example), example.target)
        )
        return torch.stack([(output - target).square().sum(), target.square().sum()])

    def regressing(self, example: Example, step: int, steps: int) -> AbstractContextManager[None]:
        """While the mixer runs, take note of what enters its output projections and of what should come out."""
        return self._projections.regressing(example.target, halves(example.real, step, steps))

    def suspend(self, extras: Mapping[str, Tensor]) -> Outcome:
        """Save it for the next round."""
        moments = self._projections.regression.tensors()
        return Outcome(self._save({**extras, **(moments if any(each.any() for each in moments.values()) else {})}))

    def finish(self, error_before: float = math.inf) -> Outcome:
        """Solve the output projections, and save the mixer unless that leaves it no better than `error_before`.

        An ungated mixer, such as a window, starts close to its teacher. Halving its error in every layer can still
        raise the model's KL, so its new projection is only a proposal.
        """
        error = self._projections.solve(self.gated) if self.gated else math.nan
        if not (error < error_before or error_before == math.inf):
            return Outcome(error=error_before)
        file = self._save({})
        if not self._ungated:
            return Outcome(file, error=error)
        error = self._projections.solve(self._ungated)
        return Outcome(file, None if math.isnan(error) else self._save({}), error)

    def _output(self, members: Sequence[Mixer], example: Example) -> Tensor:
        with self.loader.autocast():
            return reduce(torch.add, (member(example.inputs, example.span) for member in members))

    def _save(self, extras: Mapping[str, Tensor]) -> str:
        return self.state.save({**{each.name: each.tensor for each in self.parameters}, **extras})


def halves(real: Tensor, step: int, steps: int) -> list[Tensor]:
    """The real tokens [B, T] that fall in the first half of `steps` steps, and those in the second.

    A middle step is cut down its columns, so that the halves do not depend on the micro-batches.
    """
    width = real.shape[1]
    late = step * width + torch.arange(width, device=real.device) >= steps * width / 2
    return [real & ~late, real & late]
