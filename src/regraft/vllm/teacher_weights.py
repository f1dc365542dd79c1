"""The tensors of a checkpoint of our class, named and arranged as its teacher stored them, one at a time."""

import re
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from regraft.errors import UserError
from regraft.surgery.architecture import Architecture
from regraft.surgery.families import FAMILIES
from regraft.surgery.families.family import FUSED, listed, offset_norms
from regraft.vllm.paged import PagedAttention

Tensors = Iterable[tuple[str, Tensor]]

_FUSED_IN = {"phi3": FUSED.keys(), "granitemoehybrid": ("mlp.gate_up_proj.weight",)}
_EXPERT_NAMES = {"mixtral": ("w1", "w3", "w2"), "qwen3_moe": ("gate_proj", "up_proj", "down_proj")}


def as_teachers(
    weights: Tensors, architecture: Architecture, model_type: str, caches: Mapping[int, PagedAttention]
) -> Iterator[tuple[str, Tensor]]:
    """The caches' own tensors go straight to their layers."""
    family = next(family for family in FAMILIES.values() if model_type in family.model_types)
    weights = _without_caches(weights, architecture, caches)
    for fused in _FUSED_IN.get(model_type, ()):
        weights = _fused(weights, fused)
    if model_type in _EXPERT_NAMES:
        weights = _by_expert(weights, *_EXPERT_NAMES[model_type])
    for name, weight in weights:
        is_offset = family.rearranged is offset_norms and name.endswith("norm.weight")
        yield family.layouts[0].theirs(name) or name, weight.float() - 1 if is_offset else weight


def _without_caches(weights: Tensors, architecture: Architecture, caches: Mapping[int, PagedAttention]) -> Tensors:
    missing = {name for name in architecture.shapes() if ".mixer.cache." in name}
    for name, weight in weights:
        if found := re.fullmatch(r"model\.decoder\.blocks\.(\d+)\.mixer\.cache\.(\w+)", name):
            caches[int(found[1])].load(found[2], weight)
            missing.discard(name)
        else:
            yield name, weight
    if missing:
        raise UserError(f"The checkpoint lacks {listed(sorted(missing))}.")


def _fused(weights: Tensors, fused: str) -> Tensors:
    waiting = {}
    for name, weight in weights:
        if not (part := next(filter(name.endswith, FUSED[fused]), None)):
            yield name, weight
            continue
        waiting[name], block = weight, name.removesuffix(part)
        if all(block + each in waiting for each in FUSED[fused]):
            yield block + fused, torch.cat([waiting.pop(block + each) for each in FUSED[fused]])


def _by_expert(weights: Tensors, gate: str, up: str, down: str) -> Tensors:
    for name, weight in weights:
        home, _, stacked = name.rpartition(".")
        if not home.endswith(".experts"):
            yield name, weight
            continue
        parts = (down,) if stacked == "down_proj" else (gate, up)
        for expert, matrices in enumerate(weight):
            for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                yield f"{home}.{expert}.{part}.weight", matrix
