"""A tiny random model of any type that transformers has, and overlays for it."""

import copy
import dataclasses

import torch
from transformers import CONFIG_MAPPING, GenerationConfig

from regraft.mixers.attention.cache_spec import CacheHead, CacheSpec
from regraft.plan.weight import Held
from regraft.stock.survey import auto_classes, survey
from regraft.surgery.overlay import OverlaidModel, Overlay, OverlayLayer
from tests.tiny import tiny_tokenizer

VOCABULARY = 288  # the tiny tokenizer's 259 tokens, and then those that stand for images and the like
LAYERS = 4
LARGEST = 80_000_000  # parameters

_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    512: "max_position_embeddings n_positions max_target_positions",
    64: "hidden_size d_model n_embd embed_dim embedding_size word_embed_proj_dim lru_width out_hidden_size "
    "projection_dim projector_input_dim projector_output_dim vision_output_dim output_proj_dims",
    48: "intermediate_size ffn_dim n_inner dff decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp ffn_hidden_size "
    "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size dense_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size prefix_dense_intermediate_size",
    32: "global_head_dim",
    16: "head_dim kv_channels v_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim kv_lora_rank "
    "q_lora_rank mamba_d_head mamba_head_dim attention_chunk_size hidden_size_per_layer_input index_head_dim "
    "swa_head_dim swa_v_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size state_size mamba_n_heads "
    "mamba_num_heads mamba_chunk_size chunk_size laurel_rank",
    6: "num_experts num_local_experts n_routed_experts moe_num_experts",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "linear_num_value_heads linear_num_heads index_n_heads swa_num_attention_heads",
    2: "num_key_value_heads linear_num_key_heads num_experts_per_tok moe_topk moe_k top_k_experts "
    "swa_num_key_value_heads",
    1: "n_group topk_group mamba_n_groups n_groups first_k_dense_replace num_dense_layers",
    1.5: "attn_logit_softcapping",  # low enough to matter
    128: "mamba_d_ssm",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_WINDOWS = ("sliding_window", "attention_window_size")
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth")

# What the rules above cannot know: features that a default config leaves off, and sizes that depend on each other.
_GEMMA_SHARING = {"layer_types": ["sliding_attention", "full_attention"] * 3, "num_kv_shared_layers": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_THREE_AXES = {"rope_parameters": _ROPE | {"mrope_section": [2, 3, 3]}}
_EXPERTS = {"n_routed_experts": 6, "num_experts_per_tok": 2}
_NO_IMAGES = {"vocabulary_map": {"<image>": VOCABULARY - 1, "<|extra_200|>": VOCABULARY - 2}}
_SETTINGS = {
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "paddleocr_vl_text", "glm4v_text"), _THREE_AXES),
    **dict.fromkeys(("glm_ocr_text", "cosmos3_edge_text", "qwen2_5_omni_text"), _THREE_AXES),
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{name: {"vision_start_token_id": 270} for name in ("qwen2_5_omni_thinker", "qwen3_omni_moe_thinker")},
    **{name: {"vision_feature_layer": [0]} for name in ("molmo2_adapter", "molmo3_adapter")},
    "bamba": {"attn_layer_indices": [1, 3]},
    "chameleon": _NO_IMAGES,
    "cohere_compass_text": {"rope_parameters": {"full_attention": _THREE_AXES["rope_parameters"]}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": _EXPERTS | {"mlp_layer_types": ["dense", "sparse"] * 2},
    "dots1": _EXPERTS | {"n_shared_experts": 1},
    "emu3": _NO_IMAGES,
    "emu3_vqgan": {"base_channels": 32},
    "ernie4_5_vl_moe_text": {"rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]}},
    "glm4v_moe_text": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "hunyuan_vl_text": {"head_dim": 16, "rope_parameters": _ROPE | {"mrope_section": [2, 2, 2, 2]}},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "qwen4_exp_text": {f"indexer_{name}": 4 for name in ("n_heads", "budget", "compress_ratio")}
    | {"indexer_kv_heads": 1, "indexer_head_dim": 16},
    "step3p5": {"sliding_window": 12},
    "apertus1p5": {"audio_config": {"codebook_dim": 64}},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "gemma3n_text": _GEMMA_SHARING | {"num_hidden_layers": 6},
    "gemma4_text": _GEMMA_SHARING | {"num_hidden_layers": 6},
}


def tiny_config(model_type, window=12, **settings):
    """The type's default config, made small. It keeps a layer of each kind."""
    return _shrunk(CONFIG_MAPPING[model_type](), settings, _SMALL | dict.fromkeys(_WINDOWS, window), is_tower=False)


def _shrunk(default, settings, sizes, is_tower):
    given = {
        field.name: vars(default)[field.name] for field in dataclasses.fields(default) if field.name in vars(default)
    }
    given = copy.deepcopy(given)
    depth = next((given[name] for name in _DEPTHS if isinstance(given.get(name), int)), 0)
    settings = copy.deepcopy(_SETTINGS.get(default.model_type, {})) | settings
    kept = _kept_layers(given, depth, settings.get("num_hidden_layers", 1 if is_tower else LAYERS))
    special = iter(range(VOCABULARY - 1, 0, -1))
    for name, value in given.items():
        if dataclasses.is_dataclass(value):
            is_text = value is not None and vars(default)[name] is default.get_text_config(decoder=True)
            given[name] = _shrunk(value, settings.pop(name, {}), sizes, is_tower=not is_text)
        elif name in _DEPTHS and value:
            given[name] = len(kept)
        elif name in sizes and type(value) in (int, float) and value:
            given[name] = sizes[name]
        elif isinstance(value, list | tuple) and depth and len(value) == depth:
            given[name] = [sizes.get(name, value[index]) for index in kept]
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            given[name] = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}.get(name) or next(special)
    if "is_decoder" in given:
        given["is_decoder"] = True
    if "num_key_value_heads" in given and given["num_key_value_heads"] is None:
        given["num_key_value_heads"] = 2
    return type(default)(**given | settings)


def _kept_layers(given, depth, count):
    kinds = given.get("layer_types") or given.get("layers_block_type") or [None] * depth
    firsts = {kinds.index(kind) for kind in kinds}
    others = [index for index in (len(kinds) - 1, *range(len(kinds))) if index not in firsts]
    return sorted([*firsts, *list(dict.fromkeys(others))[: max(count - len(firsts), 0)]])


def tiny_stock(model_type, seed=0, **settings):
    """A model in float32, whose weights are large enough for every layer's attention to move the logits."""
    config = tiny_config(model_type, **settings)
    model_class = next(iter(auto_classes(config).values()))
    with torch.device("meta"):
        size = sum(weight.numel() for weight in model_class(copy.deepcopy(config)).parameters())
    if size > LARGEST:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(seed)
    model = model_class._from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and weight.is_floating_point():
                weight.normal_(std=0.15)
            elif weight.is_floating_point():
                weight.add_(torch.randn_like(weight), alpha=2 if "sink" in name else 0.1)
    model.generation_config = GenerationConfig(bos_token_id=1, eos_token_id=[2, 0], pad_token_id=2)
    return model


def save_tiny_stock(folder, model_type, seed=0, **settings):
    tiny_stock(model_type, seed, **settings).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def tiny_overlay(model, block=8, kept=None, bits=8, layers=None, lifetimes=(None, None, None), sinks=2, seed=0):
    """An overlay with random scorers and rotations. By default, it keeps every token of the full-attention layers."""
    found, generator = survey(model.config, type(model)), torch.Generator().manual_seed(seed)
    if layers is None:
        layers = [index for index, layer in enumerate(found.layers) if layer.kind == "full"]
    head = CacheHead(kept=kept or (block,) * 3, key_bits=bits, value_bits=bits)
    specs, weights = {}, {}
    for index in layers:
        layer = found.layers[index]
        groups, size = layer.kv_heads, layer.head_size
        cache = CacheSpec(block=block, sinks=sinks, lifetimes=lifetimes, heads=(head,) * groups)
        specs[index] = OverlayLayer(heads=layer.heads, head_size=size, cache=cache)
        keys, values = torch.linalg.qr(torch.randn(2, groups, size, size, generator=generator)).Q
        tensors = {
            "scorer": torch.randn(groups, found.hidden_size + 2, generator=generator),
            **{"key_encoder": keys, "key_decoder": keys.mT, "value_encoder": values, "value_decoder": values.mT},
            "value_mean": torch.zeros(groups, size),
        }
        weights |= {f"layers.{index}.cache.{name}": Held.of(x.contiguous().numpy()) for name, x in tensors.items()}
    sizes = {"layers": len(found.layers), "hidden_size": found.hidden_size, "vocab_size": found.vocab_size}
    return Overlay(
        OverlaidModel(model_type=found.model_type, window=found.shortest_window(layers), **sizes), specs, weights
    )
