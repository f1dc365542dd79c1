"""The training loop: runs a config's stages in turn, from where the journal left off."""

import math
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from regraft.checkpoint.sizes import format_size
from regraft.data.sources import DataSource
from regraft.errors import UserError, out_of_memory
from regraft.execution.journal import Journal
from regraft.execution.ranks import on_first_rank
from regraft.execution.weights import Loader
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.parts import Part, same_parts
from regraft.terminal import hushed, say, say_once
from regraft.training.caches import cache_texts, with_fitted_caches
from regraft.training.config import SCORER_TOKENS, Generated, HeldOut, LogitStage, Stage, TrainingConfig
from regraft.training.context import TrainingContext
from regraft.training.end_to_end import train_end_to_end, training_bytes
from regraft.training.layerwise import train_layerwise
from regraft.training.parts import describe_parts, trained_parts
from regraft.training.scorers import scorer_texts, unfitted_scorers, with_fitted_scorers
from regraft.training.sinks import sink_texts, unfitted_sinks, with_fitted_sinks
from regraft.training.state import TrainingState
from regraft.training.streams import Streams
from regraft.training.summary import StageSummary, Summary

# Of the memory, for trained parameters and their optimiser. A streamed block and its activations need the rest.
TRAINING_SHARE = 0.85
_CALIBRATION_CONTEXT = 8192


@out_of_memory("Lower hardware.micro_batch_tokens or the stage's length, or set hardware.activation_checkpointing.")
def train(
    loader: Loader,
    student: Blueprint,
    teacher: Blueprint | None,
    tokenizer: PreTrainedTokenizerBase,
    config: TrainingConfig,
    journal: Journal,
    fitted: Collection[str] = (),
    optional: bool = False,
    generations: Path | None = None,
) -> tuple[Blueprint, Summary]:
    """Train the student, and keep its new weights in the journal's folder. Every rank makes the same call.

    Compressed caches, token scorers and sink logits that are as surgery left them are fitted before any stage.
    The first stage leaves out the parts that are `fitted` already. `generations` is the file of the teacher's own
    writing, which the config mixes into its data.
    """
    stages = parts_by_stage(loader, student, teacher, config.stages, optional)
    stages[0] = [part for part in stages[0] if part.name not in fitted]
    scorer_tokens, limit = 0, min(student.architecture.context_limit, _CALIBRATION_CONTEXT)
    sample = tokenizer, limit, min(SCORER_TOKENS, config.tokens), config.data, config.seed
    if teacher is not None and student.unfitted_caches:
        student = with_fitted_caches(loader, student, teacher, texts := cache_texts(*sample), journal)
        scorer_tokens += sum(map(len, texts))
    if teacher is not None and unfitted_scorers(student):
        student = with_fitted_scorers(loader, student, teacher, texts := scorer_texts(*sample), journal)
        scorer_tokens += sum(map(len, texts))
    if teacher is not None and unfitted_sinks(student):
        student = with_fitted_sinks(loader, student, teacher, batches := sink_texts(*sample), journal)
        scorer_tokens += sum(len(text) for batch in batches for text in batch)
    state = TrainingState(student, journal)
    state.position.summary.scorer_tokens = scorer_tokens
    if state.position.stage < len(stages):
        streams = Streams(config, tokenizer, generations)
        streams.check(range(len(stages)))
        with closing(TrainingContext(loader, teacher, config, streams, state)) as context:
            _run_stages(context, stages)
    return state.result(), on_first_rank(lambda: state.position.summary)


def parts_by_stage(
    loader: Loader, student: Blueprint, teacher: Blueprint | None, stages: Sequence[Stage], optional: bool
) -> list[list[Part]]:
    """List what each stage trains. A stage too large for memory is refused, or skipped if training is `optional`."""
    same = same_parts(student, teacher) if teacher else {}
    trained = trained_parts(stages, student.architecture, teacher.architecture if teacher else None, same)
    for stage, parts in zip(stages, trained, strict=True):
        if isinstance(stage, LogitStage) and training_bytes(student, parts) > TRAINING_SHARE * loader.memory:
            needed, room = format_size(training_bytes(student, parts) / TRAINING_SHARE), format_size(loader.memory)
            problem = f"The {stage.type} stage needs about {needed} on each rank, and there are {room}."
            if not optional:
                raise UserError(f"{problem} Give it fewer `layers`, leave it out, or start more ranks.")
            say_once(f"{problem} It is skipped.")
            parts.clear()
    return trained


def train_quietly(
    loader: Loader,
    student: Blueprint,
    tokenizer: PreTrainedTokenizerBase,
    stages: Iterable[Stage],
    data: Iterable[DataSource],
    seed: int,
    journal: Journal,
) -> tuple[Blueprint, int]:
    """Train on `data` alone, with no measuring or output. Return the student and the number of tokens read."""
    config = TrainingConfig(
        data=tuple(data), stages=tuple(stages), generated=Generated(share=0), held_out=HeldOut(tokens=0), seed=seed
    )
    with hushed():
        trained, summary = train(loader, student, loader.base, tokenizer, config, journal)
    return trained, summary.trained_tokens


def _run_stages(context: TrainingContext, trained: Sequence[Sequence[Part]]) -> None:
    state, position = context.state, context.position
    if position.begun:
        say(f"Resuming from {state.journal.folder}")
        context.streams.load_state_dict(position.streams)
    else:
        position.summary.before = context.measure("Before training")
        context.keep_if_best(position.summary.before)
    while position.stage < len(trained):
        stage, parts = context.config.stages[position.stage], trained[position.stage]
        if len(position.summary.stages) == position.stage:
            trains = describe_parts(parts, state.student.architecture)
            position.summary.stages.append(StageSummary(type=stage.type, trains=trains))
        context.tick()
        if not parts:
            records = position.summary.stages
            context.record.held_out = records[-2].held_out if position.stage else position.summary.before
        else:
            say(f"{context.label}: {context.record.trains}")
            if isinstance(stage, LogitStage):
                train_end_to_end(context, stage, parts)
            else:
                train_layerwise(context, stage, parts)
            quality = context.record.held_out = context.measure(context.label)
            if quality and not math.isfinite(quality.cross_entropy):
                raise state.diverged("ended with a model whose output is not finite")
            context.keep_if_best(quality)
        context.record.seconds += context.tick()
        position.stage, position.step, position.rates = position.stage + 1, 0, {}
        context.commit()
