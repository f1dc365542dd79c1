"""Fit and alignment: each new mixer learns its teacher's output from its teacher's input, so none depends on another.

A stage runs in rounds. The teacher takes a round's tokens through one layer at a time, and that layer's new mixer is
loaded, trained on them and saved. So memory holds one mixer's work, and the result does not depend on the rounds' size.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import cast

import numpy as np
import torch

from regraft.data.batches import Batch
from regraft.execution.activations import MixerCall, each_layer
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.parts import Part
from regraft.training.align import align_mixer, epoch_steps
from regraft.training.config import AlignStage, FitStage
from regraft.training.context import TrainingContext
from regraft.training.fit import fit_mixer, gate_steps
from regraft.training.new_mixer import Example, NewMixer, Outcome
from regraft.training.pair import Pair
from regraft.training.prediction import measure

# The most tokens that proposed projections are tried on. They are also at most a quarter of the stage's.
TRIAL_TOKENS = 4096
# The memory for the teacher's hidden states in a round. A mixer's inputs and targets take twice as much again.
_ROUND_SHARE, _CPU_ROUND_BYTES = 1 / 32, 128 << 20


def train_layerwise(context: TrainingContext, stage: FitStage | AlignStage, parts: Sequence[Part]) -> None:
    state, position, record = context.state, context.position, context.record
    with context.progress(stage) as bar:
        for steps in _rounds(context, stage):
            batches, outcomes = {step: _batch(context, stage, step) for step in steps}, dict[str, Outcome]()
            for found in _run_round(context, stage, parts, batches):
                outcomes |= found
                bar.reach(round((steps.start + len(steps) * len(outcomes) / len(parts)) * stage.step_tokens))
            files = {name: outcome.file or state.committed.get(name) for name, outcome in outcomes.items()}
            position.files = {name: file for name, file in {**position.files, **files}.items() if file}
            tokens = [int(batch.real.sum()) for batch in batches.values()]
            if isinstance(stage, FitStage):  # committed only whole, since it may go back to the weights before it
                record.tokens += sum(tokens)
                if steps.stop < stage.steps:
                    state.delete_unused()
            else:
                _record_alignment(context, stage, tokens, list(outcomes.values()))
    rejected = _try_proposals(context, stage, {part: file for part in parts if (file := outcomes[part.name].proposal)})
    if isinstance(stage, FitStage):
        loss = fmean([outcome.error for name, outcome in outcomes.items() if name not in rejected] or [math.nan])
        record.curve = [(record.tokens, loss)] if math.isfinite(loss) else []
        context.log({"loss": loss})


def _rounds(context: TrainingContext, stage: FitStage | AlignStage) -> Iterator[range]:
    """As many steps as there is memory for. An alignment's also end where a measurement is due, but not mid-epoch."""
    loader, config, hidden_size = context.loader, context.config, context.state.student.architecture.hidden_size
    room = min(_ROUND_SHARE * loader.memory, _CPU_ROUND_BYTES if loader.device.type == "cpu" else math.inf)
    start, most = context.position.step, max(int(room) // (hidden_size * loader.dtype.itemsize * stage.step_tokens), 1)
    while start < stage.steps:
        if isinstance(stage, FitStage):
            count = max(most, gate_steps(stage, hidden_size))
        else:
            every = config.held_out.every if config.held_out.tokens else stage.steps
            count = min(most if config.hardware.save_minutes else 1, every - start % every)
            group = epoch_steps(stage, hidden_size)
            count = max(count // group, 1) * group
        yield range(start, start := min(start + count, stage.steps))


def _batch(context: TrainingContext, stage: FitStage | AlignStage, step: int) -> Batch:
    """An attention sink forms from the first token's own outputs, and a row of text has too few first tokens.

    Low ids are the common tokens, so the lone ones are drawn evenly over the id's logarithm.
    """
    batch = context.stream.take(stage.rows)
    if isinstance(stage, FitStage) or not (stage.lone_tokens and context.position.lone_tokens):
        return batch
    generator = np.random.default_rng([context.config.seed, context.position.stage, step])
    draws = generator.random((len(batch), stage.lone_tokens))
    return batch.after_lone_tokens(torch.from_numpy(len(context.stream.tokenizer) ** draws).long() - 1)


def _run_round(
    context: TrainingContext, stage: FitStage | AlignStage, parts: Sequence[Part], batches: Mapping[int, Batch]
) -> Iterator[dict[str, Outcome]]:
    """Gives one layer's outcomes at a time, by part."""
    loader, rows = context.loader, context.config.hardware.micro_batch_rows(stage.length)
    micro = [(step, each.to(loader.device)) for step, batch in batches.items() for each in batch.split(rows)]
    ids, spans = [batch.input_ids for _, batch in micro], [batch.span() for _, batch in micro]

    def train_layer(layer: int, calls: list[MixerCall]) -> dict[str, Outcome]:
        steps: dict[int, list[Example]] = {step: [] for step in batches}
        for (step, batch), span, call in zip(micro, spans, calls, strict=True):
            steps[step].append(Example(*call, span, batch.real))
        mixers = (NewMixer(part, context.state, loader) for part in parts if part.layer == layer)
        if isinstance(stage, FitStage):
            return {mixer.part.name: fit_mixer(stage, mixer, mixer.own_share(steps)) for mixer in mixers}
        return {mixer.part.name: align_mixer(stage, mixer, mixer.own_share(steps)) for mixer in mixers}

    teacher = loader.model(cast(Blueprint, context.teacher))
    return each_layer(teacher, ids, spans, {cast(int, part.layer) for part in parts}, train_layer)


def _record_alignment(context: TrainingContext, stage: AlignStage, tokens: list[int], outcomes: list[Outcome]) -> None:
    """A step's loss is the mean of the mixers', and its gradient norm is that of all their gradients."""
    seconds = context.tick() / len(tokens)
    for count, *figures in zip(tokens, *(outcome.steps for outcome in outcomes), strict=True):
        losses, norms = zip(*figures, strict=True)
        context.count_step(stage, count, {"loss": fmean(losses)}, math.hypot(*norms), seconds)
    for outcome in outcomes:
        context.position.rates |= outcome.learning_rates
    context.measure_if_due(stage, steps=len(tokens))
    if context.position.step < stage.steps:
        context.commit()


def _try_proposals(context: TrainingContext, stage: FitStage | AlignStage, proposals: Mapping[Part, str]) -> set[str]:
    """Keep a kind of mixer's proposals if together they lower the KL on fresh rows. Returns the parts that did not."""
    position, rejected = context.position, set[str]()
    if proposals:
        trial = context.stream.take(max(1, min(TRIAL_TOKENS, stage.tokens // 4) // stage.length))
        context.record.tokens += int(trial.real.sum())

    def kl(files: Mapping[str, str], placement: str | None) -> float:
        pair = Pair(context.loader, context.state.model(files), context.teacher)
        return cast(float, measure(pair, trial, context.config.hardware, placement).kl)

    for choice in dict.fromkeys(part.choice for part in proposals):
        files = {part.name: file for part, file in proposals.items() if part.choice == choice}
        if kl(position.files | files, choice) < kl(position.files, choice):
            position.files |= files
        else:
            rejected |= files.keys()
    return rejected
