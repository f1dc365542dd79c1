"""Methods that score each layer alone, then convert those that score lowest."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from regraft.errors import UserError
from regraft.evaluation.tasks import Task, load_task
from regraft.evaluation.tasks.choices import ChoiceTask
from regraft.mixers.span import Span
from regraft.selection.methods.findings import Findings, spread
from regraft.selection.workshop import Workshop
from regraft.terminal import hushed, progress
from regraft.training.config import DistillStage

_TASK_QUESTIONS = 64


def uniform(shop: Workshop) -> Findings:
    """The baseline: the layers that keep full attention are evenly spaced."""
    return Findings("none: layers are not scored", {}, {"uniform": shop.problem.evenly(shop.menu.names[0])})


def leave_one_out(shop: Workshop) -> Findings:
    """A layer that the model hardly misses is one that a weaker mixer can stand in for."""
    config = shop.config
    task = None if config.task is None else ranking_task(config.task, shop.seed)

    def harm(layer: int) -> float:
        skipped = _Skipped(None if config.whole_layers else shop.model.blocks[layer])
        if task is None:
            return shop.scorer.score({layer: skipped}).damage
        student = shop.student(shop.menu.present)
        student.model.decoder.blocks[layer] = skipped
        with hushed():
            return task.run(student, shop.tokenizer).loss or 0.0

    measure = "KL" if task is None else f"loss on {task.name}"
    part = "layer" if config.whole_layers else "layer's mixer"
    return _ranked(shop, "loo", f"{measure} with the {part} left out", sweep(shop, "Leaving each layer out", harm))


def swap(shop: Workshop) -> Findings:
    """Try the new mixer itself. A layer that matters little can be hard to imitate, and one that matters much easy.

    Under a window this finds the layers that recall, and is the method `window`.
    """
    name = shop.menu.names[0]
    return _ranked(shop, shop.config.method, f"KL with the layer under {name}", swap_each(shop))


def swap_each(shop: Workshop) -> dict[int, float]:
    name = shop.menu.names[0]
    shop.student(shop.menu.with_mixer(name, shop.menu.open))  # fits them all, which the sweep's pace should not include
    return sweep(
        shop, f"Trying {name} in each layer", lambda layer: shop.score(shop.menu.with_mixer(name, [layer])).damage
    )


def mmr(shop: Workshop) -> Findings:
    """Apriel-H1's MIL-Mamba-Replacement, for any mixer: the loss that remains after a brief distillation."""
    name, config = shop.menu.names[0], shop.config
    length = min(config.step_tokens, shop.problem.context)

    def harm(layer: int) -> float:
        layout = shop.menu.with_mixer(name, [layer])
        student = shop.student(layout, fitted=False)
        stage = DistillStage(tokens=config.steps * length, length=length, batch_tokens=length, layers=(layer,))
        shop.train(student, [stage])
        return shop.scorer.score(shop.swapped(student, layout)).damage

    meaning = f"KL with {name} in the layer, after a {config.steps}-step distillation"
    return _ranked(shop, "mmr", meaning, sweep(shop, f"Training {name} in each layer alone", harm))


def sweep(shop: Workshop, label: str, harm: Callable[[int], float]) -> dict[int, float]:
    scores = {}
    with progress(label, len(shop.menu.open), "layers") as bar:
        for layer in shop.menu.open:
            scores[layer] = shop.journal.once(f"harm {layer}", lambda: harm(layer))  # noqa: B023 (called at once)
            bar.advance()
    return scores


def ranking_task(spec: str, seed: int) -> Task:
    task = load_task(spec, limit=_TASK_QUESTIONS, seed=seed)
    if not isinstance(task, ChoiceTask):
        raise UserError(f"Layers can be ranked by a multiple-choice task, such as mmlu, but not by {task.name}.")
    return task


def _ranked(shop: Workshop, method: str, meaning: str, scores: dict[int, float]) -> Findings:
    name, order = shop.menu.names[0], sorted(scores, key=scores.__getitem__)
    others = {
        f"{method}, lowest {count}": shop.menu.with_mixer(name, order[:count])
        for count in spread(range(1, len(order) + 1))
    }
    return Findings(meaning, scores, {method: shop.problem.in_order(name, order)}, others)


class _Skipped(nn.Module):
    """The identity, in place of a block's mixer or, given no block, of the whole layer."""

    def __init__(self, block: nn.Module | None) -> None:
        super().__init__()
        self.mixer = None
        self.rest = (
            None
            if block is None
            else nn.Sequential(block.get_submodule("post_attention_layernorm"), block.get_submodule("mlp"))
        )

    @torch.no_grad()
    def forward(self, hidden: Tensor, span: Span, state: object = None) -> Tensor:
        return hidden if self.rest is None else hidden + self.rest(hidden)
