"""What `forecast` and a dry run return, and how it is printed."""

import textwrap

from regraft.checkpoint.sizes import format_size
from regraft.forecasting.deployment import Deployment
from regraft.forecasting.figures import BreakEven, Capacity, Contender, Speedups
from regraft.forecasting.host import in_gibibytes
from regraft.forecasting.tables import by_length_table, load_table
from regraft.perf.goal import Goal
from regraft.schema import Record

_WIDTH = 110


class Forecast(Record, Speedups, Capacity):
    """One hybrid in one deployment. At the top level, requests and loads are for the deployment's own lengths."""

    teacher: str
    parameters: int
    weight_bytes: int
    weight_bits: float
    goal: Goal
    deployment: Deployment
    device: str
    device_memory_bytes: int
    kv_memory_bytes: int
    """What each device has for the teacher's KV cache."""
    cache_ratio: float
    break_even: dict[Contender, BreakEven]
    workloads: list[Speedups]
    capacities: list[Capacity]
    choice: Contender | None
    """What serves this workload best for the trouble. None if nothing fits."""
    verdict: str
    notes: list[str]

    def __str__(self) -> str:
        parts = [self._setting(), _filled(self.verdict)]
        if self.choice is not None:
            parts.append(load_table(self.loads, self.break_even, self.deployment))
        if self.kv_memory_bytes and self.capacities:
            parts.append(by_length_table(self.capacities, self.deployment))
        notes = [_filled(note, "- ") for note in self.notes]
        return "\n\n".join([*parts, *map(_filled, self._paragraphs()), *filter(None, ["\n".join(notes)])])

    def _setting(self) -> str:
        gpus, each = self.deployment.gpus, " on each" if self.deployment.gpus > 1 else ""
        devices = f"{gpus} × {self.device}" if gpus > 1 else self.device
        weights = f"{format_size(self.weight_bytes)} in {self.weight_bits:.2g} bits"
        return (
            f"Teacher:   {self.teacher}, {self.parameters:,} parameters, {weights}\n"
            f"Hybrid:    {self.cache_ratio:.0%} of the teacher's KV cache at {self.context:,} tokens\n"
            f"Served by: vLLM on {devices}, with {in_gibibytes(self.kv_memory_bytes)} of KV cache{each}\n"
            f"Requests:  {self.deployment}"
        )

    def _paragraphs(self) -> list[str]:
        if self.speedup is None:
            return []
        most = f", and no hybrid of this kind would pass {self.max_speedup:.2f}×" if self.max_speedup else ""
        return [
            f"Under a light load, at batch {self.batch} and {self.context:,} tokens, the hybrid would decode about "
            f"{self.speedup:.2f}× as fast as the teacher{most}. The 8-bit cache would give {self.kv8_speedup:.2f}×, "
            f"and the 4-bit cache {self.kv4_speedup:.2f}×."
        ]


class DryRun(Forecast):
    """The forecast for the hybrid that a run would make, and that run's cost on one rank."""

    recipe: str
    seconds: float
    peak_memory_bytes: int
    device_seconds: float | None
    """A lower bound for a run on the device that was stated."""
    device_peak_memory_bytes: int | None

    def _paragraphs(self) -> list[str]:
        run = f"The run would take about {_roughly(self.seconds)} and {format_size(self.peak_memory_bytes)} of memory "
        run += "on this machine."
        if self.device_seconds and self.device_peak_memory_bytes:
            peak = format_size(self.device_peak_memory_bytes)
            run += f" On one such device it would take at least {_roughly(self.device_seconds)}, and {peak}."
        return [*super()._paragraphs(), run]


def _roughly(seconds: float) -> str:
    return f"{max(seconds / 60, 2):.0f} minutes" if seconds < 2 * 3600 else f"{seconds / 3600:,.0f} hours"


def _filled(text: str, bullet: str = "") -> str:
    indent = " " * len(bullet)
    return textwrap.fill(
        text, _WIDTH, initial_indent=bullet, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
    )
