"""Choose each layer's mixer, and each window's size, to do the least damage within the budget.

Scoring every mixer in every layer at the whole context would take hours on a laptop. Instead each layer is scored once,
under the menu's first mixer, and the others' damage is scaled from that by how far they miss the layer's own output:

    damage(layer, mixer) = KL(layer) · error(layer, mixer) / error(layer, first) + λ · recall KL(layer) · unseen(mixer)

`unseen` is the share of the context that the mixer cannot look back to, over the first's. A recurrent mixer has not
learnt to recall within a search's budget, so it counts as seeing none. The best layouts under this estimate are then
measured directly.
"""

from collections.abc import Mapping

import torch

from regraft.execution.activations import MixerCall, each_layer
from regraft.selection.config import Sample
from regraft.selection.context import SearchContext
from regraft.selection.methods.findings import Findings
from regraft.selection.methods.rankings import swap_each
from regraft.selection.optimiser import Damage
from regraft.selection.result import RECALL_WEIGHT, Score
from regraft.terminal import progress

_SIMPLE_FINALISTS = 2


def estimate_damage(search: SearchContext, scores: Mapping[int, Score]) -> Damage:
    """`scores` are by layer, under the menu's first mixer."""
    menu, problem, first = search.menu, search.problem, search.menu.names[0]
    errors = search.journal.once("errors", lambda: _errors(search))
    estimates = {}
    for layer in menu.open:
        score, missed = scores[layer], errors[str(layer)]
        unseen = {name: 1 - menu.options[layer][name].reach / problem.context for name in menu.names}
        for name in menu.names:
            text = score.kl * missed[name] / max(missed[first], 1e-12)
            estimates[layer, name] = text + RECALL_WEIGHT * score.recall_kl * unseen[name] / unseen[first]
    return lambda layer, recent: estimates.get((layer, recent[-1]), 0.0)


def auto(search: SearchContext) -> Findings:
    menu, problem, first = search.menu, search.problem, search.menu.names[0]
    swaps = swap_each(search)
    scores, damage = {layer: score.damage for layer, score in swaps.items()}, estimate_damage(search, swaps)

    # The estimate cannot see layers that depend on each other, so layouts of one mixer each are measured as well.
    simple = [(point, name) for name in menu.names for point in problem.best(problem.frontier(damage, names=[name]))]
    simple.sort(key=lambda pair: pair[0].damage)
    finalists = {name: point.layout for point, name in simple[:_SIMPLE_FINALISTS]}
    for names in problem.mixes():
        for point in problem.best(problem.frontier(damage, names=names)):
            finalists[f"mix of {len(set(point.layout) & set(names))}"] = point.layout

    points = problem.frontier(damage)
    cheapest, dearest = points[0].cost, points[-1].cost
    steps = [cheapest + (dearest - cheapest) * share for share in (0.6, 0.1, 0.0)]
    along = [min(points, key=lambda point: abs(point.cost - cost)) for cost in steps]
    others = {f"frontier {number}": point.layout for number, point in enumerate(along, 1)}
    return Findings(f"KL with the layer under {first}", scores, finalists, others, baseline_competes=True)


def _errors(search: SearchContext) -> dict[str, dict[str, float]]:
    """By layer and mixer: the squared error of its output on one text as long as the goal's context."""
    menu, errors = search.menu, {}
    students = {name: search.student(menu.with_mixer(name, menu.open)) for name in menu.names}
    row = search.rows(Sample(texts=0, probes=0, long_probes=1), "train")[0].to(search.loader.device)
    # Most requests are far shorter than the longest, so each doubling of the position counts the same.
    weights, span = 1 / (1 + row.position_ids[0]), row.span()

    @torch.no_grad()
    def compare(layer: int, calls: list[MixerCall]) -> dict[str, float]:
        mixers = {name: search.loader.mixer(student, layer) for name, student in students.items()}
        misses = ((name, mixer(calls[0].inputs, span) - calls[0].output) for name, mixer in mixers.items())
        return {name: float(miss[0].float().square().sum(-1) @ weights) for name, miss in misses}

    with progress(f"Comparing {len(students)} mixers with each layer", len(menu.open), "layers") as bar:
        for layer, found in zip(
            menu.open, each_layer(search.model, [row.input_ids], [span], menu.open, compare), strict=True
        ):
            errors[str(layer)] = found
            bar.advance()
    search.spend(scored_tokens=row.input_ids.numel())
    return errors
