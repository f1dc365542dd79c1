"""The check on the cost model: a real decode step of the hybrid, against one of its teacher."""

from typing import Any

from regraft.evaluation.speed.comparison import compare_decoding, device_memory, memory_needed
from regraft.model.device import decoding_dtype, default_device
from regraft.model.loading import load_model
from regraft.selection.config import Goal
from regraft.surgery.blueprint import Blueprint

# Timings of one step spread by about this much from run to run.
_TOLERANCE = 0.05
_USABLE_MEMORY = 0.7


def time_against_teacher(hybrid: Blueprint, teacher: Blueprint, goal: Goal) -> tuple[dict[str, Any], list[str]]:
    """The figures of `regraft bench` at the goal's batch and context, and a note if they fall short of the goal."""
    device, batch, context = default_device(), goal.batch, goal.context
    dtype, room = decoding_dtype(hybrid.dtype, device), _USABLE_MEMORY * device_memory(device)
    # The goal describes where the model will be served, which may have more memory than where it is made.
    while memory_needed([hybrid, teacher], batch, context, dtype) > room and batch * context > 1:
        batch, context = (batch // 2, context) if batch > 1 else (1, context // 2)
    models = (load_model(each, dtype=dtype) for each in (hybrid, teacher))
    speed = compare_decoding(*models, batch=batch, context=context)
    if (batch, context) != (goal.batch, goal.context):
        return speed, [
            f"The caches for batch {goal.batch} at {goal.context:,} tokens do not fit on this device, so decoding was "
            f"timed at batch {batch} and {context:,} tokens, where a hybrid gains less."
        ]
    measured = speed["decode_speedup"]
    if goal.speedup is None or measured >= goal.speedup * (1 - _TOLERANCE):
        return speed, []
    return speed, [
        f"The request is not met on this machine: a decode step is {measured:.2f} times as fast as the teacher's, "
        f"not {goal.speedup:.2f}. Ask for a larger --speedup, or time it with `regraft bench` where it will be served."
    ]
