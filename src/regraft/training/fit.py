"""The closed-form fit: open a new mixer's output gate, then solve its output projection by least squares."""

import math

import torch
from torch import Tensor

from regraft.training.config import FitStage
from regraft.training.new_mixer import NewMixer, Outcome, Steps, halves
from regraft.training.ridge import Regression

# A gate has one unknown for each hidden channel, and this many tokens for each is plenty.
GATE_TOKENS_PER_CHANNEL = 8


def gate_steps(stage: FitStage, hidden_size: int) -> int:
    """The first round must have as many."""
    return min(stage.steps, math.ceil(GATE_TOKENS_PER_CHANNEL * hidden_size / stage.step_tokens))


@torch.no_grad()
def fit_mixer(stage: FitStage, mixer: NewMixer, steps: Steps) -> Outcome:
    """One round. A mixer that did better before the stage is left as it was."""
    before = mixer.saved.get("error before", torch.tensor(math.inf))
    if 0 in steps and mixer.gated:  # the gate shapes the features, so it comes first
        before = _open_gate(stage, mixer, steps)
    for step, examples in steps.items():
        for example in examples:
            with mixer.regressing(example, step, stage.steps):
                mixer.error(example)
    return mixer.finish(float(before)) if stage.steps - 1 in steps else mixer.suspend({"error before": before})


def _open_gate(stage: FitStage, mixer: NewMixer, steps: Steps) -> Tensor:
    """Returns the mixer's relative error from before."""
    hidden_size, device = mixer.state.student.architecture.hidden_size, mixer.loader.device
    count, regression = gate_steps(stage, hidden_size), Regression(hidden_size, 1, device)
    sums = torch.zeros(2, device=device)
    for step in range(count):
        for example in steps[step]:
            sums += mixer.error(example)
            for half, tokens in enumerate(halves(example.real, step, count)):
                inputs = example.inputs[tokens]
                regression.add(half, inputs, inputs.new_ones(len(inputs), 1))
    unit = regression.solve(torch.zeros(1, hidden_size, device=device))[0][0]
    for member in mixer.gated:
        member.open_gate(unit)
    return sums[0] / sums[1]
