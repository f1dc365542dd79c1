"""How a config that vLLM has read names a hybrid, and which of its layers our kernels serve."""

from typing import Any

from regraft.errors import UserError
from regraft.mixers.attention.spec import AttentionSpec
from regraft.surgery.architecture import MODEL_TYPE, Architecture
from regraft.surgery.overlay import OVERLAY_FOLDER, OVERLAY_KEY, Overlay
from regraft.surgery.teacher import is_hub_id

OWN_CONFIG_KEY = "regraft_config"
"""In the stock config as which a checkpoint of our class is presented, the key that holds its own config."""


def is_hybrid(hf_config: Any) -> bool:
    return hf_config.model_type == MODEL_TYPE or any(getattr(hf_config, k, None) for k in (OVERLAY_KEY, OWN_CONFIG_KEY))


def presented(hf_config: Any) -> Architecture | None:
    """The model of our class for which this stock config stands, if any."""
    own = getattr(hf_config, OWN_CONFIG_KEY, None)
    return own and Architecture.from_config(own)


def read_overlay(model: Any) -> Overlay | None:
    """Read the overlay that a `ModelConfig` names, in its config.json or by --hf-overrides."""
    if not (source := getattr(model.hf_config, OVERLAY_KEY, None)):
        return None
    if model.hf_config.model_type == MODEL_TYPE or presented(model.hf_config):
        raise UserError(f"{model.model} is a hybrid already. An overlay goes on its teacher.")
    if source == OVERLAY_FOLDER and (callable(model.hf_overrides) or OVERLAY_KEY not in model.hf_overrides):
        source = f"{model.model}@{model.revision}" if model.revision and is_hub_id(model.model) else model.model
    overlay, text = Overlay.read(source), model.hf_text_config
    found = {"layers": text.num_hidden_layers, "hidden_size": text.hidden_size, "model_type": text.model_type}
    for key, value in found.items():
        if value != (wanted := getattr(overlay.teacher, key)):
            teacher = overlay.teacher.name or "a model"
            raise UserError(f"The overlay is for {teacher} with {key} {wanted}, and {model.model} has {value}.")
    return overlay


def replaced_layers(model: Any) -> dict[int, AttentionSpec]:
    """The layers of a stock class that get a compressed cache."""
    if overlay := read_overlay(model):
        return {
            index: AttentionSpec(head_groups=len(layer.cache.heads), **dict(layer))
            for index, layer in overlay.layers.items()
        }
    mixers = architecture.mixers if (architecture := presented(model.hf_config)) else []
    return {index: spec for index, spec in enumerate(mixers) if isinstance(spec, AttentionSpec) and spec.cache}
