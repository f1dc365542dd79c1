"""Least squares from streamed statistics, pulled towards the present weights as far as the sample calls for."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from regraft.training.ranks import sum_over

# Penalties to choose from, as powers of ten of the Gram matrix's mean eigenvalue. Below the first, its fp32 rounding
# would show. At the last, nothing moves.
PENALTIES = (-5, 5)
# Neighbouring tokens are alike, so a sample counts for fewer than it has.
TOKENS_PER_SAMPLE = 2


class Regression:
    """Finds W for which inputs · Wᵀ ≈ targets. Its memory does not depend on how many rows it has seen."""

    def __init__(self, inputs: int, outputs: int, device: torch.device) -> None:
        self.gram = torch.zeros(inputs, inputs, device=device)
        self.cross = torch.zeros(inputs, outputs, device=device)
        self.totals = torch.zeros(2, dtype=torch.float64, device=device)  # the targets' energy, and rows

    @torch.no_grad()
    def add(self, inputs: Tensor, targets: Tensor) -> None:
        inputs, targets = inputs.float(), targets.float()
        self.gram.addmm_(inputs.T, inputs)
        self.cross.addmm_(inputs.T, targets)
        self.totals[0] += targets.square().sum()
        self.totals[1] += len(inputs)

    @torch.no_grad()
    def solve(self, prior: Tensor, mesh: DeviceMesh | None = None) -> tuple[Tensor, float]:
        """W from the rows that all ranks of `mesh` have added, and its squared error as a share of the targets' energy.

        Minimises error + λ‖W − prior‖², with λ chosen by generalised cross-validation (Golub, Heath and Wahba, 1979).
        A sample too small to improve on `prior` thus leaves it alone, and so do statistics that are not finite.
        """
        gram, cross, totals = (sum_over(mesh, each.double().clone()) for each in (self.gram, self.cross, self.totals))
        energy, rows = totals
        if not (gram.isfinite().all() and cross.isfinite().all() and gram.trace() > 0 and energy > 0):
            return prior, float("nan")
        start = prior.double().T
        residual = cross - gram @ start
        error = (energy - (start * (cross + residual)).sum()).clamp(min=0)

        # In the Gram matrix's eigenbasis each direction is solved alone, so every penalty can be tried at once.
        values, vectors = torch.linalg.eigh(gram)
        values, pull = values.clamp(min=0), vectors.T @ residual
        penalties = values.mean() * torch.logspace(*PENALTIES, 41, dtype=gram.dtype, device=gram.device)[:, None]
        gains = pull.square().sum(1) * (values + 2 * penalties) / (values + penalties).square()
        errors = (error - gains.sum(1)).clamp(min=1e-6 * energy)  # less than this is rounding
        freedom = (values / (values + penalties)).sum(1)
        best = (errors / (1 - TOKENS_PER_SAMPLE * freedom / rows).clamp(min=0).square()).argmin()
        weight = start + vectors @ (pull / (values + penalties[best])[:, None])
        return weight.T.to(prior.dtype), float(errors[best] / energy)
