"""Give each KV head the mixer that does the least damage within the budget.

One forward and backward pass a text estimates every head's damage under every mixer. The estimate takes heads one at a
time, so it cannot know that several which back up each other's retrieval are not all to spare. How much its answers
should count against its text is therefore settled by measuring whole layouts.
"""

import math

from regraft.selection.context import SearchContext
from regraft.selection.heads.context import HeadSearchContext
from regraft.selection.heads.damage import DamageTable
from regraft.selection.methods.findings import Findings
from regraft.selection.optimiser import Layout

MARGIN_WEIGHT = 1.6e-3
_WEIGHTS = {step: MARGIN_WEIGHT * 4.0**step for step in range(-2, 4)}
_FRONTIER_SHARES = (0.05, 0.07, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)
_CLEARLY = 0.95  # a smaller gain on a few texts is likely to be chance
_ROUNDING = 3e-4  # and so is one that bfloat16 alone could make


def heads(search: SearchContext) -> Findings:
    assert isinstance(search, HeadSearchContext)
    menu, budget, table = search.menu, search.problem.budget, DamageTable(search)
    table.score_windows()
    table.score_recurrent(MARGIN_WEIGHT, budget)

    layouts = {step: table.layout(table.damage(weight), budget) for step, weight in _WEIGHTS.items()}
    # The weight that was best for the first budget serves any later one.
    settled = search.journal.once("margin-weight", lambda: {"budget": budget, "steps": _descend(search, layouts)})
    steps = settled["steps"] if settled["budget"] == budget else settled["steps"][:1]
    finalists = {f"answers at {_WEIGHTS[step]:g}": layouts[step] for step in steps}

    under_first = table.damage(MARGIN_WEIGHT)[:, 1]
    scores = {layer: float(under_first[menu.units_of(layer)].sum()) for layer in menu.open}
    return Findings(
        f"estimated KL with the layer under {menu.names[0]}",
        {layer: score for layer, score in scores.items() if math.isfinite(score)},
        finalists,
        baseline_competes=True,
        frontier=table.frontier(table.damage(_WEIGHTS[steps[0]]), _FRONTIER_SHARES),
        estimate=table.text_damage,
    )


def _descend(search: SearchContext, layouts: dict[int, Layout]) -> list[int]:
    """From step 0, go on in whichever direction clearly lowers the measured damage. Returns the steps, best first."""
    measured = dict[int, float]()

    def damage(step: int) -> float:
        if step not in measured:
            measured[step] = search.scores("Measuring a layout on held-out text", [layouts[step]], True)[0].damage
        return measured[step]

    def beats(step: int, other: int) -> bool:
        return damage(step) < min(_CLEARLY * damage(other), damage(other) - _ROUNDING)

    step, direction = 0, -1 if beats(0, 1) else 1
    while step + direction in layouts and beats(step + direction, step):
        step += direction
    return sorted(measured, key=measured.__getitem__)
