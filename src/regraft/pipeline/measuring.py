"""The figures of the report, measured on the weights as they are stored."""

import platform
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from regraft import __version__
from regraft.checkpoint.output import add_to_output, format_record
from regraft.data.sources import DataSource
from regraft.evaluation.sizes import Sizes
from regraft.evaluation.suite import evaluate_with
from regraft.execution.ranks import on_first_rank, world_size
from regraft.execution.weights import Loader
from regraft.model.device import dtype_name
from regraft.perf.cost import Cost
from regraft.perf.devices import stated_device, weight_cost
from regraft.perf.goal import Goal
from regraft.pipeline.timing import time_against_teacher
from regraft.report import write_presentation
from regraft.report.layout import head_mixers
from regraft.report.record import CacheSize, Report, StepReport
from regraft.surgery.blueprint import Blueprint, open_model
from regraft.surgery.parts import deduplicated
from regraft.terminal import say

_SHORTEST_CONTEXT = 128


@dataclass(frozen=True)
class History:
    """How a hybrid was made. The fields that a `Report` has too mean the same."""

    command: str
    teacher: str
    recipe: str
    goal: Goal
    steps: list[StepReport]
    data: Sequence[DataSource]
    """The user's."""
    sources: Sequence[DataSource]
    """`data`, and any of the teacher's generations."""
    seed: int
    generated_tokens: int
    seconds: float
    notes: list[str]
    reuse_command: str | None = None
    earlier_steps: int = 0


def write_report(
    loader: Loader, out: Path, tokenizer: PreTrainedTokenizerBase, history: History, sizes: Sizes
) -> Report:
    """Measure the hybrid in `out` beside `loader.base`, and add the report to it. Every rank makes the same call."""
    say(f"The hybrid is in {out}. Measuring it beside its teacher")
    report = _measure(loader, deduplicated(open_model(out), loader.base), tokenizer, history, sizes)
    report.out = str(out)
    on_first_rank(lambda: write_presentation(report, out, history.teacher))
    on_first_rank(lambda: add_to_output(out, {"report.json": format_record(report)}))
    return on_first_rank(lambda: report)


def _measure(
    loader: Loader, result: Blueprint, tokenizer: PreTrainedTokenizerBase, history: History, sizes: Sizes
) -> Report:
    started, teacher, sources = time.monotonic(), loader.base, history.sources
    ours, theirs = result.architecture, teacher.architecture
    context = min(history.goal.context, ours.context_limit)
    goal = history.goal.model_copy(update={"context": context, "weight_cost": weight_cost(history.goal, teacher)})

    quality = evaluate_with(loader, result, teacher, tokenizer, sources, "held_out", sizes, history.seed)
    loader.release()
    speed, shortfall = on_first_rank(lambda: time_against_teacher(result, teacher, goal))
    if "likelihood" in quality:
        own = ["the teacher's own chats and prose"] * (len(sources) > len(history.data) or not sources)
        quality["likelihood"]["text"] = ", ".join([*(Path(source.path).name for source in history.data), *own])

    itemsize = np.dtype(result.dtype).itemsize
    contexts = [*(size for size in (1 << n for n in range(32)) if _SHORTEST_CONTEXT <= size < context), context]
    cost, device = Cost(theirs, context, goal.batch, itemsize, weight_cost(goal, teacher)), stated_device(goal)
    return Report(
        version=__version__,
        command=history.command,
        teacher=history.teacher,
        recipe=history.recipe,
        goal=goal,
        layers=[spec.label for spec in ours.mixers],
        mixers=head_mixers(ours.mixers),
        layer_map=ours.layer_map(),
        cache=[
            CacheSize(
                context=size, bytes=ours.cache_bytes(size, itemsize), teacher_bytes=theirs.cache_bytes(size, itemsize)
            )
            for size in contexts
        ],
        predicted_speedup=cost.speedup(ours),
        device=device.description if device else "the machine that made it",
        speed=speed,
        quality=quality,
        steps=history.steps,
        earlier_steps=history.earlier_steps,
        reuse_command=history.reuse_command,
        generated_tokens=history.generated_tokens,
        seconds=history.seconds + time.monotonic() - started,
        hardware=_hardware(loader),
        notes=[*history.notes, *shortfall, *_past_bound(quality, goal)],
    )


def _past_bound(quality: dict[str, Any], goal: Goal) -> list[str]:
    """The report's texts are not the search's, and nothing is chosen on them."""
    longest = quality["long_suite"]["by_length"][-1]["texts"] if "long_suite" in quality else {}
    return [
        f"On the report's own text ({kind}) the KL is {text['kl']['value']:.3g}, above --max-kl {goal.max_kl:g}."
        for kind, text in longest.items()
        if goal.max_kl is not None and text["tokens"] and text["kl"]["value"] > goal.max_kl
    ]


def _hardware(loader: Loader) -> str:
    device = f"a CPU ({platform.machine()}, {torch.get_num_threads()}-thread)"
    if loader.device.type == "cuda":
        device = torch.cuda.get_device_name(loader.device)
    ranks = f"{world_size()} ranks, each " if world_size() > 1 else ""
    return f"{ranks}{device}, in {dtype_name(loader.dtype)}"
