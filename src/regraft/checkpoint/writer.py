"""Sharded safetensors, streamed: the headers are written from shapes, and then the bytes as they come."""

import errno
import json
import math
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from regraft.checkpoint.header import INDEX_FILE, WEIGHTS_FILE, Entry, encode_header
from regraft.checkpoint.sizes import format_size
from regraft.plan.weight import RAW_DTYPES, Weight
from regraft.terminal import progress

MAX_SHARD_SIZE = 5 * 2**30
_FLUSH_BYTES = 32 * 2**20


def write_weights(folder: Path, plan: Mapping[str, Weight], max_shard_size: int = MAX_SHARD_SIZE) -> None:
    """Write the plan's tensors as safetensors. Each is read once, in the plan's order, a block of rows at a time."""
    sizes = {name: weight.nbytes for name, weight in plan.items()}
    check_space(folder, sum(sizes.values()))
    shards, written = _sharded(sizes, max_shard_size), 0
    with progress("Writing", math.ceil(sum(sizes.values()) / 1e6), "MB") as bar:
        for file_name, names in shards.items():
            for size in _write_shard(folder / file_name, {name: plan[name] for name in names}):
                written += size
                bar.reach(math.ceil(written / 1e6))
    if len(shards) > 1:
        homes = {name: file_name for file_name, names in shards.items() for name in names}
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": homes})


def write_tensors(path: Path, plan: Mapping[str, Weight]) -> None:
    """Write a few small tensors as one safetensors file."""
    for _ in _write_shard(path, plan):
        pass


def check_space(folder: Path, size: int) -> None:
    """Fail as a full disk would, but before `size` bytes are written into `folder`."""
    free = shutil.disk_usage(folder).free
    if free < size:
        raise OSError(errno.ENOSPC, f"it needs {format_size(size)}, and {format_size(free)} is free")


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _write_shard(path: Path, plan: Mapping[str, Weight]) -> Iterator[int]:
    """Write one file, and yield the size of each block as it is written."""
    entries, end = {}, 0
    for name, weight in sorted(plan.items(), key=lambda item: -RAW_DTYPES[item[1].dtype].itemsize):  # keeps all aligned
        entries[name] = Entry(weight.shape, weight.dtype, end, end + weight.nbytes)
        end += weight.nbytes
    with path.open("wb") as file:
        header_size = unflushed = file.write(encode_header(entries))
        for name, weight in plan.items():
            shape, dtype, start, stop = entries[name]
            file.seek(header_size + start)
            for block in weight.raw_blocks():
                if block.shape[1:] != tuple(shape[1:]) or block.dtype != RAW_DTYPES[dtype]:
                    raise ValueError(f"{name} should be {dtype} {shape}, not {block.dtype} {block.shape}")
                unflushed += file.write(np.ascontiguousarray(block).view(np.uint8).data)
                if unflushed > _FLUSH_BYTES:
                    _start_flushing(file)
                    unflushed = 0
                yield block.nbytes
            if file.tell() != header_size + stop:
                raise ValueError(f"{name} should have {shape[0]} rows")


def _start_flushing(file: BinaryIO) -> None:
    """Keep the disk busy while the next blocks are made, and let go of the pages that have reached it."""
    if sys.platform == "linux":
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _sharded(sizes: Mapping[str, int], limit: int) -> dict[str, list[str]]:
    """Group the tensors by file name. A tensor that is over the limit has a file to itself."""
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
