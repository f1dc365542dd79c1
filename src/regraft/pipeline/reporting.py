"""Measures the hybrid in OUT beside its teacher, and adds the report to it."""

import math
import platform
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from regraft.checkpoint.output import add_to_output, format_record
from regraft.errors import out_of_memory
from regraft.evaluation.gate import judge
from regraft.evaluation.sizes import Sizes
from regraft.evaluation.suite import evaluate_with
from regraft.evaluation.task_list import DEFAULT_TASKS
from regraft.evaluation.tasks import Task
from regraft.execution.opening import open_any
from regraft.execution.ranks import on_first_rank, world_size
from regraft.execution.weights import Loader
from regraft.model.device import dtype_name
from regraft.perf.bench import USABLE_MEMORY, compare_decoding, memory_needed
from regraft.perf.cost import Cost
from regraft.perf.devices import is_cpu, stated_device, weight_cost
from regraft.perf.goal import Goal
from regraft.pipeline.commands import Command
from regraft.pipeline.publishing import published_report
from regraft.pipeline.runner import Runner
from regraft.pipeline.task_findings import falls_short, notes_on_trials
from regraft.pipeline.teachers import published_name, remember
from regraft.recipes.recipe import SHIPPED
from regraft.report import write_presentation
from regraft.report.layout import head_mixers
from regraft.report.record import CacheSize, Report
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.parts import deduplicated
from regraft.terminal import say
from regraft.version import __version__

_SHORTEST_CONTEXT = 128
_TIMING_TOLERANCE = 0.05  # timings of one step spread by about this much from run to run


def write_report(
    runner: Runner,
    command: Command,
    sizes: Sizes,
    earlier: Report | None = None,
    tasks: Sequence[Task] = (),
    keep: float | None = None,
) -> Report:
    """Measure OUT and write its report. `earlier` is the report of the hybrid that this run went on from.

    The user's own `tasks` replace the long-context suite, and `keep` is the share of their score that is wanted. The
    report that is returned has their prompts and the user's paths, and the files in OUT do not. Every rank makes the
    same call.
    """
    teacher, out = runner.loader.base, runner.out
    say(f"The hybrid is in {out}. Measuring it beside its teacher")
    started, hybrid = time.monotonic(), deduplicated(open_any(out), teacher)
    quality = _quality(runner, hybrid, sizes, tasks, keep)
    report = _report(runner, hybrid, command, quality, earlier, started)

    def write() -> Report:
        remember(teacher)
        public = published_report(report, published_name(teacher))
        write_presentation(public, out, report.teacher)
        add_to_output(out, {"report.json": format_record(public)})
        return report

    return on_first_rank(write)


@out_of_memory("The result is written, but could not be timed. Lower --batch or --context, or set REGRAFT_MEMORY.")
def time_against_teacher(hybrid: Blueprint, teacher: Blueprint, goal: Goal) -> tuple[dict[str, Any] | None, list[str]]:
    """Time a decode step at the goal's batch and context. Return the figures of `regraft bench`, and any caveat."""
    loader, batch, context = Loader(teacher, decoding=True), goal.batch, goal.context
    # The goal describes where the model will be served, which may have more memory than where it is made.
    while memory_needed([hybrid, teacher], batch, context, loader.dtype) > USABLE_MEMORY * loader.memory:
        if batch * context == 1:
            return None, ["Decoding was not timed, since the weights do not fit on this device. Use `regraft bench`."]
        batch, context = (batch // 2, context) if batch > 1 else (1, context // 2)
    speed = compare_decoding(loader.decoder(hybrid), loader.decoder(teacher), batch=batch, context=context)
    if (batch, context) != (goal.batch, goal.context):
        return speed, [
            f"The caches for batch {goal.batch} at {goal.context:,} tokens do not fit on this device, so decoding was "
            f"timed at batch {batch} and {context:,} tokens, where a hybrid gains less."
        ]
    if device := stated_device(goal):
        return speed, [f"Decoding was timed on this machine, and not on {device.description}, which it was made for."]
    measured = speed["decode_speedup"]
    if goal.speedup is None or measured >= goal.speedup * (1 - _TIMING_TOLERANCE):
        return speed, []
    return speed, [
        f"The request is not met on this machine: a decode step is {measured:.2f} times as fast as the teacher's, "
        f"not {goal.speedup:.2f}. Ask for a larger --speedup, or time it with `regraft bench` where it will be served."
    ]


def _quality(
    runner: Runner, hybrid: Blueprint, sizes: Sizes, tasks: Sequence[Task], keep: float | None
) -> dict[str, Any]:
    run, loader = runner.run, runner.loader
    # Every round of further training answers the same questions, whatever rows its seed draws for it.
    seed = run.seed if run.training is None else 0
    built_in = [name for name in DEFAULT_TASKS if name != "long" or not tasks]
    quality = evaluate_with(
        loader, hybrid, loader.base, runner.tokenizer, runner.sources, "held_out", sizes, seed, built_in, tasks
    )
    if "likelihood" in quality and not run.data:
        quality["likelihood"]["text"] = "the teacher's own chats and prose"
    if keep is not None:
        quality["fail_under"] = judge(quality, keep)
    loader.release()
    return quality


def _report(
    runner: Runner, hybrid: Blueprint, command: Command, quality: dict[str, Any], earlier: Report | None, started: float
) -> Report:
    run, loader = runner.run, runner.loader
    teacher, goal = loader.base, _goal(runner, earlier)
    ours, theirs = hybrid.architecture, teacher.architecture
    speed, caveats = on_first_rank(lambda: time_against_teacher(hybrid, teacher, goal))

    shown = hybrid.effective_architecture.mixers
    itemsize, device = hybrid.itemsize, stated_device(goal)
    caches = [
        CacheSize(
            context=size, bytes=ours.cache_bytes(size, itemsize), teacher_bytes=theirs.cache_bytes(size, itemsize)
        )
        for size in _doublings_up_to(goal.context)
    ]
    cost = Cost(theirs, goal.context, goal.batch, itemsize, weight_cost(goal, teacher), is_cpu(goal))
    efforts = [runner.generated, *(step.search.effort for step in runner.steps if step.search)]
    report = Report(
        version=__version__,
        command=str(command),
        teacher=str(teacher.location),
        teacher_fingerprint=on_first_rank(teacher.fingerprint),
        out=str(runner.out),
        recipe=run.schedule.name,
        goal=goal,
        layers=[spec.label for spec in shown],
        mixers=head_mixers(shown, goal.context, itemsize),
        layer_map=hybrid.layer_map(),
        context_limit=ours.context_limit,
        has_vision_tower=ours.has_vision,
        cache=caches,
        predicted_speedup=cost.speedup(ours),
        device=device.description if device else "the machine that made it",
        speed=speed,
        quality=quality,
        steps=runner.steps,
        reuse_command=_reuse_command(runner, command, wants_larger=falls_short(quality)),
        generated_tokens=sum(effort.generated_tokens for effort in efforts),
        seconds=_working_seconds(runner) + time.monotonic() - started,
        hardware=_hardware(loader),
        notes=[
            *_notes_on_steps(runner),
            *caveats,
            *_notes_on_kl_bound(quality, goal),
            *notes_on_trials(runner.steps, quality),
        ],
    )
    return report if earlier is None else _following(earlier, report)


def _goal(runner: Runner, earlier: Report | None) -> Goal:
    """Return the goal with all that the run has settled."""
    searches = [step.search for step in runner.steps if step.search]
    goal, teacher = earlier.goal if earlier else runner.run.schedule.goal, runner.loader.base
    settled = {
        "context": min(goal.context, teacher.architecture.context_limit),
        "weight_cost": searches[-1].goal.weight_cost if searches else None,
    }
    goal = goal.model_copy(update={key: value for key, value in settled.items() if value is not None})
    return goal.model_copy(update={"weight_cost": weight_cost(goal, teacher)})


def _following(earlier: Report, report: Report) -> Report:
    """Put the commands, steps and cost of the earlier run before this one's."""
    history = {
        "command": f"{earlier.command}\n{report.command}",
        "recipe": earlier.recipe,
        "steps": [*earlier.steps, *report.steps],
        "earlier_steps": len(earlier.steps),
        "generated_tokens": earlier.generated_tokens + report.generated_tokens,
        "seconds": earlier.seconds + report.seconds,
    }
    return report.model_copy(update=history)


def _reuse_command(runner: Runner, command: Command, wants_larger: bool) -> str | None:
    """Suggest half of this hybrid's KV cache or, if that is near the least possible or it `wants_larger`, more."""
    schedule, search = runner.run.schedule, runner.steps[0].search
    if not schedule.reusable or schedule.problem is None or search is None or schedule.goal.layers is not None:
        return None
    # --cache would turn a recurrent search by layer into one by head.
    if schedule.problem.config.record.only_ranks and schedule.name.lower() in SHIPPED:
        return None
    share = search.chosen.cache_ratio
    if wants_larger or share / 2 <= 2 * schedule.problem.smallest_share:
        share = min(2 * share, (1 + share) / 2, schedule.problem.largest_share)
    else:
        share /= 2
    if share >= 0.99 or math.isclose(share, search.chosen.cache_ratio, rel_tol=0.05):
        return None
    share = float(f"{share:.2g}")
    return str(command.reusing(command.out, f"{Path(command.out)}-{share:g}", share))


def _doublings_up_to(context: int) -> list[int]:
    return [*(1 << n for n in range(32) if _SHORTEST_CONTEXT <= 1 << n < context), context]


def _working_seconds(runner: Runner) -> float:
    searching = sum(step.search.effort.seconds for step in runner.steps if step.search)
    training = sum(stage.seconds for step in runner.steps if step.training for stage in step.training.stages)
    return runner.generated.seconds + searching + training


def _notes_on_steps(runner: Runner) -> list[str]:
    notes = [note for step in runner.steps if step.search for note in step.search.notes]
    if runner.run.reuse is not None:
        notes.append("The search's scores are those of an earlier run.")
    if any(step.discarded for step in runner.steps):
        notes.append("Training did not improve on the weights that it began with, so those were kept.")
    return notes


def _notes_on_kl_bound(quality: dict[str, Any], goal: Goal) -> list[str]:
    """Say where the report's KL is above --max-kl. It can be, since its texts are not the search's."""
    if goal.max_kl is None or "long_suite" not in quality:
        return []
    return [
        f"On the report's own text ({kind}) the KL is {text['kl']['value']:.3g}, above --max-kl {goal.max_kl:g}."
        for kind, text in quality["long_suite"]["by_length"][-1]["texts"].items()
        if text["tokens"] and text["kl"]["value"] > goal.max_kl
    ]


def _hardware(loader: Loader) -> str:
    device = f"a CPU ({platform.machine()}, {torch.get_num_threads()}-thread)"
    if loader.device.type == "cuda":
        device = torch.cuda.get_device_name(loader.device)
    ranks = f"{world_size()} ranks, each " if world_size() > 1 else ""
    return f"{ranks}{device}, in {dtype_name(loader.dtype)}"
