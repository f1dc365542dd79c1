"""Mamba-2 (Dao and Gu, 2024). C, B and Δ·x are linear attention's query, key and value."""

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu, softplus

from regraft.kernels import linear_attention
from regraft.kernels import step as fused
from regraft.mixers.layer import CONVOLUTION_RATE, DECAY_RATE, GATE_RATE, OPEN_GATE, Mixer, depthwise_convolution
from regraft.mixers.mamba2.spec import Mamba2Spec
from regraft.mixers.span import Span
from regraft.mixers.state import MixerState, RecurrentState, convolve, recur
from regraft.mixers.step import DecodeStep


class Mamba2(Mixer):
    spec: Mamba2Spec
    gated = True
    gate_weights = ("dt_proj.weight",)

    def __init__(self, spec: Mamba2Spec, hidden_size: int) -> None:
        super().__init__()
        self.spec, self.channels = spec, sum(spec.convolved)
        self.in_proj = nn.Linear(hidden_size, spec.width + self.channels, bias=False)
        self.dt_proj = nn.Linear(hidden_size, spec.heads, bias=False)
        self.conv1d = depthwise_convolution(self.channels, spec.convolution_layer.kernel_size, bias=True)
        self.A_log = nn.Parameter(torch.zeros(spec.heads))
        self.dt_bias = nn.Parameter(torch.zeros(spec.heads))
        self.D = nn.Parameter(torch.ones(spec.heads))
        self.norm_weight = nn.Parameter(torch.ones(spec.width))
        self.out_proj = nn.Linear(spec.width, hidden_size, bias=False)

    @property
    def output(self) -> nn.Linear:
        return self.out_proj

    def features(self, hidden: Tensor, span: Span, state: MixerState | None = None) -> Tensor:
        assert state is None or isinstance(state, RecurrentState)
        spec, groups = self.spec, (self.spec.groups, -1)
        z, xbc = self.in_proj(hidden).split([spec.width, self.channels], dim=-1)
        x, b, c = convolve(xbc, self.conv1d.weight, self.conv1d.bias, span, state).split(spec.convolved, dim=-1)
        x, b, c = x.unflatten(-1, (spec.heads, -1)), b.unflatten(-1, groups), c.unflatten(-1, groups)
        steps = span.zero_pads(softplus(self.dt_proj(hidden).float() + self.dt_bias))
        values, log_decay = (x * steps[..., None]).to(x.dtype), -self.A_log.float().exp() * steps
        mixed = recur(linear_attention, c, b, values, log_decay, span=span, state=state)
        gated = ((mixed.float() + x * self.D[:, None]).flatten(2) * silu(z)).unflatten(-1, groups)
        return (rms_norm(gated, gated.shape[-1:], eps=spec.norm_eps).flatten(2) * self.norm_weight).to(x.dtype)

    def record(self, step: DecodeStep, hidden: Tensor, state: RecurrentState) -> Tensor:
        assert state.history is not None and state.memory is not None
        spec = self.spec
        z, xbc = step.fuse(self.in_proj, hidden).split([spec.width, self.channels], dim=-1)
        xbc = fused.causal_conv(step, xbc, self.conv1d.weight[:, 0], self.conv1d.bias, state.history)
        x, b, c = xbc.split(spec.convolved, dim=-1)
        steps = fused.combine(step, fused.Formula.SOFTPLUS, step.fuse(self.dt_proj, hidden), self.dt_bias)
        mixed = fused.linear_attention(step, c, b, x, steps, self.A_log, self.D, state.memory)
        gated = fused.combine(step, fused.Formula.SILU, mixed, z)
        normed = fused.rms_norm(step, gated, gated.new_ones(spec.group_width), spec.norm_eps)
        return step.fuse(self.out_proj, fused.combine(step, fused.Formula.PRODUCT, normed, self.norm_weight))

    @torch.no_grad()
    def open_gate(self, unit: Tensor) -> None:
        self.in_proj.weight[: self.spec.width] = OPEN_GATE * unit

    def step_size(self, name: str, weight: Tensor) -> float:
        rates = {
            "dt_proj.weight": GATE_RATE,
            "dt_bias": DECAY_RATE,
            "A_log": DECAY_RATE,
            "conv1d.bias": CONVOLUTION_RATE,
        }
        return rates.get(name) or super().step_size(name, weight)
