"""The method `auto`: measure each layer under the menu's first mixer, and scale that damage to the other mixers.

Measuring every mixer in every layer would take hours on a laptop. So with `error` the squared error of a mixer's output
in a layer, and `unseen` the share of the context that it cannot look back to,

    damage(layer, mixer) = KL(layer) · error(layer, mixer) / error(layer, first)
                         + λ · recall KL(layer) · unseen(mixer) / unseen(first)

A recurrent mixer has not learnt to recall within a search's budget, so it counts as seeing none of the context.
"""

import math
from dataclasses import replace

import numpy as np
import torch

from regraft.execution.activations import MixerCall, each_layer
from regraft.selection.config import Sample
from regraft.selection.context import SearchContext
from regraft.selection.methods.sweeps import swap_each
from regraft.selection.problem import SearchProblem
from regraft.selection.result import RECALL_WEIGHT
from regraft.selection.solver import DamageTable
from regraft.terminal import progress

_SINGLE_MIXER_TABLES = 2


def scaled_tables(context: SearchContext, problem: SearchProblem) -> list[DamageTable]:
    menu = context.menu
    damage = np.full((len(menu.present), 1 + len(menu.names)), math.inf)
    damage[:, 0] = 0
    for layer, score, error in zip(menu.open, swap_each(context), _errors(context), strict=True):
        unseen = np.array([1 - menu.options[layer][name].reach / context.length for name in menu.names])
        damage[layer, 1:] = score.kl * error / error[0] + RECALL_WEIGHT * score.recall_kl * unseen / unseen[0]
    damage[np.isnan(damage)] = math.inf  # where the first mixer overflowed
    mix = DamageTable("mix", f"KL with the layer under {menu.names[0]}", damage)

    # The estimate cannot see layers that depend on each other, so the best layouts of one mixer are measured as well.
    singles = []
    for name in menu.names:
        is_offered = np.isin(range(damage.shape[1]), [0, menu.column(name)])
        table = replace(mix, name=name, damage=np.where(is_offered, mix.damage, math.inf))
        layout = problem.solutions(table)[0]
        if problem.meets(layout):
            singles.append((mix.total(menu.columns(layout)), table))
    singles.sort(key=lambda single: single[0])
    return [mix, *(table for _, table in singles[:_SINGLE_MIXER_TABLES])]


def _errors(context: SearchContext) -> np.ndarray:
    """Return the errors [open layers, mixers]. Only their ratios matter, so a lone mixer needs none."""
    menu = context.menu
    if len(menu.names) == 1:
        return np.ones((len(menu.open), 1))
    errors = context.journal.read("errors") or {}
    if not all(name in errors.get(str(layer), ()) for layer in menu.open for name in menu.names):
        errors = context.journal.write("errors", _measure_errors(context))
    return np.array([[errors[str(layer)][name] for name in menu.names] for layer in menu.open]).clip(min=1e-12)


def _measure_errors(context: SearchContext) -> dict[str, dict[str, float]]:
    """Compare every mixer with every open layer, on one text as long as the goal's context."""
    menu, loader = context.menu, context.loader
    students = {name: context.student(menu.with_mixer(name, menu.open)) for name in menu.names}
    row = context.rows(Sample(texts=0, probes=0, long_probes=1), "train")[0].to(loader.device)
    # Most requests are far shorter than the longest, so each doubling of the position counts the same.
    weights, span = 1 / (1 + row.position_ids[0]), row.span()

    @torch.no_grad()
    def compare(layer: int, calls: list[MixerCall]) -> dict[str, float]:
        found = {}
        for name, student in students.items():
            miss = loader.mixer(student, layer)(calls[0].inputs, span) - calls[0].output
            found[name] = float((miss[0].float().square().sum(-1) @ weights).nan_to_num(math.inf))
        return found

    errors, by_layer = {}, each_layer(context.model, [row.input_ids], [span], menu.open, compare)
    with progress(f"Comparing {len(students)} mixers with each layer", len(menu.open), "layers") as bar:
        for layer, found in zip(menu.open, by_layer, strict=True):
            errors[str(layer)] = found
            bar.advance()
    context.spend(scored_tokens=row.input_ids.numel())
    return errors
