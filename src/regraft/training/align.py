"""Layer alignment: a new mixer descends the gradient of its error, and then its output projection is solved again."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import product

import torch

from regraft.training.config import AlignStage
from regraft.training.new_mixer import Example, NewMixer, Outcome, Steps
from regraft.training.optimizer import Optimizer
from regraft.training.sharding import finish_gradients, gradients

# An epoch goes over as many tokens as have this many numbers in their hidden states, so that a round can hold it.
EPOCH_NUMBERS = 1 << 25


def epoch_steps(stage: AlignStage, hidden_size: int) -> int:
    """How many steps are repeated together. A round holds whole groups of them."""
    if (stage.epochs or 1) == 1:
        return 1
    most = max(EPOCH_NUMBERS // (hidden_size * stage.step_tokens), 1)
    return math.ceil(stage.steps / math.ceil(stage.steps / most))


@torch.enable_grad()
def align_mixer(stage: AlignStage, mixer: NewMixer, steps: Steps) -> Outcome:
    """One round. A step's figures are from its first epoch, when its tokens were new."""
    rates = _learning_rates(stage, mixer, steps[0]) if 0 in steps else mixer.state.position.rates
    optimizer = Optimizer(mixer.parameters, rates, stage, mixer.loader.dtype)
    optimizer.load_state_dict(mixer.saved)
    # By the last steps the learning rates have decayed and the features hardly move, so they serve for the final solve.
    refit_steps = min(math.ceil(stage.refit_tokens / stage.step_tokens), stage.steps // 2)
    figures: dict[int, tuple[float, float]] = {}
    for step, is_last_epoch, progress in _updates(stage, list(steps), mixer.state.student.architecture.hidden_size):
        sums, refit_step = torch.zeros(2, device=mixer.loader.device), step - (stage.steps - refit_steps)
        refits = is_last_epoch and refit_step >= 0
        for example in steps[step]:
            with mixer.regressing(example, refit_step, refit_steps) if refits else nullcontext():
                error = mixer.error(example)
            error[0].backward()
            sums += error.detach()
        # Layers' outputs differ in size by orders of magnitude, so the error is a share of its target's energy.
        energy = sums[1].clamp(min=1e-12)
        for _, gradient in gradients(mixer.parameters):
            gradient /= energy
        loss, norm = float(sums[0] / energy), finish_gradients(mixer.parameters, mixer.alone)
        if math.isfinite(loss + norm):
            optimizer.step(progress, norm)
        optimizer.zero_grad()
        figures.setdefault(step, (loss, norm))
    state = {key: tensor for each in mixer.parameters for key, tensor in optimizer.state_dict(each).items()}
    outcome = mixer.finish() if stage.steps - 1 in steps else mixer.suspend(state)
    return replace(outcome, steps=list(figures.values()), learning_rates=rates if 0 in steps else {})


def _learning_rates(stage: AlignStage, mixer: NewMixer, examples: Sequence[Example]) -> dict[str, float]:
    norms = torch.cat([example.inputs[example.real].float().norm(dim=-1) for example in examples])
    rates = mixer.module.step_sizes(float(norms.median()))
    return {f"{mixer.part.name}.{name}": rate * stage.rate_scale for name, rate in rates.items()}


def _updates(stage: AlignStage, steps: list[int], hidden_size: int) -> Iterator[tuple[int, bool, float]]:
    """Each update's step, whether it is that step's last, and how far the learning rates' schedule has come."""
    epochs, size = stage.epochs or 1, epoch_steps(stage, hidden_size)
    for start in range(0, len(steps), size):
        group = steps[start : start + size]
        for number, (epoch, step) in enumerate(product(range(epochs), group)):
            yield step, epoch == epochs - 1, group[0] + number / epochs
