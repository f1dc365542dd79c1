"""The config.json of each export: for a stock class of transformers, and for Apriel 2."""

import math
from typing import Any

from regraft.exporters.folding import folded_factors
from regraft.exporters.obstacles import GGUF_EXPANSION, running
from regraft.exporters.teacher_config import rope_parameters
from regraft.mixers.attention.rotary import LinearRotary
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.gdn.spec import GdnSpec
from regraft.mixers.mamba2.spec import Mamba2Spec
from regraft.surgery.architecture import Architecture

QWEN3_5, GRANITE_SWA, GRANITE_HYBRID = "qwen3_5_text", "granite_swa", "granitemoehybrid"


def stock_config(architecture: Architecture, for_gguf: bool = False) -> dict[str, Any]:
    """Choose the stock class for a model that has no obstacle to transformers, and return its config."""
    layers = architecture.decoder.layers
    attentions, gdn = running(architecture, AttentionSpec), _any(running(architecture, GdnSpec))
    mamba2 = _any(running(architecture, Mamba2Spec))
    rotating = {index: spec for index, spec in attentions.items() if spec.rotated}
    # A model with no attention must still describe some.
    attention = _any(rotating or attentions) or AttentionSpec(heads=1, head_groups=1, head_size=64)
    window = _any({index: spec.window_size for index, spec in attentions.items() if spec.window_size})
    rope = rope_parameters(attention.rotary)
    layer_types = ["linear_attention"] * len(layers)
    for index, spec in attentions.items():
        layer_types[index] = "sliding_attention" if spec.window_size else "full_attention"

    length = architecture.context_limit
    if isinstance(attention.rotary, LinearRotary) and not for_gguf:
        length = architecture.embeddings.max_position_embeddings  # vLLM and regraft multiply it by the factor

    config = {
        **architecture.model_dump(
            include={"hidden_size", "vocab_size", "tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id"}
        ),
        "num_hidden_layers": len(layers),
        "intermediate_size": layers[0].mlp.intermediate_size,
        "hidden_act": "silu",
        "rms_norm_eps": _epsilon(architecture),
        "max_position_embeddings": length,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.head_groups,
        "head_dim": attention.head_size,
        "attention_bias": any(spec.bias(name) for spec in attentions.values() for name in "qkvo"),
        "rope_parameters": rope,
    }
    if gdn:
        # A tied head leaves its factors to the final norm. bfloat16 cannot hold Qwen3.5's form of a small one.
        final_factor = folded_factors(architecture).get("model.norm.weight", 1) / residual_gain(architecture)
        if final_factor < 0.5 and not for_gguf:
            config["tie_word_embeddings"] = False
        return _named(QWEN3_5, "Qwen3_5", config) | {
            "layer_types": layer_types,
            "partial_rotary_factor": 1.0,
            "rope_parameters": rope | {"partial_rotary_factor": 1.0},
            "linear_num_key_heads": gdn.key_heads,
            "linear_num_value_heads": gdn.value_heads,
            "linear_key_head_dim": gdn.key_head_dim,
            "linear_value_head_dim": gdn.value_head_dim,
            "linear_conv_kernel_dim": gdn.convolution_layer.kernel_size,
            # These two are for vLLM.
            "qkv_bias": config["attention_bias"],
            "mamba_ssm_dtype": "float32",
        }

    # transformers 4 knows these classes too, and would replace a `rope_parameters` with its defaults.
    older_rope = {
        "rope_theta": attention.rotary.theta,
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
    }
    if mamba2:
        return (
            _named(GRANITE_HYBRID, "GraniteMoeHybrid", config)
            | older_rope
            | {
                "layer_types": ["attention" if index in attentions else "mamba" for index in range(len(layers))],
                "position_embedding_type": "rope" if rotating else "nope",
                "attention_multiplier": attention.head_size**-0.5,
                "num_local_experts": 0,
                "num_experts_per_tok": 0,
                "shared_intermediate_size": config["intermediate_size"],
                **_mamba2_sizes(mamba2, architecture.hidden_size, for_gguf),
            }
        )
    if window is None and rotating == attentions:
        return _named(*(("qwen3", "Qwen3") if attention.qk_norm else ("llama", "Llama")), config) | older_rope

    # Not the teachers' own classes: transformers ignores a Llama's windows, and vLLM a Qwen's, both in silence.
    config |= {"layer_types": layer_types, "sliding_window": window}
    if for_gguf or any(spec.sink_logit for spec in attentions.values()):  # the only windows that we write to GGUF
        return _named(GRANITE_SWA, "GraniteSWA", config) | {
            "attention_multiplier": attention.head_size**-0.5,
            "layer_rope_theta": [attention.rotary.theta if index in rotating else 0.0 for index in range(len(layers))],
        }
    if attention.qk_norm:
        return _named("mellum", "Mellum", config) | {
            "mlp_layer_types": ["dense"] * len(layers),
            "rope_parameters": dict.fromkeys(layer_types, rope),
        }
    # Despite its name, `no_rope_layers` has a 1 for each layer that rotates.
    config |= {"use_sliding_window": bool(window), "no_rope_layers": [int(i in rotating) for i in range(len(layers))]}
    return _named("smollm3", "SmolLM3", config) | older_rope


def apriel2_config(architecture: Architecture) -> dict[str, Any]:
    """Return the config for a model that has no obstacle to Apriel 2, whose tensors have the same names as ours."""
    config = architecture.model_dump(mode="json", exclude_none=True, exclude={"placements"})
    stacks = [config["decoder"]]
    if vision := config.get("vision_encoder"):
        stacks.append(vision["encoder"])
        norm = vision["embeddings"]["normalization"]
        norm["eps"] = norm["epsilon"]  # the model reads one spelling and the trainer the other
    for stack in stacks:
        for block in stack["blocks"].values() if stack["type"] == "pattern" else [stack["block"]]:
            for mixer in block["mixer"].get("mixers", {"": block["mixer"]}).values():
                mixer.pop("sink_tokens", None)
                if mixer["type"] == "mamba":
                    mixer["d_state"] = mixer["state_size"]  # the converter's spelling

    stem, model = ("Apriel2", "Apriel2ForConditionalGeneration") if vision else ("Apriel2Text", "Apriel2ForCausalLM")
    return {
        "model_type": "apriel2" if vision else "apriel2_text",
        "architectures": [model],
        "auto_map": {
            "AutoConfig": f"configuration_apriel2.{stem}Config",
            "AutoModel": f"modeling_apriel2.{stem}Model",
            "AutoModelForCausalLM": f"modeling_apriel2.{model}",
        },
        # Left out, these two would default to 1 and 2.
        "bos_token_id": None,
        "eos_token_id": None,
        **config,
    }


def residual_gain(architecture: Architecture) -> float:
    """The factor c on all that is written to the residual stream, which lets its norms share a recurrent mixer's ε.

    A stock config has one ε for all norms, and rms(c·x; c²·ε) = rms(x; ε).
    """
    return math.sqrt(_epsilon(architecture) / architecture.head.normalization.epsilon)


def _epsilon(architecture: Architecture) -> float:
    recurrent = _any(running(architecture, GdnSpec)) or _any(running(architecture, Mamba2Spec))
    return recurrent.norm_eps if recurrent else architecture.head.normalization.epsilon


def _mamba2_sizes(spec: Mamba2Spec, hidden: int, for_gguf: bool) -> dict[str, Any]:
    """The stock layer's width is a whole multiple of the hidden size. Groups of zeros make up the difference."""
    unit = math.lcm(hidden, spec.group_width)
    width = GGUF_EXPANSION * hidden if for_gguf else math.ceil(spec.width / unit) * unit
    return {
        "mamba_expand": width // hidden,
        "mamba_n_heads": width // spec.head_dim,
        "mamba_n_groups": width // spec.group_width,
        "mamba_d_head": spec.head_dim,
        "mamba_d_state": spec.state_size,
        "mamba_d_conv": spec.convolution_layer.kernel_size,
        "mamba_conv_bias": True,
        "mamba_proj_bias": False,
    }


def _named(model_type: str, family: str, config: dict[str, Any]) -> dict[str, Any]:
    return {"model_type": model_type, "architectures": [f"{family}ForCausalLM"], **config}


def _any(by_layer: dict[int, Any]) -> Any:
    return next(iter(by_layer.values()), None)
