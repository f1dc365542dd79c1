"""The interface of a mixer's module, and the layers that mixers are built from."""

import torch
from torch import Tensor, nn

from regraft.kernels import gated_rms_norm
from regraft.kernels import step as fused
from regraft.kernels.cpu import pointwise
from regraft.kernels.reference import Activation
from regraft.mixers.span import Span
from regraft.mixers.spec import MixerSpec
from regraft.mixers.state import MixerState, RecurrentState
from regraft.mixers.step import DecodeStep

# Adam's rates for aligning a mixer with its teacher. A projection's is a share of its weights' spread, so that it
# suits any model. The other parameters start from constants, whose scale is known.
PROJECTION_RATE = 0.025
GATE_RATE = 5e-3
LOW_RANK_RATE = 1e-3
CONVOLUTION_RATE = 4e-3
CHANNEL_RATE = 1e-2
DECAY_RATE = 8e-2
# A gate's rate suits inputs up to this norm. Models differ thirtyfold in it, and a step moves a gate in proportion.
GATE_INPUT_NORM = 16

OPEN_GATE = 1.278  # SiLU is 1 here


class Mixer(nn.Module):
    """Mixes tokens: [B, T, D] → [B, T, D]. Every size comes from the spec, so a split spec gives one rank's share.

    A mixer may also have a `record` method, to decode faster on a CPU: see `regraft.mixers.step`.
    """

    spec: MixerSpec
    gated = False
    gate_weights: tuple[str, ...] = ()
    """The weights that read the mixer's input and have a constant rate."""

    @property
    def members(self) -> tuple["Mixer", ...]:
        """The plain mixers whose outputs add up to this one's: itself, or those of its groups of KV heads."""
        return (self,)

    @property
    def output(self) -> nn.Linear:
        """The last projection. Everything after `features` is linear, so the fit can solve for it in closed form."""
        raise NotImplementedError

    def features(self, hidden: Tensor, span: Span, state: MixerState | None = None) -> Tensor:
        """Return the input of `output`. A `state` is read, and then brought up to date."""
        raise NotImplementedError

    def forward(self, hidden: Tensor, span: Span, state: MixerState | None = None) -> Tensor:
        return self.output(self.features(hidden, span, state))

    def replay(self, hidden: Tensor, span: Span, state: MixerState) -> None:
        """In a rollback, bring a copy of an earlier `state` up to date. No output is needed, which may save work."""
        self(hidden, span, state)

    def new_state(self) -> MixerState:
        return RecurrentState()

    def open_gate(self, unit: Tensor) -> None:
        """Make a gated mixer's output gate pass everything, given `unit` [D] for which hidden · unit ≈ 1."""

    def step_sizes(self, input_norm: float = GATE_INPUT_NORM) -> dict[str, float]:
        """Return each parameter's `step_size`, for inputs whose typical norm is `input_norm`."""
        scales = dict.fromkeys(self.gate_weights, GATE_INPUT_NORM / max(input_norm, GATE_INPUT_NORM))
        return {name: self.step_size(name, weight) * scales.get(name, 1) for name, weight in self.named_parameters()}

    def step_size(self, name: str, weight: Tensor) -> float:
        """Return Adam's rate for a parameter while the mixer is aligned with its teacher."""
        if weight.ndim != 2:
            return CONVOLUTION_RATE if weight.ndim == 3 else CHANNEL_RATE
        with torch.no_grad():
            return PROJECTION_RATE * float(weight.float().std()) or GATE_RATE  # a constant has no spread


def depthwise_convolution(channels: int, kernel_size: int, bias: bool = False) -> nn.Conv1d:
    """Return a module that holds the weights [C, 1, K] which `convolve` applies."""
    return nn.Conv1d(channels, channels, kernel_size, groups=channels, bias=bias)


class RMSNorm(nn.Module):
    """Computes in fp32, whatever the dtype of its weight."""

    def __init__(self, size: int, epsilon: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.epsilon = epsilon

    def forward(self, x: Tensor) -> Tensor:
        if pointwise.suits(x, self.weight):
            return pointwise.rms_norm(x, self.weight, self.epsilon)
        if x.is_cuda:  # where torch has one kernel for it
            return nn.functional.rms_norm(x, x.shape[-1:], eps=self.epsilon).to(x.dtype) * self.weight
        wide = x.float()
        scale = torch.rsqrt(torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / x.shape[-1] + self.epsilon)
        return (wide * scale).to(x.dtype) * self.weight

    def record(self, step: DecodeStep, x: Tensor) -> Tensor:
        return fused.rms_norm(step, x, self.weight, self.epsilon)


class GatedRMSNorm(nn.Module):
    """rms(x) ⊙ activation(gate), over each head."""

    def __init__(self, size: int, epsilon: float, activation: Activation = "silu") -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.epsilon, self.activation = epsilon, activation

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return gated_rms_norm(x, gate, self.weight, self.epsilon, self.activation)

    def record(self, step: DecodeStep, x: Tensor, gate: Tensor) -> Tensor:
        normed = fused.rms_norm(step, x, self.weight, self.epsilon)
        return fused.combine(step, fused.Formula[self.activation.upper()], normed, gate)
