"""The tensors of a stock class, as expressions over ours. Every change here leaves the logits as they were."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from regraft.exporters.configs import GRANITE_HYBRID, GRANITE_SWA, QWEN3_5, residual_gain
from regraft.exporters.folding import INPUT_NORM, Weights, cancel_qk_norms, folded_factors, resize_norm, scale
from regraft.mixers.attention.spec import NO_SINK, SINK_LOGITS, AttentionSpec
from regraft.mixers.gdn.spec import GdnSpec
from regraft.mixers.mamba2.spec import Mamba2Spec
from regraft.mixers.spec import MixerSpec
from regraft.plan.initialiser import filled
from regraft.plan.weight import Weight, concat, scaled, shifted, take
from regraft.surgery.architecture import EMBEDDING, HEAD
from regraft.surgery.blocks import within
from regraft.surgery.blueprint import Blueprint

_FINAL_NORM = "model.norm.weight"
_RESIDUAL_WRITERS = ("self_attn.o_proj", "linear_attn.out_proj", "mamba.out_proj", "mlp.down_proj")
_MIXER_INPUTS = ("linear_attn.in_proj_", *(f"self_attn.{name}_proj.weight" for name in "qkv"))


def is_centred_norm(name: str, config: Mapping[str, Any]) -> bool:
    """Whether the stock class multiplies by one plus this weight, as Qwen3.5 does in every norm but GDN's own."""
    return config["model_type"] == QWEN3_5 and name.endswith("norm.weight") and ".linear_attn." not in name


def stock_weights(blueprint: Blueprint, config: Mapping[str, Any], for_gguf: bool = False) -> Weights:
    """The tensors of the class that `config` describes, by its names."""
    architecture, factors = blueprint.architecture, folded_factors(blueprint.architecture)
    plan = {name: scaled(weight, factors.get(name, 1)) for name, weight in blueprint.plan.items()}
    gain = residual_gain(architecture)

    weights = {EMBEDDING: scaled(plan[EMBEDDING], gain)}
    for index, mixer in enumerate(architecture.mixers):
        block = within(f"model.decoder.blocks.{index}.", plan)
        layer = {name: weight for name, weight in block.items() if not name.startswith("mixer.")}
        layer |= _mixer(mixer.main, within(f"mixer.{mixer.prefix(mixer.main_name)}", block), config)
        scale(layer, _RESIDUAL_WRITERS, gain)
        if config["model_type"] == QWEN3_5:
            _fit_to_qwen3_5(layer, mixer.main, config["rms_norm_eps"], for_gguf)
        if config["model_type"] == GRANITE_HYBRID:
            gate, up, down = (layer.pop(f"mlp.{name}_proj.weight") for name in ("gate", "up", "down"))
            layer |= {"shared_mlp.input_linear.weight": concat(gate, up), "shared_mlp.output_linear.weight": down}
        weights |= {f"model.layers.{index}.{name}": weight for name, weight in layer.items()}

    if config["tie_word_embeddings"]:
        weights[_FINAL_NORM] = scaled(plan[_FINAL_NORM], 1 / gain)
    else:
        weights |= {_FINAL_NORM: plan[_FINAL_NORM], HEAD: plan.get(HEAD, plan[EMBEDDING])}
        if config["model_type"] == QWEN3_5 and not for_gguf:
            resize_norm(weights, _FINAL_NORM, (HEAD,), 1)
    return {name: shifted(weight, -1) if is_centred_norm(name, config) else weight for name, weight in weights.items()}


def _mixer(spec: MixerSpec, own: Weights, config: Mapping[str, Any]) -> Weights:
    if isinstance(spec, AttentionSpec):
        module, weights = "self_attn", _attention(spec, own, config)
    elif isinstance(spec, Mamba2Spec):
        module, weights = "mamba", _mamba2(spec, own, config)
    else:
        assert isinstance(spec, GdnSpec)
        module, weights = "linear_attn", _gdn(spec, own)
    return {f"{module}.{name}": weight for name, weight in weights.items()}


def _attention(spec: AttentionSpec, own: Weights, config: Mapping[str, Any]) -> Weights:
    weights = dict(own)
    if config["attention_bias"]:
        for name in "qkvo":
            matrix = own[f"{name}_proj.weight"]
            weights.setdefault(f"{name}_proj.bias", filled(matrix.shape[:1], matrix.dtype, 0))
    if spec.qk_norm:
        scale(weights, ("q_proj", "k_proj"), math.sqrt(config["rms_norm_eps"] / spec.qk_norm.epsilon))
    if config["model_type"] == GRANITE_SWA:
        weights["sinks"] = weights.pop(SINK_LOGITS, filled((spec.heads,), own["q_proj.weight"].dtype, NO_SINK))
    return weights


def _fit_to_qwen3_5(layer: Weights, spec: MixerSpec, epsilon: float, for_gguf: bool) -> None:
    """Allow for the parts of Qwen3.5 that cannot be turned off: centred norms, q/k norms and an output gate."""
    if not for_gguf:
        # transformers rounds a norm's weight less one, which would lose most digits of a small weight.
        resize_norm(layer, INPUT_NORM, _MIXER_INPUTS, 1)
        resize_norm(layer, "post_attention_layernorm.weight", ("mlp.gate_proj", "mlp.up_proj"), 1)
    if not isinstance(spec, AttentionSpec):
        return
    if not spec.qk_norm:
        cancel_qk_norms(layer, spec.head_size, epsilon, for_gguf)
    # Each head's query rows are followed by those of its gate. Zeros hold the gate at one half.
    order = np.arange(2 * spec.heads * spec.head_size).reshape(2, spec.heads, -1).swapaxes(0, 1).ravel()
    for name in layer.keys() & {"self_attn.q_proj.weight", "self_attn.q_proj.bias"}:
        queries = layer[name]
        layer[name] = take(concat(queries, filled(queries.shape, queries.dtype, 0)), order, spec.head_size)
    scale(layer, ("self_attn.o_proj.weight",), 2)


def _gdn(spec: GdnSpec, own: Weights) -> Weights:
    def halves(name: str, cut: int) -> list[Weight]:
        return [take(own[name], rows, 1) for rows in np.split(np.arange(own[name].shape[0]), [cut])]

    qkv, z = halves("in_proj_qkvz.weight", 2 * spec.key_width + spec.value_width)
    b, a = halves("in_proj_ba.weight", spec.value_heads)
    return {
        "in_proj_qkv.weight": qkv,
        "in_proj_z.weight": z,
        "in_proj_b.weight": b,
        "in_proj_a.weight": a,
        "conv1d.weight": own["convolution.weight"],
        **{name: own[name] for name in ("A_log", "dt_bias", "norm.weight", "out_proj.weight")},
    }


def _mamba2(spec: Mamba2Spec, own: Weights, config: Mapping[str, Any]) -> Weights:
    """Pad the layer to the stock class's number of groups. The extra groups have a gate of zero, and add nothing."""
    weights, groups = {}, config["mamba_n_groups"]
    for name, split in spec.partition(config["hidden_size"]).items():
        whole, runs = own[name], split.indices()
        if split.axis:  # the columns that meet those zeros may hold anything
            weights[name] = take(whole, np.resize(runs[0], groups * spec.group_width), 1, split.axis)
            continue
        parts = []
        for run in runs:
            parts.append(take(whole, run, 1))
            if extra_rows := len(run) // spec.groups * (groups - spec.groups):
                parts.append(filled((extra_rows, *whole.shape[1:]), whole.dtype, 0))
        weights[name] = concat(*parts)
    weights["in_proj.weight"] = concat(weights["in_proj.weight"], weights.pop("dt_proj.weight"))
    weights["norm.weight"] = weights.pop("norm_weight")
    return weights
