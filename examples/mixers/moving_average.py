"""A whole mixer from outside regraft: each channel of attention's values, averaged over the past at its own rate."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from regraft.mixers import Mixer, MixerSpec, MixerState, register_mixer


@register_mixer
class AverageSpec(MixerSpec):
    type: Literal["average"] = "average"
    width: int

    layer = f"{__name__}:Average"

    def shapes(self, hidden):
        return {"v_proj.weight": (self.width, hidden), "rate": (self.width,), "o_proj.weight": (hidden, self.width)}

    def cache_bytes(self, context, itemsize):
        return 4 * self.width

    @classmethod
    def derived(cls, fields, attention, host):
        return {"width": attention.heads * attention.head_size, **fields}

    def transferred_weights(self, donor, new):
        return {"v_proj.weight": donor.rows("v"), "o_proj.weight": donor.output()}


@dataclass
class AverageState(MixerState):
    mean: torch.Tensor | None = None


class Average(Mixer):
    def __init__(self, spec, hidden_size):
        super().__init__()
        self.spec = spec
        self.v_proj = nn.Linear(hidden_size, spec.width, bias=False)
        self.rate = nn.Parameter(torch.ones(spec.width))
        self.o_proj = nn.Linear(spec.width, hidden_size, bias=False)

    @property
    def output(self):
        return self.o_proj

    def new_state(self):
        return AverageState()

    def features(self, hidden, span, state=None):
        values = self.v_proj(hidden).float()  # [B, T, width]
        rates = span.zero_pads(self.rate.float().sigmoid().expand_as(values))
        mean = torch.zeros_like(values[:, 0]) if state is None or state.mean is None else state.mean
        means = []
        for step in range(values.shape[1]):
            if span.starts is not None:
                mean = mean * ~span.starts[:, step, None]
            means.append(mean := mean.lerp(values[:, step], rates[:, step]))
        if state is not None:
            state.mean = mean.detach()
        return torch.stack(means, dim=1).to(hidden.dtype)
