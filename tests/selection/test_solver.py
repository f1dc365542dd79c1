import math
import random
from itertools import product

import numpy as np
import pytest

from regraft.selection.methods.supernet import fit_surrogate
from regraft.selection.solver import DamageTable, Pair, allocate, solve

OPTIONS, DEPTH = 3, 5


@pytest.mark.parametrize("exactly", [False, True])
@pytest.mark.parametrize("distance", [0, 1, 2])
def test_a_table_with_pairs_is_solved_as_by_trying_every_choice(distance, exactly):
    generator = np.random.default_rng(distance)
    prices, damage = generator.integers(0, 5, (DEPTH, OPTIONS)), generator.uniform(-0.2, 1, (DEPTH, OPTIONS))
    damage[2, 1] = math.inf
    cells = product(range(DEPTH), range(OPTIONS), range(1, distance + 1), range(OPTIONS))
    pairs = {Pair(*cell): generator.uniform(-0.2, 1) for cell in cells if cell[2] <= cell[0]}

    def total(choice):
        taken = (pair for pair in pairs if choice[pair.unit] == pair.column)
        together = sum(pairs[pair] for pair in taken if choice[pair.unit - pair.distance] == pair.earlier_column)
        return damage[range(DEPTH), choice].sum() + together

    choices = (choice for choice in product(range(OPTIONS), repeat=DEPTH) if choice[2] != 1)
    every = [(total(choice), prices[range(DEPTH), choice].sum(), choice) for choice in choices]
    for budget in {cost for _, cost, _ in every}:
        harm, _, best = min(each for each in every if each[1] == budget or (each[1] < budget and not exactly))
        table = DamageTable("", "", damage, pairs)
        assert solve(table, prices, budget, exactly)[0] == best and table.total(best) == pytest.approx(harm)


@pytest.mark.parametrize("seed", range(5))
def test_allocation_is_within_one_change_of_the_best(seed):
    generator = np.random.default_rng(seed)
    prices = np.sort(generator.integers(1, 100, (5, 4)))
    damage = generator.random((5, 1)) / prices
    choices = product(range(4), repeat=5)
    costs, harms = np.array([(prices[range(5), each].sum(), damage[range(5), each].sum()) for each in choices]).T
    for budget in np.linspace(costs.min(), costs.max(), 7):
        chosen, rate = allocate(prices, damage, budget)
        bound = (damage + rate * prices).min(1).sum() - rate * budget
        assert prices[range(5), chosen].sum() <= budget
        assert (
            bound - 1e-9 <= harms[costs <= budget].min() <= damage[range(5), chosen].sum() <= bound + rate * 100 + 1e-9
        )


@pytest.mark.parametrize("pairs", [None, {}])
def test_a_budget_that_nothing_meets_gives_the_cheapest_choice(pairs):
    table = DamageTable("", "", np.array([[0, 1.0], [0, 2.0]]), pairs)
    assert solve(table, np.array([[5, 2], [5, 2]]), budget=3) == [(1, 1)]


def test_the_surrogate_finds_that_two_neighbours_back_each_other_up():
    choices = random.Random(0).sample(list(product(range(2), repeat=8)), 60)
    damages = [0.1 * sum(choice) + 2.0 * (choice[2] and choice[3]) for choice in choices]
    additive, paired = (fit_surrogate(choices, damages, distance) for distance in (0, 1))
    assert paired.error < 0.01 < 0.2 < additive.error
    together = sum((-1) ** (own + other) * paired.terms[3, own, 1, other] for own, other in product(range(2), repeat=2))
    assert together == pytest.approx(2, abs=0.05)
