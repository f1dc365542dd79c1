"""The check on the cost model: a real decode step of the hybrid, against one of its teacher."""

from typing import Any

from regraft.errors import out_of_memory
from regraft.execution.weights import Loader
from regraft.perf.bench import USABLE_MEMORY, compare_decoding, memory_needed
from regraft.perf.devices import stated_device
from regraft.perf.goal import Goal
from regraft.surgery.blueprint import Blueprint

# Timings of one step spread by about this much from run to run.
_TOLERANCE = 0.05


@out_of_memory("The result is written, but could not be timed. Lower --batch or --context, or set REGRAFT_MEMORY.")
def time_against_teacher(hybrid: Blueprint, teacher: Blueprint, goal: Goal) -> tuple[dict[str, Any] | None, list[str]]:
    """The figures of `regraft bench` at the goal's batch and context, and a note if they fall short of the goal."""
    loader, batch, context = Loader(teacher, decoding=True), goal.batch, goal.context
    # The goal describes where the model will be served, which may have more memory than where it is made.
    while memory_needed([hybrid, teacher], batch, context, loader.dtype) > USABLE_MEMORY * loader.memory:
        if batch * context == 1:
            return None, ["Decoding was not timed, since the weights do not fit on this device. Use `regraft bench`."]
        batch, context = (batch // 2, context) if batch > 1 else (1, context // 2)
    speed = compare_decoding(loader.model(hybrid), loader.model(teacher), batch=batch, context=context)
    if (batch, context) != (goal.batch, goal.context):
        return speed, [
            f"The caches for batch {goal.batch} at {goal.context:,} tokens do not fit on this device, so decoding was "
            f"timed at batch {batch} and {context:,} tokens, where a hybrid gains less."
        ]
    measured = speed["decode_speedup"]
    if device := stated_device(goal):
        return speed, [f"Decoding was timed on this machine, and not on {device.description}, which it was made for."]
    if goal.speedup is None or measured >= goal.speedup * (1 - _TOLERANCE):
        return speed, []
    return speed, [
        f"The request is not met on this machine: a decode step is {measured:.2f} times as fast as the teacher's, "
        f"not {goal.speedup:.2f}. Ask for a larger --speedup, or time it with `regraft bench` where it will be served."
    ]
