"""The closed-form fit of a compressed KV cache: each KV head's scorer, and the transforms of its quantiser.

The scorer is a ridge regression from the mixer's input to the log of a token's importance (see scorers.py).

An error e in a key changes the scores by q · e, so it costs eᵀ M e, where M is the second moment of the queries. For a
value, M = WₒᵀWₒ. Let C be the covariance of what is stored, and M^½ C M^½ = U Λ Uᵀ. Rounding adds noise in proportion
to the energy of z = x E, and the encoder that makes this noise cost least is

    E = M^½ U Λ^−¼ H

where the rotation H gives every channel the same variance, so that one grid suits them all.
"""

import torch
from torch import Tensor

from regraft.kernels.streams import log_norms
from regraft.mixers.attention import cache_spec
from regraft.mixers.attention.cache_spec import CacheSpec
from regraft.mixers.attention.inputs import AttentionInputs
from regraft.plan.initialiser import CosineRotation
from regraft.training.scorers import log_importance

# Shares of a matrix's typical diagonal entry that are added to its diagonal.
_RIDGE, _COST_DAMPING, _COVARIANCE_DAMPING = 0.1, 0.01, 1e-4
_LEAST_SPREAD = 0.01  # logs that vary less than this tell tokens apart only by their rounding
_TINY = 1e-20


class CacheFit:
    """The sums from which one layer's cache is fitted. Each text is added twice, and is then not needed again."""

    def __init__(self, cache: CacheSpec) -> None:
        self.block, self._sinks, self._groups = cache.block, cache.sinks, len(cache.heads)
        self._scorers, self._hidden_size = _ScorerFit(), 0
        self._queries: list[Tensor] = []
        self._keys: list[Tensor] = []
        self._values: list[Tensor] = []

    def add_text(self, text: AttentionInputs) -> None:
        hidden, q, k, v, softmax = text
        tokens, importance = log_importance(q, k, v, self._sinks, softmax)
        self._scorers.add(hidden[0, tokens], log_norms(k, v)[0, :, tokens], importance)
        self._values.append(v[0, :, min(self._sinks, v.shape[2] - 1) :])
        self._hidden_size = hidden.shape[-1]

    def add_scattered(self, text: AttentionInputs) -> None:
        """Add the same text with its blocks rotated as they would be all over the model's range of positions."""
        q, k = text.q[0].float(), text.k[0].float()
        self._queries.append(_second_moment(q.unflatten(0, (self._groups, -1)).flatten(1, 2)))
        # The first block is left out of the keys, since it holds the sinks.
        blocks = [each - each.mean(1, keepdim=True) for each in k.split(self.block, dim=1)]
        self._keys.append(_second_moment(torch.cat(blocks[1:] or blocks, dim=1)))

    def solve(self, outputs: Tensor) -> dict[str, Tensor]:
        """Return the cache's tensors. `outputs` [H, d, D] take each query head's output into the residual stream."""
        values = torch.cat(self._values, dim=1).float()
        value_mean = values.mean(1)
        value_cost = _second_moment(outputs.float().mT.unflatten(0, (self._groups, -1)).flatten(1, 2))
        value_encoder, value_decoder = transform(_second_moment(values - value_mean[:, None]), value_cost)
        key_encoder, key_decoder = transform(torch.stack(self._keys).mean(0), torch.stack(self._queries).mean(0))
        return {
            cache_spec.CACHE_SCORER: self._scorers.solve(self._groups, self._hidden_size),
            cache_spec.KEY_ENCODER: key_encoder,
            cache_spec.KEY_DECODER: key_decoder,
            cache_spec.VALUE_ENCODER: value_encoder,
            cache_spec.VALUE_DECODER: value_decoder,
            cache_spec.VALUE_MEAN: value_mean,
        }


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
        # A stock model's layers are all fitted at once, so their sums wait on the host.
        gram, cross = (x.T @ x).cpu(), (x.T @ y).cpu()
        self._gram = gram if self._gram is None else self._gram.add_(gram)
        self._cross = cross if self._cross is None else self._cross.add_(cross)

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
