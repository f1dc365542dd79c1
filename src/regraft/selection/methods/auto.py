"""Choose each layer's mixer, and each window's size, to do the least damage within the budget.

Scoring every mixer in every layer at the whole context would take hours on a laptop. Instead each layer is scored once,
under one probing mixer, and the other mixers' damage is scaled from that by how far they miss the layer's own output:

    damage(layer, mixer) = KL(layer) · error(layer, mixer) / error(layer, probe) + λ · recall KL(layer) · unseen(mixer)

`unseen` is the share of the context that the mixer cannot look back to, over the probe's. The best layouts under this
estimate are then measured directly.
"""

import torch

from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.spec import MixerSpec
from regraft.selection.config import Sample
from regraft.selection.methods.findings import Findings
from regraft.selection.methods.rankings import swap_each
from regraft.selection.optimiser import Damage
from regraft.selection.result import RECALL_WEIGHT
from regraft.selection.workshop import Workshop
from regraft.terminal import progress

_SIMPLE_FINALISTS = 2


def estimate_damage(shop: Workshop) -> Damage:
    menu, problem, probe = shop.menu, shop.problem, shop.menu.names[0]
    errors = shop.journal.once("errors", lambda: _errors(shop))
    estimates = {}
    for layer in menu.open:
        score, missed = shop.score(menu.with_mixer(probe, [layer])), errors[str(layer)]
        unseen = {name: _unseen(menu.options[layer][name], problem.context) for name in menu.names}
        for name in menu.names:
            text = score.kl * missed[name] / max(missed[probe], 1e-12)
            estimates[layer, name] = text + RECALL_WEIGHT * score.recall_kl * unseen[name] / unseen[probe]
    return lambda layer, recent: estimates.get((layer, recent[-1]), 0.0)


def auto(shop: Workshop) -> Findings:
    menu, problem, probe = shop.menu, shop.problem, shop.menu.names[0]
    scores, damage = swap_each(shop), estimate_damage(shop)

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
    return Findings(f"KL with the layer under {probe}", scores, finalists, others, baseline_competes=True)


@torch.no_grad()
def _errors(shop: Workshop) -> dict[str, dict[str, float]]:
    """By layer and mixer: the squared error of its output on one text as long as the goal's context."""
    menu, errors = shop.menu, {}
    students = {name: shop.student(menu.with_mixer(name, menu.open)) for name in menu.names}
    scorer = shop.scorer_of(Sample(texts=0, probes=0, long_probes=1), "train")
    (row,) = scorer.rows
    # Most requests are far shorter than the longest, so each doubling of the position counts the same.
    weights = 1 / (1 + row.position_ids[0])
    with progress(f"Comparing {len(students)} mixers with each layer", len(menu.options), "layers") as bar:
        for layer, inputs, span, wanted in scorer.mixer_inputs(row):
            if layer in menu.open:
                misses = {
                    name: student.blocks[layer].mixer(inputs, span) - wanted for name, student in students.items()
                }
                errors[str(layer)] = {
                    name: float(miss[0].float().square().sum(-1) @ weights) for name, miss in misses.items()
                }
            bar.advance()
    return errors


def _unseen(spec: MixerSpec, context: int) -> float:
    """A recurrent mixer has not learnt to recall within a search's budget, so it counts as seeing nothing."""
    return 1 - (spec.window_size or 0) / context if isinstance(spec, AttentionSpec) else 1.0
