"""The config of a stock class that is exactly our model, but for its caches. vLLM serves it as that class."""

from contextlib import suppress
from typing import Any

from regraft.mixers.attention.rotary import LinearRotary, Llama3Rotary, LongRotary, Rotary, YarnRotary
from regraft.mixers.attention.spec import AttentionSpec
from regraft.schema import Invalid
from regraft.surgery.architecture import Architecture
from regraft.surgery.blocks import Mlp, Moe
from regraft.surgery.families import FAMILIES

# By model type, the plainest first.
_CLASSES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "ministral": "Ministral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "granite": "Granite",
    "granitemoehybrid": "GraniteMoeHybrid",
    "gemma3_text": "Gemma3",
    "phi3": "Phi3",
    "olmo2": "Olmo2",
    "smollm3": "SmolLM3",
    "qwen3_moe": "Qwen3Moe",
    "mixtral": "Mixtral",
    "ministral3": "Ministral3",
}


def teacher_config(architecture: Architecture, model_type: str | None = None) -> dict[str, Any] | None:
    """Return the config of `model_type`, the teacher's own, or else of the plainest class that holds the model.

    A config counts only if reading it, as any source's is read, gives this model back.
    """
    specs = [mixer for mixer in architecture.mixers if isinstance(mixer, AttentionSpec)]
    if len(specs) < len(architecture.mixers) or any(spec.sink_tokens or spec.sink_logit for spec in specs):
        return None
    plain = architecture.with_mixers([spec.model_copy(update={"cache": None}) for spec in specs])
    for candidate in sorted(_CLASSES, key=lambda name: name != model_type):
        config = _described(plain, specs, candidate)
        family = next(family for family in FAMILIES.values() if candidate in family.model_types)
        with suppress(Invalid):
            read = family.architecture(config, {})
            if (
                read.decoder.layers == plain.decoder.layers
                and read.model_copy(update={"decoder": plain.decoder}) == plain
            ):
                return config
    return None


def _described(model: Architecture, specs: list[AttentionSpec], model_type: str) -> dict[str, Any]:
    block, first = model.decoder.layers[0], specs[0]
    window = next((spec.window_size for spec in specs if spec.window_size), None)
    dense = [block.mlp for block in model.decoder.layers if isinstance(block.mlp, Mlp)]
    config = {
        "model_type": model_type,
        "architectures": [f"{_CLASSES[model_type]}ForCausalLM"],
        **model.model_dump(
            include={"hidden_size", "vocab_size", "tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id"}
        ),
        "num_hidden_layers": len(specs),
        "intermediate_size": (dense[0] if dense else block.mlp).intermediate_size,
        "hidden_act": block.mlp.activation,
        "rms_norm_eps": model.head.normalization.epsilon,
        "max_position_embeddings": model.embeddings.max_position_embeddings,
        "num_attention_heads": first.heads,
        "num_key_value_heads": first.head_groups,
        "head_dim": first.head_size,
        "attention_bias": first.add_linear_biases,
        "mlp_bias": any(mlp.add_linear_biases for mlp in dense),
        "rope_parameters": _rope(next((spec for spec in specs if spec.rotated), first)),
        "sliding_window": window,
    }
    if model_type in ("ministral", "gemma3_text", "smollm3"):
        config["layer_types"] = ["sliding_attention" if spec.window_size else "full_attention" for spec in specs]
    return config | _family_keys(model, specs, model_type) | _expert_keys(model)


def _family_keys(model: Architecture, specs: list[AttentionSpec], model_type: str) -> dict[str, Any]:
    block, scale = model.decoder.layers[0], specs[0].softmax_scale or specs[0].head_size ** -0.5
    multipliers = {
        "embedding_multiplier": model.embeddings.multiplier or 1.0,
        "attention_multiplier": scale,
        "residual_multiplier": block.residual_multiplier or 1.0,
        "logits_scaling": model.head.logits_divisor or 1.0,
    }
    match model_type:
        case "granite":
            return multipliers
        case "granitemoehybrid":
            return multipliers | {
                "layer_types": ["attention"] * len(specs),
                "position_embedding_type": "rope" if specs[0].rotated else "nope",
                "shared_intermediate_size": block.mlp.intermediate_size,
                "num_local_experts": 0,
                "num_experts_per_tok": 0,
                "mamba_n_heads": 1,  # unused, but checked against the hidden size
            }
        case "gemma3_text":
            ropes = {"sliding_attention" if spec.window_size else "full_attention": _rope(spec) for spec in specs}
            scalar = round(scale**-2)
            return {
                "hidden_activation": block.mlp.activation,
                "query_pre_attn_scalar": scalar,
                "rope_parameters": ropes,
            }
        case "phi3":
            rotary, fraction = specs[0].rotary, specs[0].rotated / specs[0].head_size
            length = getattr(rotary, "original_context_length", model.embeddings.max_position_embeddings)
            return {"original_max_position_embeddings": length, "partial_rotary_factor": fraction}
        case "smollm3":  # despite its name, `no_rope_layers` has a 1 for each layer that rotates
            slides = any(spec.window_size for spec in specs)
            return {"no_rope_layers": [int(bool(spec.rotated)) for spec in specs], "use_sliding_window": slides}
    return {}


def _expert_keys(model: Architecture) -> dict[str, Any]:
    mlps = [block.mlp for block in model.decoder.layers]
    if not (moe := next((mlp for mlp in mlps if isinstance(mlp, Moe)), None)):
        return {}
    return {
        "num_local_experts": moe.experts,
        "num_experts_per_tok": moe.experts_per_token,
        "moe_intermediate_size": moe.intermediate_size,
        "norm_topk_prob": moe.renormalize,
        "mlp_only_layers": [index for index, mlp in enumerate(mlps) if isinstance(mlp, Mlp)],
    }


def _rope(spec: AttentionSpec) -> dict[str, Any]:
    rope = rope_parameters(spec.rotary)
    if isinstance(rotary := spec.rotary, LongRotary):
        rope |= rotary.model_dump(mode="json", include={"short_factor", "long_factor", "attention_factor"})
        rope |= {"rope_type": "longrope", "original_max_position_embeddings": rotary.original_context_length}
    if isinstance(rotary, YarnRotary) and rotary.attention_factor is None:
        del rope["attention_factor"]
    if spec.query_scaling:
        rope["llama_4_scaling_beta"] = spec.query_scaling.beta
    return rope


def rope_parameters(rotary: Rotary) -> dict[str, Any]:
    plain = {"rope_type": "default", "rope_theta": rotary.theta}
    if isinstance(rotary, LinearRotary):
        return plain | {"rope_type": "linear", "factor": rotary.scale_factor}
    if not isinstance(rotary, Llama3Rotary | YarnRotary):
        return plain
    scaling = plain | {
        "rope_type": rotary.type,
        "factor": rotary.scale_factor,
        "original_max_position_embeddings": rotary.original_context_length,
    }
    if isinstance(rotary, Llama3Rotary):
        return scaling | {
            "low_freq_factor": rotary.low_frequency_factor,
            "high_freq_factor": rotary.high_frequency_factor,
        }
    ramp = rotary.model_dump(include={"beta_fast", "beta_slow", "truncate"})
    return scaling | ramp | {"attention_factor": rotary.amplitude}
