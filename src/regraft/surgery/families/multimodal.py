"""Checkpoints with a vision tower: Llava with Pixtral is read whole, and of the others only the text model."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import AliasChoices, Field, model_validator

from regraft.plan.weight import Shape, Weight
from regraft.schema import Count, Positive, Size, under, validated
from regraft.surgery.architecture import Architecture
from regraft.surgery.blocks import Activation, Depth
from regraft.surgery.families.family import Family, NameMap, unrepresented
from regraft.surgery.families.rope import RopeParameters
from regraft.surgery.families.stock import STOCK_CONFIGS, ForeignConfig, StockConfig, decoder_names
from regraft.terminal import say_once

_VISION = ("vision_tower.", "multi_modal_projector.")


class MultimodalConfig(ForeignConfig):
    text_config: dict[str, Any]
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    def text(self, configs: Mapping[str, type[StockConfig]]) -> dict[str, Any]:
        """Return the text model in our config's keys. `configs` has a reader for each type, and the default first."""
        with under("text_config"):
            family = str(self.text_config.get("model_type", next(iter(configs))))
            if family not in configs:
                raise unrepresented(f"{family}, only {', '.join(configs)}", "model_type")
            text = validated(configs[family], self.text_config).described()
        return text | self.model_dump(include={"bos_token_id", "eos_token_id", "pad_token_id"}, exclude_none=True)


def text_model(
    model_type: str,
    configs: Mapping[str, type[StockConfig]],
    within_blocks: Mapping[str, str] | None = None,
    rearranged: Callable[[Architecture, dict[str, Weight]], dict[str, Weight]] = Family.rearranged,
) -> Family:
    """Return the family for a checkpoint whose vision tower regraft leaves out."""

    def read(config: Mapping[str, Any], shapes: Mapping[str, Shape]) -> Architecture:
        # These configs tie by default even where the model does not, and then transformers believes the tensors.
        stores_head = any(name.endswith("lm_head.weight") for name in shapes)
        tied = bool(config.get("tie_word_embeddings", True)) and not stores_head
        return validated(
            Architecture, validated(MultimodalConfig, config).text(configs) | {"tie_word_embeddings": tied}
        )

    def without_vision(architecture: Architecture, found: dict[str, Weight]) -> dict[str, Weight]:
        kept = {name: weight for name, weight in found.items() if not name.removeprefix("model.").startswith(_VISION)}
        if len(kept) < len(found):
            say_once(f"Only the text model of this {model_type} is read. Its vision tower and projector are left out.")
        return rearranged(architecture, kept)

    layouts = (
        decoder_names("language_model.model.", "language_model.lm_head.", within_blocks),
        decoder_names("model.language_model.", "lm_head.", within_blocks),
    )
    return Family((model_type,), read, layouts, without_vision, drops_vision=True)


def llava_names(text: str, head: str, vision: str) -> NameMap:
    ours, theirs = "model.vision_encoder.encoder.blocks.{}.", vision + "vision_tower.transformer.layers.{}."
    return NameMap(
        {
            **decoder_names(text, head).rules,
            "model.vision_encoder.embeddings.patch_embeddings.": vision + "vision_tower.patch_conv.",
            "model.vision_encoder.embeddings.normalization.": vision + "vision_tower.ln_pre.",
            ours + "mixer.": theirs + "attention.",
            ours + "mlp.": theirs + "feed_forward.",
            ours + "input_layernorm.": theirs + "attention_norm.",
            ours + "post_attention_layernorm.": theirs + "ffn_norm.",
            "model.vision_encoder.adapter.": vision + "multi_modal_projector.",
        }
    )


class PixtralConfig(ForeignConfig):
    hidden_size: Size = 1024
    intermediate_size: Size = 4096
    num_hidden_layers: Depth = 24
    num_attention_heads: Size = 16
    num_channels: Size = 3
    image_size: Size = 1024
    patch_size: Size = 16
    hidden_act: Activation = "gelu"
    rope_theta: Positive = 10000.0
    rope_parameters: RopeParameters | None = None

    def described(self) -> dict[str, Any]:
        rope = self.rope_parameters or RopeParameters()
        if rope.rope_type not in ("default", "axial"):
            raise unrepresented(f"'{rope.rope_type}' RoPE for images", "rope_parameters")
        mixer = {
            "heads": self.num_attention_heads,
            "head_size": self.hidden_size // self.num_attention_heads,
            "causal": False,
            "cross_document_attention": False,
            "rotary": {
                "type": "pixtral_2d",
                "theta": rope.rope_theta or self.rope_theta,
                "patch_size": self.patch_size,
                "max_image_size": self.image_size,
            },
        }
        norm = {"type": "rms_norm", "epsilon": 1e-5}  # fixed in Pixtral's code
        mlp = {"intermediate_size": self.intermediate_size, "activation": self.hidden_act}
        patches = {"patch_height": self.patch_size, "patch_width": self.patch_size, "input_channels": self.num_channels}
        return {
            "hidden_size": self.hidden_size,
            "embeddings": {**patches, "normalization": norm},
            "encoder": {
                "num_blocks": self.num_hidden_layers,
                "block": {"mixer": mixer, "mlp": mlp, "normalization": norm},
            },
        }


class LlavaConfig(MultimodalConfig):
    """Llava with a Pixtral vision tower."""

    vision_config: PixtralConfig
    image_token_index: Count = Field(32000, validation_alias=AliasChoices("image_token_index", "image_token_id"))
    projector_hidden_act: Activation = "gelu"
    multimodal_projector_bias: bool = True
    vision_feature_layer: int | list[int] = -2
    vision_feature_select_strategy: str = "default"
    tie_word_embeddings: bool = False

    @model_validator(mode="before")
    @classmethod
    def _require_pixtral(cls, data: Mapping[str, Any]) -> Any:
        vision = data.get("vision_config")
        tower = vision.get("model_type", "clip_vision_model") if isinstance(vision, Mapping) else "clip_vision_model"
        if tower != "pixtral":
            raise unrepresented(f"a {tower} tower, only pixtral", "vision_config", "model_type")
        return data

    def described(self) -> dict[str, Any]:
        if self.vision_feature_layer not in (-1, [-1], self.vision_config.num_hidden_layers):
            raise unrepresented("image features from any layer but the last (-1)", "vision_feature_layer")
        if self.vision_feature_select_strategy != "full":
            raise unrepresented("any strategy but 'full', which keeps every patch", "vision_feature_select_strategy")
        text = self.text(STOCK_CONFIGS)
        with under("vision_config"):
            vision = self.vision_config.described()
        adapter = {
            "intermediate_size": text["hidden_size"],
            "activation": self.projector_hidden_act,
            "add_linear_biases": self.multimodal_projector_bias,
        }
        return {
            **text,
            "tie_word_embeddings": self.tie_word_embeddings or text["tie_word_embeddings"],
            "image_token_index": self.image_token_index,
            "vision_encoder": {**vision, "adapter": adapter},
        }
