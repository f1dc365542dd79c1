"""`regraft distill`. A finished hybrid is trained further, keeps its best weights, and gets a report."""

from pathlib import Path

from pydantic import ValidationError

from regraft.checkpoint.location import read_json
from regraft.data.sources import Sources, as_sources
from regraft.errors import UserError
from regraft.execution.journal import Journal
from regraft.execution.weights import Loader
from regraft.model.template_options import TemplateOptions, with_options
from regraft.model.tokenizer import load_tokenizer
from regraft.perf.goal import Goal
from regraft.pipeline.measuring import History, write_report
from regraft.pipeline.request import command_line
from regraft.pipeline.train_checkpoint import train_checkpoint
from regraft.recipes.recipe import load_recipe
from regraft.recipes.schedule import scaled_report
from regraft.report.record import Report, StepReport
from regraft.schema import Settings
from regraft.surgery.blueprint import Blueprint, ModelSource, as_blueprint
from regraft.terminal import say
from regraft.training.checks import resolve_config
from regraft.training.config import TrainingConfig
from regraft.training.summary import Summary

_FULL_REPORT_TOKENS = 16_384  # a smaller budget gets a smaller report, as a retrofit's does


def distill(
    student: ModelSource,
    out: str | Path,
    *,
    teacher: ModelSource | None = None,
    data: Sources = (),
    tokens: int | None = None,
    seed: int | None = None,
    config: TrainingConfig | Settings | None = None,
    template_options: TemplateOptions = (),
    overwrite: bool = False,
) -> Summary:
    """Train `student` by the config's stages and write it to `out`, with `training.json` and `metrics.jsonl`.

    `data` and `seed` replace the config's, and `tokens` is shared among its stages in their own proportions. Work in
    progress lives in OUT.training, and the same call resumes from it. Under torchrun every rank makes the same call.
    """
    data, model, path = as_sources(data), as_blueprint(student), Path(out).expanduser().resolve()
    saved = Journal.beside(path, "training").saved_settings()
    # A blueprint may have had surgery since, and a run that an earlier release stopped goes on as it began.
    finished = not isinstance(student, Blueprint) and _is_finished(model) and (not saved or "keep_best" in saved)
    earlier = _report_of(model) if finished else None
    if earlier and teacher is None and all(stage.needs_teacher for stage in resolve_config(config).stages):
        say(f"Its report names its teacher: {(teacher := earlier.teacher)}")
    rounds = (len(earlier.steps) if earlier else 1) * finished
    original = None if teacher is None else as_blueprint(teacher)
    summary = train_checkpoint(model, path, original, data, tokens, seed, config, overwrite, rounds, template_options)
    if not finished or original is None or model.architecture.is_supernet:
        return summary

    name = str(teacher.location if isinstance(teacher, Blueprint) else teacher)
    flags = {
        "teacher": name,
        "tokens": tokens,
        "seed": seed,
        "template_options": template_options,
        "config": config if isinstance(config, str | Path) else None,
    }
    command, steps = command_line("distill", [student, out], flags, data), earlier.steps if earlier else []
    unchanged = summary.kept_after == 0
    history = History(
        command=f"{earlier.command}\n{command}" if earlier else command,
        teacher=name,
        recipe=earlier.recipe if earlier else "distill",
        goal=earlier.goal if earlier else Goal(),
        steps=[*steps, StepReport(training=summary, discarded=unchanged)],
        data=(sources := resolve_config(config, data).data),
        sources=sources,
        seed=0,  # so that every round of training answers the same questions
        generated_tokens=summary.generated_tokens + (earlier.generated_tokens if earlier else 0),
        seconds=summary.seconds + (earlier.seconds if earlier else 0),
        notes=["Further training did not lower the held-out KL, so the weights are as they were."] * unchanged,
        earlier_steps=len(steps),
    )
    effort = min(summary.trained_tokens / _FULL_REPORT_TOKENS, 1)
    sizes = scaled_report(load_recipe("auto").report, effort, Goal(context=history.goal.context))
    write_report(Loader(original), path, with_options(load_tokenizer(original), template_options), history, sizes)
    return summary


def _is_finished(model: Blueprint) -> bool:
    return any(map(model.location.file, ("report.json", "training.json")))


def _report_of(model: Blueprint) -> Report | None:
    if (path := model.location.file("report.json")) is None:
        return None
    try:
        return Report.model_validate(read_json(path))
    except ValidationError:
        raise UserError(f"{path} is not a report of regraft's. Move it away, and pass --teacher.") from None
