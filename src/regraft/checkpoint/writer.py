"""Sharded safetensors, streamed: the headers are written from shapes, and then the bytes as they come."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from regraft.checkpoint.header import INDEX_FILE, WEIGHTS_FILE, Entry, encode_header
from regraft.plan.dtypes import RAW_DTYPES
from regraft.plan.weight import Shape

MAX_SHARD_SIZE = 5 * 2**30
_FLUSH_BYTES = 32 * 2**20

Layout = Mapping[str, tuple[Shape, str]]


def write_tensors(
    folder: Path, layout: Layout, read: Callable[[str], np.ndarray], max_shard_size: int = MAX_SHARD_SIZE
) -> None:
    """Write the tensors that `layout` gives a shape and dtype. `read` is called once for each, in that order."""

    def whole(name: str) -> list[np.ndarray]:
        array = read(name)
        return [array.view(RAW_DTYPES["bfloat16"]) if array.dtype.name == "bfloat16" else array]

    write_blocks(folder, layout, whole, max_shard_size)


def write_blocks(
    folder: Path, layout: Layout, read: Callable[[str], Iterable[np.ndarray]], max_shard_size: int = MAX_SHARD_SIZE
) -> None:
    """As `write_tensors`, with each tensor read as consecutive raw blocks of rows."""
    sizes = {name: math.prod(shape) * RAW_DTYPES[dtype].itemsize for name, (shape, dtype) in layout.items()}
    shards = _sharded(sizes, max_shard_size)
    for file_name, names in shards.items():
        entries, end = {}, 0
        for name in sorted(names, key=lambda name: -RAW_DTYPES[layout[name][1]].itemsize):  # keeps every tensor aligned
            entries[name] = Entry(*layout[name], end, end + sizes[name])
            end += sizes[name]
        with (folder / file_name).open("wb") as file:
            header_size = unflushed = file.write(encode_header(entries))
            for name in names:
                shape, dtype, start, stop = entries[name]
                file.seek(header_size + start)
                for block in read(name):
                    if block.shape[1:] != tuple(shape[1:]) or block.dtype != RAW_DTYPES[dtype]:
                        raise ValueError(f"{name} should be {dtype} {shape}, not {block.dtype} {block.shape}")
                    unflushed += file.write(np.ascontiguousarray(block).view(np.uint8).data)
                    if unflushed > _FLUSH_BYTES:
                        _start_flushing(file)
                        unflushed = 0
                if file.tell() != header_size + stop:
                    raise ValueError(f"{name} should have {shape[0]} rows")
    if len(shards) > 1:
        homes = {name: file_name for file_name, names in shards.items() for name in names}
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": homes})


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _start_flushing(file: BinaryIO) -> None:
    """Keep the disk busy while the next blocks are made, and let go of the pages that have reached it."""
    if sys.platform == "linux":
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _sharded(sizes: Mapping[str, int], limit: int) -> dict[str, list[str]]:
    """The tensors of each file. One that is over the limit has a file to itself."""
    groups: list[list[str]] = [[]]
    filled = 0
    for name, size in sizes.items():
        if groups[-1] and filled + size > limit:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += size
    if len(groups) == 1:
        return {WEIGHTS_FILE: groups[0]}
    return {f"model-{n:05}-of-{len(groups):05}.safetensors": names for n, names in enumerate(groups, 1)}
