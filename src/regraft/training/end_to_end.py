"""The stages that train through the whole student: distillation, on-policy distillation and supervised fine-tuning."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from regraft.execution.ranks import share, world_size
from regraft.plan.weight import Weight
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.parts import Part
from regraft.training.config import LogitStage, OnPolicyStage
from regraft.training.context import TrainingContext
from regraft.training.optimizer import Optimizer
from regraft.training.pair import Pair
from regraft.training.placements import draw_placement
from regraft.training.prediction import mean_losses, roll_out
from regraft.training.sharding import finish_gradients
from regraft.training.state import TrainingState

# Models' weights differ tenfold in size. Past this share of their spread, distillation undoes an alignment.
_MOST_RELATIVE_RATE = 1e-3


def training_bytes(student: Blueprint, parts: Sequence[Part]) -> int:
    """The bytes that each rank needs for these parts' weights, gradients and Adam's two moments, all in float32."""
    names = tuple(f"{part.name}." for part in parts)
    count = sum(math.prod(weight.shape) for name, weight in student.plan.items() if name.startswith(names))
    return 16 * count // world_size()


@torch.enable_grad()
def train_end_to_end(context: TrainingContext, stage: LogitStage, parts: Sequence[Part]) -> None:
    loader, state, position, stream = context.loader, context.state, context.position, context.stream
    if world_size() == 1:
        loader.make_room(training_bytes(state.student, parts))
    if loader.streamed:
        loader.release()
    loader.keep_freed_memory()
    pair = Pair(loader, state.model(), context.teacher, parts)
    parameters = [parameter for each in pair.trained.values() for parameter in each]
    rates = {each.name: _learning_rate(stage, each.part, state.student.plan[each.name]) for each in parameters}
    optimizer = Optimizer(parameters, rates, stage, loader.dtype)
    for part in parts:
        optimizer.load_state_dict(state.extras(part.name, loader.device))

    weights, first = {name: weight for name, weight in stage.losses.model_dump().items() if weight}, position.step
    with context.progress(stage) as bar:
        for step in range(first, stage.steps):
            streams, seed = context.streams.state_dict(), f"{context.config.seed} {position.stage} {step}"
            pair.student.set_placement(draw_placement(stage.placements, pair.student.architecture, seed))
            batch = roll_out(pair, stream, stage, seed) if isinstance(stage, OnPolicyStage) else stream.take(stage.rows)
            losses = mean_losses(pair, batch, weights, context.config.hardware, stage.temperature)
            loss = sum(weights[name] * each for name, each in losses.items())
            norm = finish_gradients(parameters, pair.ranks)
            if math.isfinite(loss + norm):
                # Saved before the update, since only now are these weights known to give a finite loss.
                if step > first and context.save_is_due():
                    _save(state, pair, optimizer)
                    context.commit(streams)
                optimizer.step(step, norm)
            optimizer.zero_grad()
            context.count_step(stage, int(batch.real.sum()), {"loss": loss, **losses}, norm, context.tick())
            bar.advance(stage.step_tokens, f"loss {loss:.4f}")
            if context.is_new_best(quality := context.measure_if_due(stage, pair)):
                _save(state, pair, optimizer)
                context.keep_if_best(quality)
                context.commit()
    _save(state, pair, optimizer=None)


def _learning_rate(stage: LogitStage, part: Part, start: Weight) -> float:
    if part.group != "mixers":
        return stage.rate
    rate = stage.mixer_rate or stage.usual_mixer_rate
    is_absolute = stage.mixer_rate is not None and stage.relative_rate is None
    if is_absolute or len(start.shape) != 2:
        return rate
    spread = float(start.read().std(dtype=np.float32))
    if not spread:
        return rate
    if stage.relative_rate is None:
        return min(rate, _MOST_RELATIVE_RATE * spread)
    return stage.relative_rate * spread


def _save(state: TrainingState, pair: Pair, optimizer: Optimizer | None) -> None:
    """Each part is gathered, and the ranks take turns to write one."""

    def gathered(part: Part) -> dict[str, Tensor]:
        tensors = {}
        for parameter in pair.trained[part]:
            tensors[parameter.name] = parameter.gather(parameter.tensor)
            tensors |= optimizer.state_dict(parameter) if optimizer else {}
        return tensors

    files = share(map(gathered, pair.trained), state.save)
    state.position.files |= {part.name: file for part, file in zip(pair.trained, files, strict=True)}
