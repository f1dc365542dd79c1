"""Every mixer, by the name that configs give as its `type`."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny

from regraft.errors import suggest
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.gdn.spec import GdnSpec
from regraft.mixers.kda.spec import KdaSpec
from regraft.mixers.mamba.spec import MambaSpec
from regraft.mixers.spec import MixerSpec
from regraft.mixers.stochastic.spec import StochasticSpec
from regraft.schema import Invalid, validated

MIXERS: dict[str, type[MixerSpec]] = {
    "attention": AttentionSpec,
    "gdn": GdnSpec,
    "kda": KdaSpec,
    "mamba": MambaSpec,
    "stochastic": StochasticSpec,
}
_OLDER_NAMES = {"sliding_window": "attention", "gated_delta_net": "gdn", "kimi_linear_attention": "kda"}


def mixer_class(name: object) -> type[MixerSpec]:
    if cls := MIXERS.get(_OLDER_NAMES.get(str(name), str(name))):
        return cls
    hint = "A window is 'type: attention' with a window_size." if name in ("window", "swa") else None
    raise Invalid(f"unknown mixer '{name}'. {hint or suggest(str(name), MIXERS)}", "type")


def parse_mixer(fields: Any) -> MixerSpec:
    """The spec that a whole mixer config describes."""
    if isinstance(fields, MixerSpec):
        return fields
    if not isinstance(fields, Mapping):
        raise Invalid("should hold keys and values, such as 'type: gdn'.")
    cls = mixer_class(fields.get("type", "attention"))
    return validated(cls, {key: value for key, value in fields.items() if key != "type"})


AnyMixer = Annotated[SerializeAsAny[MixerSpec], BeforeValidator(parse_mixer)]
