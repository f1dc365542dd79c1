"""Tensors that are fitted before any stage, in one pass of the teacher over calibration texts."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from regraft.checkpoint.reader import file_tensors
from regraft.execution.activations import MixerCall, each_layer
from regraft.execution.journal import Journal
from regraft.execution.ranks import on_first_rank
from regraft.execution.weights import Loader, resident
from regraft.mixers.layer import Mixer
from regraft.mixers.span import Span
from regraft.plan import weight as plans
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.parts import mixer_name
from regraft.terminal import progress
from regraft.training.ridge import Regression
from regraft.training.state import save_tensors

Fit = Callable[[Any, Sequence[Tensor], Sequence[Span]], dict[str, Tensor]]
"""Takes a module and the teacher's inputs at its layer. Returns new values for some of its tensors, by name."""


def modules_with(student: Blueprint, tensor: str, value: float) -> list[str]:
    """The modules whose `tensor` still has this one value throughout, as surgery left it."""
    names = (name for name in student.plan if name.endswith(f".{tensor}"))
    return [name.removesuffix(f".{tensor}") for name in names if (student.plan[name].read() == value).all()]


def calibrated(
    loader: Loader,
    student: Blueprint,
    teacher: Blueprint,
    fits: Mapping[str, Fit],
    batches: Sequence[list[list[int]]],
    journal: Journal,
    key: str,
    what: str,
) -> Blueprint:
    """Run each fit on the module of its name, and return the student with the fitted tensors.

    The journal keeps them under `key`, and `what` names them in the progress bar. Every rank makes the same call.
    """
    ids = [torch.tensor(batch, device=loader.device) for batch in batches]
    spans = [Span.plain(len(batch), len(batch[0]), loader.device) for batch in batches]
    depth = student.architecture.decoder.num_blocks
    layers = [layer for layer in range(depth) if any(f"{name}.".startswith(f"{mixer_name(layer)}.") for name in fits)]

    @torch.no_grad()
    def fit_layer(layer: int, calls: list[MixerCall]) -> dict[str, Tensor]:
        mixer, inputs = loader.mixer(student, layer), [call.inputs for call in calls]
        wanted = ((name, each) for name, each in mixer.named_modules(prefix=mixer_name(layer)) if name in fits)
        with resident(mixer):
            found = {name: fits[name](module, inputs, spans) for name, module in wanted}
        return {f"{name}.{own}": tensor.cpu() for name in found for own, tensor in found[name].items()}

    def fit_all() -> Iterator[tuple[str, Tensor]]:
        with progress(f"Fitting {what} on {sum(each.numel() for each in ids):,} tokens", len(layers), "layers") as bar:
            for found in each_layer(loader.model(teacher), ids, spans, layers, fit_layer):
                yield from found.items()
                bar.advance()

    return with_journalled(student, fit_all, journal, key)


def with_journalled(
    student: Blueprint, fit: Callable[[], Iterable[tuple[str, Tensor]]], journal: Journal, key: str
) -> Blueprint:
    """Return the student with the tensors that `fit` gives by name. It runs only if the journal lacks `key`."""

    def save() -> str:
        # Zeros are stored negative, so that a file ends in zero bytes only if it is damaged.
        tensors = {name: tensor.masked_fill(tensor == 0, -0.0) for name, tensor in fit()}
        return on_first_rank(lambda: save_tensors(journal.folder / key, tensors))

    fitted = file_tensors(journal.folder / key / journal.once(key, save))
    rounded = {name: plans.cast(weight, student.plan[name].dtype) for name, weight in fitted.items()}
    return replace(student, plan={**student.plan, **rounded})


def with_outputs_by_head(
    loader: Loader,
    student: Blueprint,
    kv_heads: Mapping[int, int],
    batches: Sequence[list[list[int]]],
    journal: Journal,
) -> Blueprint:
    """Solve recurrent mixers' output projections once for each KV head, so that the heads can be taken apart.

    Fitted as a whole, heads make up for each other's errors, and one that stood alone would bring those corrections.
    `kv_heads` maps each layer that is to be solved to its number of KV heads. There must be two `batches` or more.
    """
    fits = {mixer_name(layer): partial(_fit_head_outputs, loader, layer, count) for layer, count in kv_heads.items()}
    return calibrated(loader, student, loader.base, fits, batches, journal, "head-outputs", "each head's output")


def _fit_head_outputs(
    loader: Loader, layer: int, count: int, mixer: Mixer, inputs: Sequence[Tensor], spans: Sequence[Span]
) -> dict[str, Tensor]:
    teacher, priors = cast(Mixer, loader.mixer(loader.base, layer)), mixer.output.weight.chunk(count, dim=1)
    regressions = [Regression(prior.shape[1], len(prior), prior.device) for prior in priors]
    with resident(teacher):
        outputs = teacher.output.weight.float().chunk(count, dim=1)
        for number, (hidden, span) in enumerate(zip(inputs, spans, strict=True)):
            ours, theirs = (each.features(hidden, span).flatten(0, 1).chunk(count, dim=1) for each in (mixer, teacher))
            for regression, features, wanted, output in zip(regressions, ours, theirs, outputs, strict=True):
                regression.add(number % 2, features, wanted.float() @ output.T)
    solved = {"weight": torch.cat([each.solve(prior)[0] for each, prior in zip(regressions, priors, strict=True)], 1)}
    if mixer.output.bias is not None:  # it belongs to no head
        solved["bias"] = torch.zeros_like(mixer.output.bias)
    name = next(name for name, module in mixer.named_modules() if module is mixer.output)
    return {f"{name}.{kind}": tensor for kind, tensor in solved.items()}
