"""`regraft retrofit`: the main job."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from regraft.data.sources import DataSource, Sources, as_sources, check_sources
from regraft.errors import UserError, check_seed
from regraft.execution.opening import with_source
from regraft.forecasting.deployment import Deployment
from regraft.perf.devices import serving_device
from regraft.perf.goal import Goal
from regraft.pipeline.commands import Command
from regraft.pipeline.migration import is_older, with_stored_cost
from regraft.pipeline.run import Output, Run, goal_settings
from regraft.pipeline.task_flags import TaskFlags
from regraft.recipes.recipe import SHIPPED, recipe_path
from regraft.recipes.schedule import retrofit_schedule
from regraft.selection.config import mixer_kind
from regraft.surgery.blueprint import Blueprint, open_model

if TYPE_CHECKING:
    from regraft.forecasting.result import DryRun
    from regraft.report.record import Report


def retrofit(
    source: str | Path,
    out: str | Path | None = None,
    *,
    mixer: str | None = None,
    layers: int | None = None,
    speedup: float | None = None,
    cache: float | None = None,
    max_kl: float | None = None,
    keep: float | None = None,
    recurrent: float | None = None,
    tasks: str | Sequence[str] = (),
    match: str | None = None,
    limit: int | None = None,
    answer_tokens: int | None = None,
    data: Sources = (),
    tokens: int | None = None,
    recipe: str | Path | None = None,
    target: str | None = None,
    context: int | None = None,
    batch: int | None = None,
    device: str | None = None,
    memory: str | None = None,
    bandwidth: str | None = None,
    lengths: str | int | Sequence[str | int] | None = None,
    shared_prefix: str | int | None = None,
    weights: str | int | None = None,
    gpus: int | None = None,
    kv_memory: str | int | None = None,
    reuse: str | Path | None = None,
    template_options: Mapping[str, Any] | Sequence[str] | None = None,
    seed: int | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
) -> "Report | DryRun":
    """Turn `source` into a hybrid at `out`, with `report.json`, `report.html` and a model card beside its weights.

    The arguments are the flags of `regraft retrofit`. Work in progress lives in OUT.retrofitting, and the same call
    resumes from it. Under torchrun every rank makes the same call. A `dry_run` gives a forecast, and needs no `out`.
    """
    if out is None and not dry_run:
        raise UserError("Give OUT, the folder for the hybrid. Only --dry-run needs none.")
    deployment = Deployment.of(lengths, shared_prefix, weights, gpus, kv_memory)
    if deployment != Deployment() and not dry_run:
        raise UserError(
            "--lengths, --shared-prefix, --weights, --gpus and --kv-memory describe a forecast, and do not change the "
            "hybrid. Add --dry-run, or leave them out and give them to `regraft forecast OUT` afterwards."
        )
    flags: dict[str, Any] = {"mixer": mixer, "layers": layers, "speedup": speedup, "cache": cache, "max_kl": max_kl}
    flags |= {"keep": keep, "recurrent": recurrent, "target": target, "context": context, "batch": batch}
    flags |= {"device": device, "memory": memory, "bandwidth": bandwidth, "recipe": recipe, "reuse": reuse}
    flags |= {"tokens": tokens, "seed": seed, "template_options": template_options}
    output = None if out is None else Output.of("retrofit", out, overwrite)
    task_flags = TaskFlags.of(tasks, Goal.of(**flags), match=match, limit=limit, answer_tokens=answer_tokens)
    run = _resolve(source, output, data, flags, task_flags, dry_run)

    # Only now is torch loaded, so that most mistakes are told at once.
    from regraft.data.chat import ChatFormat
    from regraft.forecasting.dry_run import forecast_run
    from regraft.model.template_options import with_template_options
    from regraft.pipeline.preflight import preflight
    from regraft.pipeline.reporting import write_report
    from regraft.pipeline.runner import Runner

    checked = preflight(replace(run, model=with_template_options(run.model, template_options or ())), dry_run)
    if dry_run:
        parts = run.tasks.each if run.tasks else []
        reuses, thinks = checked.run.reuse is not None, bool(checked.tokenizer and ChatFormat(checked.tokenizer).thinks)
        found = forecast_run(checked.loader, checked.run.schedule, deployment, reuses, parts, thinks)
        found.notes[:0] = [*checked.notes, *checked.run.outlook]
        return found
    runner = Runner(checked)
    with runner.working():
        hybrid = runner.run_steps()
        runner.write_output(lambda folder: runner.write_hybrid(hybrid, folder))
        command = Command.of("retrofit", source, out, flags | dict(task_flags), run.data)
        held_out, schedule = run.tasks.held_out if run.tasks else [], runner.run.schedule
        return write_report(runner, command, schedule.recipe.report, tasks=held_out, keep=schedule.goal.keep)


def _resolve(
    source: str | Path,
    output: Output | None,
    data: Sources,
    flags: dict[str, Any],
    task_flags: TaskFlags,
    dry_run: bool,
) -> Run:
    seed, sources, goal = flags["seed"] or 0, as_sources(data), Goal.of(**flags)
    check_seed(seed)
    check_sources(sources)
    plan = partial(_run_on, output=output, data=sources, goal=goal, flags=flags, task_flags=task_flags, dry_run=dry_run)
    if output is not None and is_older(output.stopped_settings):  # earlier releases read every model by its record
        return plan(open_model(source))
    return with_source(source, plan, outlined=dry_run)


def _run_on(
    teacher: Blueprint,
    output: Output | None,
    data: list[DataSource],
    goal: Goal,
    flags: dict[str, Any],
    task_flags: TaskFlags,
    dry_run: bool,
) -> Run:
    seed = flags["seed"] or 0
    if output is not None:
        output.check(teacher.inputs)  # before the schedule, which may have to time the machine
        goal = with_stored_cost(goal, output.stopped_settings)
    tasks = None
    if task_flags.task:
        from regraft.pipeline.tasks import UserTasks

        tasks = UserTasks.read(task_flags, teacher, flags["template_options"] or ())
        goal = tasks.filled_in(goal)
    if dry_run and goal.weight_cost is None:
        cost = serving_device(goal, teacher, remember=False).weight_cost(goal.batch)
        goal = goal.model_copy(update={"weight_cost": cost})
    schedule = retrofit_schedule(teacher, goal, flags["mixer"], flags["recipe"], flags["tokens"])

    # A shipped recipe may change with a release, so a stopped run knows it by the flags that shaped it.
    asked = goal_settings(schedule.goal, tasks) | {"seed": seed, "recipe": schedule.recipe.stored()}
    if schedule.name.lower() in SHIPPED:
        asked |= {"recipe": schedule.name.lower(), "mixer": mixer_kind(flags["mixer"]), "tokens": flags["tokens"]}
    return Run(
        model=teacher,
        teacher=teacher,
        schedule=schedule,
        data=data,
        seed=seed,
        output=output,
        asked=asked,
        config_files=[recipe_path(schedule.name)],
        reuse=None if flags["reuse"] is None else Path(flags["reuse"]).expanduser(),
        tasks=tasks,
    )
