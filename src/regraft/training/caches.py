"""The closed-form fit of a compressed KV cache: each KV head's scorer, and the transforms of its quantiser.

The scorer is a ridge regression from the mixer's input to the log of a token's importance (see scorers.py).

An error e in a key changes the scores by q · e, so it costs eᵀ M e, where M is the second moment of the queries. For a
value, M = WₒᵀWₒ. Let C be the covariance of what is stored, and M^½ C M^½ = U Λ Uᵀ. Rounding adds noise in proportion
to the energy of z = x E, and the encoder that makes this noise cost least is

    E = M^½ U Λ^−¼ H

where the rotation H gives every channel the same variance, so that one grid suits them all.
"""

from collections.abc import Sequence
from functools import partial
from itertools import islice

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from regraft.data.sources import Sources
from regraft.data.task_texts import task_texts
from regraft.execution.journal import Journal
from regraft.execution.weights import Loader
from regraft.mixers.attention import cache_spec
from regraft.mixers.attention.compressed import log_norms
from regraft.mixers.attention.layer import Attention
from regraft.mixers.span import Span
from regraft.plan.initialiser import CosineRotation
from regraft.surgery.blueprint import Blueprint
from regraft.training.calibration import calibrated, modules_with
from regraft.training.scorers import log_importance

_KINDS_OF_TEXT = 4
_SHORTEST_TEXT = 128
# Shares of a matrix's typical diagonal entry that are added to its diagonal.
_RIDGE, _COST_DAMPING, _COVARIANCE_DAMPING = 0.1, 0.01, 1e-4
_LEAST_SPREAD = 0.01  # logs that vary less than this tell tokens apart only by their rounding
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples, modulo 1, are spread evenly however many there are
_TINY = 1e-20


def cache_texts(
    tokenizer: PreTrainedTokenizerBase, context: int, tokens: int, data: Sources, seed: int
) -> list[list[int]]:
    """Texts with questions, of about `tokens` in all. They are short enough for there to be one of each kind."""
    length = min(max(min(context // 2, tokens // _KINDS_OF_TEXT), _SHORTEST_TEXT), context)
    texts = task_texts(tokenizer, length, "train", f"caches {seed}", data)
    return [text.tokens for text in islice(texts, max(tokens // length, 1))]


def with_fitted_caches(
    loader: Loader, student: Blueprint, teacher: Blueprint, texts: Sequence[list[int]], journal: Journal
) -> Blueprint:
    """Fit every cache that is as surgery left it. The fit holds for any counts and bits."""
    unfitted = modules_with(student, cache_spec.VALUE_MEAN, 0)
    fits = dict.fromkeys(unfitted, partial(_fit, student.architecture.context_limit))
    batches = [[text] for text in texts]
    return calibrated(loader, student, teacher, fits, batches, journal, "caches", "scorers and quantisers")


def transform(covariance: Tensor, cost: Tensor) -> tuple[Tensor, Tensor]:
    """Return the encoders and decoders [G, d, d] for vectors of this covariance, where an error e costs eᵀ cost e.

    Encoded vectors have a mean square of 1.
    """
    covariance, rotation = covariance.double().cpu(), even_rotation(covariance.shape[-1])
    weights, axes = torch.linalg.eigh(_damped(cost.double().cpu(), _COST_DAMPING))
    root = axes * weights[:, None].sqrt() @ axes.mT
    variances, directions = torch.linalg.eigh(_damped(root @ covariance @ root, _COVARIANCE_DAMPING))
    encoder = root @ directions * variances[:, None] ** -0.25 @ rotation
    energy = _mean_diagonal(encoder.mT @ covariance @ encoder)
    encoder = encoder / torch.where(energy > _TINY, energy, 1).sqrt()
    return encoder.float(), torch.linalg.inv(encoder).float()


def _fit(limit: int, attention: Attention, inputs: Sequence[Tensor], spans: Sequence[Span]) -> dict[str, Tensor]:
    """`limit` is the model's longest context."""
    assert attention.spec.cache is not None
    block, sinks = attention.spec.cache.block, attention.spec.cache.sinks
    scorers, queries, keys, values = _ScorerFit(), [], [], []
    for number, (hidden, span) in enumerate(zip(inputs, spans, strict=True)):
        heads = attention.project(hidden)
        q, k, v = attention.position(*heads, span)
        tokens, importance = log_importance(q, k, v, sinks)
        scorers.add(hidden[0, tokens], log_norms(k, v)[0, :, tokens], importance)

        q, k, v = (each[0].float() for each in attention.position(*heads, _scattered(span, block, limit, number)))
        queries.append(_second_moment(q.unflatten(0, (len(k), -1)).flatten(1, 2)))
        # The first block is left out of the keys, since it holds the sinks.
        blocks = [each - each.mean(1, keepdim=True) for each in k.split(block, dim=1)]
        keys.append(_second_moment(torch.cat(blocks[1:] or blocks, dim=1)))
        values.append(v[:, min(sinks, v.shape[1] - 1) :])

    value_mean = torch.cat(values, dim=1).mean(1)
    value_covariance = _second_moment(torch.cat(values, dim=1) - value_mean[:, None])
    # [G, the hidden size for each of a KV head's query heads, d]
    outputs = attention.output.weight.float().unflatten(1, (len(value_mean), -1, attention.spec.head_size))
    value_encoder, value_decoder = transform(value_covariance, _second_moment(outputs.transpose(0, 1).flatten(1, 2)))
    key_encoder, key_decoder = transform(torch.stack(keys).mean(0), torch.stack(queries).mean(0))
    return {
        cache_spec.CACHE_SCORER: scorers.solve(len(value_mean), inputs[0].shape[-1]),
        cache_spec.KEY_ENCODER: key_encoder,
        cache_spec.KEY_DECODER: key_decoder,
        cache_spec.VALUE_ENCODER: value_encoder,
        cache_spec.VALUE_DECODER: value_decoder,
        cache_spec.VALUE_MEAN: value_mean,
    }


class _ScorerFit:
    """The regressions of all a layer's KV heads. They read the same hidden states, so they share one Gram matrix."""

    def __init__(self) -> None:
        self._gram: Tensor | None = None
        self._cross: Tensor | None = None
        self._tokens = 0

    def add(self, hidden: Tensor, norms: Tensor, importance: Tensor) -> None:
        """Add one text: `hidden` [T, D], the logs of its keys' and values' `norms` [G, T, 2], and targets [G, T]."""
        if len(hidden) < 2:
            return
        # Tokens compete within one text, so each text is centred and scaled on its own.
        x = torch.cat([hidden.float(), *norms], dim=1)
        x, y = x - x.mean(0), importance.T - importance.mean(1)
        y = y / y.std(0).clamp(min=_LEAST_SPREAD)
        self._tokens += len(x)
        self._gram = x.T @ x if self._gram is None else self._gram.addmm_(x.T, x)
        self._cross = x.T @ y if self._cross is None else self._cross.addmm_(x.T, y)

    def solve(self, kv_heads: int, width: int) -> Tensor:
        """Return the scorers [G, D + 2]. They are zeros if no text was long enough to learn from."""
        scorers = torch.zeros(kv_heads, width + 2)
        if self._gram is None or self._cross is None:
            return scorers
        for head in range(kv_heads):
            own = [*range(width), width + 2 * head, width + 2 * head + 1]
            gram = self._gram[own][:, own].double()
            # A few channels of a hidden state are huge, so the median sets the scale.
            diagonal = gram.diagonal()
            diagonal[:width] += _RIDGE * diagonal[:width].median() + _TINY
            diagonal[width:] += self._tokens * _LEAST_SPREAD**2
            scorers[head] = torch.linalg.solve(gram, self._cross[own, head].double())
        return scorers


def _scattered(span: Span, block: int, limit: int, text: int) -> Span:
    """Move every other block to somewhere in the model's whole range of positions.

    Slow rotary frequencies hardly turn within a short text, and a transform fitted there would fail further on.
    """
    blocks, offsets = span.positions // block, span.positions % block
    places = ((blocks + text * span.positions.shape[1]).double() * _GOLDEN_RATIO).frac()
    moved = (places * max(limit - block, 0)).long() + offsets
    return Span(torch.where(blocks % 2 == 1, moved, span.positions), ends=span.last_positions)


def even_rotation(size: int) -> Tensor:
    """Return a Hadamard matrix, times a DCT for any odd factor of `size`. That mixes only neighbouring rows."""
    odd = size // (size & -size)
    rotation = torch.tensor(CosineRotation((1, odd, odd), "float32").read()[0]).double()
    while len(rotation) < size:
        rotation = torch.kron(rotation.new_tensor([[1, 1], [1, -1]]), rotation) / 2**0.5
    return rotation


def _second_moment(x: Tensor) -> Tensor:
    """[G, d, d], of [G, n, d]."""
    return x.mT @ x / x.shape[1]


def _mean_diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]


def _damped(matrices: Tensor, share: float) -> Tensor:
    """Scale each matrix to a mean eigenvalue of 1, and add `share` to its eigenvalues."""
    return matrices / _mean_diagonal(matrices).clamp(min=_TINY) + share * torch.eye(matrices.shape[1])
