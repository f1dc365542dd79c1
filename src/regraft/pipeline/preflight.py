"""Everything that a run refuses at its start, checked without writing. A dry run stops after this."""

import json
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from regraft.checkpoint.tokenizer_files import vocabulary_file
from regraft.data.chat import ChatFormat
from regraft.data.sources import check_sources, fingerprint
from regraft.data.stream import TokenStream
from regraft.errors import UserError
from regraft.execution.ranks import join_ranks, on_first_rank
from regraft.execution.weights import Loader
from regraft.model.device import DTYPES, compute_dtype, default_device, dtype_name
from regraft.model.tokenizer import common_tokenizer, tokenizer_fingerprint
from regraft.pipeline.migration import FORMAT_VERSION, migrated_settings
from regraft.pipeline.run import Run
from regraft.pipeline.saved_search import check_reuse
from regraft.pipeline.settings import (
    STUDENT_KEY,
    TASKS_KEY,
    TEACHER_KEY,
    TOKENIZER_KEY,
    Stored,
    describe_changes,
    relocated,
)
from regraft.recipes.schedule import training_schedule
from regraft.selection.search import check_task
from regraft.stock.models import check_loadable
from regraft.surgery.parts import deduplicated
from regraft.training.sharding import check_split
from regraft.training.streams import Streams
from regraft.training.trainer import parts_by_stage

_CHECKED_LENGTH = 256


@dataclass(frozen=True)
class Checked:
    run: Run
    """With a stopped run's own steps, if it resumes one."""
    tokenizer: PreTrainedTokenizerBase | None
    """Only a dry run from a config alone has none."""
    loader: Loader
    settings: Stored
    """What the work folder stores, to know this run again."""
    notes: list[str]
    """For a dry run."""


def preflight(run: Run, dry_run: bool = False) -> Checked:
    """Check the run, and settle whether it resumes a stopped one. Every rank makes the same call."""
    recipe = run.schedule.recipe
    join_ranks(recipe.hardware.tensor_parallel)
    check_sources(run.sources)
    on_first_rank(lambda: _check_output(run))
    tokenizer = None
    if run.model.sources or vocabulary_file(run.model.folder):
        tokenizer = common_tokenizer(run.model, run.teacher)
        _check_data(run, tokenizer)

    resolved = _resolved(run)  # on every rank, since they time the machine together
    notes = []
    try:  # before the weights are downloaded for their digest
        check_loadable(run.model, DTYPES[resolved["dtype"]], default_device())
    except UserError as error:
        if not dry_run:  # which is often made for another machine
            raise
        notes.append(f"The run would not start on this machine. {error}")
    settings = on_first_rank(lambda: _settings(run, tokenizer, resolved))
    if run.output is not None and run.output.stopped_settings:
        run = run.resumed(settings["resolved"])
    if run.reuse is not None and not on_first_rank(lambda: check_reuse(run, settings["contents"])):
        run = replace(run, reuse=None)

    if run.training is not None and run.teacher is not None:  # this shows which of the student's mixers are new
        model = deduplicated(run.model, run.teacher)
        run = replace(run, model=model, schedule=training_schedule(run.training, model))

    dtype = DTYPES[settings["resolved"]["dtype"]]
    loader = Loader(run.teacher or run.model, dtype, recipe.hardware.tensor_parallel)
    _check_steps(run, loader)
    return Checked(run, tokenizer, loader, settings, notes)


def _check_output(run: Run) -> None:
    if run.output is not None:
        run.output.work.check_unlocked()
        run.output.check(run.inputs)


def _check_data(run: Run, tokenizer: PreTrainedTokenizerBase) -> None:
    """Refuse a broken chat template, and data that would leave a stage nothing to learn from."""
    ChatFormat(tokenizer)
    if run.training is not None:
        config = run.training
        on_given_data = [number for number, stage in enumerate(config.stages) if not config.reads_generations(stage)]
        Streams(config, tokenizer, generations=None).check(on_given_data)
    elif run.data:
        TokenStream(run.data, tokenizer, length=_CHECKED_LENGTH)


def _check_steps(run: Run, loader: Loader) -> None:
    ranks = run.schedule.recipe.hardware.tensor_parallel
    for scheduled in run.schedule.steps:
        step = scheduled.step
        if step.search is not None:
            check_task(step.search, run.seed)
        if step.train:
            for model in (scheduled.student, loader.base):
                check_split(model.architecture, ranks)
            parts_by_stage(loader, scheduled.student, run.teacher, step.train, step.only_if_better)


def _settings(run: Run, tokenizer: PreTrainedTokenizerBase | None, resolved: dict[str, Any]) -> Stored:
    """Return the run's settings, or those of the stopped run that it resumes. Refuses a stopped run that differs."""
    asked = {
        "format_version": FORMAT_VERSION,
        **run.asked,
        "data": [source.model_dump() for source in run.data],
        "contents": _contents(run, tokenizer),
    }
    asked = json.loads(json.dumps(asked))
    if run.output is None or not run.output.stopped_settings:
        return asked | {"resolved": resolved}

    stopped = relocated(migrated_settings(run.output.stopped_settings, asked, run), asked["contents"])
    as_begun = stopped.pop("resolved", {})
    if changes := describe_changes(stopped, asked):
        raise UserError(
            f"{run.output.work.path} holds a stopped run with other settings: {changes}. "
            "Put them back to resume it, or delete that folder to start afresh."
        )
    return asked | {"resolved": resolved | as_begun}


def _resolved(run: Run) -> dict[str, Any]:
    """Collect what a stopped run keeps on whatever machine it goes on: its steps, its dtype and its cost model."""
    resolved = run.resolved | {"dtype": run.schedule.recipe.dtype or dtype_name(compute_dtype(default_device()))}
    if run.schedule.problem is not None:
        resolved["weight_cost"] = run.schedule.problem.cost.weight_cost
    return resolved


def _contents(run: Run, tokenizer: PreTrainedTokenizerBase | None) -> dict[str, str | None]:
    """Digest each input. A dry run leaves out the weights and the tokenizer if it does not have them."""
    contents: dict[str, str | None] = {}
    if run.model.sources:
        teacher = None if run.teacher is None else run.teacher.fingerprint()
        student = run.model.fingerprint()
        contents |= {TEACHER_KEY: teacher, STUDENT_KEY: None if student == teacher else student}
    if tokenizer is not None:
        contents[TOKENIZER_KEY] = tokenizer_fingerprint(tokenizer)
    if run.tasks is not None:
        contents[TASKS_KEY] = run.tasks.digest
    return contents | fingerprint([*run.sources, *run.task_files])
