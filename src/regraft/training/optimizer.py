"""AdamW, with Muon for the layers' matrices if asked, on weights that may be sharded."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from regraft.training.config import GradientStage
from regraft.training.sharding import Weight, gradients


class Optimizer:
    """A weight with no gradient, such as a supernet's unused mixer, keeps its value and its state."""

    def __init__(
        self, weights: Sequence[Weight], rates: Mapping[str, float], stage: GradientStage, dtype: torch.dtype
    ) -> None:
        self.weights, self.rates, self.stage, self.dtype = weights, rates, stage, dtype
        self.momenta = {
            weight: torch.zeros_like(weight.parameter)
            for weight in weights
            if stage.optimizer == "muon" and _is_layer_matrix(weight)
        }
        alike: dict[tuple[float, float], list[Tensor]] = {}
        for weight in weights:
            if weight not in self.momenta:
                decay = stage.weight_decay if _is_layer_matrix(weight) else 0.0
                alike.setdefault((rates[weight.name], decay), []).append(weight.parameter)
        groups = [{"params": group, "peak": rate, "weight_decay": decay} for (rate, decay), group in alike.items()]
        self.adam = torch.optim.AdamW(groups or [{"params": [], "peak": 0.0}], betas=stage.betas, fused=True)
        # Made now rather than at the first gradient, so that every checkpoint of a stage has the same tensors.
        for parameter in (parameter for group in alike.values() for parameter in group):
            self.adam.state[parameter] = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }

    def state(self, weight: Weight) -> dict[str, Tensor]:
        """The live tensors: scalars, or laid out like the weight."""
        return {"momentum": self.momenta[weight]} if weight in self.momenta else self.adam.state[weight.parameter]

    @torch.no_grad()
    def step(self, step: int, norm: float) -> None:
        """Update from gradients whose norm is `norm`."""
        if self.stage.clip is not None and norm > self.stage.clip:
            torch._foreach_mul_([gradient for _, gradient in gradients(self.weights)], self.stage.clip / norm)
        factor = rate_factor(self.stage, step)
        for group in self.adam.param_groups:
            group["lr"] = group["peak"] * factor
        self.adam.step()
        for weight, momentum in self.momenta.items():
            if (gradient := weight.parameter.grad) is not None:
                self._muon(weight, gradient, momentum, self.rates[weight.name] * factor)

    def zero_grad(self) -> None:
        for weight in self.weights:
            weight.parameter.grad = None

    def _muon(self, weight: Weight, gradient: Tensor, momentum: Tensor, rate: float) -> None:
        # torch.optim.Muon would orthogonalise a rank's share of the heads, and a fused projection as one matrix.
        beta = self.stage.betas[0]
        direction = weight.whole(gradient.lerp(momentum.lerp_(gradient, 1 - beta), beta))
        axis, sections = (weight.split.axis, weight.split.sections) if weight.split else (0, (len(direction),))
        update = torch.cat([orthogonalise(each, self.dtype) for each in direction.split(list(sections), axis)], axis)
        weight.parameter.mul_(1 - rate * self.stage.weight_decay).sub_(weight.laid_out(update), alpha=rate)


def rate_factor(stage: GradientStage, step: int) -> float:
    """The share of the peak rates at a step, counted from 0. Neither the first step nor the last is wasted at zero."""
    warmup = min(round(stage.warmup * stage.steps), stage.steps - 1)
    if step < warmup:
        return (step + 1) / (warmup + 1)
    peak_ends = warmup + min(round(stage.hold * (stage.steps - warmup)), stage.steps - warmup - 1)
    done = max(step - peak_ends, 0) / (stage.steps - peak_ends)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[stage.decay]
    return stage.decay_to + (1 - stage.decay_to) * left


def orthogonalise(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring the singular values near 1 (Jordan et al., 2024), then scale to an Adam step's size (Liu et al., 2025)."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = ((matrix.T if tall else matrix) / matrix.norm().clamp(min=1e-12)).to(dtype)
    for _ in range(5):  # Newton–Schulz: x ← 3.4445 x − 4.775 (xxᵀ) x + 2.0315 (xxᵀ)² x
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.T if tall else x).float() * (0.2 * math.sqrt(max(matrix.shape)))


def _is_layer_matrix(weight: Weight) -> bool:
    return weight.parameter.ndim == 2 and weight.part.layer is not None and weight.name.endswith(".weight")
