"""The method `supernet`: score random placements, and fit a surrogate to the scores (after Super Apriel, 2026).

A placement p has a term for each layer's mixer, and one for each pair of mixers at most `distance` layers apart:

    damage(p) ≈ c + Σᵢ uᵢ(pᵢ) + Σ_{0 < j − i ≤ distance} vᵢⱼ(pᵢ, pⱼ)
"""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from regraft.selection.context import SearchContext
from regraft.selection.menu import Layout, Menu
from regraft.selection.problem import SearchProblem
from regraft.selection.solver import DamageTable, Pair

_DISTANCES = (0, 1, 2)
_PENALTIES = np.logspace(-3, 2, 11)
# There are many more pairs than placements to learn from, so each is expected to matter less than a layer does.
_PAIR_SIZE = 0.5


class Surrogate(NamedTuple):
    distance: int
    terms: dict[Pair, float]
    """A layer's own term is its pair with itself, at distance 0."""
    error: float
    """The mean squared error on placements left out of the fit, as a share of the damages' variance."""


def surrogate_tables(context: SearchContext, problem: SearchProblem) -> list[DamageTable]:
    """Return a table for each distance, the one that predicts best first."""
    menu, generator = context.menu, random.Random(context.seed)
    layouts = [_draw(menu, generator) for _ in range(context.config.placements)]
    damages = [score.damage for score in context.scores("Scoring placements", layouts)]
    choices = [menu.columns(layout) for layout in layouts]
    surrogates = [fit_surrogate(choices, damages, distance) for distance in _DISTANCES]
    return [_table(menu, surrogate) for surrogate in sorted(surrogates, key=lambda each: each.error)]


def fit_surrogate(choices: Sequence[Sequence[int]], damages: Sequence[float], distance: int) -> Surrogate:
    """Fit by ridge regression, with the penalty that best predicts each placement from all the others."""
    rows = [_terms(choice, distance) for choice in choices]
    terms = sorted(set().union(*rows))
    sizes = np.array([_PAIR_SIZE if term.distance else 1.0 for term in terms])
    design = np.array([[term in row for term in terms] for row in rows]) * sizes
    wanted = np.asarray(damages) - np.mean(damages)

    # In the dual form, with A = (XXᵀ + λI)⁻¹, leaving placement i out gives it the residual (Ay)ᵢ / Aᵢᵢ.
    inverses = [np.linalg.inv(design @ design.T + penalty * np.eye(len(rows))) for penalty in _PENALTIES]
    errors = [float(np.mean(np.square(inverse @ wanted / inverse.diagonal()))) for inverse in inverses]
    weights = sizes * (design.T @ inverses[int(np.argmin(errors))] @ wanted)
    return Surrogate(distance, dict(zip(terms, weights.tolist(), strict=True)), min(errors) / max(wanted.var(), 1e-30))


def _terms(choice: Sequence[int], distance: int) -> set[Pair]:
    return {
        Pair(layer, column, apart, choice[layer - apart])
        for layer, column in enumerate(choice)
        for apart in range(min(distance, layer) + 1)
    }


def _table(menu: Menu, surrogate: Surrogate) -> DamageTable:
    damage = np.full((len(menu.present), 1 + len(menu.names)), math.inf)
    for layer, offered in enumerate(menu.options):
        for name in offered:
            column = 0 if name == menu.present[layer] else menu.column(name)
            damage[layer, column] = surrogate.terms.get(Pair(layer, column, 0, column), 0.0)
    return DamageTable(
        f"surrogate {surrogate.distance}",
        f"KL that a surrogate predicts with the layer under {menu.names[0]}",
        damage,
        pairs={pair: value for pair, value in surrogate.terms.items() if pair.distance},
        note=f"The surrogate pairs layers up to {surrogate.distance} apart, "
        f"and explains {max(1 - surrogate.error, 0):.0%} of the variance among placements left out of its fit.",
    )


def _draw(menu: Menu, generator: random.Random) -> Layout:
    """Draw the share of converted layers first. Left to independent draws, it would always be near the middle."""
    layout = list(menu.present)
    for layer in generator.sample(menu.open, generator.randint(1, len(menu.open))):
        layout[layer] = generator.choice([name for name in menu.options[layer] if name != menu.present[layer]])
    return tuple(layout)
