"""The hybrid that a run would make, as nearly as its teacher's config can tell.

A search for a compressed cache solves a table of measured damage. Here the same solver gets a usual table, whose shape
is that of the tables of Granite 350M and SmolLM2-135M. So the hybrid has a real one's mix of lifetimes and bits, which
decides its size at other lengths, and its unequal heads, which matter among several GPUs.
"""

import math

import numpy as np

from regraft.plan.cache_layout import mean_squared_error
from regraft.recipes.schedule import Schedule
from regraft.selection.cache_menu import CacheMenu
from regraft.selection.solver import DamageTable
from regraft.surgery.architecture import Architecture

# In the median head: the damage of losing all the tokens of each age, and that of a unit of squared rounding error.
_DROPPING, _ROUNDING_KEYS, _ROUNDING_VALUES = (0.6, 0.3, 0.06), 0.35, 0.07
_RECURRENT = 10  # any damage well above a cache's makes the heads that matter least recurrent
# How heads differ, as standard deviations of a logarithm: in all their damage, and further in that of each age.
_SPREAD, _SPREAD_BY_AGE = 2.0, (0.0, 0.65, 1.3)


def planned_hybrid(schedule: Schedule) -> Architecture:
    problem = schedule.problem
    if problem is None or not isinstance(problem.menu, CacheMenu):
        return schedule.steps[-1].student.architecture
    return problem.menu.architecture(problem.solutions(_usual_table(problem.menu))[0])


def _usual_table(menu: CacheMenu) -> DamageTable:
    options, units = menu.heads.values(), menu.open_units
    draws = np.random.RandomState(0).randn(len(units), 4)  # whose stream never changes, unlike a Generator's
    kept = np.array([head.kept for head in options])
    lost = (1 - np.cbrt(kept / kept.max())) ** 2  # the best few tokens of a block hold most of its worth
    dropping = (np.exp(draws[:, 1:] * _SPREAD_BY_AGE) * _DROPPING) @ lost.T
    rounding = [
        _ROUNDING_KEYS * mean_squared_error(head.key_bits) + _ROUNDING_VALUES * mean_squared_error(head.value_bits)
        for head in options
    ]
    recurrent = np.full((len(units), len(menu.mixers)), _RECURRENT)
    damage = np.full((len(menu.present), 1 + len(menu.names)), math.inf)
    damage[:, 0] = 0
    damage[units, 1:] = np.exp(draws[:, :1] * _SPREAD) * np.hstack([dropping + rounding, recurrent])
    return DamageTable("usual", "the damage in a usual model", damage)
