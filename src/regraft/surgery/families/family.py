"""What regraft knows of a source format: how to read its config, and how it names and arranges its tensors."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from regraft.errors import UserError
from regraft.plan.weight import Shape, Weight, concat, shifted, stack, take
from regraft.schema import Invalid
from regraft.surgery.architecture import Architecture
from regraft.surgery.blocks import Moe

# Left by torch.compile, DDP, FSDP, activation checkpointing, trl and peft.
_WRAPPERS = re.compile(
    r"\b(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module|pretrained_model|base_model\.model)\."
)


NEEDS_RECORD = (
    "Surgery, other mixers and training need a family's record. The default needs none: "
    "`regraft retrofit SOURCE OUT` gives a model a compressed KV cache in its own class."
)


class NoRecord(UserError):
    """Our own class cannot run this model, though its stock class may."""


def unrepresented(feature: str, *path: str) -> Invalid:
    """Return the fault of a config that is sound, but asks for what our class lacks."""
    return Invalid(f"regraft cannot represent {feature}. {NEEDS_RECORD}", *path)


@dataclass(frozen=True)
class NameMap:
    """Prefixes of our tensor names, and theirs. `{}` is a layer's number. The first rule that fits is used."""

    rules: Mapping[str, str]

    def theirs(self, ours: str) -> str | None:
        return _renamed(ours, list(self.rules.items()))

    def ours(self, theirs: str) -> str | None:
        return _renamed(theirs, [(their, our) for our, their in self.rules.items()])


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]
    architecture: Callable[[Mapping[str, Any], Mapping[str, Shape]], Architecture]
    """Reads a config.json, given the shapes of the stored tensors. Raises `Invalid` for what we cannot represent."""
    layouts: tuple[NameMap, ...]
    """Each way that its tensors have been named, the usual one first."""
    rearranged: Callable[[Architecture, dict[str, Weight]], dict[str, Weight]] = lambda architecture, found: found
    """Makes our tensors from the renamed ones, where the format fuses, separates or offsets them."""
    drops_vision: bool = False
    """Whether only the text model of a vision-language checkpoint is read."""


def unwrapped(name: str) -> str:
    """Remove the names of any wrappers that the model had when it was saved."""
    return _WRAPPERS.sub("", name)


def our_name(names: NameMap, stored: str) -> str | None:
    """Return our name for a stored tensor. As in transformers, a leading `model.` may be missing or doubled."""
    name = unwrapped(stored)
    return names.ours(name) or names.ours(f"model.{name}") or names.ours(name.removeprefix("model."))


def name_map(family: Family, stored: Collection[str]) -> NameMap:
    """Return the family's naming scheme that knows the most of these names."""
    return max(family.layouts, key=lambda layout: sum(our_name(layout, name) is not None for name in stored))


def listed(names: Sequence[str]) -> str:
    return f"tensor {names[0]}" + (f" and {len(names) - 1} more" if names[1:] else "")


def _renamed(name: str, rules: list[tuple[str, str]]) -> str | None:
    layer = re.search(r"(?<=\.)\d+(?=\.)", name)
    number = layer[0] if layer else ""
    for old, new in rules:
        if name.startswith(prefix := old.format(number)):
            return new.format(number) + name.removeprefix(prefix)
    return None


FUSED = {
    "mixer.qkv_proj.weight": ("mixer.q_proj.weight", "mixer.k_proj.weight", "mixer.v_proj.weight"),
    "mlp.gate_up_proj.weight": ("mlp.gate_proj.weight", "mlp.up_proj.weight"),
}


def split_projections(architecture: Architecture, found: dict[str, Weight]) -> dict[str, Weight]:
    """Split the fused projections, whose rows are stored end to end. The caller reports any that are missing."""
    shapes = architecture.shapes()
    for layer in range(architecture.decoder.num_blocks):
        home = f"model.decoder.blocks.{layer}."
        for fused, parts in FUSED.items():
            if whole := found.pop(home + fused, None):
                edges = [0, *accumulate(shapes[home + part][0] for part in parts)]
                _require_shape(whole, (edges[-1], architecture.hidden_size))
                for part, (start, stop) in zip(parts, pairwise(edges), strict=True):
                    found[home + part] = take(whole, np.arange(start, stop), head_size=edges[-1])
    return found


def stack_experts(architecture: Architecture, found: dict[str, Weight]) -> dict[str, Weight]:
    """Stack experts that are stored one by one. Mixtral calls the gate, up and down projections w1, w3 and w2."""
    hidden = architecture.hidden_size

    def matrix(expert: str, name: str, alias: str, shape: tuple[int, int]) -> Weight:
        weight = found.pop(f"{expert}.{name}.weight", None) or found.pop(f"{expert}.{alias}.weight", None)
        if weight is None:
            layer, _, _, number = expert.split(".")[3:]
            raise UserError(f"the source lacks {name} ({alias}) of expert {number} in layer {layer}.")
        _require_shape(weight, shape)
        return weight

    for layer, block in enumerate(architecture.decoder.layers):
        home = f"model.decoder.blocks.{layer}.mlp.experts"
        if isinstance(block.mlp, Moe) and f"{home}.gate_up_proj" not in found:
            inner, experts = block.mlp.intermediate_size, [f"{home}.{index}" for index in range(block.mlp.experts)]
            gates = [matrix(expert, "gate_proj", "w1", (inner, hidden)) for expert in experts]
            ups = [matrix(expert, "up_proj", "w3", (inner, hidden)) for expert in experts]
            found[f"{home}.gate_up_proj"] = stack(list(map(concat, gates, ups)))
            found[f"{home}.down_proj"] = stack([matrix(each, "down_proj", "w2", (hidden, inner)) for each in experts])
    return found


def offset_norms(architecture: Architecture, found: dict[str, Weight]) -> dict[str, Weight]:
    """Gemma's norms multiply by 1 + weight. The sum is stored in float32, as Gemma computes it."""
    return {name: shifted(weight, 1) if name.endswith("norm.weight") else weight for name, weight in found.items()}


def _require_shape(weight: Weight, shape: tuple[int, ...]) -> None:
    if weight.shape != shape:
        name = getattr(weight, "name", weight)
        raise UserError(f"the source's {name} has shape {list(weight.shape)}, but its config calls for {list(shape)}.")
