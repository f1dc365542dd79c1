"""The damage table, and the solver that picks an option for each unit: the least damage within a budget.

Prices and damage are arrays [units, options]. A choice is the column that it takes in each row.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Choice = tuple[int, ...]

# Past this, neighbouring costs differ by less than the cost model can tell.
_LONGEST_FRONTIER = 2000


class Pair(NamedTuple):
    """An option in one unit, together with an option in the unit `distance` before it."""

    unit: int
    column: int
    distance: int
    earlier_column: int


@dataclass(frozen=True)
class DamageTable:
    name: str
    """What the candidates that are solved from it are called."""
    meaning: str
    """What it says of one layer under the menu's first mixer, in words."""
    damage: np.ndarray
    """Infinite where an option is not offered or was not scored. Such an option is never taken."""
    pairs: Mapping[Pair, float] | None = None
    """The damage that two options add together. None if the method takes units one at a time."""
    text_kl: np.ndarray | None = None
    """The part of `damage` that estimates the KL on text, up to a factor."""
    note: str | None = None
    """What a user should know before relying on it."""

    def added(self, unit: int, recent: Sequence[int]) -> float:
        """Return the damage that `unit` adds. `recent` ends with its column, after those of the units before it."""
        *earlier, own = recent
        damage = float(self.damage[unit, own])
        if self.pairs:
            for distance, other in enumerate(reversed(earlier), 1):
                damage += self.pairs.get(Pair(unit, own, distance, other), 0.0)
        return damage

    def total(self, choice: Sequence[int]) -> float:
        return sum(self.added(unit, choice[: unit + 1]) for unit in range(len(choice)))


def solve(table: DamageTable, prices: np.ndarray, budget: float, exactly: bool = False) -> list[Choice]:
    """Return the least damaging choice that costs at most `budget`, or `exactly` that, and any runners-up.

    If there is none, return the cheapest. Dynamic programming handles pairs and exact costs. Any other table may have
    thousands of rows, and is solved greedily.
    """
    if table.pairs is None and not exactly:
        return [allocate(prices, table.damage, budget)[0]]
    points = _frontier(table, prices, every_cost=exactly)
    within = [point for point in points if (point.cost == budget if exactly else point.cost <= budget)]
    return [point.choice for point in reversed(within or points[:1])]


def allocate(prices: np.ndarray, damage: np.ndarray, budget: float) -> tuple[Choice, float]:
    """Start from the cheapest options, and keep buying the change that fits and removes most damage for its price.

    Also returns λ, the damage for a unit of price of the first change that did not fit. Up to that change the choice
    is the exact minimum of damage + λ · price, so the result is within one change of the best.
    """
    columns = _worth_their_price(prices, damage)
    prices, damage = (np.take_along_axis(each, columns, axis=1) for each in (prices, damage))
    units, chosen = np.arange(len(prices)), np.zeros(len(prices), dtype=int)
    spare, exchange_rate = budget - prices[units, chosen].sum(), 0.0
    if spare < 0:
        return tuple(columns[units, chosen].tolist()), math.inf
    while True:
        extra, gain = prices - prices[units, chosen, None], damage[units, chosen, None] - damage
        rates = np.where((extra > 0) & (gain > 0), gain / np.maximum(extra, 1), 0)
        if not exchange_rate and extra.flat[rates.argmax()] > spare:
            exchange_rate = float(rates.max())
        rates[extra > spare] = 0
        unit, option = np.unravel_index(rates.argmax(), rates.shape)
        if not rates[unit, option]:
            return tuple(columns[units, chosen].tolist()), exchange_rate
        chosen[unit], spare = option, spare - extra[unit, option]


def _worth_their_price(prices: np.ndarray, damage: np.ndarray) -> np.ndarray:
    """Return each row's columns that do less damage than every cheaper one, cheapest first. Short rows repeat one."""
    order = np.lexsort((damage, np.where(np.isfinite(damage), prices, math.inf)))
    rows = []
    for columns, harms, costs in zip(order, damage, prices, strict=True):
        least = np.minimum.accumulate(harms[columns])
        is_better = np.append(True, (least[1:] < least[:-1]) & np.isfinite(costs[columns[1:]]))
        rows.append(columns[is_better])
    width = max(map(len, rows))
    return np.array([np.pad(row, (0, width - len(row)), mode="edge") for row in rows])


class _Point(NamedTuple):
    cost: int
    damage: float
    choice: Choice


def _frontier(table: DamageTable, prices: np.ndarray, every_cost: bool) -> list[_Point]:
    """Return the choices that no other beats on both cost and damage, cheapest first.

    With `every_cost`, return the best choice at each cost, even where a cheaper one does less damage.
    """
    distance = max((pair.distance for pair in table.pairs or ()), default=0)
    # Partial choices with the same last `distance` columns have the same futures, so only those compete.
    fronts: dict[Choice, list[_Point]] = {(): [_Point(0, 0.0, ())]}
    for unit, row in enumerate(table.damage):
        grown: defaultdict[Choice, list[_Point]] = defaultdict(list)
        for recent, points in fronts.items():
            for column in np.flatnonzero(np.isfinite(row)).tolist():
                price, added = int(prices[unit, column]), table.added(unit, (*recent, column))
                ending = (*recent, column)[-distance:] if distance else ()
                grown[ending] += [_Point(cost + price, harm + added, (*start, column)) for cost, harm, start in points]
        fronts = {ending: _undominated(points, every_cost) for ending, points in grown.items()}
    return _undominated([point for points in fronts.values() for point in points], every_cost)


def _undominated(points: list[_Point], every_cost: bool) -> list[_Point]:
    kept: list[_Point] = []
    for point in sorted(points):
        if not kept or (point.cost > kept[-1].cost if every_cost else point.damage < kept[-1].damage):
            kept.append(point)
    return kept if len(kept) <= _LONGEST_FRONTIER else [*kept[:-1:2], kept[-1]]
