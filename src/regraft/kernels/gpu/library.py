"""The kernels that flash-linear-attention (fla) has, behind our contracts. With our scan they make a backend."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from fla.modules.causal_conv1d import causal_conv1d
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fla.ops.gla import chunk_gla
from fla.ops.kda import chunk_kda, fused_recurrent_kda
from fla.ops.simple_gla import chunk_simple_gla, fused_recurrent_simple_gla
from fla.utils import IS_NVIDIA_HOPPER, TRITON_ABOVE_3_7_1
from torch import Tensor

from regraft.kernels import reference
from regraft.kernels.gpu.scan import selective_scan  # noqa: F401
from regraft.kernels.reference import Activation
from regraft.terminal import say_once

CHUNK = 64
MAX_KEY_SIZE = 256


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, *, state: Tensor | None, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    if k.shape[-1] > MAX_KEY_SIZE:
        say_once(f"fla takes keys of up to {MAX_KEY_SIZE} channels, so recurrent layers run one token at a time.")
        return reference.delta_rule(q, k, v, log_decay, beta, state=state, starts=starts)
    # The recurrent kernels are the faster below a chunk, but have no backward pass.
    if v.shape[1] < CHUNK and not torch.is_grad_enabled():
        kernel = fused_recurrent_kda if log_decay.ndim == 4 else fused_recurrent_gated_delta_rule
    else:
        kernel = chunk_kda if log_decay.ndim == 4 else chunk_gated_delta_rule
    inputs = {"q": q.to(v.dtype), "k": k.to(v.dtype), "v": v, "g": log_decay.float(), "beta": beta}
    return _recur(partial(kernel, use_qk_l2norm_in_kernel=True), inputs, state, starts)


def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, *, state: Tensor | None, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    if not torch.is_grad_enabled():
        kernel = fused_recurrent_simple_gla if v.shape[1] < CHUNK else chunk_simple_gla
    elif IS_NVIDIA_HOPPER and not TRITON_ABOVE_3_7_1:
        # There fla refuses the backward pass of one decay a head, which Triton miscompiles. Each channel gets a copy.
        kernel, log_decay = chunk_gla, log_decay[..., None].expand(-1, -1, -1, k.shape[-1])
    else:
        kernel = chunk_simple_gla
    q, k = (each.to(v.dtype).repeat_interleave(v.shape[2] // each.shape[2], dim=2) for each in (q, k))
    return _recur(partial(kernel, scale=1.0), {"q": q, "k": k, "v": v, "g": log_decay.float()}, state, starts)


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, history: Tensor | None, starts: Tensor | None
) -> Tensor:
    length = x.shape[1]
    if history is not None:
        x = torch.cat([history.to(x.dtype), x], dim=1)
        starts = None if starts is None else F.pad(starts, (history.shape[1], 0))
    rows, bounds = (x, None) if starts is None else (x.flatten(0, 1)[None], _documents(starts)[0])
    y, _ = causal_conv1d(x=rows, weight=weight, bias=bias, activation="silu", cu_seqlens=bounds)
    return y.view(x.shape)[:, -length:]


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, activation: Activation) -> Tensor:
    return rms_norm_gated(x, gate, weight, bias=None, activation=activation, eps=epsilon)


def _recur(
    kernel: Callable[..., Any], inputs: dict[str, Tensor], state: Tensor | None, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    state = None if state is None else state.float()
    if starts is None:
        return kernel(**inputs, initial_state=state, output_final_state=True)

    bounds, first, last = _documents(starts)
    if state is not None:
        continued = state.masked_fill(starts[:, 0, None, None, None], 0)
        state = state.new_zeros(len(bounds) - 1, *state.shape[1:]).index_copy(0, first, continued)
    rows = {name: tensor.flatten(0, 1)[None] for name, tensor in inputs.items()}
    out, states = kernel(**rows, initial_state=state, cu_seqlens=bounds, output_final_state=True)
    return out.view(inputs["v"].shape), states[last]


def _documents(starts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the documents' bounds in the one flat row that fla takes, and each row's first and last document."""
    starts = F.pad(starts[:, 1:], (1, 0), value=True)
    counts = starts.sum(1)
    ends = counts.cumsum(0)
    return F.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0], ends - counts, ends - 1
