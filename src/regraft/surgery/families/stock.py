"""transformers' dense decoders. Each class holds the keys and defaults of the config class that it is named for."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator

from regraft.plan.weight import Shape
from regraft.schema import Count, Invalid, Positive, Size, under, validated
from regraft.surgery.architecture import Architecture
from regraft.surgery.blocks import Activation, Block, BlockSequence, Depth
from regraft.surgery.families.family import NameMap, unrepresented
from regraft.surgery.families.rope import RopeParameters
from regraft.terminal import say_once

# Keys that change what a model computes when they are set, and what each asks for.
_UNSUPPORTED = {
    "quantization_config": "quantised weights",
    "attn_logit_softcapping": "soft-capped attention scores",
    "final_logit_softcapping": "soft-capped logits",
    "rope_interleaved": "interleaved rotation",
    "use_mrope": "multimodal RoPE",
    "llama_4_scaling": "queries scaled by position",
    "dual_chunk_attention_config": "dual chunk attention",
    "use_bidirectional_attention": "a bidirectional decoder",
    "per_layer_config": "settings that vary by layer",
    "num_local_experts": "a mixture of experts",
    "num_experts": "a mixture of experts",
}


def decoder_names(
    model: str = "model.", head: str = "lm_head.", within_blocks: Mapping[str, str] | None = None
) -> NameMap:
    """Return transformers' usual tensor names. `within_blocks` maps our prefixes to theirs where a block differs."""
    modules = {**(within_blocks or {}), "mixer.": "self_attn.", "": ""}
    return NameMap(
        {
            **{"model.decoder.blocks.{}." + ours: model + "layers.{}." + theirs for ours, theirs in modules.items()},
            "model.embed_tokens.": model + "embed_tokens.",
            "model.norm.": model + "norm.",
            "lm_head.": head,
        }
    )


class ForeignConfig(BaseModel):
    """Another project's config. Keys that are not listed do not bear on what the model computes."""

    model_config = ConfigDict(extra="ignore", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        if isinstance(data, Mapping):
            for key, feature in _UNSUPPORTED.items():
                if data.get(key) and key not in cls.model_fields:
                    raise unrepresented(f"{feature}", key)
            if data.get("is_causal") is False:
                raise unrepresented("a bidirectional decoder", "is_causal")
            if data.get(key := "partial_rotary_factor") not in (None, 1) and key not in cls.model_fields:
                raise unrepresented("a rotation of only part of a head in this family", key)
            for key in filter(data.get, ("attention_dropout", "resid_pdrop", "embd_pdrop", "router_jitter_noise")):
                say_once(f"The source sets {key}. regraft trains without dropout or noise; outputs are the same.")
        return data

    @classmethod
    def read(cls, config: Mapping[str, Any], shapes: Mapping[str, Shape]) -> Architecture:
        return validated(Architecture, validated(cls, config).described())

    def described(self) -> dict[str, Any]:
        """Return the same model in our config's keys."""
        raise NotImplementedError


class StockConfig(ForeignConfig):
    default_theta: ClassVar[float] = 10000.0

    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Depth = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: Activation = "silu"
    rms_norm_eps: Positive = 1e-6
    max_position_embeddings: Size = 2048
    original_max_position_embeddings: Size | None = None
    rope_theta: Positive | None = None
    rope_scaling: RopeParameters | None = None
    rope_parameters: RopeParameters | None = None
    tie_word_embeddings: bool = False
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2
    pad_token_id: int | None = None

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % (self.num_key_value_heads or 1):
            raise Invalid(f"does not divide num_attention_heads ({self.num_attention_heads}).", "num_key_value_heads")
        return self

    def described(self) -> dict[str, Any]:
        blocks = [validated(Block, self.block(layer)) for layer in range(self.num_hidden_layers)]
        return {
            **{key: getattr(self, key) for key in Architecture.model_fields if key in StockConfig.model_fields},
            "embeddings": {"max_position_embeddings": self.max_position_embeddings},
            "decoder": BlockSequence.of(blocks),
            "head": {"normalization": self.norm},
        }

    @property
    def norm(self) -> dict[str, Any]:
        return {"epsilon": self.rms_norm_eps}

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def block(self, layer: int) -> dict[str, Any]:
        return {"mixer": self.mixer(layer), "mlp": self.mlp(layer), "normalization": self.norm}

    def mixer(self, layer: int) -> dict[str, Any]:
        return {
            "heads": self.num_attention_heads,
            "head_groups": self.num_key_value_heads,
            "head_size": self.head_size,
            "rotary": self.rotary(layer),
        }

    def softmax_scale(self, scale: float) -> dict[str, Any]:
        return {} if scale == self.head_size**-0.5 else {"softmax_scale": scale}

    def mlp(self, layer: int) -> dict[str, Any]:
        return {"intermediate_size": self.intermediate_size, "activation": self.hidden_act}

    def rope(self, layer: int) -> tuple[str, RopeParameters]:
        """Return the key under which this layer's RoPE is set, and its settings."""
        key = "rope_scaling" if self.rope_scaling and self.rope_scaling.model_fields_set else "rope_parameters"
        return key, getattr(self, key) or RopeParameters()

    def rotary(self, layer: int) -> dict[str, Any]:
        key, rope = self.rope(layer)
        theta = self.rope_theta or (self.rope_parameters and self.rope_parameters.rope_theta) or self.default_theta
        length = self.max_position_embeddings
        with under(key):
            return rope.rotary(theta, self.original_max_position_embeddings or length, length)


class LlamaConfig(StockConfig):
    attention_bias: bool = False
    mlp_bias: bool = False

    def mixer(self, layer: int) -> dict[str, Any]:
        return super().mixer(layer) | {"add_linear_biases": self.attention_bias}

    def mlp(self, layer: int) -> dict[str, Any]:
        return super().mlp(layer) | {"add_linear_biases": self.mlp_bias}


class SlidingConfig(StockConfig):
    """One window, or none, for all layers."""

    sliding_window: Size | None = None

    def slides(self, layer: int) -> bool:
        return True

    def mixer(self, layer: int) -> dict[str, Any]:
        return super().mixer(layer) | {"window_size": self.sliding_window if self.slides(layer) else None}


class WindowedConfig(SlidingConfig):
    sliding_window: Size | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise Invalid(f"should have one entry for each of {self.num_hidden_layers} layers.", "layer_types")
        return self

    def slides(self, layer: int) -> bool:
        return not self.layer_types or self.layer_types[layer] == "sliding_attention"


class MistralConfig(WindowedConfig):
    intermediate_size: Size = 14336
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072


class QwenConfig(WindowedConfig):
    vocab_size: Size = 151936
    intermediate_size: Size = 22016
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    max_window_layers: Count = 28
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    def slides(self, layer: int) -> bool:
        chosen = super().slides(layer) if self.layer_types else layer >= self.max_window_layers
        return self.use_sliding_window and chosen


class Qwen2Config(QwenConfig):
    def mixer(self, layer: int) -> dict[str, Any]:
        biases = {"query_layer": True, "key_layer": True, "value_layer": True, "dense_layer": False}
        return super().mixer(layer) | {name: {"bias": {"enabled": enabled}} for name, enabled in biases.items()}


class Qwen3Config(QwenConfig):
    head_dim: Size | None = 128
    attention_bias: bool = False

    def mixer(self, layer: int) -> dict[str, Any]:
        return super().mixer(layer) | {"add_linear_biases": self.attention_bias, "qk_norm": self.norm}


STOCK_CONFIGS: dict[str, type[StockConfig]] = {
    "llama": LlamaConfig,
    "mistral": MistralConfig,
    "ministral": MistralConfig,
    "qwen2": Qwen2Config,
    "qwen3": Qwen3Config,
}
