"""The closed-form fit: open each new mixer's output gate, then solve its output projection by least squares."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from regraft.data.stream import TokenStream
from regraft.mixers.spec import Split
from regraft.terminal import Progress, progress
from regraft.training.batching import share_batch
from regraft.training.config import AlignStage, FitStage, Hardware
from regraft.training.pair import Lesson, Pair
from regraft.training.parts import Part
from regraft.training.prediction import mean_losses
from regraft.training.ranks import size, sum_over
from regraft.training.ridge import Regression
from regraft.training.sharding import Weight, join_shares, local

# A gate has one unknown for each hidden channel, and this many tokens for each is plenty.
GATE_TOKENS_PER_CHANNEL = 8
# The most tokens that a window's new projections are tried on. They are also at most a quarter of the stage's.
TRIAL_TOKENS = 4096


def halves(real: Tensor, step: int, steps: int) -> list[Tensor]:
    """The real tokens [B, T] that fall in the first half of `steps` steps, and those in the second.

    A middle step is cut down its columns, so that the halves do not depend on which rank has a row.
    """
    width = real.shape[1]
    late = step * width + torch.arange(width, device=real.device) >= steps * width / 2
    return [real & ~late, real & late]


class OutputFit:
    """Gathers, over `steps` steps, what it takes to solve some mixers' output projections."""

    def __init__(
        self, pair: Pair, steps: int, stream: TokenStream, stage: FitStage | AlignStage, hardware: Hardware
    ) -> None:
        self.pair, self.steps, self.stream, self.stage, self.hardware = pair, steps, stream, stage, hardware
        self.regressions: dict[Part, Regression] = {}
        self.trial_tokens = 0

    @contextmanager
    def watching(self, lesson: Lesson, step: int) -> Iterator[None]:
        """While the mixer runs, take note of what enters its output projection and of what should come out."""
        ranks, part = self.pair.ranks, lesson.part

        def note(output: torch.nn.Linear, arguments: tuple[Tensor]) -> None:
            features = arguments[0].detach()
            features = join_shares(features, Split(2, (features.shape[2] * size(ranks.tensor),)), ranks.tensor)
            wanted = lesson.target if output.bias is None else lesson.target - output.bias.detach()
            if part not in self.regressions:
                self.regressions[part] = Regression(features.shape[2], wanted.shape[2], ranks.device)
            with torch.autocast(ranks.device.type, enabled=False):
                for half, tokens in enumerate(halves(lesson.real, step, self.steps)):
                    self.regressions[part].add(half, features[tokens], wanted[tokens])

        with self.pair.mixer(part).output.register_forward_pre_hook(note):
            yield

    @torch.no_grad()
    def solve(self) -> dict[Part, float]:
        """Set the projections, and return the squared error of each that was set, as a share of its target's energy.

        An ungated mixer, such as a window, starts close to its teacher. Halving its error in every layer can still
        raise the model's KL, so its new projections are kept only if they lower that on fresh rows.
        """
        pair = self.pair
        errors = self._solve([part for part in self.regressions if pair.mixer(part).gated])
        ungated = [part for part in self.regressions if part not in errors]
        if not ungated:
            return errors
        trial = self.stream.take(max(1, min(TRIAL_TOKENS, self.stage.tokens // 4) // self.stage.length))
        self.trial_tokens, batches = (
            int(trial.real.sum()),
            share_batch(trial, self.hardware.micro_batch_tokens, pair.ranks),
        )

        def divergence() -> float:
            kl = mean_losses(pair, batches, {"forward_kl": 1.0})["forward_kl"]
            pair.release()
            return kl

        for choice in dict.fromkeys(part.choice for part in ungated):
            parts = [part for part in ungated if part.choice == choice]
            pair.student.set_placement(choice)
            before, originals = divergence(), _copies(pair, parts)
            solved = self._solve(parts)
            if divergence() < before:
                errors |= solved
            else:
                _restore(originals, parts)
        return errors

    def _solve(self, parts: Sequence[Part]) -> dict[Part, float]:
        errors = {}
        for part in parts:
            with self.pair.whole_mixer(part) as mixer:
                weight, errors[part] = self.regressions[part].solve(mixer.output.weight, self.pair.ranks.data)
                mixer.output.weight.copy_(weight)
        return errors


class Fit:
    def __init__(self, pair: Pair, stream: TokenStream, stage: FitStage, hardware: Hardware) -> None:
        self.pair, self.stream, self.stage, self.hardware = pair, stream, stage, hardware
        self.tokens = 0
        """Those that were read twice count once."""

    @torch.no_grad()
    def run(self, parts: Sequence[Part], label: str) -> dict[Part, float]:
        """Returns each mixer's relative error. A mixer that did better before is left as it was."""
        pair, stage = self.pair, self.stage
        gated = [part for part in parts if pair.mixer(part).gated]
        gate_tokens = GATE_TOKENS_PER_CHANNEL * pair.student.architecture.hidden_size if gated else 0
        gate_steps = min(stage.steps, math.ceil(gate_tokens / stage.step_tokens))
        originals = _copies(pair, gated)

        with progress(label, (gate_steps + stage.steps) * stage.step_tokens, "tokens") as bar:
            # The gates shape the features, so they come first, from tokens that are then read again.
            start = self.stream.state_dict()
            before = self._open_gates(gated, gate_steps, bar)
            self.stream.load_state_dict(start)
            outputs = OutputFit(pair, stage.steps, self.stream, stage, self.hardware)
            for step, lesson in self._lessons(parts, stage.steps, bar):
                with outputs.watching(lesson, step):
                    pair.attempt(lesson)
            errors = outputs.solve()
            self.tokens += outputs.trial_tokens

        unimproved = {part: error for part, error in before.items() if not errors[part] < error}
        _restore(originals, unimproved)
        return errors | unimproved

    def _open_gates(self, parts: Sequence[Part], steps: int, bar: Progress) -> dict[Part, float]:
        """Returns each mixer's relative error from before."""
        pair, ranks, hidden_size = self.pair, self.pair.ranks, self.pair.student.architecture.hidden_size
        readers = {part.layer: part for part in parts}  # the mixers of a supernet's layer have one input
        regressions = {layer: Regression(hidden_size, 1, ranks.device) for layer in readers}
        sums = {part: torch.zeros(2, device=ranks.device) for part in parts}
        for step, lesson in self._lessons(parts, steps, bar):
            sums[lesson.part] += pair.attempt(lesson)
            if lesson.part == readers[lesson.part.layer]:
                for half, tokens in enumerate(halves(lesson.real, step, steps)):
                    inputs = lesson.inputs[tokens]
                    regressions[lesson.part.layer].add(half, inputs, inputs.new_ones(len(inputs), 1))

        nothing = torch.zeros(1, hidden_size, device=ranks.device)
        units = {layer: regression.solve(nothing, ranks.data)[0][0] for layer, regression in regressions.items()}
        for part in parts:
            with pair.whole_mixer(part) as mixer:
                mixer.open_gate(units[part.layer])
        return {part: float(torch.div(*sum_over(ranks.data, each))) for part, each in sums.items()}

    def _lessons(self, parts: Sequence[Part], steps: int, bar: Progress) -> Iterator[tuple[int, Lesson]]:
        self.tokens = 0
        for step in range(steps):
            batch = self.stream.take(self.stage.rows)
            self.tokens += int(batch.real.sum())
            for micro in share_batch(batch, self.hardware.micro_batch_tokens, self.pair.ranks):
                yield from ((step, lesson) for lesson in self.pair.lessons(micro, parts))
            bar.advance(self.stage.step_tokens)
        self.pair.release()


def _copies(pair: Pair, parts: Collection[Part]) -> dict[Weight, Tensor]:
    return {weight: local(weight.parameter).clone() for weight in pair.weights if weight.part in parts}


def _restore(copies: dict[Weight, Tensor], parts: Collection[Part]) -> None:
    for weight, copy in copies.items():
        if weight.part in parts:
            local(weight.parameter).copy_(copy)
