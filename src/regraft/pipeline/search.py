"""`regraft search`: a recipe of one step, which writes the surgery that it finds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from regraft.checkpoint.output import add_to_output, format_record, write_record
from regraft.data.sources import Sources, as_sources
from regraft.errors import UserError, check_seed
from regraft.execution.opening import open_any, open_teacher
from regraft.execution.ranks import on_first_rank
from regraft.model.template_options import TemplateOptions, with_template_options
from regraft.perf.goal import Goal
from regraft.pipeline.migration import with_stored_cost
from regraft.pipeline.preflight import preflight
from regraft.pipeline.reporting import time_against_teacher
from regraft.pipeline.run import Output, Run, goal_settings
from regraft.pipeline.runner import Runner
from regraft.pipeline.task_findings import held_out_finding
from regraft.pipeline.task_flags import TaskFlags
from regraft.pipeline.tasks import UserTasks, is_benchmark
from regraft.recipes.schedule import search_schedule
from regraft.schema import Settings, as_document
from regraft.selection.config import SearchConfig, mixer_kind
from regraft.selection.offers import beside_a_cache
from regraft.selection.result import SearchResult
from regraft.surgery.blueprint import Blueprint, ModelSource
from regraft.surgery.overlay import OVERLAY_FOLDER, Overlay
from regraft.surgery.parts import deduplicated
from regraft.training.scorers import unfitted_scorers
from regraft.training.sinks import unfitted_sinks


def search(
    model: ModelSource,
    out: str | Path,
    *,
    method: str,
    mixer: str | None = None,
    layers: int | None = None,
    speedup: float | None = None,
    cache: float | None = None,
    max_kl: float | None = None,
    keep: float | None = None,
    recurrent: float | None = None,
    context: int | None = None,
    batch: int | None = None,
    target: str | None = None,
    device: str | None = None,
    memory: str | None = None,
    bandwidth: str | None = None,
    teacher: ModelSource | None = None,
    data: Sources = (),
    task: str | Sequence[str] | None = None,
    match: str | None = None,
    limit: int | None = None,
    answer_tokens: int | None = None,
    steps: int | None = None,
    config: Settings | None = None,
    seed: int = 0,
    template_options: TemplateOptions = (),
    overwrite: bool = False,
) -> SearchResult:
    """Find which layers of `model` to convert, and write `surgery.yaml` and `scores.json` into the folder `out`.

    The arguments are the flags of `regraft search`. `config` has further settings, with the keys of a recipe's
    `search`. The teacher is by default the model itself. Work in progress lives in OUT.searching.
    """
    check_seed(seed)
    output = Output.of("search", out, overwrite)
    aims = {"layers": layers, "speedup": speedup, "cache": cache, "max_kl": max_kl, "keep": keep}
    where = {"target": target, "device": device, "memory": memory, "bandwidth": bandwidth}
    goal = Goal.of(**aims, **where, recurrent=recurrent, context=context, batch=batch)
    goal = with_stored_cost(goal, output.stopped_settings)
    task_flags = TaskFlags.of(task, goal, match=match, limit=limit, answer_tokens=answer_tokens)
    # Without --keep, a benchmark is what the method loo ranks layers by.
    is_ranking = keep is None and len(task_flags.task) == 1 and is_benchmark(task_flags.task[0])
    ranking = task_flags.task[0] if is_ranking else None
    settings = _search_config(config, method=method.lower(), task=ranking, steps=steps).with_mixer(mixer)
    if recurrent is not None:
        settings = beside_a_cache(settings)
    model = with_template_options(open_any(model), template_options)
    teacher = model if teacher is None else open_teacher(teacher, model)
    if mixer_kind(mixer) != "auto" and model.architecture.is_supernet:
        raise UserError(f"{model.location} is a supernet, which has its own mixers. Leave out --mixer.")
    tasks = None
    if task_flags.task and not is_ranking:
        tasks = UserTasks.read(task_flags, model, ())
        goal = tasks.filled_in(goal)
    run = Run(
        model=model,
        teacher=teacher,
        schedule=search_schedule(model, teacher, goal, settings),
        data=as_sources(data),
        seed=seed,
        output=output,
        asked=goal_settings(goal, tasks) | settings.model_dump(mode="json") | {"seed": seed},
        config_files=[Path(config)] if isinstance(config, str | Path) else [],
        tasks=tasks,
    )

    runner = Runner(preflight(run))
    with runner.working():
        found = runner.run_steps()
        result = runner.steps[0].search
        assert result is not None
        hybrid = deduplicated(model, teacher).apply(result.surgery)
        result.effort.generated_tokens += runner.generated.generated_tokens
        result.notes += [*_held_out_findings(runner, found), *_notes_on_weights(hybrid, found)]
        runner.write_output(lambda folder: _write_result(result, found, folder))

        runner.loader.release()
        speed, notes = on_first_rank(lambda: time_against_teacher(hybrid, teacher, result.goal))
        result.decode_speedup = speed["decode_speedup"] if speed else None
        result.notes += notes
        on_first_rank(lambda: add_to_output(output.path, {"scores.json": format_record(result)}))
    return result


def _search_config(config: Settings | None, **flags: Any) -> SearchConfig:
    """Parse `config`, with the flags that were given in place of its own keys."""
    document = as_document(config or {}, "search")
    if isinstance(document.data, Mapping):
        given = {key: flag for key, flag in flags.items() if flag is not None}
        document = replace(document, data={**document.data, **given})
    return document.parse(SearchConfig)


def _held_out_findings(runner: Runner, fitted: Blueprint) -> list[str]:
    """Ask the held-out questions of the chosen layout, with the weights that the search fitted."""
    if (own := runner.own) is None:
        return []
    parts, keep = [each.held_out for each in own.tasks], runner.run.schedule.goal.keep
    marks = own.marks(fitted, "hybrid", [part.task for part in parts])
    return [
        held_out_finding(number, ours.against(own.teacher_marks(part)), keep)
        for number, (part, ours) in enumerate(zip(parts, marks, strict=True), 1)
    ]


def _is_overlay(found: Blueprint) -> bool:
    return found.teacher is not None and any(spec.cache for spec in found.architecture.attentions)


def _notes_on_weights(hybrid: Blueprint, found: Blueprint) -> list[str]:
    if _is_overlay(found):
        return [f"The folder {OVERLAY_FOLDER} has these caches, fitted. `regraft.attach` and --overlay take it."]
    unfitted = {
        "caches": hybrid.unfitted_caches,
        "token scorers": unfitted_scorers(hybrid),
        "sink logits": unfitted_sinks(hybrid),
    }
    advice = "A surgery has no weights. After `convert`, `regraft distill` fits its"
    return [f"{advice} {what}." for what, modules in unfitted.items() if modules]


def _write_result(result: SearchResult, found: Blueprint, folder: Path) -> None:
    if _is_overlay(found):
        replace(Overlay.of(found), context=result.goal.context).write(folder / OVERLAY_FOLDER)
    use = "" if found.architecture.stock_class else " Apply it with: regraft convert MODEL OUT -s surgery.yaml"
    header = f"# Found by the method {result.method}.{use}\n"
    surgery = yaml.safe_dump(result.surgery, sort_keys=False, default_flow_style=None, width=120)
    (folder / "surgery.yaml").write_text(header + surgery)
    write_record(folder / "scores.json", result)
