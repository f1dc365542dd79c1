"""What a hybrid would gain where it is served: its speed, and the requests that fit."""

from dataclasses import replace

import numpy as np

from regraft.checkpoint.sizes import format_size
from regraft.execution.weights import Loader
from regraft.forecasting.effort import peak_bytes, run_seconds, run_work
from regraft.forecasting.result import Capacity, Forecast, Workload
from regraft.perf.cost import Cost
from regraft.perf.devices import serving_device
from regraft.recipes.schedule import Schedule

_BATCHES, _CONTEXTS = (1, 8, 32), (2048, 8000, 32_000, 128_000)
_USABLE_MEMORY = 0.9  # as in vLLM, which leaves the rest to activations
_LITTLE_GAIN = 1.3


def forecast(loader: Loader, schedule: Schedule, reuses_scores: bool) -> Forecast:
    """Forecast a run of `schedule` on the teacher `loader.base`."""
    goal, teacher = schedule.goal, loader.base
    device = serving_device(goal, teacher, remember=False)
    theirs, problem, itemsize = teacher.architecture, schedule.problem, np.dtype(teacher.dtype).itemsize
    limit = theirs.context_limit
    cost = Cost(theirs, min(goal.context, limit), goal.batch, itemsize, device.weight_cost(goal.batch))
    share = _planned_share(schedule, cost)
    fastest = problem.menu.architecture(problem.fastest) if problem else schedule.steps[-1].student.architecture

    def kept(context: int) -> float:
        return min(max(share, replace(cost, context=context).cache_ratio(fastest)), 1)

    def capacity(context: int) -> Capacity:
        whole, room = theirs.cache_bytes(context, itemsize), max(_USABLE_MEMORY * device.memory - teacher.nbytes, 0)
        return Capacity(
            context=context,
            teacher_cache_bytes=whole,
            cache_bytes=round(whole * kept(context)),
            teacher_requests=int(room / whole),
            requests=int(room / whole / kept(context)),
            kv8_requests=int(room / whole * itemsize),
        )

    def workload(batch: int, context: int) -> Workload:
        there = replace(cost, batch=batch, context=context, weight_cost=device.weight_cost(batch))
        most = there.speedup(fastest)
        return Workload(
            batch=batch,
            context=context,
            max_speedup=most,
            speedup=min(there.speedup_keeping(kept(context)), most),
            kv8_speedup=there.speedup_keeping(1 / itemsize),
            teacher_fits=capacity(context).teacher_requests >= batch,
        )

    contexts = sorted({cost.context, *(min(context, limit) for context in _CONTEXTS)})
    asked = workload(goal.batch, cost.context)
    work, peak = [*run_work(loader, schedule, reuses_scores)], peak_bytes(loader, schedule, cost.context, share)
    return Forecast(
        **asked.model_dump() | capacity(cost.context).model_dump(),
        teacher=str(teacher.location),
        parameters=theirs.parameters,
        weight_bytes=teacher.nbytes,
        recipe=schedule.name,
        goal=problem.goal if problem else goal,
        device=device.description,
        device_memory_bytes=device.memory,
        cache_ratio=kept(cost.context),
        workloads=[workload(batch, context) for context in contexts for batch in sorted({goal.batch, *_BATCHES})],
        capacities=list(map(capacity, contexts)),
        seconds=run_seconds(loader, work),
        peak_memory_bytes=peak,
        device_seconds=run_seconds(loader, work, device.flops) if device.flops else None,
        notes=[*_advice(asked, cost, bool(problem and problem.bound)), *_memory_advice(loader, peak, device.memory)],
    )


def _planned_share(schedule: Schedule, cost: Cost) -> float:
    """Return the share of the teacher's KV cache that the hybrid would keep."""
    problem = schedule.problem
    if problem is None or problem.goal.layers is not None:
        return cost.cache_ratio(schedule.steps[-1].student.architecture)
    return problem.share or cost.share_for(problem.goal.speedup or 1)


def _advice(asked: Workload, cost: Cost, is_share_open: bool) -> list[str]:
    notes = []
    if asked.max_speedup < _LITTLE_GAIN:
        notes.append(
            f"This workload has little speed to gain: only {cost.cache_part:.0%} of a decode step goes on the KV "
            "cache, and the rest on the weights. A hybrid gains with longer contexts and larger batches."
        )
    if asked.kv8_speedup > 0.9 * asked.speedup:
        notes.append("An 8-bit KV cache gains nearly as much here, with no retrofit. Try that first.")
    if is_share_open:
        notes.append("The search decides the share of the KV cache by measuring. This forecast assumes a usual one.")
    return notes


def _memory_advice(loader: Loader, peak: int, device_memory: int) -> list[str]:
    notes = []
    if loader.base.nbytes > _USABLE_MEMORY * device_memory:
        notes.append("The weights do not fit on one such device. For several, give their --memory together.")
    if peak > loader.memory:
        notes.append(
            f"The run may need more than this machine's {format_size(loader.memory)}. "
            "Lower --context or --tokens, or start more ranks."
        )
    return notes
