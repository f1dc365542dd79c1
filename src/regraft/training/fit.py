"""The closed-form fit: open each new mixer's output gate, then solve its output projection by least squares."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from regraft.data.batches import Batch
from regraft.data.stream import TokenStream
from regraft.mixers.span import Span
from regraft.mixers.spec import Split
from regraft.terminal import progress
from regraft.training.batching import share_batch
from regraft.training.config import FitStage, Hardware
from regraft.training.pair import Pair
from regraft.training.parts import Part
from regraft.training.ranks import size, sum_over
from regraft.training.ridge import Regression
from regraft.training.sharding import join_shares, local

# A gate has one unknown for each hidden channel, and this many tokens for each is plenty.
GATE_TOKENS_PER_CHANNEL = 8


class OutputFit:
    """Gathers what it takes to solve some mixers' output projections."""

    def __init__(self, pair: Pair) -> None:
        self.pair = pair
        self.regressions: dict[Part, Regression] = {}

    @contextmanager
    def watching(self, part: Part, target: Tensor, real: Tensor) -> Iterator[None]:
        """While the mixer runs, take note of what enters its output projection and of what should come out."""
        ranks = self.pair.ranks

        def note(output: torch.nn.Linear, arguments: tuple[Tensor]) -> None:
            features = arguments[0].detach()
            features = join_shares(features, Split(2, (features.shape[2] * size(ranks.tensor),)), ranks.tensor)
            wanted = target if output.bias is None else target - output.bias.detach()
            if part not in self.regressions:
                self.regressions[part] = Regression(features.shape[2], target.shape[2], ranks.device)
            with torch.autocast(ranks.device.type, enabled=False):
                self.regressions[part].add(features[real], wanted[real])

        with self.pair.mixer(part).output.register_forward_pre_hook(note):
            yield

    def solve(self) -> dict[Part, float]:
        """Set the projections, and return each mixer's squared error as a share of its target's energy."""
        errors = {}
        for part, regression in self.regressions.items():
            with self.pair.whole_mixer(part) as mixer:
                weight, errors[part] = regression.solve(mixer.output.weight, self.pair.ranks.data)
                mixer.output.weight.copy_(weight)
        return errors


def squared_error(output: Tensor, target: Tensor, real: Tensor) -> Tensor:
    """[2]: the squared error and the target's energy, over real tokens."""
    target = target.float() * real[..., None]
    return torch.stack([(output.float() * real[..., None] - target).square().sum(), target.square().sum()])


@torch.no_grad()
def fit(
    pair: Pair, parts: Sequence[Part], stream: TokenStream, stage: FitStage, hardware: Hardware, label: str
) -> tuple[int, dict[Part, float]]:
    """Returns the tokens read and each mixer's relative error. A mixer that did better before is left as it was."""
    gated = [part for part in parts if pair.mixer(part).gated]
    hidden_size = pair.student.architecture.hidden_size
    gate_steps = min(stage.steps, math.ceil(GATE_TOKENS_PER_CHANNEL * hidden_size / stage.step_tokens)) if gated else 0
    originals = {weight: local(weight.parameter).clone() for weight in pair.weights if weight.part in gated}
    tokens = 0

    with progress(label, (gate_steps + stage.steps) * stage.step_tokens, "tokens") as bar:

        def layers(steps: int, chosen: Sequence[Part]) -> Iterator[tuple[Batch, Part, Tensor, Span, Tensor]]:
            nonlocal tokens
            tokens = 0
            for _ in range(steps):
                batch = stream.take(stage.rows)
                tokens += int(batch.real.sum())
                for micro in share_batch(batch, hardware.micro_batch_tokens, pair.ranks):
                    pair(lambda: None)
                    yield from ((micro, *layer) for layer in pair.teacher_layers(micro, chosen))
                bar.advance(stage.step_tokens)
            pair.release()

        # The gates shape the features, so they come first, from tokens that are then read again.
        start = stream.state_dict()
        before = _open_gates(pair, gated, layers(gate_steps, gated))
        stream.load_state_dict(start)

        outputs = OutputFit(pair)
        for batch, part, inputs, span, target in layers(stage.steps, parts):
            with outputs.watching(part, target, batch.real), pair.autocast():
                pair.mixer(part)(inputs, span)
        errors = outputs.solve()

    unimproved = {part: error for part, error in before.items() if not errors[part] < error}
    for weight, original in originals.items():
        if weight.part in unimproved:
            local(weight.parameter).copy_(original)
    return tokens, errors | unimproved


def _open_gates(
    pair: Pair, parts: Sequence[Part], layers: Iterator[tuple[Batch, Part, Tensor, Span, Tensor]]
) -> dict[Part, float]:
    """Returns each mixer's relative error from before."""
    hidden_size, ranks = pair.student.architecture.hidden_size, pair.ranks
    firsts = {part.layer: part for part in reversed(parts)}  # the mixers of a supernet's layer have one input
    regressions = {layer: Regression(hidden_size, 1, ranks.device) for layer in firsts}
    sums = {part: torch.zeros(2, device=ranks.device) for part in parts}
    for batch, part, inputs, span, target in layers:
        with pair.autocast():
            output = pair.mixer(part)(inputs, span)
        sums[part] += squared_error(output, target, batch.real)
        if part == firsts[part.layer]:
            rows = inputs[batch.real]
            regressions[part.layer].add(rows, rows.new_ones(len(rows), 1))

    nothing = torch.zeros(1, hidden_size, device=ranks.device)
    units = {layer: regression.solve(nothing, ranks.data)[0][0] for layer, regression in regressions.items()}
    for part in parts:
        with pair.whole_mixer(part) as mixer:
            mixer.open_gate(units[part.layer])
    return {part: float(torch.div(*sum_over(ranks.data, each))) for part, each in sums.items()}
