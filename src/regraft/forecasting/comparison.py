"""Sets one hybrid beside its teacher and both flags, in one deployment."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

import numpy as np

from regraft.forecasting.advice import notes_on, verdict_on
from regraft.forecasting.deployment import Deployment
from regraft.forecasting.figures import CLEAR_GAIN, RIVALS, BreakEven, Capacity, Contender, Speedups
from regraft.forecasting.host import Host
from regraft.forecasting.result import Forecast
from regraft.forecasting.server import Load, Server
from regraft.perf.goal import Goal
from regraft.plan.cache_flags import FP8, INT4
from regraft.surgery.architecture import Architecture
from regraft.surgery.blueprint import Blueprint

_BATCHES, _CONTEXTS = (1, 8, 32), (1024, 2048, 8000, 32_000, 128_000)
_LENGTHS_IN_A_DOUBLING = 8

Loads = Mapping[Contender, Load]


def compare(
    teacher: Blueprint, hybrid: Architecture, goal: Goal, deployment: Deployment, fastest: Architecture | None = None
) -> Forecast:
    """Forecast `hybrid` on the goal's device. `fastest` is the most that its recipe could make of the teacher."""
    theirs, stored = teacher.architecture, teacher.itemsize
    limit = theirs.context_limit
    context = min(goal.context, limit)
    deployment = deployment.settled(context, limit)
    host = Host.of(goal, deployment, teacher)
    servers: dict[Contender, Server] = {
        "teacher": Server(theirs, host),
        "kv8": Server(theirs, host, FP8),
        "kv4": Server(theirs, host, INT4),
        "hybrid": Server(hybrid, host),
    }
    stepping = {"speedup": servers["hybrid"], "kv8_speedup": servers["kv8"], "kv4_speedup": servers["kv4"]}
    if fastest is not None:
        stepping["max_speedup"] = Server(fastest, host)

    def loads(of: Deployment) -> Loads:
        return {name: server.load(of) for name, server in servers.items()}

    def capacity(tokens: int, found: Loads) -> Capacity:
        return Capacity(
            context=tokens,
            teacher_cache_bytes=theirs.cache_bytes(tokens, stored),
            cache_bytes=hybrid.cache_bytes(tokens, stored),
            requests=found["hybrid"].requests,
            **{f"{name}_requests": found[name].requests for name in RIVALS},
            loads=found,
        )

    def largest_batch(tokens: int) -> int:
        return min(servers[name].holding(tokens) for name in ("teacher", "hybrid"))

    def speedups(batch: int, tokens: int) -> Speedups:
        step = servers["teacher"].step_seconds(batch, tokens)
        gains = {key: step / server.step_seconds(batch, tokens) for key, server in stepping.items() if batch}
        return Speedups(batch=batch, context=tokens, **gains)

    contexts = sorted({context, *(each for each in _CONTEXTS if each <= limit)})
    asked, light = capacity(context, loads(deployment)), speedups(min(goal.batch, largest_batch(context)), context)
    scan = {tokens: loads(deployment.resized(tokens)) for tokens in _lengths(deployment.shortest_possible, limit)}
    choice, verdict = verdict_on(asked.loads, servers["teacher"], deployment)
    return Forecast(
        **dict(asked) | dict(light),
        teacher=str(teacher.location),
        parameters=theirs.parameters,
        weight_bytes=round(host.weight_bytes(theirs)),
        weight_bits=host.weight_bits,
        goal=goal,
        deployment=deployment,
        device=host.device.description,
        device_memory_bytes=host.device.memory,
        kv_memory_bytes=round(servers["teacher"].kv_memory),
        cache_ratio=asked.cache_bytes / asked.teacher_cache_bytes,
        break_even={name: _break_even(scan, name) for name in RIVALS},
        workloads=[
            speedups(batch, tokens)
            for tokens in contexts
            for batch in sorted({goal.batch, *_BATCHES})
            if batch <= largest_batch(tokens)
        ],
        capacities=[
            capacity(tokens, loads(deployment.resized(tokens)))
            for tokens in contexts
            if tokens >= deployment.shortest_possible
        ],
        choice=choice,
        verdict=f"On this CPU, {verdict[0].lower()}{verdict[1:]}" if host.on_cpu else verdict,
        notes=notes_on(asked.loads, light, goal, host),
    )


def _lengths(shortest: int, limit: int) -> list[int]:
    """Return lengths from `shortest` up to `limit`. Those between have two significant digits."""
    steps = np.arange(limit.bit_length() * _LENGTHS_IN_A_DOUBLING) / _LENGTHS_IN_A_DOUBLING
    between = (round(float(f"{length:.2g}")) for length in 2**steps)
    return sorted({length for length in (shortest, *between, limit) if shortest <= length <= limit})


def _break_even(scan: Mapping[int, Loads], rival: Contender) -> BreakEven:
    """`scan` has the loads at rising lengths."""

    def where(holds: Callable[[Load, Load], bool]) -> list[int]:
        return [tokens for tokens, loads in scan.items() if holds(loads["hybrid"], loads[rival])]

    larger = where(lambda ours, theirs: ours.request_bytes >= theirs.request_bytes)
    faster = where(lambda ours, theirs: ours.tokens_per_second > CLEAR_GAIN * theirs.tokens_per_second)
    first, last = _longest_run(faster, list(scan))
    return BreakEven(
        smaller_from=next((tokens for tokens in scan if tokens > max(larger, default=0)), None),
        faster_from=first,
        faster_until=None if last == max(scan, default=None) else last,
    )


def _longest_run(chosen: Sequence[int], lengths: Sequence[int]) -> tuple[int | None, int | None]:
    """Return the ends of the longest stretch of `lengths` that are all `chosen`. Whole requests make gains jitter."""
    runs = [list(run) for is_chosen, run in groupby(lengths, chosen.__contains__) if is_chosen]
    longest = max(runs, key=len, default=[None])
    return longest[0], longest[-1]
