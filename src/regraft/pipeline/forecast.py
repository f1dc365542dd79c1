"""`regraft forecast`: how a finished hybrid would serve a workload. It reads configs, and no weights."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from regraft.checkpoint.header import OVERLAY_CONFIG
from regraft.errors import UserError
from regraft.execution.opening import outline_any
from regraft.forecasting.comparison import compare
from regraft.forecasting.deployment import Deployment
from regraft.forecasting.result import Forecast
from regraft.mixers.attention.cache_spec import CACHE_TENSORS
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.spec import MixerSpec
from regraft.perf.goal import Goal
from regraft.pipeline.teachers import find_teacher, report_of
from regraft.report.record import Report
from regraft.report.teacher import TEACHER
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.outline import locate_config
from regraft.surgery.overlay import Overlay
from regraft.surgery.teacher import is_hub_id


def forecast(
    hybrid: str | Path,
    *,
    teacher: str | Path | None = None,
    lengths: str | int | Sequence[str | int] | None = None,
    shared_prefix: str | int | None = None,
    weights: str | int | None = None,
    gpus: int | None = None,
    kv_memory: str | int | None = None,
    context: int | None = None,
    batch: int | None = None,
    device: str | None = None,
    memory: str | None = None,
    bandwidth: str | None = None,
) -> Forecast:
    """Forecast a hybrid or an overlay in vLLM, beside its teacher and that teacher's 8-bit and 4-bit KV caches.

    The arguments are the flags of `regraft forecast`. The context, the batch and the device default to those that the
    hybrid was made for.
    """
    deployment = Deployment.of(lengths, shared_prefix, weights, gpus, kv_memory)
    flags = {"context": context, "batch": batch, "device": device, "memory": memory, "bandwidth": bandwidth}
    if (location := locate_config(hybrid)).file(OVERLAY_CONFIG):
        overlay = Overlay.at(location)
        if not (base := teacher or overlay.teacher.name):
            raise UserError(f"The overlay {hybrid} was made from a folder, which it does not name. Give --teacher.")
        model = outline_any(base, overlay)
        original, name = _without_caches(model), str(model.location)
        made_for = Goal.of(context=overlay.context)
    else:
        model = outline_any(hybrid)
        report = report_of(model)
        original, name = _teacher_of(model, teacher, report)
        made_for = report.goal if report else Goal()
    if context is not None and context > (limit := original.architecture.context_limit):
        raise UserError(f"A context of {context:,} tokens is past the model's limit of {limit:,}.")
    found = compare(original, model.architecture, _goal(flags, made_for), deployment)
    found.teacher = name
    if "context" in made_for.model_fields_set and found.deployment.longest > 2 * made_for.context:
        found.notes.insert(
            0,
            f"This hybrid was made and tested at {made_for.context:,} tokens, far short of your longest requests. "
            f"`regraft eval --context {found.deployment.longest}` tests it there.",
        )
    return found


def _goal(flags: dict[str, Any], made_for: Goal) -> Goal:
    """Fill in the flags from what the hybrid was made for. Any flag about the device replaces that whole device."""
    given, of_device = Goal.of(**flags).model_dump(exclude_unset=True), {"device", "memory", "bandwidth"}
    inherited = {"context", "batch", *(() if given.keys() & of_device else of_device)}
    return Goal.of(**made_for.model_dump(include=inherited, exclude_defaults=True) | given)


def _teacher_of(hybrid: Blueprint, given: str | Path | None, report: Report | None) -> tuple[Blueprint, str]:
    """Return the teacher and its name. A hybrid with only compressed caches describes its teacher by itself."""
    if given is not None:
        teacher = outline_any(given)
    elif _has_only_caches(hybrid):
        return _without_caches(hybrid), (hybrid.teacher and hybrid.teacher.name) or f"that of {hybrid.location}"
    elif report is None:
        raise UserError(
            f"{hybrid.location} has no report, and is not a teacher with a compressed cache. If it is a hybrid, "
            "name its --teacher. To forecast the hybrid that could be made from it, use `regraft retrofit --dry-run`."
        )
    elif report.teacher != TEACHER and is_hub_id(report.teacher):
        teacher = outline_any(report.teacher)
    else:
        teacher = find_teacher(hybrid, report)
    pair = hybrid.architecture, teacher.architecture
    if len({(len(each.mixers), each.hidden_size, each.vocab_size) for each in pair}) > 1:
        raise UserError(f"{teacher.location} has another shape than {hybrid.location}, so it is not its teacher.")
    return teacher, str(teacher.location)


def _has_only_caches(hybrid: Blueprint) -> bool:
    """A stock class's recurrent layers are its teacher's own. Ours are new."""
    architecture = hybrid.architecture
    is_attention = all(isinstance(spec, AttentionSpec) for spec in architecture.mixers)
    return any(spec.cache for spec in architecture.attentions) and bool(is_attention or architecture.stock_class)


def _without_caches(hybrid: Blueprint) -> Blueprint:
    def plain(spec: MixerSpec) -> MixerSpec:
        if not isinstance(spec, AttentionSpec) or spec.cache is None:
            return spec
        # A cache whose last lifetime ends has taken the place of a window, which was a block longer.
        longest = spec.cache.lifetimes[-1]
        return spec.model_copy(update={"cache": None, "window_size": longest and longest + spec.cache.block})

    architecture = hybrid.architecture.with_mixers([*map(plain, hybrid.architecture.mixers)])
    plan = {name: weight for name, weight in hybrid.plan.items() if not name.endswith(CACHE_TENSORS)}
    return replace(hybrid, architecture=architecture, plan=plan)
