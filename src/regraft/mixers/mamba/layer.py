"""Mamba-1 (Gu and Dao, 2023), with x and B in groups as attention's values and keys are."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from regraft.kernels import selective_scan
from regraft.kernels import step as fused
from regraft.mixers.layer import CONVOLUTION_RATE, DECAY_RATE, LOW_RANK_RATE, OPEN_GATE, Mixer, depthwise_convolution
from regraft.mixers.mamba.spec import MambaSpec
from regraft.mixers.span import Span
from regraft.mixers.state import MixerState, RecurrentState, convolve, recur
from regraft.mixers.step import DecodeStep


class Mamba(Mixer):
    spec: MambaSpec
    gated = True
    gate_weights = ("dt_in_proj.weight",)

    def __init__(self, spec: MambaSpec, hidden_size: int) -> None:
        super().__init__()
        self.spec = spec
        inner, grouped, bias = spec.d_inner, spec.d_xb, spec.add_linear_biases
        self.in_proj = nn.Linear(hidden_size, 2 * inner + 2 * grouped, bias)
        self.conv1d = depthwise_convolution(spec.conv_channels, spec.d_conv, spec.conv_bias)
        self.dt_in_proj = nn.Linear(hidden_size, spec.dt_rank, bias)
        self.dt_proj = nn.Linear(spec.dt_rank, inner, spec.dt_proj_bias)
        self.A_log = nn.Parameter(torch.zeros(inner, spec.state_size))
        self.D = nn.Parameter(torch.ones(inner))
        self.out_proj = nn.Linear(inner, hidden_size, bias)

    @property
    def output(self) -> nn.Linear:
        return self.out_proj

    def features(self, hidden: Tensor, span: Span, state: MixerState | None = None) -> Tensor:
        assert state is None or isinstance(state, RecurrentState)
        spec, groups = self.spec, (-1, self.spec.state_size)
        z, x, b, c = self.in_proj(hidden).split([spec.d_inner, spec.d_xb, spec.d_xb, spec.d_inner], dim=-1)
        if spec.repeat_kv_before_conv:
            x = convolve(self._repeat(x), self.conv1d.weight, self.conv1d.bias, span, state)
        else:
            x = self._repeat(convolve(x, self.conv1d.weight, self.conv1d.bias, span, state))
        step = self.dt_proj(self.dt_in_proj(hidden)).float()
        if spec.dt_proj_bias:
            step = step + self.dt_proj.bias  # a second time: Apriel's trained weights depend on it
        step, rates = span.zero_pads(softplus(step)), -self.A_log.float().exp()
        b, c = b.unflatten(-1, groups), c.unflatten(-1, groups)
        mixed = recur(selective_scan, x, step, rates, b, c, span=span, state=state)
        return torch.addcmul(mixed, x, self.D.to(x.dtype)) * silu(z)

    def record(self, step: DecodeStep, hidden: Tensor, state: RecurrentState) -> Tensor:
        assert state.history is not None and state.memory is not None
        spec = self.spec
        z, x, b, c = step.fuse(self.in_proj, hidden).split([spec.d_inner, spec.d_xb, spec.d_xb, spec.d_inner], dim=-1)
        if spec.repeat_kv_before_conv:
            x = fused.repeat(step, x, spec.state_size, spec.d_inner)
        x = fused.causal_conv(step, x, self.conv1d.weight[:, 0], self.conv1d.bias, state.history)
        if not spec.repeat_kv_before_conv:
            x = fused.repeat(step, x, spec.state_size, spec.d_inner)
        steps = step.fuse(self.dt_proj, step.fuse(self.dt_in_proj, hidden))
        again = self.dt_proj.bias if spec.dt_proj_bias else steps.new_zeros(spec.d_inner)
        steps = fused.combine(step, fused.Formula.SOFTPLUS, steps, again)
        mixed = fused.selective_scan(step, x, steps, self.A_log, b, c, self.D, state.memory)
        return step.fuse(self.out_proj, fused.combine(step, fused.Formula.SILU, mixed, z))

    def _repeat(self, x: Tensor) -> Tensor:
        """[B, T, X] → [B, T, E], each group of N channels repeated in place."""
        repeats = self.spec.d_inner // self.spec.d_xb
        return x.unflatten(-1, (-1, 1, self.spec.state_size)).expand(-1, -1, -1, repeats, -1).flatten(2)

    @torch.no_grad()
    def open_gate(self, unit: Tensor) -> None:
        self.in_proj.weight[: self.spec.d_inner] = OPEN_GATE * unit

    def step_size(self, name: str, weight: Tensor) -> float:
        rates = {
            "dt_in_proj.weight": LOW_RANK_RATE,
            "dt_proj.weight": LOW_RANK_RATE,
            "dt_proj.bias": DECAY_RATE / 2,
            "A_log": DECAY_RATE,
            "conv1d.bias": CONVOLUTION_RATE / 4,  # the scan adds it up over the whole text
        }
        return rates.get(name) or super().step_size(name, weight)
