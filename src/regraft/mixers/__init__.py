"""The built-in mixers, and what it takes to write your own. Only `Mixer`, `MixerState` and `Span` load torch."""

from typing import TYPE_CHECKING

from regraft.lazy import lazy_attributes
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.gdn.spec import GdnSpec
from regraft.mixers.kda.spec import KdaSpec
from regraft.mixers.mamba.spec import MambaSpec
from regraft.mixers.mamba2.spec import Mamba2Spec
from regraft.mixers.per_head.spec import PerHeadSpec
from regraft.mixers.registry import BUILT_IN, register_mixer
from regraft.mixers.spec import MixerSpec, Split
from regraft.mixers.stochastic.spec import StochasticSpec

if TYPE_CHECKING:
    from regraft.mixers.layer import Mixer
    from regraft.mixers.span import Span
    from regraft.mixers.state import MixerState

__all__ = ["Mixer", "MixerSpec", "MixerState", "Span", "Split", "register_mixer"]
__getattr__ = lazy_attributes(__name__, {"Mixer": "layer:Mixer", "MixerState": "state:MixerState", "Span": "span:Span"})

BUILT_IN.update(
    attention=AttentionSpec,
    gdn=GdnSpec,
    kda=KdaSpec,
    mamba=MambaSpec,
    mamba2=Mamba2Spec,
    per_head=PerHeadSpec,
    stochastic=StochasticSpec,
)
