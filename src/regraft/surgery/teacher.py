"""The model that a hybrid was made from, as a published file may name it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from regraft.checkpoint.location import Location
from regraft.schema import Size, Strict

TEACHER_KEY = "teacher"
"""In our config.json, while a compressed cache is all that sets a model apart from its teacher."""


class Teacher(Strict):
    name: str | None = None
    """Its id on the Hub. A folder's name is private, so it is left out."""
    model_type: str
    """That of its language model."""
    fingerprint: str | None = None
    """A digest of its config and weights."""
    window: Size | None = None
    """Its shortest window among the layers that now have a cache, if any has one."""

    @classmethod
    def at(cls, location: Location, config: Mapping[str, Any]) -> Self:
        name, text = str(location), config.get("text_config") or {}
        model_type = text.get("model_type") or config.get("model_type") or "unknown"
        if config.get("model_type") == "mistral" and "layer_types" in config:  # as transformers reads it
            model_type = "ministral"
        return cls(name=name if is_hub_id(name) else None, model_type=model_type)


def is_hub_id(source: str) -> bool:
    """Whether `source` names a model on the Hub. As when a model is opened, a folder of that name comes first."""
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@.+)?", source)) and not Path(source).exists()
