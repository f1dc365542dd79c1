"""Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024): the delta rule with one decay a head."""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from regraft.kernels import delta_rule
from regraft.kernels import step as fused
from regraft.mixers.gdn.spec import GdnSpec
from regraft.mixers.layer import DECAY_RATE, GATE_RATE, OPEN_GATE, GatedRMSNorm, Mixer, depthwise_convolution
from regraft.mixers.span import Span
from regraft.mixers.state import MixerState, RecurrentState, convolve, recur
from regraft.mixers.step import DecodeStep

_PROJECTION_SCALE = 0.4  # at the other mixers' rate, the delta rule's projections align a tenth worse


class GatedDeltaNet(Mixer):
    spec: GdnSpec
    gated = True
    gate_weights = ("in_proj_ba.weight",)

    def __init__(self, spec: GdnSpec, hidden_size: int) -> None:
        super().__init__()
        self.spec = spec
        self.keys, self.values = spec.key_width, spec.value_width
        self.in_proj_qkvz = nn.Linear(hidden_size, 2 * self.keys + 2 * self.values, bias=False)
        self.in_proj_ba = nn.Linear(hidden_size, 2 * spec.value_heads, bias=False)
        self.convolution = depthwise_convolution(2 * self.keys + self.values, spec.convolution_layer.kernel_size)
        self.A_log = nn.Parameter(torch.zeros(spec.value_heads))
        self.dt_bias = nn.Parameter(torch.zeros(spec.value_heads))
        self.norm = GatedRMSNorm(spec.value_head_dim, spec.norm_eps)
        self.out_proj = nn.Linear(self.values, hidden_size, bias=False)

    @property
    def output(self) -> nn.Linear:
        return self.out_proj

    def features(self, hidden: Tensor, span: Span, state: MixerState | None = None) -> Tensor:
        assert state is None or isinstance(state, RecurrentState)
        key_heads, value_heads = (self.spec.key_heads, -1), (self.spec.value_heads, -1)
        qkv, z = self.in_proj_qkvz(hidden).split([2 * self.keys + self.values, self.values], dim=-1)
        qkv = convolve(qkv, self.convolution.weight, None, span, state)
        q, k, v = qkv.split([self.keys, self.keys, self.values], dim=-1)
        q, k, v = q.unflatten(-1, key_heads), k.unflatten(-1, key_heads), v.unflatten(-1, value_heads)
        b, a = self.in_proj_ba(hidden).float().chunk(2, dim=-1)
        log_decay = span.zero_pads(-self.A_log.float().exp() * softplus(a + self.dt_bias))
        mixed = recur(delta_rule, q, k, v, log_decay, span.zero_pads(b.sigmoid()), span=span, state=state)
        return self.norm(mixed, z.unflatten(-1, value_heads)).flatten(2)

    def record(self, step: DecodeStep, hidden: Tensor, state: RecurrentState) -> Tensor:
        assert state.history is not None and state.memory is not None
        qkv, z = step.fuse(self.in_proj_qkvz, hidden).split([2 * self.keys + self.values, self.values], dim=-1)
        qkv = fused.causal_conv(step, qkv, self.convolution.weight[:, 0], None, state.history)
        q, k, v = qkv.split([self.keys, self.keys, self.values], dim=-1)
        b, a = step.fuse(self.in_proj_ba, hidden).chunk(2, dim=-1)
        steps = fused.combine(step, fused.Formula.SOFTPLUS, a, self.dt_bias)
        mixed = fused.delta_rule(step, q, k, v, steps, self.A_log, b, state.memory)
        return step.fuse(self.out_proj, step.fuse(self.norm, mixed, z))

    @torch.no_grad()
    def open_gate(self, unit: Tensor) -> None:
        self.in_proj_qkvz.weight[-self.values :] = OPEN_GATE * unit

    def step_size(self, name: str, weight: Tensor) -> float:
        rates = {"in_proj_ba.weight": GATE_RATE, "A_log": DECAY_RATE, "dt_bias": DECAY_RATE}
        return rates.get(name) or super().step_size(name, weight) * (_PROJECTION_SCALE if weight.ndim == 2 else 1)
