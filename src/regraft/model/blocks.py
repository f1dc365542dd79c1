"""The residual block that the decoder and the vision encoder are both made of."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.activations import ACT2FN, GELUTanh, NewGELUActivation, SiLUActivation
from transformers.modeling_layers import GradientCheckpointingLayer

from regraft.kernels import step as fused
from regraft.kernels.cpu import pointwise
from regraft.mixers.layer import Mixer, RMSNorm
from regraft.mixers.span import Span
from regraft.mixers.state import MixerState
from regraft.mixers.step import DecodeStep
from regraft.surgery import blocks as specs

_FORMULAS: dict[type, fused.Formula] = {
    nn.SiLU: fused.Formula.SILU,
    SiLUActivation: fused.Formula.SILU,
    GELUTanh: fused.Formula.GELU,
    NewGELUActivation: fused.Formula.GELU,
}


def build_norm(spec: specs.Normalization, size: int) -> nn.Module:
    return RMSNorm(size, spec.epsilon) if spec.type == "rms_norm" else nn.LayerNorm(size, spec.epsilon)


def multiplied(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


class Mlp(nn.Module):
    def __init__(self, spec: specs.Mlp, size: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(size, spec.intermediate_size, spec.bias("layer_1")) if spec.gated else None
        self.up_proj = nn.Linear(size, spec.intermediate_size, spec.bias("layer_1"))
        self.down_proj = nn.Linear(spec.intermediate_size, size, spec.bias("layer_2"))
        self.activation = ACT2FN[spec.activation]

    @property
    def output(self) -> nn.Linear:
        return self.down_proj

    @property
    def _formula(self) -> fused.Formula | None:
        return None if self.activation._forward_hooks else _FORMULAS.get(type(self.activation))

    def forward(self, hidden: Tensor) -> Tensor:
        if self.gate_proj is None:
            return self.down_proj(self.activation(self.up_proj(hidden)))
        gate, up = self.gate_proj(hidden), self.up_proj(hidden)
        if self._formula is fused.Formula.SILU and pointwise.suits(gate, up):
            return self.down_proj(pointwise.swiglu(gate, up))
        return self.down_proj(self.activation(gate) * up)

    def record(self, step: DecodeStep, hidden: Tensor) -> Tensor:
        if self.gate_proj is None or self._formula is None:
            raise fused.Unfusable
        gate, up = step.fuse(self.gate_proj, hidden), step.fuse(self.up_proj, hidden)
        return step.fuse(self.down_proj, fused.combine(step, self._formula, up, gate))


class Moe(nn.Module):
    """A mixture of experts in place of a block's MLP."""

    output = None
    """Each expert has an output projection of its own."""

    def __init__(self, spec: specs.Moe, size: int) -> None:
        super().__init__()
        self.spec = spec
        self.gate = nn.Linear(size, spec.experts, bias=False)
        self.experts = Experts(spec, size)

    def forward(self, hidden: Tensor) -> Tensor:
        tokens = hidden.flatten(0, -2)
        weights, picked = self.gate(tokens).float().softmax(dim=-1).topk(self.spec.experts_per_token)
        if self.spec.renormalize:
            weights = weights / weights.sum(dim=-1, keepdim=True)
        return self.experts(tokens, picked, weights).view_as(hidden)


class Experts(nn.Module):
    def __init__(self, spec: specs.Moe, size: int) -> None:
        super().__init__()
        inner = spec.intermediate_size
        self.gate_up_proj = nn.Parameter(torch.randn(spec.experts, 2 * inner, size) / size**0.5)
        self.down_proj = nn.Parameter(torch.randn(spec.experts, size, inner) / inner**0.5)
        self.activation = ACT2FN[spec.activation]

    def forward(self, tokens: Tensor, picked: Tensor, weights: Tensor) -> Tensor:
        """Sum the experts `picked` [N, k] for `tokens` [N, D], by `weights` [N, k]. Other experts are not read."""
        experts, order = picked.flatten().sort(stable=True)
        experts, counts = experts.unique_consecutive(return_counts=True)
        rows = (order // picked.shape[1]).split(counts.tolist())
        shares = weights.flatten()[order, None].split(counts.tolist())
        # Indexing a stack would make a gradient of its whole size for each expert.
        gate_up, down = (w.unbind() if torch.is_grad_enabled() else w for w in (self.gate_up_proj, self.down_proj))
        total = torch.zeros_like(tokens, dtype=torch.promote_types(tokens.dtype, weights.dtype))
        for expert, mine, share in zip(experts.tolist(), rows, shares, strict=True):
            gate, up = linear(tokens[mine], gate_up[expert]).chunk(2, dim=-1)
            total.index_add_(0, mine, linear(self.activation(gate) * up, down[expert]) * share)
        return total.to(tokens.dtype)


def build_mlp(spec: specs.Mlp | specs.Moe, size: int) -> Mlp | Moe:
    return Moe(spec, size) if isinstance(spec, specs.Moe) else Mlp(spec, size)


class Block(GradientCheckpointingLayer):
    """A mixer and an MLP, with their norms and residuals. Other code calls `mixer_input`, `mixer` and `finish`."""

    def __init__(self, spec: specs.Block, size: int) -> None:
        super().__init__()

        def norm(name: str) -> nn.Module:
            return build_norm(spec.normalization, size) if name in spec.modules else nn.Identity()

        self.input_layernorm = norm("input_layernorm")
        self.mixer: Mixer = spec.mixer.build(size)
        self.mixer_output_layernorm = norm("mixer_output_layernorm")
        self.post_attention_layernorm = norm("post_attention_layernorm")
        self.mlp = build_mlp(spec.mlp, size)
        self.mlp_output_layernorm = norm("mlp_output_layernorm")
        self.residual_multiplier = spec.residual_multiplier or 1.0

    def forward(self, hidden: Tensor, span: Span, state: MixerState | None = None, choice: str | None = None) -> Tensor:
        """`choice` pins a supernet's mixer, since another may be active by the time a checkpoint is recomputed."""
        mixer = self.mixer if choice is None else self.mixer.get_submodule(f"mixers.{choice}")
        return self.finish(hidden, mixer(self.mixer_input(hidden), span, state))

    def replay(self, hidden: Tensor, span: Span, state: MixerState) -> None:
        self.mixer.replay(self.mixer_input(hidden), span, state)

    def mixer_input(self, hidden: Tensor) -> Tensor:
        return self.input_layernorm(hidden)

    def finish(self, hidden: Tensor, mixed: Tensor) -> Tensor:
        """Return the block's output, given its input and its mixer's output."""
        hidden = hidden + multiplied(self.mixer_output_layernorm(mixed), self.residual_multiplier)
        update = self.mlp_output_layernorm(self.mlp(self.post_attention_layernorm(hidden)))
        return hidden + multiplied(update, self.residual_multiplier)

    def record(self, step: DecodeStep, hidden: Tensor, state: MixerState) -> Tensor:
        """Record the block's decode step, which updates `hidden` in place."""
        update = step.apply(self.mixer, step.apply(self.input_layernorm, hidden), state)
        update = step.apply(self.mixer_output_layernorm, update)
        fused.combine(step, fused.Formula.SUM, hidden, fused.scale(step, update, self.residual_multiplier))
        update = step.apply(self.mlp, step.apply(self.post_attention_layernorm, hidden))
        update = step.apply(self.mlp_output_layernorm, update)
        return fused.combine(step, fused.Formula.SUM, hidden, fused.scale(step, update, self.residual_multiplier))


class BlockSequence(nn.Module):
    def __init__(self, layers: Sequence[specs.Block], size: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(layer, size) for layer in layers)
