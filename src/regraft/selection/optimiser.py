"""The least damaging layout at every cost, by dynamic programming over the layers."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

Layout = tuple[str, ...]
Damage = Callable[[int, Layout], float]
"""What a layer adds, given its own mixer's name last and those of the layers within reach before it."""

# Past this, neighbouring costs differ by less than the cost model can tell.
_LONGEST_FRONTIER = 2000


class Point(NamedTuple):
    cost: int
    damage: float
    layout: Layout


def frontier(
    costs: Sequence[Mapping[str, int]], damage: Damage, reach: int = 0, every_cost: bool = False
) -> list[Point]:
    """The layouts that no other beats on both cost and damage, cheapest first. `costs` has each layer's options.

    With `every_cost`, the best layout at each cost, even where a cheaper one does less damage.
    """
    fronts: dict[Layout, list[Point]] = {(): [Point(0, 0.0, ())]}
    for layer, options in enumerate(costs):
        # Two partial layouts that end alike have the same futures, so one can stand for both.
        grown: defaultdict[Layout, list[Point]] = defaultdict(list)
        for recent, points in fronts.items():
            for name, price in options.items():
                added, ending = damage(layer, (*recent, name)), (*recent, name)[-reach:] if reach else ()
                grown[ending] += [Point(cost + price, harm + added, (*layout, name)) for cost, harm, layout in points]
        fronts = {ending: _undominated(points, every_cost) for ending, points in grown.items()}
    return _undominated([point for points in fronts.values() for point in points], every_cost)


def _undominated(points: list[Point], every_cost: bool) -> list[Point]:
    kept: list[Point] = []
    for point in sorted(points):
        if not kept or (point.cost > kept[-1].cost if every_cost else point.damage < kept[-1].damage):
            kept.append(point)
    return kept if len(kept) <= _LONGEST_FRONTIER else [*kept[:-1:2], kept[-1]]
