"""Stopwatches that are fair on a busy machine, and a count of the memory that tensors take."""

import statistics
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_MOST_ROUNDS = 15


def race(runs: Mapping[str, Callable[[], object]], *, rounds: int, seconds: float = 0.0) -> dict[str, list[float]]:
    """Time each run, in seconds. The runs take turns, so that a change in the machine's load falls on all alike.

    After `rounds` turns each, they go on until `seconds` have passed.
    """
    times: dict[str, list[float]] = {name: [] for name in runs}
    deadline = _now() + seconds
    for done in range(1, max(rounds, _MOST_ROUNDS) + 1):
        for name, run in runs.items():
            started = _now()
            run()
            times[name].append(_now() - started)
        if done >= rounds and _now() > deadline:
            break
    return times


def summary(times: list[float]) -> dict[str, float]:
    return {"median": statistics.median(times), "min": min(times), "max": max(times), "runs": len(times)}


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class PeakMemory(TorchDispatchMode):
    """The most bytes held at once by the tensors made inside it. Unlike a process's size, it is repeatable."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._held = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        given = _storages((args, kwargs))
        for address, storage in _storages(result).items():
            if address not in given:
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size: int) -> None:
        self._held += size
        self.peak = max(self.peak, self._held)


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    storages = (value.untyped_storage() for value in tree_leaves(values) if isinstance(value, Tensor))
    return {storage.data_ptr(): storage for storage in storages}
