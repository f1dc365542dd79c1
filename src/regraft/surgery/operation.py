"""One surgery, from an architecture and its plan to the next."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from regraft.errors import UserError, suggest
from regraft.plan.weight import Weight
from regraft.schema import Invalid, merged, under, validated
from regraft.surgery.architecture import EMBEDDING, HEAD, Architecture
from regraft.surgery.blocks import BlockSequence, prefixed, within
from regraft.surgery.changes import DecoderSurgery, change_decoder
from regraft.surgery.grafting import Grafter, Weights, same_shape
from regraft.terminal import say_once

# Apriel 2's surgeries may set these. What we write is always of our own type.
_BOOKKEEPING = ("model_type", "architectures", "auto_map", "use_cache", "format_version")


def operate(source: Architecture, weights: Weights, surgery: Any, seed: int) -> tuple[Architecture, dict[str, Weight]]:
    """Return the architecture and the plan after `surgery`. Raise `Invalid` with the path of a key that is at fault."""
    if not isinstance(surgery, Mapping):
        raise Invalid("a surgery should hold keys and values, such as 'decoder:'.")
    known = [*Architecture.model_fields, "extract"]
    for key in surgery:
        if key == "dtype":
            if surgery[key] != weights[EMBEDDING].dtype:
                raise Invalid(f"a surgery keeps the source's {weights[EMBEDDING].dtype}. `export` has --dtype.", key)
        elif key not in known and key not in _BOOKKEEPING:
            fix = "It belongs under decoder: block:." if key in ("mixer", "mlp") else suggest(key, known)
            raise Invalid(f"unknown key. {fix}", key)
    for key in ("hidden_size", "vocab_size"):
        if surgery.get(key, getattr(source, key)) != getattr(source, key):
            raise Invalid(f"a surgery cannot change this from the source's {getattr(source, key)}.", key)
    if surgery.get("extract") is not None:
        with under("extract"):
            source, weights = _extracted(source, weights, surgery["extract"])

    with under("decoder"):
        decoder, plan = _grafted(source, weights, surgery.get("decoder") or {}, seed)
    settings = {key: value for key, value in surgery.items() if key in known and key not in ("decoder", "extract")}
    inherited = source.model_dump(exclude={"decoder"}) | {"placements": _surviving_placements(source, decoder)}
    fields = merged(inherited, settings) | {"decoder": decoder}
    if not fields.get("vision_encoder"):
        fields.pop("image_token_index", None)
    target = validated(Architecture, fields).with_limit_of(source)

    others = {HEAD: weights[EMBEDDING], **weights}  # a head that is untied starts as a copy
    shapes = target.shapes()
    with under("vision_encoder"):  # nothing else outside the decoder can have changed shape
        for name, shape in shapes.items():
            if name not in plan:
                if name not in others:
                    raise Invalid(f"the source has no {name}, and a surgery cannot make one.")
                plan[name] = same_shape(name, others[name], shape, "Keep the source's sizes.")
    return target, {name: plan[name] for name in shapes}


def _grafted(
    source: Architecture, weights: Weights, surgery: Any, seed: int
) -> tuple[BlockSequence, dict[str, Weight]]:
    decoder, changes = change_decoder(source.decoder, validated(DecoderSurgery, surgery), source.hidden_size)
    grafter = Grafter(source.hidden_size, weights[EMBEDDING].dtype, seed)
    blocks, layers = source.decoder.layers, _by_layer(weights)
    plan: dict[str, Weight] = {}
    for index, change in enumerate(changes):
        origin = index % len(blocks)
        plan |= grafter.block(index, change, blocks[origin], layers[origin])
    return decoder, plan


def _extracted(source: Architecture, weights: Weights, wanted: Any) -> tuple[Architecture, Weights]:
    if not isinstance(wanted, str | list):
        raise Invalid("should be the name of a placement, or a list with a mixer's name for each layer.")
    try:
        names = source.placement(wanted if isinstance(wanted, str) else [str(name) for name in wanted])
    except UserError as error:
        raise Invalid(str(error)) from None
    plan, layers = dict(weights), _by_layer(weights)
    for index, (mixer, name) in enumerate(zip(source.mixers, names, strict=True)):
        plan |= prefixed(f"model.decoder.blocks.{index}.mixer.", within(f"mixer.{mixer.prefix(name)}", layers[index]))
    target = source.placed(names)
    return target, {name: plan[name] for name in target.shapes()}


def _surviving_placements(source: Architecture, decoder: BlockSequence) -> dict[str, list[str]]:
    choices = [block.mixer.choices for block in decoder.layers]
    kept = {}
    for name, names in source.placements.items():
        if len(names) == len(choices) and all(wanted in found for wanted, found in zip(names, choices, strict=True)):
            kept[name] = names
        else:
            say_once(f"The source's placement '{name}' does not fit the new layers, and is left out.")
    return kept


def _by_layer(weights: Weights) -> dict[int, dict[str, Weight]]:
    layers: dict[int, dict[str, Weight]] = defaultdict(dict)
    for name, weight in weights.items():
        if match := re.fullmatch(r"model\.decoder\.blocks\.(\d+)\.(.*)", name):
            layers[int(match[1])][match[2]] = weight
    return layers
