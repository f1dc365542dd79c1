"""Rank KV heads, or whole layers, for a recurrent mixer by what each costs beside the others that become recurrent.

An estimate for one head alone misses that heads back each other up, and that their errors add up. Here a gate z in
each head mixes the outputs, (1 − z) · attention + z · recurrent, and one backward pass gives the KL's slope in every z.
An undecided head has the z of its chance to become recurrent. Each round settles some heads at both ends of the
ranking, so the later ones are judged in ever more of the final hybrid.

A head's cost is the KL at z = 1 less that at z = 0. If it does the damage d alone, the KL holds a term d · z², so
the cost is the slope plus (1 − 2z) · d. Without that, a low z would hide most of a costly head's damage.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from regraft.execution.activations import Activations
from regraft.execution.head import Logits
from regraft.execution.weights import resident
from regraft.mixers.layer import Mixer
from regraft.mixers.span import Span
from regraft.model.blocks import Block
from regraft.selection.config import is_recurrent
from regraft.selection.context import SearchContext
from regraft.selection.problem import SearchProblem
from regraft.selection.result import RECALL_WEIGHT
from regraft.selection.saved import slopes_of
from regraft.selection.scorer import ScoredRow
from regraft.selection.solver import DamageTable
from regraft.training.losses import logit_losses

ROUNDS = 8
_MEMORY = 0.5  # the weight of the estimate so far in a cost, since a round reads few tokens


def ranked_together(context: SearchContext, problem: SearchProblem, table: DamageTable) -> list[DamageTable]:
    """Rank the units again for the recurrent mixer that `table` chooses most, if it leaves a choice."""
    if not problem.gate_tokens:
        return []
    menu, layout = context.menu, problem.solutions(table)[0]
    recurrent = [name for name in menu.fitted_names if is_recurrent(menu.mixers[name])]
    chosen = Counter(layout[unit] for unit in menu.open_units if layout[unit] in recurrent)
    return [
        _reordered(context, table, name, count) for name, count in chosen.most_common(1) if count < len(menu.open_units)
    ]


def _reordered(context: SearchContext, table: DamageTable, name: str, count: int) -> DamageTable:
    """Return `table` with the damages of the mixer `name` dealt out again, the least to the unit that ranks first.

    `count` units are to take it. The order serves no other count: its first few are cheap only beside the rest.
    """
    menu, units, column = context.menu, np.array(context.menu.open_units), context.menu.column(name)
    damage = table.damage.copy()
    to_text = to_answers = np.zeros(len(units))  # leaving a layer out says nothing of the new mixer's own damage
    if table.text_kl is not None:
        to_text = np.nan_to_num(table.text_kl[units, column], posinf=0)  # an overflow stays in the other part
        to_answers = damage[units, column] - to_text

    key = f"order-{menu.names.index(name)}-{count}-{context.config.gate_budget}"
    order = context.journal.once(key, partial(_order, context, name, count, to_text, to_answers))
    damage[units[order], column] = np.sort(damage[units, column])
    ranked = "layers" if menu.units_are_layers else "heads"
    meaning = f"{table.meaning}, dealt out in the order of the {ranked} ranked together"
    return replace(table, name=f"{ranked} ranked together", meaning=meaning, damage=damage)


def _order(context: SearchContext, name: str, count: int, to_text: np.ndarray, to_answers: np.ndarray) -> list[int]:
    """Return places among the open units, from the one that gives up its attention most cheaply.

    `to_text` and `to_answers` are the damage that each does alone. Short rows of text do not show the second, and
    units that back each other up hide it, so the slopes are also taken on the answers of probes.
    """
    hybrid, rows, probes = GatedHybrid(context, name), context.gate_rows(ROUNDS), context.gate_probes()
    recurrent: list[int] = []
    attending: list[int] = []
    undecided, costs = list(range(len(to_text))), to_text
    for done in range(ROUNDS):
        if not undecided:
            break
        gates = np.zeros(len(costs))
        gates[recurrent], gates[undecided] = 1, (count - len(recurrent)) / len(undecided)
        label = f"Ranking for {name}, round {done + 1} of {ROUNDS}"
        slopes = hybrid.slopes(label, rows[done::ROUNDS], gates)
        if asked := probes[done::ROUNDS]:
            slopes = slopes + RECALL_WEIGHT * hybrid.slopes(f"{label}, on answers", asked, gates)
        costs = _MEMORY * costs + (1 - _MEMORY) * (slopes + (1 - 2 * gates) * to_text)
        undecided.sort(key=(costs + to_answers).__getitem__)

        share = (done + 1) / ROUNDS
        while len(recurrent) < round(share * count):
            recurrent.append(undecided.pop(0))
        while len(attending) < round(share * (len(costs) - count)):
            attending.append(undecided.pop())
    return recurrent + attending[::-1]


class GatedHybrid:
    """The model, with the fitted mixer `name` beside the attention of every open layer."""

    def __init__(self, context: SearchContext, name: str) -> None:
        self._context, self._name, student = context, name, context.fitted_by_unit(name)
        self._mixers = {layer: cast(Mixer, context.loader.mixer(student, layer)) for layer in context.menu.open}
        self._teacher = context.loader.decoder(context.loader.base)

    def slopes(self, label: str, rows: list[ScoredRow], gates: np.ndarray) -> np.ndarray:
        """Return the slope of the mean KL on `rows` in each open unit's gate."""
        jobs = {f"{self._name} {gates.tolist()} {row.input_ids.tolist()}": row for row in rows}
        sums = self._context.each(label, jobs, partial(self._summed_slopes, gates), slopes_of(len(gates)), "texts")
        return np.sum(list(sums.values()), axis=0) / max(sum(len(row.text) for row in jobs.values()), 1)

    @torch.enable_grad()
    def _summed_slopes(self, values: np.ndarray, row: ScoredRow) -> list[float]:
        context, model, teacher = self._context, self._context.model, self._teacher
        row, gates = row.to(model.device), torch.tensor(values, device=model.device).float().requires_grad_()
        counts = [len(context.menu.units_of(layer)) for layer in self._mixers]
        ours = self._head_inputs(row, dict(zip(self._mixers, gates.split(counts), strict=True)))
        with torch.no_grad():
            theirs = teacher.head_inputs(row.input_ids, position_ids=row.position_ids)

        vocabulary = min(each.architecture.vocab_size for each in (model, teacher))
        student = Logits.of(model, ours[0, row.text], vocabulary)
        reference = Logits.of(teacher, theirs[0, row.text], vocabulary)
        kl, _ = logit_losses(student, reference, row.text, {"forward_kl": 1}, dtype=model.dtype)
        context.effort.scored_tokens += row.input_ids.numel()
        return torch.autograd.grad(kl, gates)[0].nan_to_num(0, 0, 0).tolist()

    def _head_inputs(self, row: ScoredRow, gates: Mapping[int, Tensor]) -> Tensor:
        model = self._context.model
        blocks = [
            cast(Block, GatedBlock(block, self._mixers[layer], gates[layer])) if layer in gates else block
            for layer, block in enumerate(model.blocks)
        ]
        # Autograd would keep the weights that are streamed, so there the backward pass runs each block again.
        last = Activations.embedded(model, [row.input_ids], [row.span()]).through(blocks, self._context.loader.streamed)
        return model.model.head_input(last.hidden[0])


class GatedBlock(nn.Module):
    """Stands in for `block` in a walk. `gates` has one value for each of the layer's units."""

    def __init__(self, block: Block, recurrent: Mixer, gates: Tensor) -> None:
        super().__init__()
        self.block, self.recurrent, self.gates = block, recurrent, gates
        self.mixer_input, self.finish = block.mixer_input, block.finish

    def mixer(self, inputs: Tensor, span: Span) -> Tensor:
        with resident(self.block.mixer), resident(self.recurrent):
            attended = _gated_output(self.block.mixer, inputs, span, 1 - self.gates)
            return attended + _gated_output(self.recurrent, inputs, span, self.gates)


def _gated_output(mixer: Mixer, inputs: Tensor, span: Span, gates: Tensor) -> Tensor:
    """Each gate scales an equal part of the mixer's features. The bias belongs to no part, and takes their mean."""
    features, bias = mixer.features(inputs, span), mixer.output.bias
    gates = gates.to(features.dtype)
    features = (features.unflatten(-1, (len(gates), -1)) * gates[:, None]).flatten(-2)
    return linear(features, mixer.output.weight, None if bias is None else bias * gates.mean())
