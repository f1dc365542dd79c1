"""One new mixer while it is fitted or aligned, and the teacher's activations that it learns from."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from regraft.execution.ranks import Ranks
from regraft.execution.weights import Loader
from regraft.mixers.layer import Mixer
from regraft.mixers.span import Span
from regraft.surgery.parts import Part
from regraft.training.ridge import Moments, Regression
from regraft.training.sharding import load_part, trained_parameters, unfreeze
from regraft.training.state import TrainingState


class Example(NamedTuple):
    """The input and output [B, T, D] of the teacher's mixer on a micro-batch."""

    inputs: Tensor
    target: Tensor
    span: Span
    real: Tensor


ExamplesByStep = Mapping[int, Sequence[Example]]


@dataclass
class RoundResult:
    """What one round of training gave for one mixer."""

    file: str | None = None
    """The file of its new weights, or None if it did better before the stage."""
    proposal: str | None = None
    """A file with a new output projection, which counts only if it lowers the whole model's KL."""
    error: float = math.nan
    """The squared error once the output projection is solved, as a share of the targets' energy."""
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
        self._new = [member for member in self.module.members if member not in self._frozen]
        self.gated = [member for member in self._new if member.gated]
        self._ungated = [member for member in self._new if not member.gated]
        self._projections = Projections(self._new, loader.device)
        for name, tensor in self._projections.regression.tensors().items():
            tensor += self.saved.pop(name, 0)

    @torch.no_grad()
    def own_share(self, steps: ExamplesByStep) -> ExamplesByStep:
        """Subtract the output of the frozen groups of KV heads from the targets, so that those groups run only once."""

        def rest(example: Example) -> Example:
            return example._replace(target=example.target - self._output(self._frozen, example))

        return {step: list(map(rest, examples)) for step, examples in steps.items()} if self._frozen else steps

    def error(self, example: Example) -> Tensor:
        """The new groups' squared error and their target's energy, over the real tokens, as a tensor [2]."""
        both = self._output(self._new, example) - example.target, example.target
        # Norms by token take one pass over the tensors, and leave only [B, T] to be masked.
        norms = torch.stack([torch.linalg.vector_norm(each, dim=-1).float() for each in both])
        return (norms.square() * example.real).sum((1, 2))

    def regressing(self, example: Example, step: int, steps: int) -> AbstractContextManager[None]:
        """While the mixer runs, add its output projections' inputs and targets to their regression."""
        return self._projections.regressing(example.target, halves(example.real, step, steps))

    def suspend(self, extras: Mapping[str, Tensor]) -> RoundResult:
        """Save the mixer for the next round, with `extras` and whatever its regression has gathered."""
        moments = self._projections.regression.tensors()
        if any(each.any() for each in moments.values()):
            extras = {**extras, **moments}
        return RoundResult(self._save(extras))

    def finish(self, error_before: float = math.inf) -> RoundResult:
        """Solve the output projections, and save the mixer unless that leaves it no better than `error_before`.

        An ungated mixer, such as a window, starts close to its teacher. Halving its error in every layer can still
        raise the model's KL, so its new projection is only a proposal.
        """
        error = self._projections.solve(self.gated) if self.gated else math.nan
        if not (error < error_before or error_before == math.inf):
            return RoundResult(error=error_before)
        file = self._save({})
        if not self._ungated:
            return RoundResult(file, error=error)
        error = self._projections.solve(self._ungated)
        return RoundResult(file, None if math.isnan(error) else self._save({}), error)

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


class Projections:
    """Least squares for a mixer's output projections. Side by side, those of its groups of heads are one matrix."""

    def __init__(self, members: Sequence[Mixer], device: torch.device) -> None:
        self._members, self._outputs = members, [member.output for member in members]
        self._widths = [output.in_features for output in self._outputs]
        self.regression = Regression(sum(self._widths), self._outputs[0].out_features, device)

    @contextmanager
    def regressing(self, target: Tensor, halves: Sequence[Tensor]) -> Iterator[None]:
        """Record the projections' inputs during one pass. `halves` [B, T] mark each half of the sample."""
        entered: dict[nn.Module, Tensor] = {}

        def note(output: nn.Module, arguments: tuple[Tensor]) -> None:
            entered[output] = arguments[0].detach()

        with ExitStack() as hooks:
            for output in self._outputs:
                hooks.enter_context(output.register_forward_pre_hook(note))
            yield
        features = torch.cat([entered[output] for output in self._outputs], dim=-1)
        wanted = target - sum(output.bias.detach() for output in self._outputs if output.bias is not None)
        for half, tokens in enumerate(halves):
            self.regression.add(half, features[tokens], wanted[tokens])

    @torch.no_grad()
    def solve(self, members: Collection[Mixer]) -> float:
        """Solve these members' projections with the others fixed. Return the error over the targets' energy."""
        weight = torch.cat([output.weight for output in self._outputs], dim=1)
        chosen = torch.tensor([member in members for member in self._members])
        free = chosen.repeat_interleave(torch.tensor(self._widths)).to(weight.device)
        rest = self.regression if free.all() else _unexplained(self.regression, weight, free)
        weight[:, free], error = rest.solve(weight[:, free])
        for output, columns in zip(self._outputs, weight.split(self._widths, dim=1), strict=True):
            output.weight.copy_(columns)
        return error * float(_energy(rest) / _energy(self.regression))


def _unexplained(regression: Regression, weight: Tensor, free: Tensor) -> Regression:
    """The regression from the `free` inputs to what the other columns of `weight` leave unexplained."""
    fixed, rest = (weight * ~free).double().T, copy(regression)
    halves = (Moments(*(each.double() for each in half)).minus(fixed) for half in regression.halves)
    rest.halves = [Moments(gram[free][:, free], cross[free], energy) for gram, cross, energy in halves]
    return rest


def _energy(regression: Regression) -> Tensor:
    return regression.halves[0].energy + regression.halves[1].energy
