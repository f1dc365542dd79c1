"""The method `heads` on a compressed cache: every count and bit width of every KV head, from one backward pass a text.

A text's result is a table [2, KV heads, counts + 2], to text and to answers: the damage of dropping tokens at each
choice of counts, and then that of rounding the keys and the values. The damage of an option is their sum.
"""

import math
from typing import cast

import numpy as np
import torch
from torch import Tensor

from regraft.execution.weights import resident
from regraft.mixers.attention.layer import Attention
from regraft.mixers.attention.spec import AttentionSpec
from regraft.plan.cache_layout import mean_squared_error
from regraft.selection.cache_menu import CacheMenu, Counts
from regraft.selection.context import SearchContext
from regraft.selection.methods.cache_damage import squared_effects
from regraft.selection.methods.fisher import Sensitivity, damage_by_text
from regraft.selection.solver import DamageTable

# What a squared change in an answer's margin counts for against the KL on text. An uncertain answer's KL is about a
# tenth of it, and `RECALL_WEIGHT` is a tenth too.
MARGIN_WEIGHT = 0.01
_QUERIES = 128  # of a text's end, and as many of its questions, for each KV head
_RESCALINGS = 8  # each gives the others what the chances that were cut to 1 have lost


def cache_table(context: SearchContext, menu: CacheMenu) -> DamageTable:
    """Return the damage of every option. Each text counts the same, however many answers it has."""
    fitted = context.with_caches

    def score(layer: int, sensitivity: Sensitivity) -> Tensor:
        attention = cast(Attention, context.loader.mixer(fitted, layer))
        window = cast(AttentionSpec, menu.model.architecture.mixers[layer]).window_size
        with resident(attention):
            return _of_caches(sensitivity, attention, menu.counts, window)

    label = f"Scoring {len(menu.names):,} caches"
    sums, tokens = damage_by_text(context, label, "caches", len(menu.counts) + 2, score)
    measured = (sums / tokens.clip(min=1)[..., None, None]).mean(0)

    dropping = _never_rising(measured[..., :-2], menu.counts)
    places, heads = {counts: place for place, counts in enumerate(menu.counts)}, menu.heads.values()
    options = dropping[..., [places[head.kept] for head in heads]]
    options += measured[..., -2:-1] * [mean_squared_error(head.key_bits) for head in heads]
    options += measured[..., -1:] * [mean_squared_error(head.value_bits) for head in heads]

    damage = np.full((2, len(menu.present), 1 + len(menu.names)), math.inf)
    damage[:, :, 0] = 0
    damage[:, menu.open_units, 1:] = options
    meaning = "estimated KL with the layer keeping only its latest tokens"
    return DamageTable("estimate", meaning, damage[0] + MARGIN_WEIGHT * damage[1], text_kl=damage[0])


def _of_caches(sensitivity: Sensitivity, attention: Attention, counts: list[Counts], window: int | None) -> Tensor:
    """Return [2, KV heads, counts + 2]. `attention` has the teacher's weights and a fitted cache."""
    cache, hidden, span = attention.cache, sensitivity.inputs, sensitivity.span
    assert cache is not None
    q, k, v = attention.position(*attention.project(hidden), span)
    scores, gradient = cache.scores(hidden, k, v, span.indices)[0], sensitivity.by_head(attention)
    # A query costs a pass over the whole text, and most have little gradient, so a sample of them stands for the rest.
    sizes = gradient.square().sum(-1).unflatten(0, (k.shape[1], -1)).sum(1).T
    weights = torch.cat([sampled(part, _QUERIES) for part in sizes.tensor_split([sensitivity.text_tokens])])
    last, fitted = q[0, :, -gradient.shape[1] :], (scores, cache.transforms, cache.layout)
    squares = squared_effects(last, k[0], v[0], gradient, *fitted, counts, weights > 0, window)
    return sensitivity.summed(squares * weights[..., None])


def sampled(sizes: Tensor, count: int) -> Tensor:
    """Pick about `count` of each column's rows, with chances in proportion to their `sizes` [n, G].

    Returns one over the chance for a row that is picked, and otherwise zero, so that weighted sums are unbiased.
    """
    chances, tiny = sizes, torch.finfo().tiny
    for _ in range(_RESCALINGS):
        chances = (chances / chances.sum(0).clamp(min=tiny) * count).clamp(max=1)
    # Systematic sampling: a row is picked where the running total of the chances passes another half.
    totals = chances.double().cumsum(0)
    is_picked = (totals + 0.5).floor() > (totals - chances + 0.5).floor()
    return torch.where(is_picked, 1 / chances, 0)


def _never_rising(damage: np.ndarray, counts: list[Counts]) -> np.ndarray:
    """Raise the damage [..., counts] of each choice to that of any which keeps more. A few texts can be lucky."""
    kept = np.array(counts)
    return np.stack([damage[..., (kept >= own).all(1)].max(-1) for own in kept], axis=-1)
