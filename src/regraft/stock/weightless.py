"""Running a model that has no weights, in little time and memory whatever its size.

On the meta device alone, any code that reads a value fails, as the routing of experts does. So small tensors are real
here, with values that mean nothing, and only large ones stay on the meta device.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_SMALL = 2**18  # elements


class Weightless(TorchDispatchMode):
    """`watch` is shown each operation and its arguments."""

    def __init__(self, watch: Callable[[Any, tuple[Any, ...]], None] | None = None) -> None:
        super().__init__()
        self._watch = watch

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._watch:
            self._watch(op, args)
        inputs = tree_map_only(torch.device, _on_cpu, tree_map_only(Tensor, _real_if_small, (args, kwargs or {})))
        tensors = [each for each in tree_leaves(inputs) if isinstance(each, Tensor)]
        if not any(each.is_meta for each in tensors) and not _broadcasts_widely(op, tensors):
            return op(*inputs[0], **inputs[1])
        meta_args, meta_kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), inputs)
        if "device" in meta_kwargs:
            meta_kwargs["device"] = torch.device("meta")
        result = op(*meta_args, **meta_kwargs)
        return args[0] if op._schema.is_mutable else tree_map_only(Tensor, _real_if_small, result)


def _on_cpu(device: torch.device) -> torch.device:
    return torch.device("cpu")


def _real_if_small(x: Tensor) -> Tensor:
    if not x.is_meta or x.numel() > _SMALL:
        return x
    return torch.full(x.shape, int(x.is_floating_point()), dtype=x.dtype)


def _broadcasts_widely(op: Any, tensors: list[Tensor]) -> bool:
    """The plain versions of some recurrences make products of gigabytes, even for a few tokens."""
    if torch.Tag.pointwise not in op.tags or len(tensors) < 2:
        return False
    return math.prod(torch.broadcast_shapes(*(each.shape for each in tensors))) > _SMALL
