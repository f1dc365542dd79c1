"""The device that a hybrid will be served on, as far as the speed of decoding depends on it. Imports no torch."""

import os
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from regraft.checkpoint.sizes import format_size, parse_size
from regraft.errors import UserError, suggest
from regraft.perf.goal import Goal
from regraft.surgery.blueprint import Blueprint


class Gpu(NamedTuple):
    """A GPU as its maker's data sheet states it. The A100 and H100 are the SXM boards."""

    gigabytes: int
    usable_gibibytes: float
    """The memory that its driver reports. For most boards a stated gigabyte is 2³⁰ bytes, and ECC may take a part."""
    gigabytes_a_second: int
    teraflops: int
    """Dense, in 16 bits."""
    link: int
    """The gigabytes a second that it can send to other GPUs."""
    has_fp8: bool = False


GPUS = {
    "t4": Gpu(16, 14.6, 320, 65, 16),
    "l4": Gpu(24, 22.0, 300, 121, 32, has_fp8=True),
    "a10": Gpu(24, 22.0, 600, 125, 32),
    "l40s": Gpu(48, 44.4, 864, 362, 32, has_fp8=True),
    "rtx3090": Gpu(24, 23.6, 936, 71, 32),
    "rtx4090": Gpu(24, 23.6, 1008, 165, 32, has_fp8=True),
    "rtx5090": Gpu(32, 31.3, 1792, 210, 64, has_fp8=True),
    "a100-40gb": Gpu(40, 39.5, 1555, 312, 300),
    "a100": Gpu(80, 79.1, 2039, 312, 300),
    "h100": Gpu(80, 79.1, 3350, 989, 450, has_fp8=True),
    "h200": Gpu(141, 139.8, 4800, 989, 450, has_fp8=True),
    "b200": Gpu(180, 178.4, 8000, 2250, 900, has_fp8=True),
    "mi300x": Gpu(192, 192.0, 5300, 1307, 448, has_fp8=True),
}
_SLOWEST_MEMORY, _SMALLEST_MEMORY = 10**9, 10**5
_ANY_BATCH = 2**63  # a cost that is known at this batch holds for every smaller one


@dataclass(frozen=True)
class Device:
    description: str
    memory: int
    weight_costs: dict[int, float]
    """By batch, in rising order: the time that a byte of weights takes in a decode step, over a byte of KV cache."""
    bandwidth: int | None = None
    """In bytes a second. None for the machine at hand."""
    gpu: Gpu | None = None
    """Its data sheet, if it was named."""

    def weight_cost(self, batch: float) -> float:
        """Past the last batch that is known, arithmetic is the limit, and the cost grows in proportion."""
        batches, costs = zip(*self.weight_costs.items(), strict=True)
        return float(np.interp(batch, batches, costs)) * max(batch / batches[-1], 1)


def stated_device(goal: Goal) -> Device | None:
    """Return the device that the goal's flags describe, or None if they leave it to the machine at hand."""
    memory = None if goal.memory is None else parse_memory("--memory", goal.memory)
    bandwidth = None if goal.bandwidth is None else _parse_bandwidth(goal.bandwidth)
    if goal.device is not None:
        name = _known_gpu(goal.device)
        gpu = GPUS[name]
        bandwidth = bandwidth or gpu.gigabytes_a_second * 10**9
        description = _described(name.upper(), memory or gpu.gigabytes * 10**9, bandwidth)
        # The roofline: a 16-bit weight takes one FLOP a byte for each row, so this batch keeps the arithmetic busy.
        ridge = max(round(gpu.teraflops * 1e12 / bandwidth), 1)
        return Device(description, memory or round(gpu.usable_gibibytes * 2**30), {ridge: 1.0}, bandwidth, gpu)
    if bandwidth is None:
        return None
    if memory is None:
        raise UserError("--bandwidth describes another device, so give its --memory too, or name it with --device.")
    return Device(_described("a device", memory, bandwidth), memory, {_ANY_BATCH: 1.0}, bandwidth)


def serving_device(goal: Goal, teacher: Blueprint, remember: bool = True) -> Device:
    """Return the device that the goal states, or else time this machine. Every rank makes the same call.

    The timing is stored for later runs only if `remember`.
    """
    device = stated_device(goal) or _this_machine(teacher, remember)
    return device if goal.memory is None else replace(device, memory=parse_memory("--memory", goal.memory))


def weight_cost(goal: Goal, teacher: Blueprint) -> float:
    return goal.weight_cost or serving_device(goal, teacher).weight_cost(goal.batch)


def is_cpu(goal: Goal) -> bool:
    """Whether the hybrid will be served on a CPU. A device that the goal states is taken for a GPU."""
    if stated_device(goal):
        return False
    from regraft.model.device import default_device  # which imports torch

    return default_device().type == "cpu"


def parse_memory(flag: str, text: str) -> int:
    if (size := parse_size(text)) < _SMALLEST_MEMORY:
        raise UserError(f"{flag} {text} is {format_size(size)}. Give a unit, as in 48GB.")
    return size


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
    for name, gpu in GPUS.items():
        if typed in (name.replace("-", ""), f"{name}{gpu.gigabytes}gb"):
            return name
    raise UserError(f"There is no device '{given}'. {suggest(given, GPUS)} Or give --memory and --bandwidth.")


def _parse_bandwidth(text: str) -> int:
    if (bandwidth := parse_size(text.strip().lower().removesuffix("/s"))) < _SLOWEST_MEMORY:
        raise UserError(f"--bandwidth {text} is {format_size(bandwidth)} a second. Give a unit, as in 900GB/s.")
    return bandwidth


def _described(name: str, memory: int, bandwidth: int) -> str:
    return f"{name} ({format_size(memory)}, {format_size(bandwidth)}/s)"
