"""Gives vLLM's own class for a teacher our compressed caches, by replacing only its `Attention` layers."""

import inspect
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from vllm.config import ModelConfig, VllmConfig, get_layers_from_vllm_config, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.models.utils import extract_layer_index

from regraft.errors import UserError
from regraft.mixers.attention.spec import AttentionSpec
from regraft.vllm.paged import PagedAttention
from regraft.vllm.pool_plan import kv_heads_of
from regraft.vllm.sources import presented, read_overlay, replaced_layers
from regraft.vllm.teacher_weights import as_teachers

_INPUT = "hidden_states"


def replace_attention(model: Any, config: VllmConfig) -> None:
    specs, paged = replaced_layers(config.model_config), dict[int, PagedAttention]()
    overlay, modules = read_overlay(config.model_config), _attention_modules(model, specs)
    attentions = [module.get_submodule(name) for module, name in modules.values()]
    _check_window(attentions, overlay.teacher.window if overlay else None, config.model_config)
    for index, (module, name) in modules.items():
        attention = module.get_submodule(name)
        if problems := list(_obstacles(module, attention, specs[index], config)):
            raise UserError(f"regraft's plugin cannot give layer {index} a compressed cache: {'; '.join(problems)}.")
        with set_current_vllm_config(config):
            paged[index] = _stand_in(attention, specs[index])
        module.register_module(name, paged[index])
        _hand_over_input(module, name)

    if overlay:
        for index, layer in paged.items():
            for name, values in overlay.tensors(index).items():
                layer.load(name, torch.from_numpy(values))
    elif architecture := presented(config.model_config.hf_config):
        load, model_type = model.load_weights, config.model_config.hf_config.model_type
        model.load_weights = lambda weights: load(as_teachers(weights, architecture, model_type, paged))


def _attention_modules(model: nn.Module, wanted: Mapping[int, AttentionSpec]) -> dict[int, tuple[nn.Module, str]]:
    """For each layer, the module that projects its queries, and its name for the `Attention` that it calls."""
    found: dict[int, list[tuple[nn.Module, str]]] = {index: [] for index in wanted}
    for module in model.modules() if wanted else ():
        for name, child in module.named_children():
            if type(child) is Attention:
                found.get(extract_layer_index(child.layer_name), []).append((module, name))
    if odd := [index for index, modules in found.items() if len(modules) != 1]:
        raise UserError(
            f"regraft's plugin needs one plain attention in a layer, and layers {odd} of vLLM's {type(model).__name__} "
            "have none, or several. Latent, chunked and cross-attention are not served."
        )
    return {index: modules[0] for index, modules in found.items()}


def _check_window(attentions: Iterable[Attention], wanted: int | None, model: ModelConfig) -> None:
    """A cache that was made for a window never sees past it. One that spans the whole context counts as none."""
    context = getattr(model.hf_text_config, "max_position_embeddings", None) or math.inf
    windows = (attention.sliding_window for attention in attentions)
    found = min((window for window in windows if window and window < context), default=None)
    if found != wanted:
        raise UserError(f"The cache was made for a sliding window of {wanted}, and that of {model.model} is {found}.")


def _obstacles(module: nn.Module, attention: Attention, spec: AttentionSpec, config: VllmConfig) -> Iterator[str]:
    ranks = config.parallel_config.tensor_parallel_size
    own = kv_heads_of(spec, 0, ranks)
    found = attention.num_heads * ranks, attention.num_kv_heads, attention.head_size, attention.head_size_v
    if found != (wanted := (spec.heads, own.stop, spec.head_size, spec.head_size)):
        yield f"its heads, KV heads a rank, and key and value sizes are {found}, and the cache is for {wanted}"
    if getattr(attention.impl, "alibi_slopes", None) is not None:
        yield "it has ALiBi"
    targets = {each.kv_sharing_target_layer_name for each in get_layers_from_vllm_config(config, Attention).values()}
    if attention.kv_sharing_target_layer_name or attention.layer_name in targets:
        yield "it shares its KV cache with another layer"
    if _INPUT not in inspect.signature(module.forward).parameters:
        yield f"{type(module).__name__} takes no '{_INPUT}', which the scorer reads"


def _stand_in(attention: Attention, spec: AttentionSpec) -> PagedAttention:
    """The new layer takes the old one's name, and so its place among the layers that vLLM gives a cache."""
    backend = attention.impl
    sink_logits, soft_cap = backend.sinks if attention.has_sink else None, getattr(backend, "logits_soft_cap", None)
    paged = PagedAttention(spec, attention.layer_name, backend.scale, sink_logits, soft_cap or None)
    for name, scale in attention.named_parameters(recurse=False):  # a quantised checkpoint has them for an 8-bit cache
        paged.register_parameter(name, scale)
    return paged


def _hand_over_input(module: nn.Module, name: str) -> None:
    """torch.compile traces the hook into the module's call, so a compiled graph passes the tensor directly."""
    position = list(inspect.signature(module.forward).parameters).index(_INPUT)

    def hand_over(module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        getattr(module, name).hidden_states = keywords[_INPUT] if _INPUT in keywords else arguments[position]

    module.register_forward_pre_hook(hand_over, with_kwargs=True)
    # On a GPU, some classes have the norm before this module quantise its input, unless the projection forbids that.
    for child in module.children():
        if isinstance(child, QKVParallelLinear):
            child.requires_unquantized_input = True
