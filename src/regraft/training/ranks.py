"""The processes that torchrun started, or the one that runs alone, behind one interface."""

import atexit
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from regraft.errors import UserError
from regraft.model.device import default_device
from regraft.terminal import is_first_rank

Result = TypeVar("Result")


@dataclass(frozen=True)
class Ranks:
    """A grid of `data` × `tensor` ranks. A mesh of one rank is None, so `Ranks(device)` works alone."""

    device: torch.device
    data: DeviceMesh | None = None
    """The ranks that read other rows than this one, and shard its weights by FSDP2."""
    tensor: DeviceMesh | None = None
    """The ranks that read the same rows, through other heads."""
    everyone: DeviceMesh | None = None


def size(mesh: DeviceMesh | None) -> int:
    return 1 if mesh is None else mesh.size()


def index(mesh: DeviceMesh | None) -> int:
    return 0 if mesh is None else mesh.get_local_rank()


def sum_over(mesh: DeviceMesh | None, tensor: Tensor) -> Tensor:
    """Replace `tensor` by its sum over the mesh, and return it."""
    if mesh is not None:
        dist.all_reduce(tensor, group=mesh.get_group())
    return tensor


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


@functools.cache
def join_ranks(tensor_parallel: int = 1) -> Ranks:
    """Arrange all processes as a grid. Every rank must call it, and may call it again."""
    count = world_size()
    if count % tensor_parallel:
        raise UserError(
            f"tensor_parallel is {tensor_parallel}, which does not divide the number of ranks, {count}. "
            f"Start with: torchrun --nproc-per-node {tensor_parallel} -m regraft ..."
        )
    if count == 1:
        return Ranks(default_device())
    device, _ = _connect()
    grid = init_device_mesh(device.type, (count // tensor_parallel, tensor_parallel), mesh_dim_names=("data", "tensor"))
    data, tensor = (mesh if mesh.size() > 1 else None for mesh in (grid["data"], grid["tensor"]))
    return Ranks(device, data, tensor, init_device_mesh(device.type, (count,)))


def from_first_rank(value: Result) -> Result:
    """The first rank's `value`, on every rank. The others wait for it as long as it takes."""
    if world_size() == 1:
        return value
    box = [value]
    dist.broadcast_object_list(box, src=0, group=_connect()[1])
    return box[0]


def on_first_rank(work: Callable[[], Result]) -> Result:
    """Run `work` on the first rank while the others wait. All get its result, or all raise its UserError or OSError.

    Every rank must call this, and `work` must not wait for other ranks.
    """
    if world_size() > 1:
        _connect()  # now, or the others would give up on the rendezvous while the first rank works
    outcome: tuple[Any, Exception | None] = (None, None)
    if is_first_rank():
        try:
            outcome = (work(), None)
        except (UserError, OSError) as error:
            outcome = (None, error)
    result, failure = from_first_rank(outcome)
    if failure is not None:
        raise failure
    return result


@functools.cache
def _connect() -> tuple[torch.device, Any]:
    """This rank's device, and a group for waiting in: the default one times out after minutes."""
    device = torch.device("cpu")
    if default_device().type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(_disconnect)
    return device, dist.new_group(backend="gloo", timeout=timedelta(days=30))


def _disconnect() -> None:
    """A group's threads end with its last reference. One that outlives the interpreter can abort a finished run."""
    dist.destroy_process_group()
    join_ranks.cache_clear()
    _connect.cache_clear()
