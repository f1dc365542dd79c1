"""AdamW, with Muon for the layers' matrices if asked, on weights that may be sharded."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from regraft.training.config import GradientStage
from regraft.training.sharding import TrainedParameter, gradients


class Optimizer:
    """A parameter with no gradient, such as a supernet's unused mixer, keeps its value and its state."""

    def __init__(
        self,
        parameters: Sequence[TrainedParameter],
        learning_rates: Mapping[str, float],
        stage: GradientStage,
        dtype: torch.dtype,
    ) -> None:
        self.parameters, self.learning_rates, self.stage, self.dtype = parameters, learning_rates, stage, dtype
        self._muon = [each for each in parameters if stage.optimizer == "muon" and _is_layer_matrix(each)]
        alike: dict[tuple[float, float], list[Tensor]] = {}
        for each in parameters:
            if each in self._muon:
                continue
            decay = stage.weight_decay if _is_layer_matrix(each) else 0.0
            alike.setdefault((learning_rates[each.name], decay), []).append(each.tensor)
        groups = [{"params": group, "peak": rate, "weight_decay": decay} for (rate, decay), group in alike.items()]
        self._adam = torch.optim.AdamW(groups or [{"params": [], "peak": 0.0}], betas=stage.betas, fused=True)
        self._state = self._adam.state  # Muon's momenta too

    def state_dict(self, parameter: TrainedParameter) -> dict[str, Tensor]:
        """Gather a parameter's state into whole tensors, named "parameter:kind". Every rank must call it."""
        state = self._state[parameter.tensor].items()
        return {f"{parameter.name}:{kind}": parameter.gather(held) if held.ndim else held for kind, held in state}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """Load the tensors that belong to this optimiser's parameters, and ignore the others."""
        by_name = {parameter.name: parameter for parameter in self.parameters}
        for key, whole in tensors.items():
            name, _, kind = key.partition(":")
            if parameter := by_name.get(name):
                self._state[parameter.tensor][kind] = parameter.shard(whole) if whole.ndim else whole

    @torch.no_grad()
    def step(self, step: float, norm: float) -> None:
        """Update from gradients whose norm is `norm`."""
        if self.stage.clip is not None and norm > self.stage.clip:
            torch._foreach_mul_([gradient for _, gradient in gradients(self.parameters)], self.stage.clip / norm)
        factor = rate_factor(self.stage, step)
        for group in self._adam.param_groups:
            group["lr"] = group["peak"] * factor
        self._adam.step()
        for parameter in self._muon:
            if (gradient := parameter.tensor.grad) is not None:
                self._muon_step(parameter, gradient, self.learning_rates[parameter.name] * factor)

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.tensor.grad = None

    def _muon_step(self, parameter: TrainedParameter, gradient: Tensor, rate: float) -> None:
        # torch.optim.Muon would orthogonalise a rank's shard of the heads, and a fused projection as one matrix.
        beta, split = self.stage.betas[0], parameter.split
        momentum = self._state[parameter.tensor].setdefault("momentum", torch.zeros_like(gradient))
        direction = parameter.gather(gradient.lerp(momentum.lerp_(gradient, 1 - beta), beta))
        axis, sections = (split.axis, split.sections) if split else (0, (len(direction),))
        update = torch.cat([orthogonalise(each, self.dtype) for each in direction.split(list(sections), axis)], axis)
        parameter.tensor.mul_(1 - rate * self.stage.weight_decay).sub_(parameter.shard(update), alpha=rate)


def rate_factor(stage: GradientStage, step: float) -> float:
    """The share of the peak learning rate at a step, counted from 0. Neither the first nor the last is at zero."""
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


def _is_layer_matrix(parameter: TrainedParameter) -> bool:
    return parameter.tensor.ndim == 2 and parameter.part.layer is not None and parameter.name.endswith(".weight")
