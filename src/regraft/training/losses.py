"""Losses on logits, a chunk of tokens at a time, with their gradients worked out in the same pass.

Autograd would keep several tensors of tokens × vocabulary, or multiply by the head again. Here the logits of a chunk
are made once, turned into their gradient in place, and multiplied back through the head at once.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from regraft.execution.head import Logits, kl_divergence
from regraft.execution.ranks import index, size, sum_over

DIVERGENCES = ("reverse_kl", "forward_kl", "jensen_shannon")


def logit_losses(
    student: Logits,
    teacher: Logits | None,
    targets: Tensor,
    weights: Mapping[str, float],
    temperature: float = 1.0,
    dtype: torch.dtype = torch.float32,
    mesh: DeviceMesh | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the differentiable weighted total, and each loss named in `weights`. All are sums over tokens.

    A divergence is taken between both models' logits over `temperature`, and multiplied by its square, so that the
    size of its gradient does not depend on it (Hinton et al., 2015). Cross-entropy ignores the temperature.
    Logits are float32, and their gradient goes back through the head in `dtype`. The ranks of `mesh`, which hold the
    same tokens, share the chunks.
    """
    hidden, head = student.hidden, student.head
    to_hidden, to_head = (
        torch.zeros_like(each, dtype=torch.float32) if each.requires_grad and torch.is_grad_enabled() else None
        for each in (hidden, head)
    )
    sums = torch.zeros(len(weights), device=hidden.device)
    with torch.no_grad():
        narrow_head = head if to_hidden is None else head.to(dtype)
        for chunk in student.chunks()[index(mesh) :: size(mesh)]:
            reference = None if teacher is None else teacher[chunk]
            values, gradient = _chunk(student[chunk], reference, targets[chunk], weights, temperature)
            sums += torch.stack([values[name] for name in weights])
            if to_hidden is not None:
                to_hidden[chunk] = gradient.to(dtype) @ narrow_head
            if to_head is not None:
                to_head += gradient.to(dtype).T @ hidden[chunk].to(dtype)
        for partial in (sums, to_hidden, to_head):
            if partial is not None:
                sum_over(mesh, partial)
        total = sums @ sums.new_tensor(list(weights.values()))
    return _KnownGradient.apply(total, hidden, head, to_hidden, to_head), dict(zip(weights, sums, strict=True))


def _chunk(
    logits: Tensor, reference: Tensor | None, targets: Tensor, weights: Mapping[str, float], temperature: float
) -> tuple[dict[str, Tensor], Tensor]:
    """Each loss, and the gradient of their weighted sum with respect to `logits`. Overwrites both sets of logits."""
    values, gradients = {}, []
    if "cross_entropy" in weights:
        s, rows = logits.log_softmax(-1), torch.arange(len(logits), device=logits.device)
        values["cross_entropy"] = -s[rows, targets].sum()
        gradient = s.exp_()
        gradient[rows, targets] -= 1
        gradients.append(_scaled(gradient, weights["cross_entropy"]))
    if reference is not None:
        s, t = (torch.log_softmax(_scaled(each, 1 / temperature), -1, out=each) for each in (logits, reference))
        for name, (value, gradient) in _divergences(s, t, weights).items():
            values[name] = value * temperature**2
            gradients.append(_scaled(gradient, weights[name] * temperature))
    for gradient in gradients[1:]:
        gradients[0] += gradient
    return values, gradients[0]


def _divergences(s: Tensor, t: Tensor, names: Collection[str]) -> dict[str, tuple[Tensor, Tensor]]:
    """Each named divergence and its gradient. Overwrites the student's s = ln p and the teacher's t = ln q."""
    found = {}
    if "forward_kl" in names:  # Σ q (t − s), with gradient p − q
        found["forward_kl"] = kl_divergence(t, s).sum(), s.exp().sub_(t.exp())
    if "jensen_shannon" in names:  # the mean of both KLs to m = ln (p + q)/2; m's own gradient cancels
        m = torch.logaddexp(s, t).sub_(math.log(2))
        value, gradient = _expectation(s.exp(), s - m)
        found["jensen_shannon"] = (value + kl_divergence(t, m).sum()) / 2, gradient.div_(2)
    if "reverse_kl" in names:  # Σ p (s − t); last, so that it can work in place
        ratio = torch.sub(s, t, out=t)
        found["reverse_kl"] = _expectation(s.exp_(), ratio)
    return found


def _expectation(p: Tensor, ratio: Tensor) -> tuple[Tensor, Tensor]:
    """E = Σ p · ratio, and its gradient with respect to p's logits, p (ratio − E), written over `ratio`."""
    means = ratio.mul_(p).sum(-1, keepdim=True)
    return means.sum(), ratio.addcmul_(p, means, value=-1)


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor.mul_(factor)


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, hidden: Tensor, head: Tensor, *gradients: Tensor | None) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(None if each is None else each * scale for each in ctx.saved_tensors), None, None
