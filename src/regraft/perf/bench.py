"""`regraft bench`: a model beside its teacher, over batches and contexts."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from regraft.checkpoint.sizes import format_size
from regraft.errors import UserError, out_of_memory
from regraft.execution.opening import in_own_class, open_any, open_teacher
from regraft.execution.weights import Loader
from regraft.model.decoder import Decoder
from regraft.model.device import decoding_dtype, default_device, dtype_name
from regraft.perf.engines import STEPS, Engine
from regraft.perf.timing import PeakMemory, race, summary
from regraft.stock.models import loaded_bytes
from regraft.surgery.blueprint import Blueprint, ModelSource
from regraft.surgery.parts import deduplicated
from regraft.terminal import progress, say

BATCHES = (1, 8)
CONTEXTS = (256, 2048)
USABLE_MEMORY = 0.7
"""The share of a device that the weights and KV caches of a timing may fill."""
_DECODE_SECONDS, _PREFILL_SECONDS = 3.0, 5.0
_PROBE_BYTES = 1 << 28  # past any CPU's or GPU's own cache


@out_of_memory("Lower --batch or --context.")
def bench(
    model: ModelSource,
    vs: ModelSource | None = None,
    *,
    batches: Sequence[int] = BATCHES,
    contexts: Sequence[int] = CONTEXTS,
    placement: str | Sequence[str] | None = None,
    overlay: str | Path | None = None,
) -> dict[str, Any]:
    """Time prefill at each context, and decoding at each batch and context. `vs` is the teacher.

    `overlay` is attached to the model, which is then its own teacher unless `vs` names another.
    The figures at the top level are those of the largest batch at the longest context.
    """
    if not (batches and contexts) or min(*batches, *contexts) < 1:
        raise UserError("--batch and --context must each be at least 1.")
    batches, contexts = sorted(set(batches)), sorted(set(contexts))
    blueprints = {"model": open_any(model, overlay)}
    vs = model if vs is None and overlay is not None else vs
    if vs is not None:
        blueprints["teacher"] = open_teacher(vs, blueprints["model"])
    limit = min(each.architecture.context_limit for each in blueprints.values())
    if contexts == list(CONTEXTS):
        contexts = sorted({min(context, limit) for context in contexts})
    if contexts[-1] > limit:
        raise UserError(f"A context of {contexts[-1]:,} tokens is past the model's limit of {limit:,}.")
    dtype = decoding_dtype(blueprints["model"].dtype, default_device())
    loader = Loader(blueprints.get("teacher", blueprints["model"]), dtype, decoding=True)
    blueprints["model"], device = deduplicated(blueprints["model"], loader.base), loader.device
    if isinstance(vs, str | Path) and (stock := _in_transformers(loader.base)):
        blueprints["transformers"] = stock
    needed = memory_needed(list(blueprints.values()), batches[-1], contexts[-1], dtype)
    if needed > loader.memory:
        raise UserError(
            f"The weights and caches for a batch of {batches[-1]:,} at {contexts[-1]:,} tokens take "
            f"{format_size(needed)}, and this device has {format_size(loader.memory)}. Lower --batch or --context."
        )

    loader.streamed = False
    engines = {"model": Engine.of(loader.decoder(blueprints["model"], placement))}
    if "teacher" in blueprints:
        engines["teacher"] = Engine.of(loader.decoder(loader.base))
    if "transformers" in blueprints:
        try:
            engines["transformers"] = Engine.of(loader.decoder(blueprints["transformers"]))
        except UserError as error:
            say(f"The teacher is not timed in stock transformers: {error}")

    decode, prefill = [], []
    with progress("Timing", (len(batches) + 1) * len(contexts), "cases") as bar:
        for batch, context in product(batches, contexts):
            decode.append(time_decoding(engines, batch, context))
            bar.advance()
        for context in contexts:
            prefill.append(time_prefill(engines, context))
            bar.advance()
    return {
        **{key: value for key, value in (prefill[-1] | decode[-1]).items() if key not in engines},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
        "decode": decode,
        "prefill": prefill,
    }


def _in_transformers(teacher: Blueprint) -> Blueprint | None:
    """Return a teacher that runs in our class as its stock class reads it, if it has one."""
    if not teacher.architecture.stock_class:
        with suppress(UserError):
            return in_own_class(teacher.location)
    return None


def compare_decoding(model: Decoder, teacher: Decoder | None = None, *, batch: int, context: int) -> dict[str, Any]:
    """Time one of `bench`'s decode cases, on models that are already loaded. It takes a few seconds."""
    models = {"model": model, "teacher": teacher}
    return time_decoding({name: Engine.of(each) for name, each in models.items() if each is not None}, batch, context)


@torch.no_grad()
def time_decoding(engines: Mapping[str, Engine], batch: int, context: int) -> dict[str, Any]:
    """Time a decode step. `engines` has a "model", and may have its "teacher" and the teacher in "transformers"."""
    for engine in engines.values():
        engine.fill(batch, context)
    sizes = {name: engine.cache_bytes for name, engine in engines.items()}
    model = engines["model"]
    probe = torch.ones(min(model.step_bytes, _PROBE_BYTES) // 4, dtype=torch.float32, device=model.model.device)
    runs: dict[str, Callable[[], object]] = {name: engine.decode for name, engine in engines.items()}
    runs["memory"] = lambda: [probe.sum() for _ in range(STEPS)]
    race(runs, rounds=1)  # kernels are compiled, and graphs captured
    times = race(runs, rounds=9, seconds=_DECODE_SECONDS)
    counts = {name: engine.steps for name, engine in engines.items()} | {"memory": STEPS}
    steps = {name: summary([time / counts[name] for time in each]) for name, each in times.items()}
    bandwidth = probe.nbytes / steps["memory"]["median"]

    def ratio(values: Mapping[str, float], other: str) -> float | None:
        return values[other] / values["model"] if other in values else None

    medians = {name: step["median"] for name, step in steps.items()}
    result: dict[str, Any] = {
        "batch": batch,
        "context": context,
        "dtype": dtype_name(model.model.dtype),
        "decode_speedup": ratio(medians, "teacher"),
        "decode_speedup_vs_transformers": ratio(medians, "transformers"),
        "decode_over_floor": medians["model"] * bandwidth / model.step_bytes,
        "cache_ratio": sizes["model"] / sizes["teacher"] if "teacher" in sizes else None,
        "memory_bytes_per_second": bandwidth,
        "synthetic_cache": True,
    }
    for name, engine in engines.items():
        engine.cache = None
        result[name] = {
            "step_seconds": steps[name],
            "tokens_per_second": batch / medians[name],
            "cache_bytes": sizes[name],
            "weight_bytes": engine.weight_bytes,
        }
    return result


@torch.no_grad()
def time_prefill(engines: Mapping[str, Engine], context: int, rounds: int = 2) -> dict[str, Any]:
    """Time the prefill of one prompt, which is also the time to the first token."""
    peaks = {}
    for name, engine in engines.items():
        with PeakMemory() as memory:  # also the warm-up
            engine.prefill(context)
        peaks[name] = engine.weight_bytes + memory.peak
    runs = {name: partial(engine.prefill, context) for name, engine in engines.items()}
    times = {name: summary(each) for name, each in race(runs, rounds=rounds, seconds=_PREFILL_SECONDS).items()}
    speedups = {name: time["median"] / times["model"]["median"] for name, time in times.items()}
    return {
        "context": context,
        "prefill_speedup": speedups.get("teacher"),
        "prefill_speedup_vs_transformers": speedups.get("transformers"),
    } | {
        name: {"first_token_seconds": time, "tokens_per_second": context / time["median"], "peak_bytes": peaks[name]}
        for name, time in times.items()
    }


def memory_needed(blueprints: Sequence[Blueprint], batch: int, context: int, dtype: torch.dtype) -> int:
    """The bytes of these models' caches, and of their weights with those that they share counted once."""
    weights = {weight for blueprint in blueprints for weight in blueprint.plan.values()}
    caches = sum(blueprint.architecture.cache_bytes(context, dtype.itemsize) for blueprint in blueprints)
    # Stock models in one timing are a teacher and its hybrid, which share what is loaded.
    stock = max(
        (loaded_bytes(each, dtype, default_device()) for each in blueprints if each.architecture.stock_class), default=0
    )
    return sum(math.prod(weight.shape) for weight in weights) * dtype.itemsize + stock + batch * caches
