"""Solves a recurrent mixer's output projection once for each KV head, so that its heads can be taken apart.

Fitted as a whole, the heads make up for each other's errors, and one that stood alone would bring those corrections.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from regraft.execution.journal import Journal
from regraft.execution.weights import Loader, resident
from regraft.mixers.layer import Mixer
from regraft.mixers.span import Span
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.parts import mixer_name
from regraft.training.calibration import calibrated
from regraft.training.ridge import Regression


def with_outputs_by_head(
    loader: Loader,
    student: Blueprint,
    kv_heads: Mapping[int, int],
    batches: Sequence[list[list[int]]],
    journal: Journal,
) -> Blueprint:
    """`kv_heads` has their number in each layer that is to be solved. `batches` are at least two."""
    fits = {mixer_name(layer): partial(_fit, loader, layer, count) for layer, count in kv_heads.items()}
    return calibrated(loader, student, loader.base, fits, batches, journal, "head-outputs", "each head's output")


def _fit(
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
