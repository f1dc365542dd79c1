"""Reads training state of format 1, which is a `torch.distributed.checkpoint`, without running anything in it.

Its index is a pickle, so torch's own reader would call whatever function that names. Here every name in the pickle
stands for one inert class, and the tensors are read with `weights_only`.
"""

import io
import pickle
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from regraft.training.state import save_tensors

_PART = re.compile(r"model\.decoder\.blocks\.\d+\.\w+(\.mixers\.[^.]+)?|model\.\w+|lm_head")


class _Inert:
    """Keeps the arguments and the state that the pickle gives an object, and does nothing with them."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        # A class of its own, so that a pickle which sets attributes on it changes nothing else.
        return type("Inert", (_Inert,), {})


def unpack(checkpoint: Path, folder: Path) -> dict[str, str]:
    """Write the weights and optimiser state into `folder`, a file for each part. Return the files' names by part."""
    try:
        index = _InertUnpickler(io.BytesIO((checkpoint / ".metadata").read_bytes())).load().state
        chunks: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for key, place in index["storage_data"].items():
            name = key.state["fqn"]
            chunks[next(_PART.finditer(name))[0]][name].append((key.state, place.state))
        files = {}
        for part, by_name in chunks.items():
            sizes = {name: index["state_dict_metadata"][name].state["size"].arguments[0] for name in by_name}
            tensors = {name: _joined(checkpoint, sizes[name], by_name[name]) for name in by_name}
            files[part] = save_tensors(folder, tensors)
    except (pickle.UnpicklingError, EOFError, RuntimeError, FileNotFoundError, StopIteration) as error:
        raise ValueError(f"{checkpoint} cannot be read") from error
    return files


def _joined(checkpoint: Path, shape: tuple[int, ...], chunks: list[Any]) -> Tensor:
    """Put together a tensor that several ranks may have saved in pieces."""
    whole = torch.empty(shape)
    for key, place in chunks:
        with (checkpoint / Path(place["relative_path"]).name).open("rb") as file:
            file.seek(place["offset"])
            chunk = torch.load(io.BytesIO(file.read(place["length"])), map_location="cpu", weights_only=True)
        starts = key["offset"].arguments[0]
        whole[tuple(slice(start, start + size) for start, size in zip(starts, chunk.shape, strict=True))] = chunk
    return whole
