"""An overlay: all that a default hybrid adds to its teacher. That is each layer's cache layout and fitted tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from regraft.checkpoint.header import OVERLAY_CONFIG, OVERLAY_KEY
from regraft.checkpoint.location import Location, read_json
from regraft.checkpoint.reader import Shard, Stored, locate
from regraft.checkpoint.side_files import REPORT
from regraft.checkpoint.writer import write_json, write_tensors
from regraft.errors import UserError
from regraft.mixers.attention.cache_spec import CACHE_TENSORS, CacheSpec
from regraft.mixers.attention.spec import AttentionSpec
from regraft.plan.weight import Shape, Weight
from regraft.schema import Count, Invalid, Size, Strict, parse_config
from regraft.surgery.architecture import MODEL_TYPE
from regraft.surgery.blueprint import Blueprint, describe_unfitted
from regraft.surgery.parts import mixer_name
from regraft.surgery.source import read_source
from regraft.surgery.teacher import Teacher

OVERLAY_WEIGHTS = "overlay.safetensors"
OVERLAY_FOLDER = "overlay"


class OverlaidModel(Teacher):
    """The teacher, with the sizes that any copy of it must share."""

    layers: Size
    hidden_size: Size
    vocab_size: Size


class OverlayLayer(Strict):
    heads: Size
    """Query heads. The cache has an entry for each KV head."""
    head_size: Size
    cache: CacheSpec


class _Config(Strict):
    format_version: Literal[1] = 1
    teacher: OverlaidModel
    context: Size | None = None
    layers: dict[Count, OverlayLayer]

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if not self.layers or max(self.layers) >= self.teacher.layers:
            raise Invalid(f"should have some of the layers 0 to {self.teacher.layers - 1}.", "layers")
        return self

    def shapes(self) -> dict[str, Shape]:
        return {
            _stored_name(layer, name): shape
            for layer, spec in self.layers.items()
            for name, shape in spec.cache.shapes(self.teacher.hidden_size, spec.head_size).items()
        }


@dataclass(frozen=True)
class Overlay:
    teacher: OverlaidModel
    layers: Mapping[int, OverlayLayer]
    weights: Mapping[str, Weight]
    """By their names in overlay.safetensors, such as `layers.3.cache.scorer`."""
    context: int | None = None
    """The length that it was planned for, if that is known. It works at any."""

    @classmethod
    def read(cls, source: str | Path) -> Self:
        """Read an overlay's folder or Hub id, or take the overlay of a whole hybrid."""
        return cls.at(locate(source))

    @classmethod
    def at(cls, location: Location) -> Self:
        if location.file(OVERLAY_CONFIG):
            return cls._from_files(location, "")
        path = location.file("config.json")
        config = read_json(path) if path else {}
        if config.get(OVERLAY_KEY):
            overlay = cls._from_files(location, f"{OVERLAY_FOLDER}/")
        elif config.get("model_type") == MODEL_TYPE:
            overlay = cls.of(Blueprint(*read_source(location, None)))
        else:
            raise UserError(f"{location} is neither an overlay nor a hybrid. `regraft retrofit` makes one.")
        return replace(overlay, context=overlay.context or _reported_context(location))

    @classmethod
    def of(cls, hybrid: Blueprint) -> Self:
        architecture = hybrid.architecture
        layers = {
            layer: OverlayLayer(heads=spec.heads, head_size=spec.head_size, cache=spec.cache)
            for layer, spec in enumerate(architecture.mixers)
            if isinstance(spec, AttentionSpec) and spec.cache
        }
        if not layers:
            raise UserError(f"{hybrid.location} has no compressed cache, and an overlay holds nothing else.")
        if hybrid.teacher is None:
            raise UserError(
                f"{hybrid.location} has been trained, saved again or given other mixers, so it differs from its "
                "teacher by more than an overlay. The default `regraft retrofit` changes only the cache."
            )
        if hybrid.unfitted_caches:
            raise UserError(describe_unfitted(hybrid.unfitted_caches))
        teacher = OverlaidModel(
            **dict(hybrid.teacher),
            layers=len(architecture.mixers),
            hidden_size=architecture.hidden_size,
            vocab_size=architecture.vocab_size,
        )
        names = [(layer, name) for layer in layers for name in CACHE_TENSORS]
        weights = {_stored_name(layer, name): hybrid.plan[f"{mixer_name(layer)}.{name}"] for layer, name in names}
        return cls(teacher, layers, weights)

    @property
    def plan(self) -> dict[str, Weight]:
        """The tensors, under the names that a blueprint has for them."""
        names = [(layer, name) for layer in self.layers for name in CACHE_TENSORS]
        return {f"{mixer_name(layer)}.{name}": self.weights[_stored_name(layer, name)] for layer, name in names}

    def tensors(self, layer: int) -> dict[str, np.ndarray]:
        """Return one layer's tensors in float32, under the names that `CompressedCache` has for them."""
        read = {name: self.weights[_stored_name(layer, name)].read() for name in CACHE_TENSORS}
        return {name.removeprefix("cache."): values.astype(np.float32) for name, values in read.items()}

    def write(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        config = _Config(teacher=self.teacher, context=self.context, layers=dict(self.layers))
        write_json(folder / OVERLAY_CONFIG, config.model_dump(mode="json"))
        write_tensors(folder / OVERLAY_WEIGHTS, self.weights)

    @classmethod
    def _from_files(cls, location: Location, prefix: str) -> Self:
        config_name, weights_name = prefix + OVERLAY_CONFIG, prefix + OVERLAY_WEIGHTS
        path, entries = location.file(config_name), location.entries(weights_name)
        if path is None or entries is None:
            raise UserError(f"{location} lacks {weights_name if path else config_name}.")
        fields = read_json(path)
        if fields.get("format_version", 1) != 1:
            raise UserError(f"{location} has an overlay of format_version {fields['format_version']}. Upgrade regraft.")
        config = parse_config(_Config, fields, f"{location}/{config_name}")
        shard, weights = Shard(location, weights_name), dict[str, Weight]()
        for name, shape in config.shapes().items():
            entry = entries.get(name)
            if entry is None or (entry.shape, entry.dtype) != (shape, "float32"):
                raise UserError(f"{location}/{weights_name} should have {name}, in float32 of shape {list(shape)}.")
            weights[name] = Stored(shape, entry.dtype, name, shard, entry.start)
        return cls(config.teacher, config.layers, weights, config.context)


def _reported_context(hybrid: Location) -> int | None:
    path = hybrid.folder / REPORT
    return read_json(path).get("goal", {}).get("context") if path.is_file() else None


def _stored_name(layer: int, name: str) -> str:
    return f"layers.{layer}.{name}"
