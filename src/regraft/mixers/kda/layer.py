"""Kimi Delta Attention (Kimi Team, 2025): the delta rule with one decay a key channel."""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from regraft.kernels import delta_rule
from regraft.kernels import step as fused
from regraft.mixers.kda.spec import KdaSpec
from regraft.mixers.layer import DECAY_RATE, LOW_RANK_RATE, OPEN_GATE, GatedRMSNorm, Mixer, depthwise_convolution
from regraft.mixers.span import Span
from regraft.mixers.state import MixerState, RecurrentState, convolve, recur
from regraft.mixers.step import DecodeStep

_GATES = ("f_a_proj", "f_b_proj", "g_a_proj", "g_b_proj", "beta_proj")


class KimiDeltaAttention(Mixer):
    spec: KdaSpec
    gated = True
    gate_weights = ("f_a_proj.weight", "g_a_proj.weight", "beta_proj.weight")

    def __init__(self, spec: KdaSpec, hidden_size: int) -> None:
        super().__init__()
        self.spec = spec
        size, width = spec.head_dim, spec.width
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(hidden_size, width, bias=False) for _ in range(3))
        self.q_conv, self.k_conv, self.v_conv = (
            depthwise_convolution(width, spec.convolution_layer.kernel_size) for _ in range(3)
        )
        # The decay f and the output gate g each pass through a bottleneck of one head's size.
        self.f_a_proj, self.g_a_proj = (nn.Linear(hidden_size, size, bias=False) for _ in range(2))
        self.f_b_proj, self.g_b_proj = (nn.Linear(size, width, bias=False) for _ in range(2))
        self.beta_proj = nn.Linear(hidden_size, spec.heads, bias=False)
        self.A_log = nn.Parameter(torch.zeros(spec.heads))
        self.dt_bias = nn.Parameter(torch.zeros(width))
        self.norm = GatedRMSNorm(size, spec.normalization.epsilon, spec.normalization.activation)
        self.o_proj = nn.Linear(width, hidden_size, bias=False)

    @property
    def output(self) -> nn.Linear:
        return self.o_proj

    def features(self, hidden: Tensor, span: Span, state: MixerState | None = None) -> Tensor:
        assert state is None or isinstance(state, RecurrentState)
        heads = (self.spec.heads, self.spec.head_dim)
        qkv = torch.cat([self.q_proj(hidden), self.k_proj(hidden), self.v_proj(hidden)], dim=-1)
        taps = torch.cat([self.q_conv.weight, self.k_conv.weight, self.v_conv.weight])
        q, k, v = convolve(qkv, taps, None, span, state).unflatten(-1, (3, *heads)).unbind(2)
        steps = softplus(self.f_b_proj(self.f_a_proj(hidden)).float() + self.dt_bias).unflatten(-1, heads)
        log_decay = span.zero_pads(-self.A_log.float().exp()[:, None] * steps)
        beta = span.zero_pads(self.beta_proj(hidden).float().sigmoid())
        mixed = recur(delta_rule, q, k, v, log_decay, beta, span=span, state=state)
        return self.norm(mixed, self.g_b_proj(self.g_a_proj(hidden)).unflatten(-1, heads)).flatten(2)

    def record(self, step: DecodeStep, hidden: Tensor, state: RecurrentState) -> Tensor:
        assert state.history is not None and state.memory is not None
        inputs = (self.q_proj, self.q_conv), (self.k_proj, self.k_conv), (self.v_proj, self.v_conv)
        q, k, v = (
            fused.causal_conv(step, step.fuse(projection, hidden), convolution.weight[:, 0], None, history)
            for (projection, convolution), history in zip(inputs, state.history.chunk(3, dim=-1), strict=True)
        )
        f, gate = (
            step.fuse(b, step.fuse(a, hidden))
            for a, b in ((self.f_a_proj, self.f_b_proj), (self.g_a_proj, self.g_b_proj))
        )
        steps = fused.combine(step, fused.Formula.SOFTPLUS, f, self.dt_bias)
        mixed = fused.delta_rule(step, q, k, v, steps, self.A_log, step.fuse(self.beta_proj, hidden), state.memory)
        return step.fuse(self.o_proj, step.fuse(self.norm, mixed, gate))

    @torch.no_grad()
    def open_gate(self, unit: Tensor) -> None:
        # One channel of the bottleneck carries the constant. The others keep their inputs, so that they can learn.
        self.g_a_proj.weight[0] = unit
        self.g_b_proj.weight.zero_()
        self.g_b_proj.weight[:, 0] = OPEN_GATE

    def step_size(self, name: str, weight: Tensor) -> float:
        if name.startswith(_GATES):
            return LOW_RANK_RATE
        return DECAY_RATE if name in ("A_log", "dt_bias") else super().step_size(name, weight)
