"""Surgeries that a program writes: a mixer for each layer."""

from collections.abc import Mapping, Sequence
from typing import Any

from regraft.plan.ranges import format_ranges
from regraft.surgery.architecture import Architecture


def per_layer(mixers: Sequence[Mapping[str, Any] | None]) -> dict[str, Any]:
    """The surgery that changes each layer's mixer as given. None keeps a layer as it is."""
    layers = {
        format_ranges(index for index, other in enumerate(mixers) if other == mixer): {"mixer": dict(mixer)}
        for mixer in mixers
        if mixer is not None
    }
    return {"decoder": {"layers": layers}}


def extract(architecture: Architecture, placement: str | Sequence[str]) -> dict[str, Any]:
    """The surgery that prunes a supernet to one placement, in any form that `Architecture.placement` takes."""
    return {"extract": architecture.placement(placement)}
