"""`regraft distill`: a recipe of one step. A finished hybrid is trained further, and gets a new report."""

from pathlib import Path
from typing import Any

from regraft.data.sources import Sources, as_sources
from regraft.errors import UserError
from regraft.model.template_options import TemplateOptions, with_template_options
from regraft.perf.goal import Goal
from regraft.pipeline.commands import Command
from regraft.pipeline.preflight import preflight
from regraft.pipeline.reporting import write_report
from regraft.pipeline.run import Output, Run
from regraft.pipeline.runner import Runner
from regraft.pipeline.teachers import find_teacher, report_of
from regraft.recipes.budget import scaled_report
from regraft.recipes.recipe import load_recipe
from regraft.recipes.schedule import training_schedule
from regraft.schema import Settings
from regraft.surgery.blueprint import Blueprint, ModelSource, as_blueprint
from regraft.terminal import say
from regraft.training.config import TrainingConfig
from regraft.training.defaults import check_stages, given_config, with_defaults
from regraft.training.metrics import tensorboard_writer
from regraft.training.summary import Summary

_FULL_REPORT_TOKENS = 16_384  # a smaller budget gets a smaller report, as a retrofit's does
# Unless a config states these, they depend on the student and on the release.
_DEFAULTED = {"stages", "long_texts", "held_out", "keep_best", "seed"}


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
    output, data = Output.of("distill", out, overwrite), as_sources(data)
    given = given_config(config, data, tokens, seed)
    model = with_template_options(as_blueprint(student), template_options)
    # A blueprint may have had surgery since its folder was written, so only a folder counts as finished.
    is_finished = not isinstance(student, Blueprint) and any(map(model.location.file, ("report.json", "training.json")))
    earlier = report_of(model) if is_finished else None
    if teacher is None and earlier is not None and any(stage.needs_teacher for stage in given.stages):
        teacher = find_teacher(model, earlier)
        say(f"Its teacher is {teacher.location}")
    teacher = None if teacher is None else as_blueprint(teacher)

    earlier_rounds = len(earlier.steps) if earlier else int(is_finished)
    teacher_shape = None if teacher is None else teacher.architecture
    training = with_defaults(given, tokens, model.architecture, teacher_shape, earlier_rounds)
    check_stages(training, model.architecture, has_teacher=teacher is not None)
    _check_side_outputs(training, output.path)
    config_file = config if isinstance(config, str | Path) else None
    run = Run(
        model=model,
        teacher=teacher,
        schedule=training_schedule(training, model),
        data=list(training.data),
        seed=training.seed,
        output=output,
        asked=_asked(given, training, tokens),
        config_files=[Path(config_file)] if config_file else [],
        training=training,
    )

    runner = Runner(preflight(run))
    with runner.working():
        runner.run_steps()
        trained = runner.trained[0]
        summary = trained.summary
        summary.generated_tokens = runner.generated.generated_tokens
        summary.generation_seconds = runner.generated.seconds
        runner.write_output(trained.write_into)
        if is_finished and teacher is not None and not model.architecture.is_supernet:
            flags = {"teacher": teacher.location, "tokens": tokens, "seed": seed, "config": config_file}
            command = Command.of("distill", student, out, flags | {"template_options": template_options}, data)
            goal = Goal(context=(earlier.goal if earlier else Goal()).context)
            scale = min(summary.trained_tokens / _FULL_REPORT_TOKENS, 1)
            write_report(runner, command, scaled_report(load_recipe("auto").report, scale, goal), earlier)
    return summary


def _asked(given: TrainingConfig, training: TrainingConfig, tokens: int | None) -> dict[str, Any]:
    """Return the settings that a stopped run must share: the config, without the defaults that may change."""
    unstated = _DEFAULTED - given.model_fields_set
    asked = {key: value for key, value in training.stored().items() if key not in unstated}
    return asked | {"tokens": tokens} if "stages" in unstated else asked


def _check_side_outputs(config: TrainingConfig, out: Path) -> None:
    for key, path in (("tensorboard", config.tensorboard), ("generated.path", config.generated.path)):
        if path is not None and path.resolve().is_relative_to(out):
            raise UserError(f"`{key}` is inside {out}, which is written whole at the end. Put it elsewhere.")
    if config.tensorboard is not None:
        tensorboard_writer()
