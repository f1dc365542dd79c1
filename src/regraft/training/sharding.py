"""Spreads a model over ranks from outside.

Under tensor parallelism a rank runs an ordinary, smaller mixer or MLP on its share of the weights, and the outputs are
summed. FSDP2 then shards those shares among the data ranks. `Weight` undoes and redoes both.
"""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from regraft.mixers.spec import MixerSpec, Split
from regraft.surgery.blocks import Mlp
from regraft.training.parts import Part
from regraft.training.ranks import Ranks, index, size, sum_over


@dataclass(frozen=True, eq=False)
class Weight:
    """One of the student's parameters, as this rank holds it."""

    name: str
    part: Part
    parameter: nn.Parameter
    split: Split | None
    """How tensor parallelism would cut it."""
    ranks: Ranks

    @property
    def is_cut(self) -> bool:
        return self.split is not None and self.ranks.tensor is not None

    @torch.no_grad()
    def whole(self, held: Tensor) -> Tensor:
        """Gather a tensor that is laid out like the parameter. Every rank must call it."""
        share = held.full_tensor() if isinstance(held, DTensor) else held.detach()
        return join_shares(share, self.split, self.ranks.tensor)

    def laid_out(self, whole: Tensor) -> Tensor:
        """What this rank would hold of a whole tensor."""
        share = cut_share(whole, self.split, self.ranks.tensor)
        if isinstance(self.parameter, DTensor):
            return distribute_tensor(share, self.ranks.data, self.parameter.placements, src_data_rank=None)
        return share


def partition(part: Part, hidden_size: int) -> dict[str, Split]:
    """How tensor parallelism cuts a part's tensors. Those not listed are replicated."""
    if isinstance(part.spec, MixerSpec):
        return part.spec.partition(hidden_size)
    if isinstance(part.spec, Mlp):
        width = (part.spec.intermediate_size,)
        rows = {f"{layer}_proj.{kind}": Split(0, width) for layer in ("gate", "up") for kind in ("weight", "bias")}
        return rows | {"down_proj.weight": Split(1, width)}
    return {}


def cut_share(whole: Tensor, split: Split | None, mesh: DeviceMesh | None) -> Tensor:
    if split is None or mesh is None:
        return whole
    return torch.cat(split.shares(whole, index(mesh), size(mesh)), split.axis)


def join_shares(share: Tensor, split: Split | None, mesh: DeviceMesh | None) -> Tensor:
    if split is None or mesh is None:
        return share
    shares = DTensor.from_local(share[None].contiguous(), mesh, [Shard(0)]).full_tensor()
    sections = shares.split([section // size(mesh) for section in split.sections], split.axis + 1)
    return torch.cat([piece for section in sections for piece in section], split.axis)


def sum_shares(module: nn.Module, output: nn.Linear, mesh: DeviceMesh) -> None:
    """Make one rank's share of a layer, which ends in `output`, behave like the whole layer (Shoeybi et al., 2019)."""

    def enter(module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        hidden, *rest = arguments
        if hidden.requires_grad:  # its gradient is the sum of every share's
            hidden = DTensor.from_local(hidden, mesh, [Replicate()]).to_local(grad_placements=[Partial()])
        return hidden, *rest

    def leave(module: nn.Module, arguments: tuple[Any, ...], share: Tensor) -> Tensor:
        if output.bias is not None:  # every share added all of it
            share = share - output.bias.to(share.dtype) * (1 - 1 / size(mesh))
        return DTensor.from_local(share, mesh, [Partial()]).full_tensor()

    module.register_forward_pre_hook(enter)
    module.register_forward_hook(leave)


def shard(module: nn.Module, mesh: DeviceMesh, gather_as: torch.dtype | None = None, reshard: bool = True) -> None:
    """Shard by FSDP2. Gradients are summed in fp32, since the losses are already means over every rank's tokens."""
    # A projection with a bias returns a view, which is safe because the residual is never added in place.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
    policy = MixedPrecisionPolicy(param_dtype=gather_as, reduce_dtype=torch.float32, cast_forward_inputs=False)
    sharded = fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
    sharded.set_reshard_after_backward(reshard, recurse=False)
    sharded.set_gradient_divide_factor(1.0)
    sharded.set_force_sum_reduction_for_comms(True)


def local(tensor: Tensor) -> Tensor:
    """The elements that this rank holds, sharing their memory."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def gradients(weights: Iterable[Weight]) -> list[tuple[Weight, Tensor]]:
    """This rank's elements of each gradient. A supernet's unused mixers have none."""
    return [(weight, local(weight.parameter.grad)) for weight in weights if weight.parameter.grad is not None]


def finish_gradients(weights: Sequence[Weight], ranks: Ranks) -> float:
    """Complete the gradients of weights that several shares of a layer use, and return the norm of all gradients."""
    squares = torch.zeros((), dtype=torch.float64, device=ranks.device)
    for weight, gradient in gradients(weights):
        if not weight.is_cut and weight.part.group in ("mixers", "mlps"):
            sum_over(ranks.tensor, gradient)
        copies = 1 if weight.is_cut else size(ranks.tensor)
        squares += torch.linalg.vector_norm(gradient).double().square() / copies
    return float(sum_over(ranks.everyone, squares).sqrt())
