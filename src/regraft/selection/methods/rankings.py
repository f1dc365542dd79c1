"""Methods that score each layer alone, then convert those that score lowest."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from regraft.errors import UserError
from regraft.evaluation.tasks import Task, load_task
from regraft.evaluation.tasks.choices import ChoiceTask
from regraft.execution.journal import remove_folder
from regraft.selection.context import SearchContext
from regraft.selection.methods.findings import Findings, spread
from regraft.selection.result import Score
from regraft.terminal import hushed
from regraft.training.config import DistillStage

_TASK_QUESTIONS = 64


def uniform(search: SearchContext) -> Findings:
    """The baseline: the layers that keep full attention are evenly spaced."""
    return Findings("none: layers are not scored", {}, {"uniform": search.problem.evenly(search.menu.names[0])})


def leave_one_out(search: SearchContext) -> Findings:
    """A layer that the model hardly misses is one that a weaker mixer can stand in for."""
    config = search.config
    task = None if config.task is None else ranking_task(config.task, search.seed)

    def harm(layer: int) -> float:
        student = search.loader.model(search.menu.model)
        block = student.blocks[layer]
        block.set_submodule("mixer", _Zero())
        if config.whole_layers:
            block.set_submodule("mlp", _Zero())
        if task is None:
            return search.scorer.score({layer: block}).damage
        with hushed():
            return task.run(student, search.tokenizer).loss or 0.0

    measure = "KL" if task is None else f"loss on {task.name}"
    part = "layer" if config.whole_layers else "layer's mixer"
    return _ranked(search, "loo", f"{measure} with the {part} left out", sweep(search, "Leaving each layer out", harm))


def swap(search: SearchContext) -> Findings:
    """Try the new mixer itself. A layer that matters little can be hard to imitate, and one that matters much easy.

    Under a window this finds the layers that recall, and is the method `window`.
    """
    name = search.menu.names[0]
    scores = {layer: score.damage for layer, score in swap_each(search).items()}
    return _ranked(search, search.config.method, f"KL with the layer under {name}", scores)


def swap_each(search: SearchContext) -> dict[int, Score]:
    """By layer, with the menu's first mixer in that layer alone."""
    menu, name = search.menu, search.menu.names[0]
    scores = search.scores(f"Trying {name} in each layer", [menu.with_mixer(name, [layer]) for layer in menu.open])
    return dict(zip(menu.open, scores, strict=True))


def mmr(search: SearchContext) -> Findings:
    """Apriel-H1's MIL-Mamba-Replacement, for any mixer: the loss that remains after a brief distillation."""
    name, config = search.menu.names[0], search.config
    length = min(config.step_tokens, search.problem.context)

    def harm(layer: int) -> float:
        layout, journal = search.menu.with_mixer(name, [layer]), search.journal.within(f"mmr-{layer}")
        sizes = {"tokens": config.steps * length, "length": length, "batch_tokens": length}
        stage = DistillStage(**sizes, layers=(layer,), mixer_rate=2.5e-4)
        student, tokens = search.train(search.student(layout, fitted=False), [stage], journal)
        search.effort.trained_tokens += tokens
        score = search.scorer.score(search.swapped(student, layout))
        remove_folder(journal.folder)
        return score.damage

    meaning = f"KL with {name} in the layer, after a {config.steps}-step distillation"
    return _ranked(search, "mmr", meaning, sweep(search, f"Training {name} in each layer alone", harm))


def sweep(search: SearchContext, label: str, harm: Callable[[int], float]) -> dict[int, float]:
    found = search.each(label, {f"harm {layer}": layer for layer in search.menu.open}, harm)
    return dict(zip(search.menu.open, found.values(), strict=True))


def ranking_task(spec: str, seed: int) -> Task:
    task = load_task(spec, limit=_TASK_QUESTIONS, seed=seed)
    if not isinstance(task, ChoiceTask):
        raise UserError(f"Layers can be ranked by a multiple-choice task, such as mmlu, but not by {task.name}.")
    return task


def _ranked(search: SearchContext, method: str, meaning: str, scores: dict[int, float]) -> Findings:
    name, order = search.menu.names[0], sorted(scores, key=scores.__getitem__)
    others = {
        f"{method}, lowest {count}": search.menu.with_mixer(name, order[:count])
        for count in spread(range(1, len(order) + 1))
    }
    return Findings(meaning, scores, {method: search.problem.in_order(name, order)}, others)


class _Zero(nn.Module):
    """In place of a mixer or an MLP, it adds nothing to the residual stream."""

    def forward(self, hidden: Tensor, *_: object) -> Tensor:
        return torch.zeros_like(hidden)
