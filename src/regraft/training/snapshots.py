"""Trained weights and optimiser state in `torch.distributed.checkpoint`, as whole tensors that any layout can load."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from regraft.errors import UserError
from regraft.training.optimizer import Optimizer
from regraft.training.sharding import Weight

Entry = tuple[Weight, Tensor]


def entries(weights: Sequence[Weight], optimizer: Optimizer | None = None) -> dict[str, Entry]:
    found: dict[str, Entry] = {weight.name: (weight, weight.parameter) for weight in weights}
    if optimizer is not None:
        for weight in optimizer.weights:
            found |= {f"{weight.name}:{key}": (weight, state) for key, state in optimizer.state(weight).items()}
    return found


def save_snapshot(folder: Path, tensors: dict[str, Entry], alone: bool) -> None:
    with _reporting(f"Could not save the checkpoint {folder}"):
        dcp.save({key: _portable(*entry) for key, entry in tensors.items()}, checkpoint_id=folder, no_dist=alone)


@torch.no_grad()
def load_snapshot(folder: Path, tensors: dict[str, Entry], alone: bool) -> None:
    loaded = {key: _portable(*entry) for key, entry in tensors.items()}
    with _reporting(f"Could not read the checkpoint {folder}; delete it to start afresh"):
        dcp.load(loaded, checkpoint_id=folder, no_dist=alone)
    for key, (weight, held) in tensors.items():
        if weight.is_cut and held.ndim:
            spread = loaded.pop(key).to(weight.ranks.device)
            assert isinstance(spread, DTensor)
            held.copy_(weight.laid_out(spread.full_tensor()))


def _portable(weight: Weight, held: Tensor) -> Tensor:
    """A tensor whose place in the whole the checkpoint understands.

    FSDP2's shards are such already. A tensor-parallel share of a fused projection is several pieces of the whole, so
    it is gathered and dealt out again by rows, into the host's memory.
    """
    if not (weight.is_cut and held.ndim):
        return held.detach()
    return distribute_tensor(weight.whole(held), weight.ranks.everyone, [Shard(0)], src_data_rank=None).cpu()


@contextmanager
def _reporting(failure: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise UserError(f"{failure}: {cause}") from None
