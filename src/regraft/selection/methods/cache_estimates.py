"""The method `heads` on a compressed cache: every count and bit width of every KV head, from one backward pass a text.

A text's result is a table [2, KV heads, counts + 2], to text and to answers: the damage of dropping tokens at each
choice of counts, and then that of rounding the keys and the values. The damage of an option is their sum.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from regraft.execution.weights import resident
from regraft.mixers.attention.compressed import CompressedCache
from regraft.mixers.attention.inputs import AttentionInputs
from regraft.mixers.attention.layer import Attention
from regraft.mixers.attention.spec import AttentionSpec
from regraft.plan.cache_layout import mean_squared_error
from regraft.selection.cache_menu import CacheMenu, Counts
from regraft.selection.context import SearchContext
from regraft.selection.methods.cache_damage import squared_effects
from regraft.selection.methods.fisher import damage_by_text, open_layers, random_direction, summed
from regraft.selection.scorer import ScoredRow
from regraft.selection.solver import DamageTable
from regraft.stock.decoder import StockDecoder
from regraft.stock.probing import attention_gradients

# What a squared change in an answer's margin counts for against the KL on text. An uncertain answer's KL is about a
# tenth of it, and `RECALL_WEIGHT` is a tenth too.
MARGIN_WEIGHT = 0.01
_QUERIES = 128  # of a text's end, and as many of its questions, for each KV head
_RESCALINGS = 8  # each gives the others what the chances that were cut to 1 have lost


def cache_table(context: SearchContext, menu: CacheMenu) -> DamageTable:
    """Return the damage of every cache. That of the menu's other mixers is left infinite."""
    fitted = context.with_caches

    def score(row: ScoredRow, seed: int) -> Iterator[Tensor]:
        for layer, inputs, gradient in _attention_gradients(context, row, seed):
            cache = context.loader.cache(fitted, layer)
            window = cast(AttentionSpec, menu.model.architecture.mixers[layer]).window_size
            yield summed(_squares(inputs, gradient, row.text_tokens, cache, menu.counts, window), row.text_tokens)

    label = f"Scoring {len(menu.heads):,} caches"
    sums, tokens = damage_by_text(context, label, "caches", len(menu.counts) + 2, score)
    # Each token of text counts the same. So does each text's set of answers, however many it has.
    on_text, asked = sums[:, 0].sum(0) / tokens[:, 0].sum(), tokens[:, 1] > 0
    on_answers = (sums[asked, 1] / tokens[asked, 1, None, None]).sum(0) / max(asked.sum(), 1)
    measured = np.stack([on_text, on_answers])

    dropping = _never_rising(measured[..., :-2], menu.counts)
    places, heads = {counts: place for place, counts in enumerate(menu.counts)}, menu.heads.values()
    options = dropping[..., [places[head.kept] for head in heads]]
    options += measured[..., -2:-1] * [mean_squared_error(head.key_bits) for head in heads]
    options += measured[..., -1:] * [mean_squared_error(head.value_bits) for head in heads]

    damage = np.full((2, len(menu.present), 1 + len(menu.names)), math.inf)
    damage[:, :, 0] = 0
    damage[:, menu.open_units, 1 : 1 + len(heads)] = options
    meaning = "estimated KL with the layer keeping only its latest tokens"
    return DamageTable("estimate", meaning, damage[0] + MARGIN_WEIGHT * damage[1], text_kl=damage[0])


def _attention_gradients(
    context: SearchContext, row: ScoredRow, seed: int
) -> Iterator[tuple[int, AttentionInputs, Tensor]]:
    """Yield each open layer, its attention's inputs, and the gradient [H, S, d] at the outputs of its last queries."""
    if context.menu.model.architecture.stock_class:
        model = cast(StockDecoder, context.loader.decoder(context.menu.model))
        direction = partial(random_direction, model, row, seed)
        yield from attention_gradients(model, row.input_ids, int(row.text[0]), context.menu.open, direction)
        return
    for layer, sensitivity in open_layers(context, row, seed):
        attention = cast(Attention, context.model.blocks[layer].mixer)
        with resident(attention):
            q, k, v = attention.position(*attention.project(sensitivity.inputs), sensitivity.span)
            gradient = sensitivity.by_head(attention)
        yield layer, AttentionInputs(sensitivity.inputs, q[:, :, -gradient.shape[1] :], k, v), gradient


def _squares(
    inputs: AttentionInputs,
    gradient: Tensor,
    text_tokens: int,
    cache: CompressedCache,
    counts: list[Counts],
    window: int | None,
) -> Tensor:
    """Return an estimate of each query's (g · Δ)², [S, KV heads, counts + 2]."""
    hidden, q, k, v, softmax = inputs
    scores = cache.scores(hidden, k, v, torch.arange(k.shape[2], device=k.device)[None])[0]
    # A query costs a pass over the whole text, and most have little gradient, so a sample of them stands for the rest.
    sizes = gradient.square().sum(-1).unflatten(0, (k.shape[1], -1)).sum(1).T
    weights = torch.cat([sampled(part, _QUERIES) for part in sizes.tensor_split([text_tokens])])
    fitted = scores, cache.transforms, cache.layout
    squares = squared_effects(q[0], k[0], v[0], gradient, *fitted, counts, weights > 0, window, softmax)
    return squares * weights[..., None]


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
