"""What lets `from_pretrained(OUT, trust_remote_code=True)` return a stock class with OUT's overlay attached."""

from typing import Any

from transformers import PreTrainedConfig

from regraft.checkpoint.header import OVERLAY_KEY
from regraft.stock.survey import auto_classes
from regraft.surgery.overlay import OVERLAY_FOLDER

SHIM_FILE = "modeling_overlay.py"
SHIM_TEXT = '''"""Lets transformers attach this model's overlay, given trust_remote_code=True."""

try:
    from regraft.stock.auto import AutoModelForCausalLM, AutoModelForImageTextToText
except ModuleNotFoundError as error:
    if error.name != "regraft":
        raise
    raise ImportError("This model needs regraft. In a clone of its repository, run: pip install .") from error

__all__ = ["AutoModelForCausalLM", "AutoModelForImageTextToText"]
'''


def config_keys(config: PreTrainedConfig) -> dict[str, Any]:
    """Return the keys that a hybrid's config.json has besides its teacher's."""
    module = SHIM_FILE.removesuffix(".py")
    return {OVERLAY_KEY: OVERLAY_FOLDER, "auto_map": {name: f"{module}.{name}" for name in auto_classes(config)}}


def remove_keys(config: PreTrainedConfig) -> None:
    """Make a hybrid's config its teacher's."""
    for key in (OVERLAY_KEY, "auto_map"):
        vars(config).pop(key, None)
