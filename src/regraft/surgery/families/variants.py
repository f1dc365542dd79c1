"""The families that add something to the plain decoders of `stock.py`, such as other norms, multipliers or experts."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from regraft.schema import Count, Invalid, Positive, Size, under
from regraft.surgery.blocks import Activation, Depth
from regraft.surgery.families.family import unrepresented
from regraft.surgery.families.rope import RopeParameters
from regraft.surgery.families.stock import (
    LlamaConfig,
    Qwen3Config,
    SlidingConfig,
    StockConfig,
    WindowedConfig,
    decoder_names,
)

GEMMA3_BLOCK = {
    "mixer_output_layernorm.": "post_attention_layernorm.",
    "post_attention_layernorm.": "pre_feedforward_layernorm.",
    "mlp_output_layernorm.": "post_feedforward_layernorm.",
}


class Gemma3TextConfig(WindowedConfig):
    """Gemma 3's text model: sandwich norms, and windows that have a RoPE of their own."""

    vocab_size: Size = 262208
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Depth = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_act: Activation = Field("gelu_pytorch_tanh", validation_alias="hidden_activation")
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool = True
    bos_token_id: int | None = 2
    eos_token_id: int | list[int] | None = 1
    pad_token_id: int | None = 0
    attention_bias: bool = False
    query_pre_attn_scalar: Positive = 256
    sliding_window_pattern: Size = 6
    rope_local_base_freq: Positive = 10000.0
    rope_parameters: dict[Literal["full_attention", "sliding_attention"], RopeParameters | None] | None = None  # type: ignore[assignment]

    def described(self) -> dict[str, Any]:
        fields = super().described()
        fields["embeddings"]["multiplier"] = self.hidden_size**0.5
        return fields

    def block(self, layer: int) -> dict[str, Any]:
        return super().block(layer) | {"norm_position": "sandwich"}

    def slides(self, layer: int) -> bool:
        return super().slides(layer) if self.layer_types else (layer + 1) % self.sliding_window_pattern > 0

    def mixer(self, layer: int) -> dict[str, Any]:
        scale = self.softmax_scale(self.query_pre_attn_scalar**-0.5)
        return super().mixer(layer) | scale | {"add_linear_biases": self.attention_bias, "qk_norm": self.norm}

    def rotary(self, layer: int) -> dict[str, Any]:
        kind: Any = "sliding_attention" if self.slides(layer) else "full_attention"
        rope, path = (self.rope_parameters or {}).get(kind) or RopeParameters(), ["rope_parameters", kind]
        if self.rope_scaling and not self.slides(layer):
            rope, path = rope.model_copy(update=self.rope_scaling.model_dump(exclude_unset=True)), ["rope_scaling"]
        theta = self.rope_local_base_freq if self.slides(layer) else self.rope_theta or 1e6
        with under(*path):
            return rope.rotary(theta, self.max_position_embeddings, self.max_position_embeddings)


GRANITE_HYBRID_NAMES = decoder_names(
    within_blocks={"mlp.gate_up_proj.": "shared_mlp.input_linear.", "mlp.down_proj.": "shared_mlp.output_linear."}
)


class GraniteConfig(LlamaConfig):
    """Llama with multipliers on the embeddings, the attention scores, the residual branches and the logits."""

    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def described(self) -> dict[str, Any]:
        fields = super().described()
        fields["embeddings"]["multiplier"] = _unless_one(self.embedding_multiplier)
        fields["head"]["logits_divisor"] = _unless_one(self.logits_scaling)
        return fields

    def block(self, layer: int) -> dict[str, Any]:
        return super().block(layer) | {"residual_multiplier": _unless_one(self.residual_multiplier)}

    def mixer(self, layer: int) -> dict[str, Any]:
        return super().mixer(layer) | self.softmax_scale(self.attention_multiplier)


class GraniteHybridConfig(GraniteConfig):
    """`granitemoehybrid`, which IBM also uses for Granite 4's plain transformers."""

    num_local_experts: Count = 8
    shared_intermediate_size: Size = 1024
    position_embedding_type: str | None = None
    layer_types: list[Literal["attention", "full_attention", "mamba", "linear_attention"]] | None = None

    @model_validator(mode="after")
    def _require_dense_attention(self) -> Self:
        if not self.layer_types or {"mamba", "linear_attention"} & set(self.layer_types):
            raise unrepresented("Granite's Mamba-2 layers, only its attention", "layer_types")
        if self.num_local_experts:
            raise unrepresented("Granite's routed experts, only its MLP", "num_local_experts")
        return self

    def rotary(self, layer: int) -> dict[str, Any]:
        return super().rotary(layer) if self.position_embedding_type == "rope" else {"type": "none"}

    def mlp(self, layer: int) -> dict[str, Any]:
        return {"intermediate_size": self.shared_intermediate_size, "activation": self.hidden_act}


def _unless_one(factor: float) -> float | None:
    return None if factor == 1 else factor


_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "attention_factor": 1,
    "llama_4_scaling_beta": 0.1,
}


class Ministral3Rope(RopeParameters):
    llama_4_scaling_beta: float | None = None
    max_position_embeddings: Size | None = None
    """Repeats the model's, and has no effect."""


class Ministral3Config(SlidingConfig):
    """Mistral with YaRN, and queries that grow with their position."""

    vocab_size: Size = 131072
    intermediate_size: Size = 14336
    num_hidden_layers: Depth = 34
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    rms_norm_eps: Positive = 1e-5
    max_position_embeddings: Size = 262144
    pad_token_id: int | None = 11
    rope_scaling: Ministral3Rope | None = None
    rope_parameters: Ministral3Rope | None = None

    def rope(self, layer: int) -> tuple[str, Ministral3Rope]:
        key, rope = super().rope(layer)
        return key, rope if isinstance(rope, Ministral3Rope) else Ministral3Rope.model_validate(_MINISTRAL3_ROPE)

    def mixer(self, layer: int) -> dict[str, Any]:
        _, rope = self.rope(layer)
        interval = rope.original_max_position_embeddings or self.max_position_embeddings
        scaling = {"beta": rope.llama_4_scaling_beta, "interval": interval} if rope.llama_4_scaling_beta else None
        return super().mixer(layer) | {"query_scaling": scaling}


OLMO2_NAMES = decoder_names(
    within_blocks={
        "mixer_output_layernorm.": "post_attention_layernorm.",
        "mlp_output_layernorm.": "post_feedforward_layernorm.",
    }
)


class Olmo2Config(StockConfig):
    """Norms on the outputs of attention and the MLP, and q/k norms that span all heads."""

    vocab_size: Size = 50304
    rms_norm_eps: Positive = 1e-5
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = 50279
    pad_token_id: int | None = 1
    attention_bias: bool = False

    def block(self, layer: int) -> dict[str, Any]:
        return super().block(layer) | {"norm_position": "post"}

    def mixer(self, layer: int) -> dict[str, Any]:
        norm = self.norm | {"across_heads": True}
        return super().mixer(layer) | {"add_linear_biases": self.attention_bias, "qk_norm": norm}


class Phi3Config(SlidingConfig):
    """Phi-3 and Phi-4: fused projections, and a RoPE that may be partial or LongRoPE."""

    vocab_size: Size = 32064
    hidden_size: Size = 3072
    intermediate_size: Size = 8192
    rms_norm_eps: Positive = 1e-5
    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Size | None = 4096
    eos_token_id: int | list[int] | None = 32000
    pad_token_id: int | None = 32000
    partial_rotary_factor: Positive | None = None

    def slides(self, layer: int) -> bool:
        """Some configs name a window that is longer than the context, to mean none."""
        return (self.sliding_window or 0) < self.max_position_embeddings

    def mixer(self, layer: int) -> dict[str, Any]:
        fraction = super().rope(layer)[1].partial_rotary_factor or self.partial_rotary_factor or 1
        return super().mixer(layer) | {"rotary_size": None if fraction == 1 else int(self.head_size * fraction)}

    def rope(self, layer: int) -> tuple[str, RopeParameters]:
        """Early configs call LongRoPE `su` or `yarn`. The original length is always taken from the top level."""
        key, rope = super().rope(layer)
        settings = {
            "rope_type": "longrope" if rope.rope_type in ("su", "yarn") else rope.rope_type,
            "original_max_position_embeddings": self.original_max_position_embeddings,
            "partial_rotary_factor": None,  # ours is a setting of the mixer
        }
        return key, rope.model_copy(update=settings)


class SmolLM3Config(WindowedConfig, LlamaConfig):
    """Llama with no RoPE in some layers."""

    default_theta = 2e6

    vocab_size: Size = 128256
    hidden_size: Size = 2048
    num_hidden_layers: Depth = 36
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32768
    tie_word_embeddings: bool = True
    bos_token_id: int | None = 128000
    eos_token_id: int | list[int] | None = 128001
    pad_token_id: int | None = 128004
    use_sliding_window: bool = False
    sliding_window: Size | None = None
    no_rope_layers: list[bool] | None = None
    """Despite its name, true for each layer that rotates."""
    no_rope_layer_interval: Size = 4

    @model_validator(mode="after")
    def _check_no_rope_layers(self) -> Self:
        if self.no_rope_layers is not None and len(self.no_rope_layers) < self.num_hidden_layers:
            raise Invalid(f"should have one entry for each of {self.num_hidden_layers} layers.", "no_rope_layers")
        return self

    def rotates(self, layer: int) -> bool:
        return self.no_rope_layers[layer] if self.no_rope_layers else (layer + 1) % self.no_rope_layer_interval > 0

    def slides(self, layer: int) -> bool:
        return super().slides(layer) if self.layer_types else self.use_sliding_window and not self.rotates(layer)

    def rotary(self, layer: int) -> dict[str, Any]:
        return super().rotary(layer) if self.rotates(layer) else {"type": "none"}


MIXTRAL_NAMES = decoder_names(within_blocks={"mlp.": "block_sparse_moe."})


class MixtralConfig(SlidingConfig):
    """Here and in Qwen3-MoE, transformers reads either name for the number of experts."""

    default_theta = 1e6

    intermediate_size: Size = 14336
    num_key_value_heads: Size | None = 8
    rms_norm_eps: Positive = 1e-5
    max_position_embeddings: Size = 131072
    num_local_experts: Size = 8
    num_experts: Size | None = None
    num_experts_per_tok: Size = 2

    def mlp(self, layer: int) -> dict[str, Any]:
        experts = self.num_experts or self.num_local_experts
        return super().mlp(layer) | {"type": "moe", "experts": experts, "experts_per_token": self.num_experts_per_tok}


class Qwen3MoeConfig(Qwen3Config):
    hidden_size: Size = 2048
    intermediate_size: Size = 6144
    num_hidden_layers: Depth = 24
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = None
    num_experts: Count = 128
    num_local_experts: Count | None = None
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def slides(self, layer: int) -> bool:
        return self.use_sliding_window

    def mlp(self, layer: int) -> dict[str, Any]:
        experts = self.num_experts if self.num_local_experts is None else self.num_local_experts
        if not experts or layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step:
            return super().mlp(layer)
        return super().mlp(layer) | {
            "type": "moe",
            "intermediate_size": self.moe_intermediate_size,
            "experts": experts,
            "experts_per_token": self.num_experts_per_tok,
            "renormalize": self.norm_topk_prob,
        }
