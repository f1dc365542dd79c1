"""Every step's figures, as JSONL and for TensorBoard."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from regraft.errors import import_extra


def tensorboard_writer() -> Any:
    import_extra("tensorboard", "tensorboard", "Logging to TensorBoard")
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter


class Metrics:
    """The log of a run. A resumed run gives the `size` and `tokens` of its last save, and later lines are dropped."""

    def __init__(self, path: Path, size: int, tensorboard: Path | None, tokens: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("ab")
        self._file.truncate(min(size, path.stat().st_size))
        self._board = tensorboard and tensorboard_writer()(tensorboard, purge_step=tokens + 1)

    def log(self, stage: str, step: int, tokens: int, figures: Mapping[str, Any]) -> None:
        """Append a line. `tokens` counts from the start of the run, and a figure that is not finite becomes null."""
        flat = dict(_flattened(figures))
        finite = {name: value if math.isfinite(value) else None for name, value in flat.items()}
        self._file.write(json.dumps({"stage": stage, "step": step, "tokens": tokens, **finite}).encode() + b"\n")
        self._file.flush()
        if self._board:
            for name, value in flat.items():
                self._board.add_scalar(name if name.startswith("held_out/") else f"{stage}/{name}", value, tokens)

    def sync(self) -> int:
        """Flush the log to disk, and return its size in bytes."""
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()
        if self._board:
            self._board.close()


def _flattened(figures: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in figures.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}/")
        elif value is not None:
            yield prefix + name, value
