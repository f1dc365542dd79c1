"""A model that has no family's record, as a blueprint: its own files, untouched, and a plan for its caches alone."""

import hashlib
import json
import math
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from regraft.checkpoint.chat_templates import write_templates
from regraft.checkpoint.digest import file_digest
from regraft.checkpoint.header import OVERLAY_KEY
from regraft.checkpoint.location import Location, read_json
from regraft.checkpoint.reader import Shard
from regraft.checkpoint.side_files import QUANTISATION_FILES, SIDE_FILES, copy_side_files, without_local_settings
from regraft.checkpoint.writer import MAX_SHARD_SIZE, check_space, write_json
from regraft.errors import UserError
from regraft.mixers.attention.cache_spec import unfitted_weights
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.spec import MixerSpec
from regraft.model.device import dtype_name
from regraft.plan.ranges import parse_disjoint_ranges
from regraft.plan.weight import RAW_DTYPES, Weight
from regraft.schema import Settings, as_document, under, validated
from regraft.stock.architecture import StockArchitecture, attention_of
from regraft.stock.attach import check_fit
from regraft.stock.loading import read_config, tensors_of
from regraft.stock.shim import SHIM_FILE, SHIM_TEXT, config_keys
from regraft.stock.survey import survey
from regraft.surgery.blocks import prefixed
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.overlay import OVERLAY_FOLDER, Overlay
from regraft.surgery.parts import mixer_name
from regraft.surgery.source import weights_file
from regraft.surgery.teacher import Teacher
from regraft.terminal import progress


@dataclass(frozen=True)
class StockFiles:
    """A checkpoint that only its own class reads."""

    config: Mapping[str, Any]
    """config.json, without what an overlay adds to it or what names another machine's files."""
    sizes: Mapping[Shard, int]
    """The bytes of the tensors in each file. It is empty if only the config is at hand."""

    def digest(self, of_file: Callable[[Path], str] = file_digest) -> str:
        files = sorted(of_file(shard.opened[0]) for shard in self.sizes)
        return hashlib.sha256(json.dumps([self.config, files], sort_keys=True).encode()).hexdigest()

    def same_as(self, other: "StockFiles") -> bool:
        """Whether the two hold the same model. Files are read only if their names and sizes leave that open."""
        if self.config != other.config or sorted(self.sizes.values()) != sorted(other.sizes.values()):
            return False
        return self.sizes == other.sizes or self.digest() == other.digest()


@dataclass(frozen=True, repr=False, kw_only=True)
class StockBlueprint(Blueprint):
    architecture: StockArchitecture
    files: StockFiles
    stated_dtype: str
    hybrid_keys: Mapping[str, Any]
    """What config.json gains beside an overlay."""

    @classmethod
    def at(cls, location: Location, with_weights: bool = True, overlay: Overlay | None = None) -> Self:
        """Open a teacher or a hybrid, from its config and, `with_weights`, its headers. `overlay` replaces its own."""
        config = read_config(location)
        stated = read_json(location.folder / "config.json")
        text = config.get_text_config(decoder=True)
        architecture = StockArchitecture.of(survey(config), config)
        plain = {key: value for key, value in without_local_settings(stated).items() if key != OVERLAY_KEY}
        model = cls(
            architecture=architecture,
            plan={},
            location=location,
            teacher=Teacher.at(location, {"model_type": architecture.survey.model_type}),
            files=StockFiles(plain, _file_sizes(location, architecture) if with_weights else {}),
            stated_dtype=dtype_name(config.dtype or text.dtype or torch.bfloat16),
            hybrid_keys=config_keys(config),
        )
        if overlay is not None:
            return model._with_overlay(overlay)
        if not stated.get(OVERLAY_KEY):
            return model
        overlay = Overlay.at(location)
        teacher = Teacher(**overlay.teacher.model_dump(include=set(Teacher.model_fields)))
        return replace(model._with_overlay(overlay), teacher=teacher)

    @property
    def dtype(self) -> str:
        return self.stated_dtype if self.stated_dtype in RAW_DTYPES else "bfloat16"

    @property
    def inputs(self) -> list[Path]:
        return [self.folder] if self.files.sizes else []

    @property
    def sources(self) -> set[str]:
        """The files of weights."""
        return {shard.name for shard in self.files.sizes}

    @property
    def nbytes(self) -> int:
        if self.files.sizes:
            return sum(self.files.sizes.values()) + super().nbytes
        architecture, itemsize = self.architecture, self.itemsize
        # Quantisers leave the embeddings, the head and any tower as they are.
        tables = (1 if architecture.tie_word_embeddings else 2) * architecture.vocab_size
        in_layers = max(architecture.survey.text_parameters - tables * architecture.hidden_size, 0)
        saved = in_layers * (itemsize - architecture.weight_bits / 8) if architecture.weight_bits else 0
        return round(architecture.parameters * itemsize - saved) + super().nbytes

    def _with_overlay(self, overlay: Overlay) -> Self:
        """Return this teacher with the overlay's caches."""
        surveyed = self.architecture.survey
        check_fit(overlay, surveyed)
        mixers = self.architecture.mixers
        for layer, spec in overlay.layers.items():
            attention = attention_of(surveyed.layers[layer])
            mixers[layer] = attention.model_copy(update={"cache": spec.cache, "window_size": None})
        teacher = self.teacher and self.teacher.model_copy(update={"window": overlay.teacher.window})
        return replace(self, architecture=self.architecture.with_mixers(mixers), plan=overlay.plan, teacher=teacher)

    def apply(self, surgery: Settings, seed: int = 0) -> Self:
        """Give numbered layers a compressed cache. Any other surgery is refused."""
        document, mixers = as_document(surgery, "surgery"), self.architecture.mixers
        layers = document.data.get("decoder", {}).get("layers", {})
        if document.data != {"decoder": {"layers": layers}}:
            raise self.needs_record()
        with document.blamed(), under("decoder", "layers"):
            for key, numbers in parse_disjoint_ranges(layers, len(mixers)).items():
                for layer in numbers:
                    mixers[layer] = self._with_cache(mixers[layer], layers[key])
        unfitted: dict[str, Weight] = {}
        for layer, spec in enumerate(mixers):
            unfitted |= prefixed(f"{mixer_name(layer)}.", unfitted_weights(spec.shapes(self.architecture.hidden_size)))
        return self.changed(self.architecture.with_mixers(mixers), unfitted | dict(self.plan))

    def fingerprint(self, of_file: Callable[[Path], str] = file_digest) -> str:
        digest = hashlib.sha256(self.files.digest(of_file).encode())
        for layer, spec in enumerate(self.architecture.mixers):
            if isinstance(spec, AttentionSpec) and spec.cache:
                digest.update(f"{layer} {spec.cache.model_dump_json()}".encode())
        for name in sorted(self.plan):
            digest.update(self.read(name).tobytes())
        return digest.hexdigest()[:16]

    def write_into(
        self, folder: Path, max_shard_size: int = MAX_SHARD_SIZE, config: Mapping[str, Any] | None = None
    ) -> None:
        """Copy the teacher's files, and add the overlay and the shim that attaches it."""
        overlay, total = Overlay.of(self), sum(self.files.sizes.values())
        check_space(folder, total)
        for name in QUANTISATION_FILES:
            if (path := self.folder / name).is_file():
                write_json(folder / name, without_local_settings(read_json(path)))
        copy_side_files(self.folder, folder, SIDE_FILES, same_class=True)
        if self.chat_templates:
            write_templates(folder, self.chat_templates)
        with progress("Writing", len(self.files.sizes), "files") as bar:
            for shard in self.files.sizes:
                (folder / shard.name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(shard.opened[0], folder / shard.name)
                bar.advance()
        single = weights_file(self.files.config, self.location)
        if self.sources != {single} and (index := self.location.file(f"{single}.index.json")):
            shutil.copyfile(index, folder / index.name)
        overlay.write(folder / OVERLAY_FOLDER)
        write_json(folder / "config.json", {**self.files.config, **self.hybrid_keys})
        (folder / SHIM_FILE).write_text(SHIM_TEXT)

    def _with_cache(self, spec: MixerSpec, change: Mapping[str, Any]) -> AttentionSpec:
        fields = {key: value for key, value in change.get("mixer", {}).items() if value is not None}
        if set(change) != {"mixer"} or set(fields) != {"cache"} or not isinstance(spec, AttentionSpec):
            raise self.needs_record()
        return validated(AttentionSpec, spec.changed(change["mixer"]))


def _file_sizes(location: Location, architecture: StockArchitecture) -> dict[Shard, int]:
    tensors = tensors_of(location).values()
    stored = sum(math.prod(tensor.shape) for tensor in tensors)
    if not architecture.weight_bits and stored < architecture.survey.text_parameters:
        raise UserError(
            f"{location} has {stored:,} weights, but its config calls for {architecture.survey.text_parameters:,}."
        )
    shards = dict.fromkeys(tensor.shard for tensor in tensors)
    return {shard: max(entry.stop for entry in (location.entries(shard.name) or {}).values()) for shard in shards}
