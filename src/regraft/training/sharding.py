"""Spreads a model over ranks from outside.

Under tensor parallelism a rank runs an ordinary, smaller mixer or MLP on its shard of the weights, and the outputs are
summed. A group of KV heads that the ranks do not divide is replicated, and each of N ranks adds 1/N of its output.
FSDP2 then shards the weights again among the data ranks. `TrainedParameter` undoes and redoes both.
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

from regraft.errors import UserError
from regraft.execution.ranks import Ranks, index, size, sum_over
from regraft.execution.weights import assign, dtype_of, read_tensor
from regraft.mixers.spec import MixerSpec, Split
from regraft.model.blocks import build_mlp
from regraft.surgery.architecture import Architecture
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.parts import Part

_SPLIT_GROUPS = ("mixers", "mlps")


@dataclass(frozen=True, eq=False)
class TrainedParameter:
    """One of the student's parameters, as this rank holds it."""

    name: str
    part: Part
    tensor: nn.Parameter
    split: Split | None
    """How tensor parallelism would cut it."""
    is_cut: bool
    """Whether tensor parallelism has cut it on these ranks."""
    ranks: Ranks

    @torch.no_grad()
    def gather(self, held: Tensor) -> Tensor:
        """The whole of a tensor that is sharded like the parameter. Every rank must call it."""
        shard = held.full_tensor() if isinstance(held, DTensor) else held.detach()
        if self.split is None or not self.is_cut or (mesh := self.ranks.tensor) is None:
            return shard
        shards = DTensor.from_local(shard[None].contiguous(), mesh, [Shard(0)]).full_tensor()
        sections = shards.split([section // size(mesh) for section in self.split.sections], self.split.axis + 1)
        return torch.cat([piece for section in sections for piece in section], self.split.axis)

    def shard(self, whole: Tensor) -> Tensor:
        """What this rank would hold of a whole tensor."""
        shard = _tensor_shard(whole, self.split if self.is_cut else None, self.ranks.tensor)
        if isinstance(self.tensor, DTensor):
            return distribute_tensor(shard, self.ranks.data, self.tensor.placements, src_data_rank=None)
        return shard


def check_split(architecture: Architecture, ranks: int) -> None:
    """Refuse a number of tensor-parallel ranks that some layer cannot be divided among."""
    for layer, block in enumerate(architecture.decoder.layers):
        try:
            block.mixer.split(ranks), block.mlp.split(ranks)
        except UserError as error:
            raise UserError(f"Layer {layer}: {error} Choose a tensor_parallel that divides it, such as 1.") from None


def load_part(empty: nn.Module, model: Blueprint, part: Part, dtype: torch.dtype, ranks: Ranks) -> nn.Module:
    """Load a private copy of the part or, under tensor parallelism, of this rank's shard of it."""
    module, hidden_size, spec = empty, model.architecture.hidden_size, part.spec
    if ranks.tensor is not None and part.group in _SPLIT_GROUPS:
        spec = spec.split(size(ranks.tensor))
        with torch.device("meta"):
            module = spec.build(hidden_size) if isinstance(spec, MixerSpec) else build_mlp(spec, hidden_size)
        _sum_shards(module, ranks.tensor, _replicated(part.spec, spec))
    splits = _cuts(part, hidden_size, ranks)
    for key, _ in list(module.named_parameters()):
        whole = read_tensor(model.plan[f"{part.name}.{key}"], dtype_of(key, dtype), ranks.device)
        assign(module, {key: nn.Parameter(_tensor_shard(whole, splits.get(key), ranks.tensor), False)})
    return module.eval()


def unfreeze(module: Any, part: Part) -> None:
    """Let the part's weights take gradients, but for those of its `frozen` members."""
    module.requires_grad_(True)
    for number in part.frozen:
        module.members[number].requires_grad_(False)


def trained_parameters(module: nn.Module, part: Part, hidden_size: int, ranks: Ranks) -> list[TrainedParameter]:
    splits, cuts = _partition(part, hidden_size), _cuts(part, hidden_size, ranks)
    return [
        TrainedParameter(f"{part.name}.{key}", part, tensor, splits.get(key), key in cuts, ranks)
        for key, tensor in module.named_parameters()
    ]


def _partition(part: Part, hidden_size: int) -> dict[str, Split]:
    return part.spec.partition(hidden_size) if part.group in _SPLIT_GROUPS else {}


def _cuts(part: Part, hidden_size: int, ranks: Ranks) -> dict[str, Split]:
    """How each of the part's tensors is cut among these ranks. Those that every rank holds whole are left out."""
    splits = _partition(part, hidden_size)
    if ranks.tensor is None or not splits:
        return {}
    whole, share = (spec.shapes(hidden_size) for spec in (part.spec, part.spec.split(size(ranks.tensor))))
    return {key: splits[key] for key in whole if whole[key] != share[key] and key in splits}


def _replicated(whole: Any, share: Any) -> list[bool]:
    """For each of a layer's members, whether a rank's share has all of it."""
    pairs = zip(getattr(whole, "members", [whole]), getattr(share, "members", [share]), strict=True)
    return [one == other for one, other in pairs]


def _tensor_shard(whole: Tensor, split: Split | None, mesh: DeviceMesh | None) -> Tensor:
    if split is None or mesh is None:
        return whole
    return torch.cat(split.shares(whole, index(mesh), size(mesh)), split.axis)


def _sum_shards(module: Any, mesh: DeviceMesh, replicated: Sequence[bool]) -> None:
    """Make one rank's shard of a layer behave like the whole layer (Shoeybi et al., 2019)."""

    def enter(module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        hidden, *rest = arguments
        if hidden.requires_grad:  # its gradient is the sum of every shard's
            hidden = DTensor.from_local(hidden, mesh, [Replicate()]).to_local(grad_placements=[Partial()])
        return hidden, *rest

    def share_output(member: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> Tensor:
        return output / size(mesh)

    def share_bias(member: Any, arguments: tuple[Any, ...], shard: Tensor) -> Tensor:
        if member.output is None or member.output.bias is None:
            return shard
        return shard - member.output.bias.to(shard.dtype) * (1 - 1 / size(mesh))  # every shard added all of it

    def leave(module: nn.Module, arguments: tuple[Any, ...], shard: Tensor) -> Tensor:
        return DTensor.from_local(shard, mesh, [Partial()]).full_tensor()

    for member, is_whole in zip(getattr(module, "members", [module]), replicated, strict=True):
        member.register_forward_hook(share_output if is_whole else share_bias)
    module.register_forward_pre_hook(enter)
    module.register_forward_hook(leave)


def fsdp(module: nn.Module, mesh: DeviceMesh, gather_as: torch.dtype | None = None, reshard: bool = True) -> None:
    """Shard by FSDP2. Gradients are summed in fp32, since the losses are already means over every rank's tokens."""
    # A projection with a bias returns a view, which is safe because the residual is never added in place.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
    policy = MixedPrecisionPolicy(param_dtype=gather_as, reduce_dtype=torch.float32, cast_forward_inputs=False)
    sharded = fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
    sharded.set_reshard_after_backward(reshard, recurse=False)
    sharded.set_gradient_divide_factor(1.0)
    sharded.set_force_sum_reduction_for_comms(True)


def gradients(parameters: Iterable[TrainedParameter]) -> list[tuple[TrainedParameter, Tensor]]:
    """This rank's elements of each gradient. A supernet's unused mixers have none."""
    found = [(each, each.tensor.grad) for each in parameters if each.tensor.grad is not None]
    return [(each, gradient.to_local() if isinstance(gradient, DTensor) else gradient) for each, gradient in found]


def finish_gradients(parameters: Sequence[TrainedParameter], ranks: Ranks) -> float:
    """Complete the gradients of weights that several shards of a layer use, and return the norm of all gradients."""
    squares = torch.zeros((), dtype=torch.float64, device=ranks.device)
    for parameter, gradient in gradients(parameters):
        if not parameter.is_cut and parameter.part.group in _SPLIT_GROUPS:
            sum_over(ranks.tensor, gradient)
        copies = 1 if parameter.is_cut else size(ranks.tensor)
        squares += torch.linalg.vector_norm(gradient).double().square() / copies
    return float(sum_over(ranks.everyone, squares).sqrt())
