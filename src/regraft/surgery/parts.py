"""A model as a list of parts, each of which is loaded, trained or shared with another model as a whole."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from regraft.mixers.per_head.spec import PerHeadSpec
from regraft.mixers.stochastic.spec import StochasticSpec
from regraft.plan.weight import BLOCK_BYTES, Weight
from regraft.schema import Invalid
from regraft.surgery.architecture import Architecture
from regraft.surgery.blocks import within
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.heads import OUTPUT_BIAS, slice_of


@dataclass(frozen=True)
class Part:
    name: str
    """The name of its module."""
    group: str
    """The name that selects it in a stage's `train`, such as "mixers"."""
    slot: str
    """Its place in the model. The mixers of a supernet's layer share one slot."""
    layer: int | None = None
    spec: Any = field(default=None, compare=False)
    """The config of a norm, a mixer or an MLP."""
    choice: str | None = None
    """Its name among the mixers of a supernet's layer."""
    main: bool = True
    """Whether it runs when no placement is set."""
    frozen: tuple[int, ...] = field(default=(), compare=False)
    """The indices of the mixer's `members` that stay frozen when it is trained."""


def parts_of(architecture: Architecture) -> Iterator[Part]:
    """Yield the language model's parts in the order that they run. A tied head belongs to the embeddings."""
    yield Part("model.embed_tokens", "embeddings", "embeddings")
    for layer, block in enumerate(architecture.decoder.layers):
        for key, (group, spec) in block.modules.items():
            name = f"model.decoder.blocks.{layer}.{key}"
            if isinstance(spec, StochasticSpec):
                for choice, mixer in spec.mixers.items():
                    main = choice == spec.main_mixer_name
                    yield Part(f"{name}.mixers.{choice}", group, name, layer, mixer, choice, main)
            else:
                yield Part(name, group, name, layer, spec)
    yield Part("model.norm", "norms", "norm", spec=architecture.head.normalization)
    if not architecture.tie_word_embeddings:
        yield Part("lm_head", "head", "head")


def member_names(part: Part) -> list[str]:
    """Return the module name of each of a mixer's `members`."""
    if not isinstance(part.spec, PerHeadSpec):
        return [part.name]
    return [f"{part.name}.{part.spec.group_prefix(index)}".rstrip(".") for index in range(len(part.spec.members))]


def same_parts(student: Blueprint, teacher: Blueprint) -> dict[str, str]:
    """Map each part that the student has unchanged from the teacher to the teacher's name for it.

    A part is unchanged if it has the config and the plan of the teacher's part in its slot. Unchanged groups of KV
    heads are listed too, under their `member_names`.
    """

    def described(module: _Module) -> object:
        return module.spec and module.spec.model_dump(), module.weights

    pairs = _counterparts(student, teacher)
    return {ours.name: theirs.name for ours, theirs in pairs if described(ours) == described(theirs)}


def deduplicated(student: Blueprint, teacher: Blueprint) -> Blueprint:
    """Return the student with its copies of the teacher's tensors replaced by those, so that each is loaded once."""
    if student.architecture.stock_class or teacher.architecture.stock_class:
        return student  # a stock class loads whole checkpoints, which the loader shares
    plan = dict(student.plan)
    for ours, theirs in _counterparts(student, teacher):
        for key, weight in theirs.weights.items():
            if key in ours.weights and _equal(ours.weights[key], weight):
                plan[f"{ours.name}.{key}"] = weight
    return replace(student, plan=plan)


def with_mixers_of(donor: Blueprint, student: Blueprint, layers: Iterable[int]) -> Blueprint:
    """Return the student with the donor's weights in these layers' mixers, which must be of the same kind in both."""
    names = tuple(f"{mixer_name(layer)}." for layer in layers)
    taken = {name: weight for name, weight in donor.plan.items() if name.startswith(names)}
    return replace(student, plan={**student.plan, **taken})


def mixer_name(layer: int) -> str:
    return f"model.decoder.blocks.{layer}.mixer"


class _Module(NamedTuple):
    name: str
    spec: Any
    weights: dict[str, Weight]


def _counterparts(student: Blueprint, teacher: Blueprint) -> Iterator[tuple[_Module, _Module]]:
    """Pair each part with the teacher's in its slot, and each group of KV heads with its slice of the teacher."""
    slots = {part.slot: part for part in parts_of(teacher.architecture) if part.main}
    for part in (part for part in parts_of(student.architecture) if part.slot in slots):
        other = slots[part.slot]
        theirs = _Module(other.name, other.spec, within(f"{other.name}.", teacher.plan))
        yield _Module(part.name, part.spec, within(f"{part.name}.", student.plan)), theirs
        if isinstance(part.spec, PerHeadSpec):
            for name, group in zip(member_names(part), part.spec.groups, strict=True):
                with suppress(Invalid):  # the teacher has no such slice
                    ours = _Module(name, group.mixer, within(f"{name}.", student.plan))
                    sliced = _Module(theirs.name, *slice_of(theirs.spec, theirs.weights, group.kv_heads))
                    for module in (ours, sliced):  # the bias belongs to the layer, whichever group holds it
                        module.weights.pop(OUTPUT_BIAS, None)
                    yield ours, sliced


def _equal(one: Weight, other: Weight) -> bool:
    if one == other or one.shape != other.shape:
        return one == other
    rows, step = one.shape[0], max(BLOCK_BYTES * one.shape[0] // one.nbytes, 1)
    blocks = ((start, min(start + step, rows)) for start in range(0, rows, step))
    return all(np.array_equal(one.rows(*block), other.rows(*block)) for block in blocks)
