"""A window's kept tokens: the best K of those that have left it, by a fitted score.

A compressed cache is smaller and faster. This is the one implementation of the older rule, in plain torch.
A token leaves the cache once it has left the window and so have K better ones, of its own document.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from regraft.kernels.attention import attention_until
from regraft.kernels.documents import document_bounds
from regraft.kernels.reference import SMALLEST_NORM
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.attention.state import KeyValues
from regraft.mixers.span import Span


class TokenScorer(nn.Module):
    """For each KV head, a linear estimate of the log of a token's later importance. It is fitted, not trained."""

    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(spec.head_groups, spec.scorer_features))

    @staticmethod
    def features(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """[B, T, G, features], from the unrotated heads [B, T, heads, d]."""
        q, k, v = (x.detach().float().reshape(*k.shape[:3], -1) for x in (q, k, v))
        log_norms = (x.norm(dim=-1, keepdim=True).clamp(min=SMALLEST_NORM).log() for x in (k, v))
        return torch.cat([q, k, v, *log_norms], dim=-1)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """[B, G, T], in fp32."""
        return (self.features(q, k, v) * self.weight.detach()).sum(-1).mT


@dataclass
class KeptKeyValues(KeyValues):
    """The tokens that each head still sees, in order from slot 0. `window` counts the kept tokens too."""

    scores: Tensor | None = None
    """[B, G, slots, 1], in fp32."""

    def keep(self, added: tuple[Tensor, Tensor, Tensor], stays: Tensor, span: Span) -> None:
        """Of the tokens held and the `added` keys, values and scores, keep those that `stays` [B, G, S + T] marks."""
        if self.keys is None:
            self.keys, self.values, self.scores = (x.new_zeros(*x.shape[:2], 0, x.shape[3]) for x in added)
        tokens = span.longest_past + added[0].shape[2]
        self.reserve(tokens)
        held, used = self.slots_for(span.longest_past), self.slots_for(tokens)
        in_use, owners = (x[..., :used, None] for x in stays.byte().sort(descending=True, stable=True))
        for stored, new in zip(self.tensors().values(), added, strict=True):
            candidates = torch.cat([stored[:, :, :held], new.detach()], dim=2)
            stored[:, :, :used] = candidates.gather(2, owners.expand(-1, -1, -1, new.shape[3])).mul_(in_use)


def attend_and_keep(
    spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, scores: Tensor, span: Span, cache: KeptKeyValues | None
) -> Tensor:
    """Return the heads' outputs [B, H, T, d], for tokens with `scores` [B, G, T], and bring `cache` up to date."""
    added = k, v, scores[..., None]
    keys, values, held = (x[:, :, :0] for x in added)
    if cache is not None and span.past is not None:
        keys, values, held = (x[:, :, : cache.slots_for(span.longest_past)] for x in cache.tensors().values())
    expiry, stays = expiries(spec, scores, span, held[..., 0])
    mixed = attention_until(q, k, v, keys, values, expiry)
    if cache is not None:
        cache.keep(added, stays, span)
    return mixed


def expiries(spec: AttentionSpec, scores: Tensor, span: Span, held: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Apply the rule to a pass with `scores` [B, G, T], after a cache whose slots have the scores `held` [B, G, S].

    Return each token's expiry [B, G, S + T], as `regraft.kernels.attention` defines it, and whether it stays cached.
    """
    assert spec.window_size and spec.kept_tokens
    held = scores[..., :0] if held is None else held
    (batch, _, length), cached, past = scores.shape, held.shape[2], span.indices[:, :1]
    slots, counts = torch.arange(cached, device=scores.device).expand(batch, -1), past.clamp(max=cached)
    # The held tokens count as the ones just before this pass. That is true of the window, and the rest have left it.
    steps = torch.cat([slots - counts, span.indices - past], dim=1)[:, None]
    exists = torch.cat([slots < counts, torch.ones_like(span.indices, dtype=torch.bool)], dim=1)[:, None]
    is_sink = torch.cat([slots, span.document_indices], dim=1)[:, None] < spec.sink_tokens
    starts = torch.zeros_like(exists[:, 0]) if span.starts is None else span.starts
    first, end = (x[:, None] for x in document_bounds(starts))

    # In order of document and then of falling score, a token's betters stand between its document's start and itself.
    rivals = torch.cat([held, scores], dim=2).masked_fill(is_sink | ~exists, -torch.inf)
    order, first = rivals.argsort(descending=True, stable=True), first.expand_as(rivals)
    order = order.gather(2, first.gather(2, order).argsort(stable=True))
    last_better = _kth_smallest(order, first, order.argsort(), spec.kept_tokens - 1)
    last_step = nn.functional.pad(steps, (0, 1), value=length).expand(*order.shape[:2], -1).gather(2, last_better)

    expiry = (steps.maximum(last_step) + spec.window_size).masked_fill(is_sink, length).minimum(end - cached)
    lengths = span.totals[:, None, None] - past[:, None]
    return expiry * exists, exists & (steps < lengths) & (expiry >= lengths)


def _kth_smallest(values: Tensor, start: Tensor, stop: Tensor, k: int) -> Tensor:
    """For each range, sorted(values[start:stop])[k], or n if it is too short. `values` [..., n] are from 0 to n − 1.

    This is the range quantile of a wavelet matrix, which takes O(n log n) for n ranges.
    Each round settles one bit of every answer, and then moves the values in which that bit is 0 to the front.
    """
    size, bounds = values.shape[-1], torch.stack([start, stop])
    found, wanted, places = torch.zeros_like(start), torch.full_like(start, k), torch.arange(size, device=start.device)
    for bit in reversed(range(size.bit_length())):
        is_zero = values & (1 << bit) == 0
        zeros_before = nn.functional.pad(is_zero.cumsum(-1), (1, 0))
        all_zeros, at_bounds = zeros_before[..., -1:], zeros_before.expand(2, *zeros_before.shape).gather(-1, bounds)
        zeros = at_bounds[1] - at_bounds[0]
        is_one = wanted >= zeros
        found, wanted = 2 * found + is_one, wanted - zeros * is_one
        bounds = torch.where(is_one, all_zeros + bounds - at_bounds, at_bounds)
        moved = torch.where(is_zero, zeros_before[..., :-1], all_zeros + places - zeros_before[..., :-1])
        values = values.scatter(-1, moved, values)
    return found.clamp(max=size)
