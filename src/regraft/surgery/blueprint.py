"""A model that is described but not read."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from regraft.checkpoint.chat_templates import write_templates
from regraft.checkpoint.digest import Fingerprint, file_digest
from regraft.checkpoint.location import Location, locate
from regraft.checkpoint.output import staged
from regraft.checkpoint.reader import Shard, Stored
from regraft.checkpoint.side_files import copy_side_files, write_shim
from regraft.checkpoint.writer import MAX_SHARD_SIZE, write_json, write_weights
from regraft.plan.initialiser import Drawn
from regraft.plan.tree import format_tree
from regraft.plan.weight import Weight
from regraft.schema import Settings, as_document
from regraft.surgery.architecture import EMBEDDING, Architecture
from regraft.surgery.operation import operate
from regraft.surgery.source import read_source


@dataclass(frozen=True, repr=False)
class Blueprint:
    """An architecture, and a plan that makes each of its tensors from the files at `location`."""

    architecture: Architecture
    plan: Mapping[str, Weight]
    location: Location
    chat_templates: Mapping[str, str] | None = None
    """Templates, by name, that replace those at `location`. `with_template_options` sets them."""

    def __repr__(self) -> str:
        return f"<Blueprint from {self.location}: {self.architecture.decoder.num_blocks} layers, {self.dtype}>"

    @property
    def folder(self) -> Path:
        """A local folder with the source's tokenizer and other side files."""
        return self.location.folder

    @property
    def inputs(self) -> list[Path]:
        """The folders that it is read from, which no output may change. An adapter and its base are two."""
        return [self.folder, *{leaf.shard.location.folder for leaf in self._stored()}]

    @property
    def dtype(self) -> str:
        return self.plan[EMBEDDING].dtype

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
        """The model after a surgery, given as a mapping or a YAML file. Nothing is read."""
        document = as_document(surgery, "surgery")
        with document.blamed():
            architecture, plan = operate(self.architecture, self.plan, document.data, seed)
        return replace(self, architecture=architecture, plan=plan)

    def tree(self) -> str:
        return format_tree(self.plan)

    def fingerprint(self) -> Fingerprint:
        """Of the config, the plan and the source files. Version 1 knew a file by its size and time."""

        def digest(version: Callable[[Shard], str]) -> str:
            digest = hashlib.sha256(json.dumps(self.architecture.to_config(), sort_keys=True).encode())
            for weight in self.plan.values():
                digest.update(f"{weight} {weight.dtype}".encode())
                for leaf in weight.leaves():
                    if isinstance(leaf, Stored):
                        digest.update(f"{leaf.name} {version(leaf.shard)}".encode())
                    elif isinstance(leaf, Drawn):
                        digest.update(str(leaf.seed).encode())
            return digest.hexdigest()[:16]

        return Fingerprint(
            digest(lambda shard: file_digest(shard.opened[0])), digest(lambda shard: shard.location.version(shard.name))
        )

    def write(self, out: str | Path, overwrite: bool = False, max_shard_size: int = MAX_SHARD_SIZE) -> None:
        """Run the plan in one pass, holding a few megabytes at a time."""
        with staged(out, overwrite, self.inputs) as folder:
            self.write_into(folder, max_shard_size)

    def write_into(
        self, folder: Path, max_shard_size: int = MAX_SHARD_SIZE, config: Mapping[str, Any] | None = None
    ) -> None:
        """Fill a folder that exists with the checkpoint. `config` is that of another format, for an export."""
        copy_side_files(self.folder, folder)
        if self.chat_templates:
            write_templates(folder, self.chat_templates)
        write_weights(folder, self.plan, max_shard_size)
        write_json(folder / "config.json", config or self.architecture.to_config() | {"dtype": self.dtype})
        if config is None:
            write_shim(folder)

    def _stored(self) -> Iterator[Stored]:
        return (leaf for weight in self.plan.values() for leaf in weight.leaves() if isinstance(leaf, Stored))


ModelSource = str | Path | Blueprint


def as_blueprint(source: ModelSource) -> Blueprint:
    return source if isinstance(source, Blueprint) else open_model(source)


def open_model(source: str | Path, format: str | None = None) -> Blueprint:
    """The model in a folder or on the Hub, from its config and headers alone. `format` is detected by default."""
    return Blueprint(*read_source(locate(source), format))
