"""The header of a safetensors file: 8 bytes of length, then JSON that says where each tensor lies."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from regraft.errors import UserError
from regraft.plan.weight import RAW_DTYPES, Shape

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
OVERLAY_CONFIG = "overlay.json"
OVERLAY_KEY = "regraft_overlay"
"""In the config.json of a hybrid that runs in its teacher's own class, it names the overlay's folder."""
MAX_HEADER_BYTES = 100_000_000  # the format's own limit

_CODES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_NAMES = {code: name for name, code in _CODES.items()}


class Entry(NamedTuple):
    """A tensor, at bytes `start` to `stop` after the header."""

    shape: Shape
    dtype: str
    start: int
    stop: int


def parse_header(text: bytes, origin: object) -> dict[str, Entry]:
    """Parse a header's JSON. Float types get our names, and other types keep the format's codes."""
    try:
        return {
            name: Entry(
                tuple(map(int, fields["shape"])),
                _NAMES.get(fields["dtype"], fields["dtype"]),
                *map(int, fields["data_offsets"]),
            )
            for name, fields in json.loads(text).items()
            if name != "__metadata__"
        }
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise UserError(f"{origin} has a damaged header. Download it again.") from None


def read_header(path: Path) -> tuple[dict[str, Entry], int]:
    """Return a file's tensors and the size of its header. Refuse the file if any tensor is cut short."""
    size = path.stat().st_size
    with path.open("rb") as file:
        opening = file.read(8)
        length = int.from_bytes(opening, "little")
        if opening == b"version ":
            raise UserError(f"{path} is a Git LFS pointer, not the weights. Run: git lfs pull")
        if length > min(size - 8, MAX_HEADER_BYTES):
            raise UserError(f"{path} is truncated, or is not a safetensors file. Download it again.")
        entries = parse_header(file.read(length), path)
    for name, (shape, dtype, start, stop) in sorted(entries.items(), key=lambda item: item[1].start):
        if start < 0 or (dtype in RAW_DTYPES and stop - start != math.prod(shape) * RAW_DTYPES[dtype].itemsize):
            raise UserError(f"{path} is damaged: the bytes of {name} do not fit its shape {list(shape)}.")
        if 8 + length + stop > size:
            raise UserError(f"{path} is truncated: it ends before tensor {name} does. Download it again.")
    return entries, 8 + length


def encode_header(entries: Mapping[str, Entry]) -> bytes:
    tensors = {
        name: {"dtype": _CODES[entry.dtype], "shape": entry.shape, "data_offsets": (entry.start, entry.stop)}
        for name, entry in entries.items()
    }
    text = json.dumps({"__metadata__": {"format": "pt"}, **tensors}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
