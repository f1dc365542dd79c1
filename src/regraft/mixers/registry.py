"""Every mixer, by the name that configs give as its `type`."""

import functools
import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, SerializeAsAny

from regraft.errors import UserError, suggest
from regraft.mixers.spec import MixerSpec
from regraft.schema import Invalid, validated

Spec = TypeVar("Spec", bound=MixerSpec)

BUILT_IN: dict[str, type[MixerSpec]] = {}
"""The package's `__init__` fills this, since the mixers that hold other mixers import this module."""
_ENTRY_POINTS = "regraft.mixers"
_OLDER_NAMES = {"sliding_window": "attention", "gated_delta_net": "gdn", "kimi_linear_attention": "kda"}
_RESERVED = {"auto", "window", "swa", *_OLDER_NAMES}

_registered: dict[str, type[MixerSpec]] = {}


def register_mixer(spec: type[Spec]) -> type[Spec]:
    """Let this process use a mixer of your own, under the default of its field `type`. It serves as a decorator."""
    name = spec.model_fields["type"].default
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]*", name)):
        raise UserError(f'{spec.__name__} needs a name in lower case, as in: type: Literal["mine"] = "mine"')
    if name in _RESERVED or name in BUILT_IN:
        raise UserError(f"'{name}' is one of regraft's own names. Give {spec.__name__} another type.")
    # A notebook cell that is run again defines the same class anew.
    if (earlier := _registered.get(name, spec)).__module__ != spec.__module__:
        raise UserError(f"{earlier.__module__} and {spec.__module__} both define the mixer '{name}'.")
    _registered[name] = spec
    return spec


def mixer_classes() -> dict[str, type[MixerSpec]]:
    """Return every mixer by name: the built-in ones, the registered ones and those of installed packages."""
    _register_installed()
    return BUILT_IN | _registered


def mixer_class(name: object) -> type[MixerSpec]:
    key = _OLDER_NAMES.get(str(name), str(name))
    if cls := BUILT_IN.get(key) or mixer_classes().get(key):
        return cls
    hint = f"{suggest(key, mixer_classes())} If it comes from another package, install that."
    if key in ("window", "swa"):
        hint = "A window is 'type: attention' with a window_size."
    raise Invalid(f"unknown mixer '{name}'. {hint}", "type")


@functools.cache
def _register_installed() -> None:
    from importlib.metadata import entry_points  # slow to import, and our own mixers do without it

    for entry in entry_points(group=_ENTRY_POINTS):
        register_mixer(entry.load())


def parse_mixer(fields: Any) -> MixerSpec:
    """Return the spec that a complete mixer config describes."""
    if isinstance(fields, MixerSpec):
        return fields
    if not isinstance(fields, Mapping):
        raise Invalid("should hold keys and values, such as 'type: gdn'.")
    cls = mixer_class(fields.get("type", "attention"))
    return validated(cls, {key: value for key, value in fields.items() if key != "type"})


AnyMixer = Annotated[SerializeAsAny[MixerSpec], BeforeValidator(parse_mixer)]
