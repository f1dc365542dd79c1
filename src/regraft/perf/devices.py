"""The device that a hybrid will be served on, as far as the speed of decoding depends on it. Imports no torch."""

import os
import re
from dataclasses import dataclass, replace

import numpy as np

from regraft.checkpoint.sizes import format_size, parse_size
from regraft.errors import UserError, suggest
from regraft.perf.goal import Goal
from regraft.surgery.blueprint import Blueprint

# From the makers' data sheets: GB, GB a second, and dense 16-bit TFLOPS. The A100 and H100 are the SXM boards.
GPUS = {
    "t4": (16, 320, 65),
    "l4": (24, 300, 121),
    "a10": (24, 600, 125),
    "l40s": (48, 864, 362),
    "rtx3090": (24, 936, 71),
    "rtx4090": (24, 1008, 165),
    "rtx5090": (32, 1792, 210),
    "a100-40gb": (40, 1555, 312),
    "a100": (80, 2039, 312),
    "h100": (80, 3350, 989),
    "h200": (141, 4800, 989),
    "b200": (180, 8000, 2250),
    "mi300x": (192, 5300, 1307),
}
_SLOWEST_MEMORY = 10**9
_ANY_BATCH = 2**63  # a cost that is known at this batch holds for every smaller one


@dataclass(frozen=True)
class Device:
    description: str
    memory: int
    weight_costs: dict[int, float]
    """By batch, in rising order: the time that a byte of weights takes in a decode step, over a byte of KV cache."""
    flops: float | None = None
    """The peak FLOPS, if a data sheet gives them."""

    def weight_cost(self, batch: int) -> float:
        """Past the last batch that is known, arithmetic is the limit, and the cost grows in proportion."""
        batches, costs = zip(*self.weight_costs.items(), strict=True)
        return float(np.interp(batch, batches, costs)) * max(batch / batches[-1], 1)


def stated_device(goal: Goal) -> Device | None:
    """Return the device that the goal's flags describe, or None if they leave it to the machine at hand."""
    memory = None if goal.memory is None else parse_size(goal.memory)
    bandwidth = None if goal.bandwidth is None else _parse_bandwidth(goal.bandwidth)
    if goal.device is not None:
        name = _known_gpu(goal.device)
        gigabytes, gigabytes_a_second, teraflops = GPUS[name]
        memory, bandwidth = memory or gigabytes * 10**9, bandwidth or gigabytes_a_second * 10**9
        # The roofline: a 16-bit weight takes one FLOP a byte for each row, so this batch keeps the arithmetic busy.
        ridge = round(teraflops * 1e12 / bandwidth)
        return Device(_described(name.upper(), memory, bandwidth), memory, {max(ridge, 1): 1.0}, teraflops * 1e12)
    if bandwidth is None:
        return None
    if memory is None:
        raise UserError("--bandwidth describes another device, so give its --memory too, or name it with --device.")
    return Device(_described("a device", memory, bandwidth), memory, {_ANY_BATCH: 1.0})


def serving_device(goal: Goal, teacher: Blueprint, remember: bool = True) -> Device:
    """Return the device that the goal states, or else time this machine. Every rank makes the same call.

    The timing is stored for later runs only if `remember`.
    """
    device = stated_device(goal) or _this_machine(teacher, remember)
    return device if goal.memory is None else replace(device, memory=parse_size(goal.memory))


def weight_cost(goal: Goal, teacher: Blueprint) -> float:
    return goal.weight_cost or serving_device(goal, teacher).weight_cost(goal.batch)


def _this_machine(teacher: Blueprint, remember: bool) -> Device:
    """`REGRAFT_WEIGHT_COST` stands in for the timing, so that another machine can repeat a run."""
    from regraft.perf import machine  # which imports torch

    name, memory = machine.name_and_memory()
    text = os.environ.get("REGRAFT_WEIGHT_COST")
    if not text:
        return Device(f"{name}, as measured", memory, machine.measured_weight_costs(teacher, remember))
    if not re.fullmatch(r"\d{0,6}\.?\d+", text) or not float(text):
        raise UserError(f"REGRAFT_WEIGHT_COST is '{text}', and should be a positive number, such as 1.5.")
    return Device(f"{name}, by REGRAFT_WEIGHT_COST", memory, {_ANY_BATCH: float(text)})


def _known_gpu(given: str) -> str:
    """Return the GPU's key in `GPUS`. Spacing, the maker and the usual memory are ignored, as in `NVIDIA A100 80GB`."""
    typed = re.sub(r"nvidia|amd|geforce|tesla|instinct|sxm\d?|[\s_-]", "", given)
    for name, (gigabytes, *_) in GPUS.items():
        if typed in (name.replace("-", ""), f"{name}{gigabytes}gb"):
            return name
    raise UserError(f"There is no device '{given}'. {suggest(given, GPUS)} Or give --memory and --bandwidth.")


def _parse_bandwidth(text: str) -> int:
    if (bandwidth := parse_size(text.strip().lower().removesuffix("/s"))) < _SLOWEST_MEMORY:
        raise UserError(f"--bandwidth {text} is {format_size(bandwidth)} a second. Give a unit, as in 900GB/s.")
    return bandwidth


def _described(name: str, memory: int, bandwidth: int) -> str:
    return f"{name} ({format_size(memory)}, {format_size(bandwidth)}/s)"
