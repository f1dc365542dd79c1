"""From checkpoints on disk to a trained one, alone or under torchrun, resuming if it was stopped."""

import shutil
from pathlib import Path

from regraft.checkpoint.output import check_output, write_record
from regraft.checkpoint.written import is_written_by
from regraft.data.chat import ChatFormat
from regraft.data.sources import Sources, accounting_for, fingerprint
from regraft.errors import UserError
from regraft.execution.journal import METRICS, Journal
from regraft.execution.ranks import join_ranks, on_first_rank
from regraft.execution.weights import Loader
from regraft.model.device import DTYPES, compute_dtype, default_device, dtype_name
from regraft.model.template_options import TemplateOptions, with_options
from regraft.model.tokenizer import common_tokenizer, tokenizer_fingerprint
from regraft.pipeline.migration import migrate
from regraft.schema import Settings
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.parts import deduplicated
from regraft.training.checks import (
    check_stages,
    going_on,
    parse_training_config,
    resolve_config,
    widest_new_window,
    windows_by_head,
    within_limit,
)
from regraft.training.config import TrainingConfig
from regraft.training.metrics import tensorboard_writer
from regraft.training.sharding import check_split
from regraft.training.streams import Streams, reads_generations, with_long_texts
from regraft.training.summary import Summary
from regraft.training.trainer import train


def train_checkpoint(
    student: Blueprint,
    out: Path,
    teacher: Blueprint | None,
    data: Sources,
    tokens: int | None,
    seed: int | None,
    given: TrainingConfig | Settings | None,
    overwrite: bool,
    earlier_rounds: int = 0,
    template_options: TemplateOptions = (),
) -> Summary:
    """As `regraft.distill`, but with no report. `earlier_rounds` of training have made the student what it is."""
    inputs = [Path(given)] if isinstance(given, str | Path) else []
    window = widest_new_window(student.architecture, teacher.architecture if teacher else None)
    if earlier_rounds:
        given = going_on(parse_training_config(given), window, tokens, earlier_rounds)
    config = resolve_config(given, data, tokens, seed, window, windows_by_head(student.architecture))
    join_ranks(config.hardware.tensor_parallel)
    models = [model for model in (student, teacher) if model is not None]
    inputs += [*(path for model in models for path in model.inputs), *(Path(source.path) for source in config.sources)]
    journal = Journal.beside(out, "training")
    on_first_rank(lambda: is_written_by(journal.folder, out) or check_output(out, overwrite, inputs))
    check_stages(config, student.architecture, teacher is not None)
    _check_side_outputs(config, out)
    config = within_limit(config, student.architecture)
    for model in models:
        check_split(model.architecture, config.hardware.tensor_parallel)
    tokenizer = with_options(common_tokenizer(student, teacher), template_options)
    ChatFormat(tokenizer)  # a broken template is refused now
    on_given_data = [number for number, stage in enumerate(config.stages) if not reads_generations(config, stage)]
    Streams(config, tokenizer, generations=None).check(on_given_data)

    # A run that resumes on another kind of device keeps the dtype that it began with.
    dtype = config.dtype or journal.saved_settings().get("dtype", dtype_name(compute_dtype(default_device())))
    settings = config.model_dump(mode="json", exclude={"hardware": True, "tensorboard": True, "held_out": {"every"}})
    settings["generated"]["path"] = journal.saved_settings().get("generated", {}).get("path")  # known by its digest

    def contents() -> dict[str, object]:
        return {
            "the student": student.fingerprint(),
            "the teacher": teacher and teacher.fingerprint(),
            "the tokenizer or its chat template": tokenizer_fingerprint(tokenizer),
            **fingerprint(config.sources),
        }

    settings |= {"dtype": dtype, "contents": on_first_rank(contents)}
    with journal.claimed(settings), accounting_for(config.sources):
        migrate(journal)
        if config.long_texts:
            path = journal.folder / "long.jsonl"
            data = with_long_texts(
                config.data, config.data, tokenizer, config.stages, config.long_texts, path, config.seed
            )
            config = config.model_copy(update={"data": tuple(data)})
        loader = Loader(teacher or student, DTYPES[dtype], config.hardware.tensor_parallel)
        shared = student if teacher is None else deduplicated(student, teacher)
        trained, summary = train(loader, shared, teacher, tokenizer, config, journal)
        journal.write_output(out, overwrite, inputs, lambda folder: write_trained(folder, trained, summary, journal))
    return summary


def write_trained(folder: Path, trained: Blueprint, summary: Summary, journal: Journal) -> None:
    trained.write_into(folder)
    shutil.copyfile(journal.folder / METRICS, folder / METRICS)
    write_record(folder / "training.json", summary)


def _check_side_outputs(config: TrainingConfig, out: Path) -> None:
    for key, path in (("tensorboard", config.tensorboard), ("generated.path", config.generated.path)):
        if path is not None and path.resolve().is_relative_to(out.resolve()):
            raise UserError(f"`{key}` is inside {out}, which is written whole at the end. Put it elsewhere.")
    if config.tensorboard is not None:
        tensorboard_writer()
