"""A supernet's layer: several mixers, of which one runs."""

from typing import cast

from torch import Tensor, nn

from regraft.mixers.layer import Mixer
from regraft.mixers.span import Span
from regraft.mixers.state import MixerState
from regraft.mixers.step import DecodeStep
from regraft.mixers.stochastic.spec import StochasticSpec


class Stochastic(Mixer):
    spec: StochasticSpec

    def __init__(self, spec: StochasticSpec, hidden_size: int) -> None:
        super().__init__()
        self.spec = spec
        self.mixers = nn.ModuleDict({name: each.build(hidden_size) for name, each in spec.mixers.items()})
        self.active = spec.main_mixer_name

    @property
    def chosen(self) -> Mixer:
        return cast(Mixer, self.mixers[self.active])

    @property
    def members(self) -> tuple[Mixer, ...]:
        return self.chosen.members

    @property
    def output(self) -> nn.Linear:
        return self.chosen.output

    def features(self, hidden: Tensor, span: Span, state: MixerState | None = None) -> Tensor:
        return self.chosen.features(hidden, span, state)

    def forward(self, hidden: Tensor, span: Span, state: MixerState | None = None) -> Tensor:
        return self.chosen(hidden, span, state)  # through its call, so that hooks on the chosen mixer run

    def replay(self, hidden: Tensor, span: Span, state: MixerState) -> None:
        self.chosen.replay(hidden, span, state)

    def record(self, step: DecodeStep, hidden: Tensor, state: MixerState) -> Tensor:
        return step.apply(self.chosen, hidden, state)

    def new_state(self) -> MixerState:
        return self.chosen.new_state()
