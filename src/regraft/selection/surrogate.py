"""A layout's damage as a sum over its layers and over pairs of nearby layers, fitted to scored layouts.

damage(p) ≈ c + Σᵢ uᵢ(pᵢ) + Σ_{0 < j − i ≤ reach} vᵢⱼ(pᵢ, pⱼ)
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from regraft.selection.optimiser import Layout

Term = tuple[int | str, ...]

REACHES = (0, 1, 2)
_PENALTIES = np.logspace(-3, 2, 11)
# There are many more pairs than layouts to learn from, so each is expected to matter less than a layer does.
_PAIR_SIZE = 0.5


@dataclass(frozen=True)
class Surrogate:
    reach: int
    terms: dict[Term, float]
    error: float
    """The mean squared error on layouts left out of the fit, as a share of the damages' variance."""

    def __call__(self, layer: int, recent: Layout) -> float:
        return sum(self.terms.get(term, 0.0) for term in _terms(layer, recent))


def fit_surrogate(layouts: Sequence[Layout], damages: Sequence[float], reach: int) -> Surrogate:
    """Ridge regression, with the penalty that best predicts each layout from all the others."""
    rows = [
        {term for layer in range(len(layout)) for term in _terms(layer, layout[max(layer - reach, 0) : layer + 1])}
        for layout in layouts
    ]
    terms = sorted(set().union(*rows), key=str)
    sizes = np.array([1.0 if len(term) == 2 else _PAIR_SIZE for term in terms])
    design = np.array([[term in row for term in terms] for row in rows]) * sizes
    wanted = np.asarray(damages) - np.mean(damages)

    # In the dual form, with A = (XXᵀ + λI)⁻¹, leaving layout i out gives it the residual (Ay)ᵢ / Aᵢᵢ.
    inverses = [np.linalg.inv(design @ design.T + penalty * np.eye(len(rows))) for penalty in _PENALTIES]
    errors = [float(np.mean(np.square(inverse @ wanted / inverse.diagonal()))) for inverse in inverses]
    weights = sizes * (design.T @ inverses[int(np.argmin(errors))] @ wanted)
    return Surrogate(reach, dict(zip(terms, weights.tolist(), strict=True)), min(errors) / max(wanted.var(), 1e-30))


def _terms(layer: int, recent: Layout) -> Iterator[Term]:
    *before, own = recent
    yield layer, own
    for distance, other in enumerate(reversed(before), 1):
        yield layer, own, distance, other
