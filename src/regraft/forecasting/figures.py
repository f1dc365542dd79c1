"""The parts of a forecast. "kv8" and "kv4" are the teacher with vLLM's 8-bit and 4-bit KV caches."""

from typing import Literal

from pydantic import BaseModel

from regraft.forecasting.server import Load
from regraft.plan.cache_flags import FP8, INT4

Contender = Literal["teacher", "kv8", "kv4", "hybrid"]
RIVALS: tuple[Contender, ...] = ("teacher", "kv8", "kv4")
TITLES: dict[Contender, str] = {"teacher": "teacher", "kv8": FP8.title, "kv4": INT4.title, "hybrid": "hybrid"}
CLEAR_GAIN = 1.1  # a smaller one is within the error of the calculation, and is not worth a retrofit


class Speedups(BaseModel):
    """Of one decode step over the teacher's, at a batch that fits. They are None if no request does."""

    batch: int
    context: int
    speedup: float | None = None
    max_speedup: float | None = None
    """In a dry run, that of the smallest mixer everywhere, which would keep few answers."""
    kv8_speedup: float | None = None
    kv4_speedup: float | None = None


class Capacity(BaseModel):
    """The KV cache of one request of `context` tokens, and what each contender does under a full load."""

    context: int
    teacher_cache_bytes: int
    cache_bytes: int
    teacher_requests: int
    kv8_requests: int
    kv4_requests: int
    requests: int
    loads: dict[Contender, Load]


class BreakEven(BaseModel):
    """The lengths of a request, with the workload's prefix and mean reply, at which the hybrid beats one rival."""

    smaller_from: int | None
    """From here on, it takes less memory."""
    faster_from: int | None
    """From here, it writes at least `CLEAR_GAIN` times the tokens a second."""
    faster_until: int | None
    """The gain may end before the model's limit, since prefill takes ever more of the time."""
