"""Least squares from streamed statistics, pulled towards the present weights as far as the sample calls for."""

from typing import NamedTuple

import torch
from torch import Tensor

# Penalties to choose from, as powers of ten of the Gram matrix's mean eigenvalue. Below the first, its fp32 rounding
# would show. At the last, nothing moves.
PENALTIES = (-5, 5)


class Moments(NamedTuple):
    """The sufficient statistics of inputs X and targets Y."""

    gram: Tensor
    """XᵀX"""
    cross: Tensor
    """XᵀY"""
    energy: Tensor
    """‖Y‖²"""

    def minus(self, weight: Tensor) -> "Moments":
        """The moments of the residual, whose targets are Y − X·weight."""
        cross = self.cross - self.gram @ weight
        return Moments(self.gram, cross, self.energy - (weight * (self.cross + cross)).sum())


class Regression:
    """Finds W for which inputs · Wᵀ ≈ targets. Its memory does not depend on how many rows it has seen.

    The sample comes in two halves, and each is the other's test. They should hold different documents: the tokens of
    one are so alike that they would vouch for any fit.
    """

    def __init__(self, inputs: int, outputs: int, device: torch.device) -> None:
        shapes = (inputs, inputs), (inputs, outputs), ()
        self.halves = [Moments(*(torch.zeros(shape, device=device) for shape in shapes)) for _ in range(2)]

    def tensors(self) -> dict[str, Tensor]:
        """All that it has gathered, by name."""
        return {f"{name} {number}": each for number in (0, 1) for name, each in self.halves[number]._asdict().items()}

    @torch.no_grad()
    def add(self, half: int, inputs: Tensor, targets: Tensor) -> None:
        (gram, cross, energy), inputs, targets = self.halves[half], inputs.float(), targets.float()
        gram.addmm_(inputs.T, inputs)
        cross.addmm_(inputs.T, targets)
        energy.add_(targets.square().sum())

    @torch.no_grad()
    def solve(self, prior: Tensor) -> tuple[Tensor, float]:
        """Return W, and its cross-validated squared error as a share of the targets' energy.

        Minimises error + λ‖W − prior‖², with the λ that does best from one half to the other. A sample too small to
        improve on `prior` thus leaves it alone, and so do statistics that are not finite.
        """
        halves = [Moments(*(each.double() for each in half)) for half in self.halves]
        whole = Moments(*map(torch.add, *halves))
        if not (all(each.isfinite().all() for each in whole) and whole.gram.trace() > 0 and whole.energy > 0):
            return prior, float("nan")
        start = prior.double().T
        first, second = (half.minus(start) for half in halves)
        penalties = whole.gram.diagonal().mean() * torch.logspace(*PENALTIES, 41).to(start)
        errors = _tested_errors(first, second, penalties) + _tested_errors(second, first, penalties)
        # Differences this small are rounding, and among equals the largest penalty wins.
        best = (errors <= errors.min() + 1e-6 * whole.energy).nonzero().max()
        whole.gram.diagonal().add_(penalties[best])
        weight = start + torch.linalg.solve(whole.gram, first.cross + second.cross)
        return weight.T.to(prior.dtype), float(errors[best].clamp(min=0) / whole.energy)


def _tested_errors(fitted: Moments, tested: Moments, penalties: Tensor) -> Tensor:
    """The squared error on `tested` of the ridge solution from `fitted`, for every penalty at once.

    With fitted.gram = V diag(e) Vᵀ, that solution is V diag(d) P, where d = 1 / (e + λ) and P = Vᵀ fitted.cross.
    """
    values, vectors = _eigen(fitted.gram, torch.float64 if fitted.gram.is_cpu else torch.float32)
    d, p = 1 / (values.clamp(min=0) + penalties[:, None]), vectors.T @ fitted.cross
    linear = (p * (vectors.T @ tested.cross)).sum(1)
    quadratic = (vectors.T @ tested.gram @ vectors) * (p @ p.T)
    return tested.energy - 2 * d @ linear + (d @ quadratic * d).sum(1)


def _eigen(gram: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Most GPUs are slow in float64. float32 serves there, since only the choice of penalty depends on this."""
    scale = gram.diagonal().mean().clamp(min=torch.finfo(gram.dtype).tiny)
    values, vectors = torch.linalg.eigh((gram / scale).to(dtype))
    return values.double() * scale, vectors.double()
