"""What it takes to write a mixer of your own. Only `Mixer`, `MixerState` and `Span` load torch."""

from typing import TYPE_CHECKING

from regraft.lazy import lazy_attributes

if TYPE_CHECKING:
    from regraft.mixers.layer import Mixer
    from regraft.mixers.registry import register_mixer
    from regraft.mixers.span import Span
    from regraft.mixers.spec import MixerSpec, Split
    from regraft.mixers.state import MixerState

__all__ = ["Mixer", "MixerSpec", "MixerState", "Span", "Split", "register_mixer"]

_HOMES = {
    "Mixer": "layer:Mixer",
    "MixerSpec": "spec:MixerSpec",
    "MixerState": "state:MixerState",
    "Span": "span:Span",
    "Split": "spec:Split",
    "register_mixer": "registry:register_mixer",
}
__getattr__ = lazy_attributes(__name__, _HOMES)
