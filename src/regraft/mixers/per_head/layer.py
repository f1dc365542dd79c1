"""A mixer for each group of KV heads. All read the same input, and their outputs add up."""

from dataclasses import dataclass, field
from functools import partial, reduce
from typing import cast

import torch
from torch import Tensor, nn

from regraft.kernels import step as fused
from regraft.mixers.layer import GATE_INPUT_NORM, Mixer
from regraft.mixers.per_head.spec import PerHeadSpec
from regraft.mixers.span import Span
from regraft.mixers.state import MixerState
from regraft.mixers.step import DecodeStep


@dataclass
class PerHeadState(MixerState):
    groups: list[MixerState] = field(default_factory=list)


class PerHead(Mixer):
    """The sum of the groups' mixers. Each of its `members` has `features` and `output`, but it has none itself."""

    spec: PerHeadSpec

    def __init__(self, spec: PerHeadSpec, hidden_size: int) -> None:
        super().__init__()
        self.spec = spec
        self.groups = nn.ModuleList(member.build(hidden_size) for member in spec.members)

    @property
    def members(self) -> tuple[Mixer, ...]:
        return cast(tuple[Mixer, ...], tuple(self.groups))

    def forward(self, hidden: Tensor, span: Span, state: MixerState | None = None) -> Tensor:
        assert state is None or isinstance(state, PerHeadState)
        states = [None] * len(self.groups) if state is None else state.groups
        return reduce(torch.add, (group(hidden, span, own) for group, own in zip(self.groups, states, strict=True)))

    def replay(self, hidden: Tensor, span: Span, state: MixerState) -> None:
        assert isinstance(state, PerHeadState)
        for member, own in zip(self.members, state.groups, strict=True):
            member.replay(hidden, span, own)

    def record(self, step: DecodeStep, hidden: Tensor, state: PerHeadState) -> Tensor:
        outputs = (step.apply(group, hidden, own) for group, own in zip(self.groups, state.groups, strict=True))
        return reduce(partial(fused.combine, step, fused.Formula.SUM), outputs)

    def new_state(self) -> PerHeadState:
        return PerHeadState([member.new_state() for member in self.members])

    def step_sizes(self, input_norm: float = GATE_INPUT_NORM) -> dict[str, float]:
        return {
            self.spec.group_prefix(index) + name: rate
            for index, member in enumerate(self.members)
            for name, rate in member.step_sizes(input_norm).items()
        }
