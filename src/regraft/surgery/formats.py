"""Which family reads a config, and whether one that the user has forced on it can be right."""

import importlib.util
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from regraft.errors import UserError, suggest
from regraft.plan.weight import Shape
from regraft.schema import Invalid
from regraft.surgery.architecture import Architecture
from regraft.surgery.families import FAMILIES

OWN_SCHEMAS = ("apriel2", "apriel_h1", "regraft")
"""The formats that transformers has no class for. No other model's config can be mistaken for one of these."""

# Keys that change no logit, or whose effect shows in which tensors are stored.
_HARMLESS = re.compile(
    r"_.*|.*_token_id|.*_version|.*dropout|.*_pdrop|(attention|mlp)_bias|(torch_)?dtype|architectures|initializer_range"
    r"|model_type|pretraining_tp|tokenizer_class|unsloth_\w+|use_cache"
)


def detect_format(config: Mapping[str, Any]) -> str | None:
    model_type = config.get("model_type")
    if model_type is None and ("text_config" in config or "decoder" in config):
        return "llava" if "text_config" in config else "apriel2"
    return next((name for name, family in FAMILIES.items() if model_type in family.model_types), None)


def read_architecture(config: Mapping[str, Any], shapes: Mapping[str, Shape], format: str) -> Architecture:
    if format not in FAMILIES:
        raise UserError(f"unknown source format '{format}'. {suggest(format, FAMILIES)}")
    read, own, model_type = FAMILIES[format].architecture, detect_format(config), config.get("model_type")
    architecture = read(config, shapes)
    if format == own or format in OWN_SCHEMAS:
        return architecture
    if own:
        # Where the two readings call for different tensors, the stored ones show which is right.
        usual = FAMILIES[own].architecture(config, shapes)
        if usual == architecture:
            return architecture
        if usual.decoder.shapes(usual.hidden_size) == architecture.decoder.shapes(usual.hidden_size):
            raise Invalid(f"this {model_type} model does not compute what {format} would. Leave out -f.", "model_type")
    elif config.get("auto_map") or _in_transformers(str(model_type)):
        raise Invalid(
            f"'{model_type}' has code of its own, which can differ from {format}'s in ways that no file shows. "
            f"If you know that it does not, set this to '{FAMILIES[format].model_types[0]}'.",
            "model_type",
        )
    for key, value in config.items():
        if value is not None and not _HARMLESS.fullmatch(key) and not _reads(format, config, shapes, key):
            raise Invalid(f"{format} would ignore this. If it changes no output, remove it from the file.", key)
    return architecture


def _reads(format: str, config: Mapping[str, Any], shapes: Mapping[str, Shape], key: str) -> bool:
    """Whether the family reads this key. If it does, it rejects a nonsensical value for it."""
    try:
        FAMILIES[format].architecture({**config, key: [["?"]]}, shapes)
    except Invalid:
        return True
    return False


def _in_transformers(model_type: str) -> bool:
    """Whether transformers has this model type. Its files are searched, since importing it takes seconds."""
    spec = importlib.util.find_spec("transformers")
    assert spec and spec.origin
    tables = Path(spec.origin).parent.glob("models/auto/*auto*.py")
    return any(f'("{model_type}", "' in table.read_text(encoding="utf-8") for table in tables)
