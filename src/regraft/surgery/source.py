"""The first plan of a chain: a source's tensors under our names, each checked against its config."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from regraft.checkpoint.adapter import ADAPTER_WEIGHTS, AdaptedFolder, locate_base, read_adapter
from regraft.checkpoint.header import OVERLAY_KEY, WEIGHTS_FILE
from regraft.checkpoint.location import Location, read_json
from regraft.checkpoint.reader import Stored, stored_tensors
from regraft.errors import UserError
from regraft.plan.initialiser import filled
from regraft.plan.weight import RAW_DTYPES, Shape, Weight
from regraft.schema import Document, parse_config
from regraft.surgery.adapter import includes_adapter, merge_adapter
from regraft.surgery.architecture import EMBEDDING, HEAD, MODEL_TYPE, Architecture
from regraft.surgery.families import FAMILIES
from regraft.surgery.families.family import NEEDS_RECORD, NameMap, NoRecord, listed, name_map, our_name, unwrapped
from regraft.surgery.formats import OWN_SCHEMAS, detect_format, read_architecture
from regraft.surgery.teacher import TEACHER_KEY, Teacher
from regraft.terminal import say_once

_OTHER_HEADS = re.compile(r"(v_head|value_head|score)\.")


def read_source(
    location: Location, format: str | None
) -> tuple[Architecture, dict[str, Weight], Location, Teacher | None]:
    """Return the model's architecture, its plan with any adapter merged in, its side files' place and its teacher."""
    adapter = read_adapter(location)
    base = locate_base(location, adapter) if adapter else location
    config, format = read_config(base, format)
    stored = stored_tensors(base, weights_file(config, base))
    architecture = described(config, {unwrapped(name): each.shape for name, each in stored.items()}, format, base)
    family = FAMILIES[format]
    names = name_map(family, stored)
    found = _renamed(stored, names, base)
    tied = architecture.tie_word_embeddings and _tie(found, base)
    if adapter and EMBEDDING in found:
        merged = merge_adapter(found, tied, adapter, stored_tensors(location, ADAPTER_WEIGHTS), family)
        if base is location and includes_adapter(location, adapter, merged):
            say_once(f"The weights in {location} already include the adapter beside them, so it is not merged again.")
        else:
            target = "the weights beside it" if base is location else base
            say_once(f"Merging the LoRA adapter in {location} into {target}.")
            found, tied = merged, tied and _tie_merged(merged)
            architecture = architecture.model_copy(update={"vocab_size": found[EMBEDDING].shape[0]})
    architecture = architecture.model_copy(update={"tie_word_embeddings": tied})
    # Extra tensors and missing biases are allowed only where transformers shows what they should mean.
    strict = format != detect_format(config) or format in OWN_SCHEMAS
    plan = _checked(architecture, family.rearranged(architecture, found), names, base, strict)
    side_files = location if base is location else AdaptedFolder(location, base)
    return architecture, plan, side_files, _teacher(location, config, format, adapted=adapter is not None)


def read_config(location: Location, format: str | None) -> tuple[dict[str, Any], str]:
    """Return the config, and the format to read it in: `format` if given, or else the detected one."""
    if (path := location.file("config.json")) is None:
        raise UserError(f"{location} has no config.json, so it is not a model's folder.")
    config = read_json(path)
    format = format or detect_format(config)
    if config.get(OVERLAY_KEY):
        raise NoRecord(f"{location} is a hybrid that runs in its teacher's own class. {NEEDS_RECORD}")
    if not format:
        raise NoRecord(
            f"{location} has model_type '{config.get('model_type')}', and regraft has records only of "
            f"{', '.join(FAMILIES)}. {NEEDS_RECORD}"
        )
    return config, format


def described(config: Mapping[str, Any], shapes: Mapping[str, Shape], format: str, location: Location) -> Architecture:
    """Return the architecture that a config describes. Raise `NoRecord` if it is sound, but not one of ours."""
    try:
        with Document(config, f"{location}/config.json").blamed():
            return read_architecture(config, shapes, format)
    except UserError as error:
        # pydantic keeps only the text of a fault that is raised in a validator.
        raise (NoRecord(error) if NEEDS_RECORD in str(error) else error) from None


def _teacher(location: Location, config: Mapping[str, Any], format: str, adapted: bool) -> Teacher | None:
    """A source is its own teacher. One of our checkpoints names its teacher only if it has that model's weights."""
    if format != MODEL_TYPE:
        return Teacher.at(location, config)
    if adapted or not config.get(TEACHER_KEY):
        return None
    return parse_config(Teacher, config[TEACHER_KEY], f"{location}/config.json")


def weights_file(config: Mapping[str, Any], location: Location) -> str:
    """Return the name of the weights' file. If they are sharded, their index has this name too, before its ending."""
    named = config.get("transformers_weights")
    if named and not re.fullmatch(r"[^/]+\.safetensors(\.index\.json)?", str(named)):
        raise UserError(f"{location}/config.json: transformers_weights should name a safetensors file beside it.")
    return str(named or WEIGHTS_FILE).removesuffix(".index.json")


def _renamed(stored: Mapping[str, Stored], names: NameMap, location: Location) -> dict[str, Weight]:
    found: dict[str, Weight] = {}
    for name, tensor in stored.items():
        if name.endswith(".inv_freq"):  # older checkpoints store the rotary frequencies, which follow from the config
            continue
        twin = found.setdefault(our_name(names, name) or name, tensor)
        if twin is not tensor:
            raise UserError(f"{location} has both {_stored_name(twin)} and {name}, which are the same weight.")
    if moved := next((name for name in stored if our_name(names, name) != names.ours(name)), None):
        say_once(f"Reading {moved} as {names.theirs(our_name(names, moved) or moved)}, and others likewise.")
    return found


def _tie(found: dict[str, Weight], location: Location) -> bool:
    """Leave one table in `found`, and return True. If the two differ, keep both as transformers does."""
    head, table = found.get(HEAD), found.get(EMBEDDING)
    if isinstance(head, Stored) and isinstance(table, Stored):
        if {head.dtype, table.dtype} - RAW_DTYPES.keys() or head.ends() != table.ends():
            say_once(f"{location} ties its embeddings, but stores a head that differs, so both are kept.")
            return False
        found[EMBEDDING] = _TiedTable(table.shape, table.dtype, table.name, table.shard, table.offset, head)
    if head:
        found.setdefault(EMBEDDING, found.pop(HEAD))
    return True


def _tie_merged(merged: dict[str, Weight]) -> bool:
    """Leave one table in `merged`, unless the adapter has made the two differ. Return whether they are tied."""
    if merged[HEAD] != merged[EMBEDDING]:
        say_once("The adapter treats the embedding and the head separately, so they are no longer tied.")
        return False
    del merged[HEAD]
    return True


def _checked(
    architecture: Architecture, made: dict[str, Weight], names: NameMap, location: Location, strict: bool
) -> dict[str, Weight]:
    shapes = architecture.shapes()
    missing = [name for name in shapes if name not in made]
    theirs = [names.theirs(name) or name for name in missing]
    # GPTQ and AWQ store packed integers under other names, so their weights would only seem to be missing.
    for name, tensor in made.items():
        if tensor.dtype not in RAW_DTYPES and (name in shapes or name.endswith((".qweight", ".weight_packed"))):
            raise UserError(
                f"{location}: {_stored_name(tensor)} is {tensor.dtype}. These are quantised weights, but its "
                "config.json has no quantization_config by which to read them."
            )
    if missing and (strict or not all(name.endswith(".bias") for name in missing)):
        raise UserError(f"{location} lacks {listed(theirs)}, which its config calls for.")
    if missing:
        say_once(f"{location} lacks {listed(theirs)}. As in transformers, a missing bias is zero.")
        made |= {name: filled(shapes[name], made[EMBEDDING].dtype, 0.0) for name in missing}
    for name, shape in shapes.items():
        tensor = made[name]
        if tensor.shape != shape:
            raise UserError(
                f"{location}: {_stored_name(tensor)} has shape {list(tensor.shape)}, "
                f"but its config calls for {list(shape)}."
            )
    extra = [_stored_name(tensor) for name, tensor in made.items() if name not in shapes]
    if strict and (lost := [name for name in extra if not _OTHER_HEADS.match(unwrapped(name))]):
        raise UserError(f"{location} has {listed(lost)}, which its config does not call for and regraft would lose.")
    if extra:
        say_once(f"Left out {listed(extra)} of {location}, which its config does not call for.")
    return {name: made[name] for name in shapes}


def _stored_name(weight: Weight) -> str:
    return next(leaf.name for leaf in weight.leaves() if isinstance(leaf, Stored))


@dataclass(frozen=True)
class _TiedTable(Stored):
    """An embedding that is also stored as the head. The two are compared in full as they are read."""

    head: Stored

    def raw_rows(self, start: int, stop: int) -> np.ndarray:
        rows = super().raw_rows(start, stop)
        if self.head.shape != self.shape or self.head.raw_rows(start, stop).tobytes() != rows.tobytes():
            raise UserError(
                f"{self.shard.location} ties its embeddings, but {self.head.name} differs from {self.name}. "
                "To keep both, set tie_word_embeddings to false in its config.json."
            )
        return rows
