"""Normalisation, computed in fp32 whatever the dtype of the weights."""

import torch
from torch import Tensor, nn

from regraft.kernels import gated_rms_norm
from regraft.kernels import step as fused
from regraft.kernels.cpu import pointwise
from regraft.kernels.reference import Activation
from regraft.mixers.step import Step


class RMSNorm(nn.Module):
    def __init__(self, size: int, epsilon: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.epsilon = epsilon

    def forward(self, x: Tensor) -> Tensor:
        if pointwise.suits(x, self.weight):
            return pointwise.rms_norm(x, self.weight, self.epsilon)
        wide = x.float()
        scale = torch.rsqrt(torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / x.shape[-1] + self.epsilon)
        return (wide * scale).to(x.dtype) * self.weight

    def record(self, step: Step, x: Tensor) -> Tensor:
        return fused.rms_norm(step, x, self.weight, self.epsilon)


class GatedRMSNorm(nn.Module):
    """rms(x) ⊙ activation(gate), over each head."""

    def __init__(self, size: int, epsilon: float, activation: Activation = "silu") -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.epsilon, self.activation = epsilon, activation

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return gated_rms_norm(x, gate, self.weight, self.epsilon, self.activation)

    def record(self, step: Step, x: Tensor, gate: Tensor) -> Tensor:
        normed = fused.rms_norm(step, x, self.weight, self.epsilon)
        return fused.combine(step, fused.Formula[self.activation.upper()], normed, gate)
