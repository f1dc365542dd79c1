"""A forecast's figures, and how they are printed."""

import textwrap
from collections.abc import Sequence

from pydantic import BaseModel

from regraft.checkpoint.sizes import format_size
from regraft.perf.goal import Goal
from regraft.schema import Record
from regraft.terminal import format_table


class Workload(BaseModel):
    """Speed-ups of decoding over the teacher, for one batch and context."""

    batch: int
    context: int
    max_speedup: float
    """That of a hybrid with the smallest mixer everywhere, which would keep few answers."""
    speedup: float
    """That of a hybrid with the planned share of the KV cache."""
    kv8_speedup: float
    """That of the teacher with an 8-bit KV cache, assuming that reading such a cache costs only its bytes."""
    teacher_fits: bool


class Capacity(BaseModel):
    """The KV cache of one request, and how many requests fit on the device beside the weights."""

    context: int
    teacher_cache_bytes: int
    cache_bytes: int
    teacher_requests: int
    requests: int
    kv8_requests: int


class Forecast(Record, Workload, Capacity):
    """The figures at the top level are for the goal's batch and context."""

    teacher: str
    parameters: int
    weight_bytes: int
    recipe: str
    goal: Goal
    device: str
    device_memory_bytes: int
    cache_ratio: float
    workloads: list[Workload]
    capacities: list[Capacity]
    seconds: float
    """The time of the run on this machine."""
    peak_memory_bytes: int
    device_seconds: float | None
    """A lower bound for the run on the device that was named, from its data sheet."""
    notes: list[str]

    def __str__(self) -> str:
        planned = f"{self.cache_ratio:.0%} of the KV cache"
        speeds = [
            [
                f"{each.context:,}",
                str(each.batch),
                f"{each.speedup:.2f}×",
                f"{each.max_speedup:.2f}×",
                f"{each.kv8_speedup:.2f}×",
                "" if each.teacher_fits else "the teacher does not fit",
            ]
            for each in self.workloads
        ]
        sizes = [
            [
                f"{each.context:,}",
                *map(format_size, (each.teacher_cache_bytes, each.cache_bytes)),
                *(f"{count:,}" for count in (each.teacher_requests, each.requests, each.kv8_requests)),
            ]
            for each in self.capacities
        ]
        run = f"about {_roughly(self.seconds)} and {format_size(self.peak_memory_bytes)} of memory on this machine"
        elsewhere = f", and at least {_roughly(self.device_seconds)} on that device" if self.device_seconds else ""
        parts = [
            f"{self.teacher}: {self.parameters:,} parameters, {format_size(self.weight_bytes)}\n"
            f"Served on {self.device}",
            f"At batch {self.batch} and {self.context:,} tokens, the hybrid would keep {planned} and decode about "
            f"{self.speedup:.2f}× as fast.\n"
            f"No hybrid from the recipe {self.recipe} would pass {self.max_speedup:.2f}×. "
            f"An 8-bit KV cache alone would give up to {self.kv8_speedup:.2f}×.",
            "Decoding, as times the teacher's speed, for a hybrid that is made for each context\n"
            + _table(["context", "batch", f"with {planned}", "at most", "8-bit KV cache alone", ""], speeds),
            f"The KV cache of one request, and the requests that fit in {format_size(self.device_memory_bytes)}\n"
            + _table(["context", "teacher", "hybrid", "teacher's requests", "hybrid's", "8-bit KV cache's"], sizes),
            f"The run would take {run}{elsewhere}.\n"
            "These are forecasts. What the hybrid still answers, only a run shows.",
        ]
        return "\n\n".join([*parts, *self.notes])


def _roughly(seconds: float) -> str:
    return f"{max(seconds / 60, 2):.0f} minutes" if seconds < 2 * 3600 else f"{seconds / 3600:,.0f} hours"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return textwrap.indent(format_table([header, *rows], right=range(len(header))), "  ")
