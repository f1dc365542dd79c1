"""Fit and alignment: each new mixer learns its teacher's output from its teacher's input, so none depends on another.

A fit opens the mixer's output gate, and then solves its output projection by least squares. An alignment descends the
gradient of the mixer's error, and then solves that projection again.

A stage runs in rounds. The teacher takes a round's tokens through one layer at a time, and that layer's new mixer is
loaded, trained on them and saved. So memory holds one mixer's work, and the result does not depend on the rounds' size.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import product
from statistics import fmean
from typing import cast

import numpy as np
import torch
from torch import Tensor

from regraft.data.batches import Batch
from regraft.execution.activations import MixerCall, each_layer
from regraft.mixers.attention.spec import AttentionSpec
from regraft.surgery.architecture import Architecture
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.parts import Part
from regraft.training.config import AlignStage, FitStage
from regraft.training.context import TrainingContext
from regraft.training.new_mixer import Example, ExamplesByStep, NewMixer, RoundResult, halves
from regraft.training.optimizer import Optimizer
from regraft.training.pair import Pair
from regraft.training.prediction import measure
from regraft.training.ridge import Regression
from regraft.training.sharding import finish_gradients, gradients

# The most tokens that proposed projections are tried on. They are also at most a quarter of the stage's.
TRIAL_TOKENS = 4096
# The memory for the teacher's hidden states in a round. A mixer's inputs and targets take twice as much again.
_ROUND_SHARE, _CPU_ROUND_BYTES = 1 / 32, 128 << 20
# A gate has one unknown for each hidden channel, and this many tokens for each is plenty.
_GATE_TOKENS_PER_CHANNEL = 8
# The most that an epoch covers, in tokens × hidden size, so that one round can hold it.
EPOCH_NUMBERS = 1 << 25


def train_layerwise(context: TrainingContext, stage: FitStage | AlignStage, parts: Sequence[Part]) -> None:
    state, position, record = context.state, context.position, context.record
    context.loader.keep_freed_memory()
    with context.progress(stage) as bar:
        for steps in _rounds(context, stage):
            batches, results = {step: _batch(context, stage, step) for step in steps}, dict[str, RoundResult]()
            for found in _run_round(context, stage, parts, batches):
                results |= found
                bar.reach(round((steps.start + len(steps) * len(results) / len(parts)) * stage.step_tokens))
            files = {name: result.file or state.committed.get(name) for name, result in results.items()}
            position.files = {name: file for name, file in {**position.files, **files}.items() if file}
            tokens = [int(batch.real.sum()) for batch in batches.values()]
            if isinstance(stage, FitStage):  # committed only whole, since it may go back to the weights before it
                record.tokens += sum(tokens)
                if steps.stop < stage.steps:
                    state.delete_unused()
            else:
                _record_alignment(context, stage, tokens, list(results.values()))
    proposals = {part: results[part.name].proposal for part in parts}
    rejected = _try_proposals(context, stage, {part: file for part, file in proposals.items() if file})
    if isinstance(stage, FitStage):
        loss = fmean([result.error for name, result in results.items() if name not in rejected] or [math.nan])
        record.curve = [(record.tokens, loss)] if math.isfinite(loss) else []
        context.log({"loss": loss})


def _rounds(context: TrainingContext, stage: FitStage | AlignStage) -> Iterator[range]:
    """Cut the steps that are left into rounds, each as long as memory allows.

    An alignment's round also ends where a measurement is due, but never inside an epoch.
    """
    loader, config, hidden_size = context.loader, context.config, context.state.student.architecture.hidden_size
    room = min(_ROUND_SHARE * loader.memory, _CPU_ROUND_BYTES if loader.device.type == "cpu" else math.inf)
    start, most = context.position.step, max(int(room) // (hidden_size * loader.dtype.itemsize * stage.step_tokens), 1)
    while start < stage.steps:
        if isinstance(stage, FitStage):
            count = max(most, _gate_steps(stage, hidden_size))
        else:
            every = config.held_out.every if config.held_out.tokens else stage.steps
            count = min(most if config.hardware.save_minutes else 1, every - start % every)
            group = _epoch_steps(stage, hidden_size)
            count = max(count // group, 1) * group
        stop = min(start + count, stage.steps)
        yield range(start, stop)
        start = stop


def _batch(context: TrainingContext, stage: FitStage | AlignStage, step: int) -> Batch:
    """Take a step's rows. An alignment puts documents of a single token before them.

    An attention sink forms from the first token's own outputs, and a row of text has too few first tokens to teach it.
    Low ids are the common tokens, so the single ones are drawn evenly over the id's logarithm.
    """
    batch = context.stream.take(stage.rows)
    if isinstance(stage, FitStage) or not stage.lone_tokens:
        return batch
    generator = np.random.default_rng([context.config.seed, context.position.stage, step])
    draws = generator.random((len(batch), stage.lone_tokens))
    return batch.after_lone_tokens(torch.from_numpy(len(context.stream.tokenizer) ** draws).long() - 1)


def _run_round(
    context: TrainingContext, stage: FitStage | AlignStage, parts: Sequence[Part], batches: Mapping[int, Batch]
) -> Iterator[dict[str, RoundResult]]:
    """Train every part on these steps' batches. Yield each layer's results, by the part's name."""
    loader, rows = context.loader, context.config.hardware.micro_batch_rows(stage.length)
    micro = [(step, each.to(loader.device)) for step, batch in batches.items() for each in batch.split(rows)]
    ids, spans = [batch.input_ids for _, batch in micro], [batch.span() for _, batch in micro]

    def train_layer(layer: int, calls: list[MixerCall]) -> dict[str, RoundResult]:
        steps: dict[int, list[Example]] = {step: [] for step in batches}
        for (step, batch), span, call in zip(micro, spans, calls, strict=True):
            steps[step].append(Example(*call, span, batch.real))
        results = {}
        for mixer in (NewMixer(part, context.state, loader) for part in parts if part.layer == layer):
            own = steps if layer in replaced else mixer.own_share(steps)
            if isinstance(stage, FitStage):
                results[mixer.part.name] = _fit_mixer(stage, mixer, own)
            else:
                results[mixer.part.name] = _align_mixer(stage, mixer, own)
        return results

    teacher = loader.model(cast(Blueprint, context.teacher))
    replaced = _replaced_heads(parts, teacher.architecture)
    return each_layer(teacher, ids, spans, {cast(int, part.layer) for part in parts}, train_layer, replaced)


def _replaced_heads(parts: Sequence[Part], teacher: Architecture) -> dict[int, list[int]]:
    """By layer, the teacher's KV heads whose output alone is the target. The frozen groups beside them need not run."""
    found = {}
    for part in (part for part in parts if part.frozen and part.choice is None):
        layer, groups = cast(int, part.layer), part.spec.groups
        original, count = teacher.mixers[layer], sum(len(group.kv_heads) for group in groups)
        if isinstance(original, AttentionSpec) and original.head_groups == count and not original.bias("o"):
            found[layer] = [head for at, group in enumerate(groups) if at not in part.frozen for head in group.kv_heads]
    return found


def _record_alignment(
    context: TrainingContext, stage: AlignStage, tokens: list[int], results: list[RoundResult]
) -> None:
    """A step's loss is the mean of the mixers', and its gradient norm is that of all their gradients."""
    seconds = context.tick() / len(tokens)
    for count, *figures in zip(tokens, *(result.steps for result in results), strict=True):
        losses, norms = zip(*figures, strict=True)
        context.count_step(stage, count, {"loss": fmean(losses)}, math.hypot(*norms), seconds)
    for result in results:
        context.position.rates |= result.learning_rates
    context.measure_if_due(stage, steps=len(tokens))
    if context.position.step < stage.steps:
        context.commit()


def _try_proposals(context: TrainingContext, stage: FitStage | AlignStage, proposals: Mapping[Part, str]) -> set[str]:
    """Keep each kind of mixer's proposals if together they lower the KL on new rows. Return the rejected parts."""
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


def _gate_steps(stage: FitStage, hidden_size: int) -> int:
    """How many steps the gate is fitted on. The first round must hold them all."""
    return min(stage.steps, math.ceil(_GATE_TOKENS_PER_CHANNEL * hidden_size / stage.step_tokens))


@torch.no_grad()
def _fit_mixer(stage: FitStage, mixer: NewMixer, steps: ExamplesByStep) -> RoundResult:
    """Fit one mixer for one round. If it did better before the stage, it is left as it was."""
    before = mixer.saved.get("error before")
    if 0 in steps and mixer.gated:  # the gate shapes the features, so it comes first
        before = _open_gate(stage, mixer, steps)
    for step, examples in steps.items():
        for example in examples:
            with mixer.regressing(example, step, stage.steps):
                mixer.error(example)
    if stage.steps - 1 in steps:
        return mixer.finish(math.inf if before is None else float(before))
    return mixer.suspend({} if before is None else {"error before": before})


def _open_gate(stage: FitStage, mixer: NewMixer, steps: ExamplesByStep) -> Tensor:
    """Fit the gate to be 1 on these tokens. Return the relative error that the mixer had before."""
    hidden_size, device = mixer.state.student.architecture.hidden_size, mixer.loader.device
    count, regression = _gate_steps(stage, hidden_size), Regression(hidden_size, 1, device)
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


def _epoch_steps(stage: AlignStage, hidden_size: int) -> int:
    """How many steps are repeated together. A round holds whole groups of them."""
    if (stage.epochs or 1) == 1:
        return 1
    most = max(EPOCH_NUMBERS // (hidden_size * stage.step_tokens), 1)
    return math.ceil(stage.steps / math.ceil(stage.steps / most))


@torch.enable_grad()
def _align_mixer(stage: AlignStage, mixer: NewMixer, steps: ExamplesByStep) -> RoundResult:
    """Align one mixer for one round. A step's figures are from its first epoch, when its tokens were new."""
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
    result = mixer.finish() if stage.steps - 1 in steps else mixer.suspend(state)
    return replace(result, steps=list(figures.values()), learning_rates=rates if 0 in steps else {})


def _learning_rates(stage: AlignStage, mixer: NewMixer, examples: Sequence[Example]) -> dict[str, float]:
    norms = torch.cat([example.inputs[example.real].float().norm(dim=-1) for example in examples])
    rates = mixer.module.step_sizes(float(norms.median()))
    return {f"{mixer.part.name}.{name}": rate * stage.rate_scale for name, rate in rates.items()}


def _updates(stage: AlignStage, steps: list[int], hidden_size: int) -> Iterator[tuple[int, bool, float]]:
    """For each update, yield its step, whether this is the last epoch, and its place in the learning-rate schedule."""
    epochs, size = stage.epochs or 1, _epoch_steps(stage, hidden_size)
    for start in range(0, len(steps), size):
        group = steps[start : start + size]
        for number, (epoch, step) in enumerate(product(range(epochs), group)):
            yield step, epoch == epochs - 1, group[0] + number / epochs
