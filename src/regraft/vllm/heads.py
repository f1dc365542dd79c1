"""A layer whose KV heads fall into groups, each with a mixer of its own."""

from collections.abc import Iterable
from typing import cast

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group

from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.per_head.spec import PerHeadSpec
from regraft.vllm.attention import ServedAttention
from regraft.vllm.recurrent import Recurrent


class ByHead(nn.Module):
    """Each rank runs its share of every group, and one reduction adds them all."""

    def __init__(self, spec: PerHeadSpec, config: VllmConfig, prefix: str) -> None:
        super().__init__()
        self.groups = nn.ModuleList(
            ServedAttention(member, config, f"{prefix}.groups.{number}", in_group=True)
            if isinstance(member, AttentionSpec)
            else Recurrent(member, config, f"{prefix}.groups.{number}")
            for number, member in enumerate(spec.members)
        )

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        groups = cast("Iterable[ServedAttention | Recurrent]", self.groups)
        first, *others = (group.own_share(positions, hidden_states) for group in groups)
        return get_tp_group().all_reduce(sum(others, first))
