"""The menu of `--recurrent`: a share of the KV heads becomes recurrent, and the others take a compressed cache."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from regraft.errors import UserError
from regraft.mixers.spec import MixerSpec
from regraft.selection.cache_menu import CacheMenu
from regraft.selection.config import MixerSurgery
from regraft.selection.menu import Layout
from regraft.selection.solver import allocate
from regraft.surgery.blueprint import Blueprint


class MixedMenu(CacheMenu):
    """`mixers` are the cache and the recurrent mixer.

    The share must be given: a cache does less damage than a state of its bytes, so a budget alone would choose none.
    """

    needs_training = True

    def __init__(
        self,
        model: Blueprint,
        mixers: Sequence[MixerSurgery],
        layers: Mapping[int, int],
        full: float,
        context: int,
        share: float,
    ) -> None:
        super().__init__(model, mixers, layers, full, context)
        heads = len(self.open_units)
        self.count = round(share * heads)
        """How many KV heads become recurrent."""
        if not 0 < self.count < heads:
            raise UserError(
                f"--recurrent {share:g} is {self.count} of this model's {heads} KV heads. Leave some of each."
            )

    def cheapest(self, price: Callable[[MixerSpec], int]) -> Layout:
        return self._evenly_beside(self.names[0])

    @property
    def dearest(self) -> Layout:
        return self._evenly_beside(self.names[-2])

    def narrowed(self, damage: np.ndarray, prices: np.ndarray, budget: float) -> np.ndarray:
        """Make those heads recurrent whose damage + λ · price rises least by it, over that of their best cache.

        λ is what a byte is worth when caches alone spend the budget.
        """
        caches, units = slice(1, -1), np.array(self.open_units)
        _, exchange_rate = allocate(prices[:, :-1], damage[:, :-1], budget)
        costs = damage[units, 1:] + (exchange_rate if math.isfinite(exchange_rate) else 0) * prices[units, 1:]
        order = units[np.argsort(costs[:, -1] - costs[:, :-1].min(1), kind="stable")]
        damage = damage.copy()
        damage[order[: self.count], caches] = math.inf
        damage[order[self.count :], -1] = math.inf
        return damage

    def _evenly_beside(self, cache: str) -> Layout:
        """Return the layout with evenly spaced recurrent heads, and this cache in the others."""
        layout, units = list(self.with_mixer(cache, self.open)), self.open_units
        for turn in range(self.count):
            layout[units[turn * len(units) // self.count]] = self.names[-1]
        return tuple(layout)
