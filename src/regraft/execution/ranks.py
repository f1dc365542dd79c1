"""The processes that torchrun started, or the one that runs alone, behind one interface."""

import atexit
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial

from regraft.errors import UserError
from regraft.model.device import default_device

Job = TypeVar("Job")
Result = TypeVar("Result")

_alone = ContextVar("alone", default=False)


@dataclass(frozen=True)
class Ranks:
    """A grid of `data` × `tensor` ranks. A mesh of one rank is None, so `Ranks(device)` works alone."""

    device: torch.device
    data: DeviceMesh | None = None
    """The ranks that read other tokens than this one, and shard its weights by FSDP2."""
    tensor: DeviceMesh | None = None
    """The ranks that read the same tokens, through other heads."""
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


def gather_lists(mesh: DeviceMesh | None, own: list[Result]) -> list[Result]:
    """Return every rank's list, joined in rank order."""
    lists = [own] * size(mesh)
    if mesh is not None:
        dist.all_gather_object(lists, own, mesh.get_group())
    return [item for each in lists for item in each]


def own_columns(whole: Tensor, mesh: DeviceMesh | None) -> Tensor:
    """Return this rank's columns of [B, T, ...]. They are interleaved, so that pads and prompts spread evenly."""
    return whole if mesh is None else whole[:, index(mesh) :: size(mesh)]


def all_columns(own: Tensor, width: int, mesh: DeviceMesh | None) -> Tensor:
    """The inverse of `own_columns`. The gradient is the sum of every rank's."""
    if mesh is None:
        return own
    whole = own.new_zeros(len(own), width, *own.shape[2:])
    own_columns(whole, mesh).copy_(own)
    return DTensor.from_local(whole, mesh, [Partial()]).full_tensor(grad_placements=[Partial()])


def world_size() -> int:
    return 1 if _alone.get() else int(os.environ.get("WORLD_SIZE", "1"))


def rank() -> int:
    return 0 if world_size() == 1 else int(os.environ["RANK"])


@functools.cache
def join_ranks(tensor_parallel: int = 1) -> Ranks:
    """Arrange all processes as a grid. Every rank must call it, and may call it again."""
    count = world_size()
    if count % tensor_parallel:
        raise UserError(
            f"tensor_parallel is {tensor_parallel}, which does not divide the number of ranks, {count}. "
            f"Start with: torchrun --nproc-per-node {tensor_parallel} -m regraft ..."
        )
    device = default_device()
    if count == 1:
        return Ranks(device)
    _connect()
    grid = init_device_mesh(device.type, (count // tensor_parallel, tensor_parallel), mesh_dim_names=("data", "tensor"))
    data, tensor = (mesh if mesh.size() > 1 else None for mesh in (grid["data"], grid["tensor"]))
    return Ranks(device, data, tensor, init_device_mesh(device.type, (count,)))


def share(jobs: Iterable[Job], work: Callable[[Job], Result]) -> Iterator[Result]:
    """Deal `jobs` out to the ranks in turn. All get every result, in order, or raise the same UserError or OSError.

    Every rank must call this. Within `work` a rank acts as if it were the only one, so it gets what one would.
    `jobs` is read one for each rank at a time, and a rank keeps only its own.
    """
    if world_size() == 1:
        yield from map(work, jobs)
        return
    group, remaining = _connect(), iter(jobs)  # connect before any work, or the other ranks time out
    while True:
        own, dealt = [], 0
        for job in islice(remaining, world_size()):
            if dealt == rank():
                own.append(job)
            dealt += 1
            del job  # a job may hold a layer's activations
        if not dealt:
            return
        outcomes: list[Any] = [None] * world_size()
        dist.all_gather_object(outcomes, _attempt(work, own.pop()) if own else None, group)
        for result, failure in outcomes[:dealt]:
            if failure is not None:
                raise failure
            yield result


def on_first_rank(work: Callable[[], Result]) -> Result:
    """Run `work` on the first rank, and return its result on all. No rank returns before all have called this."""
    return next(share([work], lambda job: job()))


def _attempt(work: Callable[[Job], Result], job: Job) -> tuple[Result | None, Exception | None]:
    token = _alone.set(True)
    try:
        return work(job), None
    except (UserError, OSError) as error:
        return None, error
    finally:
        _alone.reset(token)


@functools.cache
def _connect() -> Any:
    """Start the process group, and return a second one for long waits. The default one times out after minutes."""
    on_gpu = default_device().type == "cuda"
    if on_gpu:
        torch.cuda.set_device(default_device())
    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
        atexit.register(_disconnect)
    return dist.new_group(backend="gloo", timeout=timedelta(days=30))


def _disconnect() -> None:
    """Destroy the groups and drop every reference. Their threads can abort a finished run as Python exits."""
    dist.destroy_process_group()
    join_ranks.cache_clear()
    _connect.cache_clear()
