import random
from itertools import product

import pytest

from regraft.selection.optimiser import frontier
from regraft.selection.surrogate import fit_surrogate

NAMES, DEPTH = "abc", 6


def total(damage, layout, reach):
    return sum(damage(layer, layout[max(layer - reach, 0) : layer + 1]) for layer in range(len(layout)))


@pytest.mark.parametrize("every_cost", [False, True])
@pytest.mark.parametrize("reach", [0, 1, 2])
def test_the_frontier_is_what_trying_every_layout_finds(reach, every_cost):
    generator = random.Random(reach)
    costs = [{name: generator.randint(0, 4) for name in NAMES} for _ in range(DEPTH)]

    def damage(layer, recent):
        return random.Random(f"{layer} {recent}").uniform(-0.2, 1)

    everything = [
        (sum(prices[name] for prices, name in zip(costs, layout, strict=True)), total(damage, layout, reach), layout)
        for layout in product(NAMES, repeat=DEPTH)
    ]
    best = {cost: min(each[1:] for each in everything if each[0] == cost) for cost, _, _ in everything}
    unbeaten = [
        cost for cost in sorted(best) if every_cost or all(best[cost] <= best[less] for less in best if less < cost)
    ]
    assert [(point.cost, point.layout) for point in frontier(costs, damage, reach, every_cost)] == [
        (cost, best[cost][1]) for cost in unbeaten
    ]


def test_the_surrogate_finds_that_two_neighbours_back_each_other_up():
    def truth(layout):
        return 0.1 * layout.count("b") + 2.0 * (layout[2] == layout[3] == "b")

    layouts = random.Random(0).sample(list(product("ab", repeat=8)), 80)
    additive, paired = (fit_surrogate(layouts[:60], [truth(each) for each in layouts[:60]], reach) for reach in (0, 1))
    assert paired.error < 0.01 < 0.2 < additive.error
    offsets = [truth(layout) - total(paired, layout, 1) for layout in layouts[60:]]
    assert max(offsets) - min(offsets) < 0.05
