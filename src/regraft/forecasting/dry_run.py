"""`retrofit --dry-run`: what a run's hybrid would gain and what the run would cost, from the teacher's config."""

from collections.abc import Sequence

import torch

from regraft.checkpoint.sizes import format_size
from regraft.execution.weights import Loader
from regraft.forecasting.comparison import compare
from regraft.forecasting.deployment import Deployment
from regraft.forecasting.effort import peak_bytes, run_seconds, run_work
from regraft.forecasting.host import peak_flops
from regraft.forecasting.planned import planned_hybrid
from regraft.forecasting.result import DryRun, Forecast
from regraft.perf.devices import stated_device
from regraft.recipes.schedule import Schedule
from regraft.selection.task_parts import TaskParts


def forecast_run(
    loader: Loader,
    schedule: Schedule,
    deployment: Deployment,
    reuses_scores: bool,
    tasks: Sequence[TaskParts] = (),
    thinks: bool = False,
) -> DryRun:
    """Forecast a run of `schedule` on the teacher `loader.base`, which reasons before it answers if it `thinks`."""
    problem, hybrid, device = schedule.problem, planned_hybrid(schedule), stated_device(schedule.goal)
    fastest = problem.menu.architecture(problem.fastest) if problem else hybrid
    served = compare(loader.base, hybrid, problem.goal if problem else schedule.goal, deployment, fastest)

    here = peak_bytes(loader, schedule, served.context, served.cache_ratio)
    seconds_there = peak_there = None
    if device is not None:
        there = Loader(loader.base, torch.bfloat16, gpu_memory=device.memory)
        seconds_there = run_seconds(
            there, [*run_work(there, schedule, reuses_scores, tasks, thinks)], peak_flops(device)
        )
        peak_there = peak_bytes(there, schedule, served.context, served.cache_ratio)

    notes = _on_the_hybrid(schedule, served)
    memory, where = (device.memory, "one such device") if device else (loader.memory, "this machine")
    if (peak_there or here) > memory:
        notes.append(f"The run may need more than the {format_size(memory)} of {where}. Lower --context or --tokens.")
    return DryRun(
        **dict(served) | {"notes": [*notes, *served.notes]},
        recipe=schedule.name,
        seconds=run_seconds(loader, [*run_work(loader, schedule, reuses_scores, tasks, thinks)]),
        peak_memory_bytes=here,
        device_seconds=seconds_there,
        device_peak_memory_bytes=peak_there,
    )


def _on_the_hybrid(schedule: Schedule, served: Forecast) -> list[str]:
    notes = []
    if schedule.problem and schedule.problem.goal.is_open:
        notes.append(
            f"The search decides the share of the KV cache by measuring, and {served.cache_ratio:.0%} is only its "
            "first guess. Give --cache to forecast another."
        )
    if served.deployment.longest > 2 * served.context:
        notes.append(
            f"The run would make and test the hybrid at {served.context:,} tokens, far short of your longest requests. "
            f"Give --context {served.deployment.longest}."
        )
    return notes
