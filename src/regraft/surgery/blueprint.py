"""A model as an architecture and a plan for its tensors. No weights are read until they are needed."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from regraft.checkpoint.chat_templates import write_templates
from regraft.checkpoint.digest import file_digest
from regraft.checkpoint.location import Location
from regraft.checkpoint.output import staged
from regraft.checkpoint.reader import Stored, locate
from regraft.checkpoint.side_files import (
    GENERATION_CONFIG,
    TOKEN_IDS,
    copy_side_files,
    read_generation_config,
    without_local_settings,
    write_shim,
)
from regraft.checkpoint.writer import MAX_SHARD_SIZE, write_json, write_weights
from regraft.mixers.attention.cache_spec import CACHE_SCORER, CACHE_TENSORS, VALUE_MEAN
from regraft.mixers.attention.spec import SCORER, AttentionSpec
from regraft.mixers.per_head.spec import PerHeadSpec
from regraft.mixers.spec import MixerSpec
from regraft.mixers.stochastic.spec import StochasticSpec
from regraft.plan.initialiser import Drawn
from regraft.plan.ranges import format_ranges
from regraft.plan.tree import format_tree
from regraft.plan.weight import RAW_DTYPES, Weight
from regraft.schema import Settings, as_document
from regraft.surgery.architecture import EMBEDDING, Architecture
from regraft.surgery.blocks import within
from regraft.surgery.families.family import NEEDS_RECORD, NoRecord
from regraft.surgery.operation import operate
from regraft.surgery.source import read_source
from regraft.surgery.teacher import TEACHER_KEY, Teacher


@dataclass(frozen=True, repr=False)
class Blueprint:
    """An architecture, and a plan that makes each of its tensors from the files at `location`."""

    architecture: Architecture
    plan: Mapping[str, Weight]
    location: Location
    teacher: Teacher | None = None
    """The model that it was made from, as long as it differs from that by no more than compressed caches."""
    chat_templates: Mapping[str, str] | None = None
    """Templates, by name, that replace those at `location`. `with_template_options` sets them."""
    token_ids: Mapping[str, Any] = field(default_factory=dict)
    """The special tokens' ids that surgeries have changed. They replace those in the generation config."""

    def __repr__(self) -> str:
        return f"<Blueprint from {self.location}: {self.architecture.decoder.num_blocks} layers, {self.dtype}>"

    @property
    def folder(self) -> Path:
        """A local folder with the source's tokenizer and other side files."""
        return self.location.folder

    @property
    def inputs(self) -> list[Path]:
        """The folders that it is read from, which no output may change. An adapter and its base are two."""
        folders = {leaf.shard.location.folder for leaf in self._stored()}
        return [self.folder, *folders] if folders else []

    @property
    def generation_config(self) -> dict[str, Any]:
        """The model's sampling settings and special tokens, under the keys of generation_config.json."""
        stated = self.architecture.model_dump(include=set(TOKEN_IDS))
        settings = {key: value for key, value in read_generation_config(self.folder).items() if value is not None}
        return {key: value for key, value in {**stated, **settings, **self.token_ids}.items() if value is not None}

    @property
    def effective_architecture(self) -> Architecture:
        """The architecture as it behaves, for showing to a user. A scorer of zeros makes a plain window."""
        mixers = [
            _effective(mixer, within(f"model.decoder.blocks.{layer}.mixer.", self.plan))
            for layer, mixer in enumerate(self.architecture.mixers)
        ]
        return self.architecture.with_mixers(mixers).model_copy(update={"placements": self.architecture.placements})

    @property
    def unfitted_caches(self) -> list[int]:
        """The layers that have a compressed cache whose tensors are still as surgery made them."""
        homes = (name.removesuffix(CACHE_SCORER) for name in self.plan if name.endswith(f".{CACHE_SCORER}"))
        unfitted = [
            home for home in homes if all(_is_zero(self.plan[home + own]) for own in (CACHE_SCORER, VALUE_MEAN))
        ]
        return sorted({int(home.removeprefix("model.decoder.blocks.").partition(".")[0]) for home in unfitted})

    @property
    def dtype(self) -> str:
        return self.plan[EMBEDDING].dtype

    @property
    def itemsize(self) -> int:
        return RAW_DTYPES[self.dtype].itemsize

    @property
    def names(self) -> list[str]:
        """Our name for each tensor. A tied head is not among them."""
        return list(self.plan)

    @property
    def sources(self) -> set[str]:
        """The source's name for each of its tensors that the plan reads."""
        return {leaf.name for leaf in self._stored()}

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.plan.values())

    def read(self, name: str) -> np.ndarray:
        return self.plan[name].read()

    def apply(self, surgery: Settings, seed: int = 0) -> "Blueprint":
        """Return the model after a surgery, which is a mapping or a YAML file. No weights are read."""
        document = as_document(surgery, "surgery")
        with document.blamed():
            architecture, plan = operate(self.architecture, self.plan, document.data, seed)
        token_ids = dict(self.token_ids)
        for key in TOKEN_IDS:
            if getattr(architecture, key) != getattr(self.architecture, key):
                token_ids[key] = getattr(architecture, key)
        return self.changed(architecture, plan, token_ids=token_ids)

    def changed(self, architecture: Architecture, plan: Mapping[str, Weight], **others: Any) -> Self:
        """Return the model with this architecture and plan. It keeps its `teacher` if only caches have changed."""
        same_weights = _beside_caches(plan) == _beside_caches(self.plan)
        teacher = self.teacher if same_weights and architecture.only_caches_differ(self.architecture) else None
        if teacher is not None:
            pairs = zip(self.architecture.attentions, architecture.attentions, strict=True)
            windows = [old.window_size for old, new in pairs if new.cache] + [teacher.window]
            binding = [window for window in windows if window and window < architecture.context_limit]
            teacher = teacher.model_copy(update={"window": min(binding, default=None)})
        return replace(self, architecture=architecture, plan=plan, teacher=teacher, **others)

    def needs_record(self) -> NoRecord:
        """Return the refusal of work that a model which runs in its stock class cannot take."""
        what = "quantised weights" if self.architecture.weight_bits else self.architecture.stock_class
        return NoRecord(f"regraft has no record of {what}, so {self.location} runs in its own class. {NEEDS_RECORD}")

    def layer_map(self) -> str:
        """Return, as text, which mixer each layer has."""
        effective = self.effective_architecture
        lines = [effective.layer_map()]
        if effective.mixers != self.architecture.mixers:
            lines.append(
                "Until `regraft distill` fits their scorers, kept tokens only lengthen their window, as shown."
            )
        if unfitted := self.unfitted_caches:
            lines.append(describe_unfitted(unfitted))
        return "\n".join(lines)

    def tree(self) -> str:
        return format_tree(self.plan)

    def fingerprint(self, of_file: Callable[[Path], str] = file_digest) -> str:
        """Return a digest of the config, the plan and the source files. `of_file` gives a file's own digest."""
        digest = hashlib.sha256(json.dumps(self.architecture.to_config(), sort_keys=True).encode())
        for weight in self.plan.values():
            digest.update(f"{weight} {weight.dtype}".encode())
            for leaf in weight.leaves():
                if isinstance(leaf, Stored):
                    digest.update(f"{leaf.name} {of_file(leaf.shard.opened[0])}".encode())
                elif isinstance(leaf, Drawn):
                    digest.update(str(leaf.seed).encode())
        return digest.hexdigest()[:16]

    def write(self, out: str | Path, overwrite: bool = False, max_shard_size: int = MAX_SHARD_SIZE) -> None:
        """Run the plan in one pass, holding a few megabytes at a time."""
        with staged(out, overwrite, self.inputs) as folder:
            self.write_into(folder, max_shard_size)

    def write_into(
        self, folder: Path, max_shard_size: int = MAX_SHARD_SIZE, config: Mapping[str, Any] | None = None
    ) -> None:
        """Write the checkpoint into an existing folder. An export passes the `config` of its own format."""
        copy_side_files(self.folder, folder)
        if self.chat_templates:
            write_templates(folder, self.chat_templates)
        if self.token_ids:
            write_json(folder / GENERATION_CONFIG, without_local_settings(self.generation_config))
        write_weights(folder, self.plan, max_shard_size)
        write_json(folder / "config.json", config or self._config())
        if config is None:
            write_shim(folder)

    def _config(self) -> dict[str, Any]:
        config = self.architecture.to_config() | {"dtype": self.dtype}
        if self.teacher and any(spec.cache for spec in self.architecture.attentions):
            config[TEACHER_KEY] = self.teacher.model_dump(exclude_none=True)
        return config

    def _stored(self) -> Iterator[Stored]:
        return (leaf for weight in self.plan.values() for leaf in weight.leaves() if isinstance(leaf, Stored))


def describe_unfitted(layers: Sequence[int]) -> str:
    return (
        f"The cache is not fitted in layers [{format_ranges(layers)}]: it keeps each block's latest tokens, and rounds "
        "them less well. `regraft distill` fits it."
    )


def _beside_caches(plan: Mapping[str, Weight]) -> dict[str, Weight]:
    return {name: weight for name, weight in plan.items() if not name.endswith(CACHE_TENSORS)}


def _effective(spec: MixerSpec, weights: Mapping[str, Weight]) -> MixerSpec:
    if isinstance(spec, StochasticSpec):
        choices = {name: _effective(each, within(spec.prefix(name), weights)) for name, each in spec.mixers.items()}
        return spec.model_copy(update={"mixers": choices})
    if isinstance(spec, PerHeadSpec):
        groups = {
            heads: _effective(each, within(spec.group_prefix(index), weights))
            for index, (heads, each) in enumerate(spec.kv_heads.items())
        }
        return spec.model_copy(update={"kv_heads": groups})
    if isinstance(spec, AttentionSpec) and spec.window_size and spec.kept_tokens and _is_zero(weights[SCORER]):
        plain = {"window_size": spec.window_size + spec.kept_tokens, "kept_tokens": None, "half_life": None}
        return spec.model_copy(update=plain)
    return spec


def _is_zero(weight: Weight) -> bool:
    """Whether a small tensor is all zeros. A file on the Hub is not downloaded for this."""
    return not any((leaf.first_rows() if isinstance(leaf, Stored) else leaf.read()).any() for leaf in weight.leaves())


ModelSource = str | Path | Blueprint


def as_blueprint(source: ModelSource) -> Blueprint:
    return source if isinstance(source, Blueprint) else open_model(source)


def open_model(source: str | Path, format: str | None = None) -> Blueprint:
    """Open the model in a folder or on the Hub, reading only its config and headers. `format` is detected if None."""
    return Blueprint(*read_source(locate(source), format))
