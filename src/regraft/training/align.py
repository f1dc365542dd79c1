"""Layer alignment: each new mixer learns the output of the teacher's mixer, from the teacher's input at that layer."""

import math
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from regraft.training.batching import share_batch
from regraft.training.config import AlignStage
from regraft.training.fit import OutputFit
from regraft.training.objective import Objective
from regraft.training.ranks import sum_over
from regraft.training.sharding import gradients


@dataclass
class Alignment(Objective):
    """The mixers do not depend on each other, so each runs backward at once and only one's activations are kept."""

    stage: AlignStage

    def __post_init__(self) -> None:
        # By the last steps the rates have decayed and the features hardly move, so they serve for the final solve.
        refit_steps = min(math.ceil(self.stage.refit_tokens / self.stage.step_tokens), self.stage.steps // 2)
        self._refit_from = self.stage.steps - refit_steps
        self._outputs = OutputFit(self.pair, refit_steps, self.stream, self.stage, self.hardware)

    def rates(self) -> dict[str, float]:
        rates: dict[str, float] = {}
        for part in self.parts:
            with self.pair.whole_mixer(part) as mixer:
                rates |= {
                    f"{part.name}.{key}": rate * self.stage.rate_scale for key, rate in mixer.step_sizes().items()
                }
        return rates

    def backward(self, step: int) -> tuple[int, dict[str, float]]:
        pair, batch = self.pair, self.stream.take(self.stage.rows)
        rows = {part: row for row, part in enumerate(self.parts)}
        sums = torch.zeros(len(rows), 2, device=pair.ranks.device)
        for micro in share_batch(batch, self.hardware.micro_batch_tokens, pair.ranks):
            for lesson in pair.lessons(micro, self.parts):
                with (
                    nullcontext() if self.can_resume(step) else self._outputs.watching(lesson, step - self._refit_from)
                ):
                    error = pair.attempt(lesson)
                error[0].backward()
                sums[rows[lesson.part]] += error.detach()

        # Layers' outputs differ in size by orders of magnitude, so each error is a share of its target's energy.
        errors, energies = sum_over(pair.ranks.data, sums).T
        energies = energies.clamp(min=1e-12)
        for weight, gradient in gradients(self.weights):
            gradient /= energies[rows[weight.part]]
        return int(batch.real.sum()), {"loss": float((errors / energies).mean())}

    def can_resume(self, step: int) -> bool:
        return step < self._refit_from

    def finish(self) -> int:
        self._outputs.solve()
        return self._outputs.trial_tokens
