"""Finding a checkpoint, and its tensors. They are known from its headers and read by byte range."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np

from regraft.checkpoint.header import WEIGHTS_FILE, read_header
from regraft.checkpoint.location import Folder, Location, read_json
from regraft.errors import UserError, check_name
from regraft.plan.weight import RAW_DTYPES, Source, decode, is_finite

_SAMPLE_BYTES = 2**18


def locate(source: str | Path) -> Location:
    """Return the folder of this name if there is one, and otherwise the Hub's model `NAME` or `NAME@REVISION`."""
    check_name(path := Path(source).expanduser())
    if path.is_dir():
        check_name(path.resolve())
        return Folder(path)
    if path.exists():
        raise UserError(f"{source} is a file. Give the folder that holds config.json and the weights.")
    if path.is_absolute() or str(source).startswith("."):
        raise UserError(f"there is no folder {source}.")
    from regraft.checkpoint.hub import HubModel  # slow to import

    return HubModel(str(source))


@dataclass(frozen=True)
class Shard:
    location: Location
    name: str

    @cached_property
    def opened(self) -> tuple[Path, int]:
        """The local file, which is downloaded on first use, and the offset at which its tensors start."""
        path = self.location.file(self.name)
        if path is None:
            raise UserError(f"{self.name} has gone from {self.location}.")
        return path, read_header(path)[1]

    def span(self, start: int, size: int) -> bytes:
        """Return a few bytes of the tensors' data. A file on the Hub is not downloaded for this."""
        return self.location.span(self.name, self._header_size + start, size)

    @cached_property
    def _header_size(self) -> int:
        return 8 + int.from_bytes(self.location.span(self.name, 0, 8), "little")


@dataclass(frozen=True)
class Stored(Source):
    shard: Shard
    offset: int

    def raw_rows(self, start: int, stop: int) -> np.ndarray:
        # Not a memory map, whose pages would count against the process until the whole file was resident.
        rows = np.empty((stop - start, *self.shape[1:]), RAW_DTYPES[self.dtype])
        path, header_size = self.shard.opened
        with path.open("rb") as file:
            file.seek(header_size + self.offset + start * (self.nbytes // self.shape[0]))
            if file.readinto(rows.view(np.uint8).data) != rows.nbytes:
                raise UserError(f"{path} is truncated: it ends before tensor {self.name} does.")
        if not is_finite(rows, self.dtype):
            raise UserError(
                f"{self.shard.location}: tensor {self.name} in {self.shard.name} has values that are not finite. "
                "The file is damaged, or the training that wrote it diverged."
            )
        return rows

    def ends(self) -> list[bytes]:
        """Return its first and last 256 KiB, without downloading its file."""
        size = min(self.nbytes, _SAMPLE_BYTES)
        return [self.shard.span(self.offset, size), self.shard.span(self.offset + self.nbytes - size, size)]

    def first_rows(self) -> np.ndarray:
        """Return about 256 KiB of its first rows as float64, without downloading its file."""
        row_bytes = self.nbytes // self.shape[0]
        count = min(max(_SAMPLE_BYTES // row_bytes, 1), self.shape[0])
        raw = np.frombuffer(self.shard.span(self.offset, count * row_bytes), RAW_DTYPES[self.dtype])
        return decode(raw, self.dtype).astype(np.float64).reshape(count, *self.shape[1:])


def has_weights(folder: Folder, stem: str = r"(?!adapter_model|training_args).*") -> bool:
    """Whether the folder has weights in any format, in a file whose name fits the pattern `stem`."""
    return any(re.fullmatch(rf"{stem}\.(safetensors|bin|pth|gguf)", path.name) for path in folder.folder.iterdir())


def stored_tensors(location: Location, single: str = WEIGHTS_FILE) -> dict[str, Stored]:
    """Return every tensor, sharded or not. As in transformers, a single file wins over an index beside it."""
    if (entries := location.entries(single)) is not None:
        shards = {single: entries}
        homes = dict.fromkeys(entries, single)
    else:
        homes, shards = _read_index(location, single), {}
        for tensor, file in homes.items():
            if file not in shards:
                if (entries := location.entries(file)) is None:
                    raise UserError(f"{location} lacks {file}, where its index puts {tensor}.")
                shards[file] = entries
            if tensor not in shards[file]:
                raise UserError(f"{location}: tensor {tensor} is missing from {file}, where the index puts it.")
    tensors = {}
    for file, entries in shards.items():
        shard = Shard(location, file)
        for name, entry in entries.items():
            if homes.get(name, file) == file:
                tensors[name] = Stored(entry.shape, entry.dtype, name, shard, entry.start)
    return tensors


def file_tensors(path: Path) -> dict[str, Stored]:
    """Return the tensors of one local safetensors file."""
    shard = Shard(Folder(path.parent), path.name)
    entries = read_header(path)[0].items()
    return {name: Stored(entry.shape, entry.dtype, name, shard, entry.start) for name, entry in entries}


def _read_index(location: Location, single: str) -> dict[str, str]:
    path = location.file(f"{single}.index.json")
    if path is None:
        raise UserError(
            f"{location} has neither {single} nor {single}.index.json. regraft reads only safetensors, since a .bin "
            "file can run code. To convert one that you trust, load it in transformers and call save_pretrained."
        )
    homes = read_json(path).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(file, str) for file in homes.values()):
        raise UserError(f"{path} should have a weight_map from tensor names to file names.")
    for tensor, file in homes.items():
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
            raise UserError(f"{path} puts {tensor} in {file}, which is outside its folder.")
    return homes
