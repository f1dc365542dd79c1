"""The keys of a GGUF file: the model's sizes, its tokenizer and chat template, and its defaults for sampling."""

from collections.abc import Mapping
from typing import Any

import gguf

from regraft.checkpoint.chat_templates import saved_options
from regraft.errors import UserError
from regraft.exporters.configs import GRANITE_HYBRID, GRANITE_SWA, QWEN3_5
from regraft.exporters.gguf_vocabulary import read_vocabulary
from regraft.model.tokenizer import load_tokenizer
from regraft.surgery.blueprint import Blueprint

# For each name in a generation config, its key under general.sampling and its type. llama.cpp's converter reads the
# same names, except for repetition_penalty, which is the one that transformers uses.
_SAMPLING: dict[str, tuple[str, type]] = {
    "temperature": ("temp", float),
    "repetition_penalty": ("penalty_repeat", float),
    "sequence": ("sequence", str),
    **{name: (name, int) for name in ("top_k", "penalty_last_n", "mirostat")},
    **{name: (name, float) for name in ("top_p", "min_p", "penalty_repeat", "mirostat_tau", "mirostat_eta")},
    **{name: (name, float) for name in ("xtc_probability", "xtc_threshold")},
}
# GGUF has no list of stop tokens. Beside the end of sequence, llama.cpp stops at the tokens that have these roles.
_STOP_ROLES = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")


def add_sizes(writer: gguf.GGUFWriter, config: Mapping[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_head_count(config["num_attention_heads"])
    kv_heads = config["num_key_value_heads"]
    if config["model_type"] == GRANITE_HYBRID:  # a layer with none is recurrent
        kv_heads = [kv_heads if kind == "attention" else 0 for kind in config["layer_types"]]
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    if config["model_type"] == GRANITE_SWA:
        writer.add_logit_scale(1.0)
        writer.add_sliding_window(config["sliding_window"])
        writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in config["layer_types"]])
    if config["model_type"] == GRANITE_HYBRID:
        writer.add_ssm_conv_kernel(config["mamba_d_conv"])
        writer.add_ssm_state_size(config["mamba_d_state"])
        writer.add_ssm_group_count(config["mamba_n_groups"])
        writer.add_ssm_time_step_rank(config["mamba_n_heads"])
        writer.add_ssm_inner_size(config["mamba_expand"] * config["hidden_size"])
    if config["model_type"] == QWEN3_5:
        # Pairs of channels take time, height and width in turn. In text, all three are the position.
        pairs = config["head_dim"] // 2
        writer.add_rope_dimension_sections([len(range(axis, pairs, 3)) for axis in range(3)] + [0])
        # An older build reads only the interval. Where that is not the whole truth, it misses tensors and stops. It
        # would also ignore attention's biases, so with those it is told that no layer has attention.
        recurrent = [kind == "linear_attention" for kind in config["layer_types"]]
        writer.add_full_attention_interval(1 + (len(recurrent) if config["attention_bias"] else recurrent.index(False)))
        writer.add_array(f"{writer.arch}.attention.recurrent_layers", recurrent)
        writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
        writer.add_ssm_state_size(config["linear_key_head_dim"])
        writer.add_ssm_group_count(config["linear_num_key_heads"])
        writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
        writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])


def add_tokenizer(writer: gguf.GGUFWriter, source: Blueprint) -> None:
    size = source.architecture.vocab_size
    vocabulary = read_vocabulary(source.folder, size)
    writer.add_tokenizer_model("gpt2" if vocabulary.splitter else "llama")
    writer.add_tokenizer_pre(vocabulary.splitter or "default")
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types([gguf.TokenType[kind] for kind in vocabulary.kinds])
    if not vocabulary.splitter:
        writer.add_token_scores(vocabulary.scores)
        writer.add_add_space_prefix(vocabulary.space_prefix)

    special = gguf.SpecialVocab(source.folder, load_merges=bool(vocabulary.splitter), n_vocab=size)
    special.add_special_token.setdefault("bos", False)  # or llama.cpp would guess from the splitter
    special.chat_template = _chat_templates(source)
    stops = [token for token in _stop_tokens(source) if token != special.special_token_ids.get("eos")]
    if len(stops) > len(_STOP_ROLES):
        raise UserError(
            f"GGUF has room for {1 + len(_STOP_ROLES)} stop tokens, and {source.location} has {1 + len(stops)}. "
            "Shorten eos_token_id in its generation config."
        )
    for role, token in zip(_STOP_ROLES, stops, strict=False):
        special.special_token_ids.pop(role, None)
        writer.add_uint32(getattr(gguf.Keys.Tokenizer, f"{role.upper()}_ID"), token)
    special.add_to_gguf(writer, quiet=True)


def add_sampling(writer: gguf.GGUFWriter, source: Blueprint) -> None:
    settings, values = source.generation_config, {}
    for name, (key, kind) in _SAMPLING.items():
        if name not in settings:
            continue
        try:
            values[key] = kind(settings[name])
        except (ValueError, TypeError, OverflowError):
            raise UserError(f"{name} in the generation config of {source.location} should be a number.") from None
    for key, value in values.items():
        getattr(writer, f"add_sampling_{key}")(value)


def _stop_tokens(source: Blueprint) -> list[int]:
    stops = source.generation_config.get("eos_token_id", [])
    return [stops] if isinstance(stops, int) else list(dict.fromkeys(stops))


def _chat_templates(source: Blueprint) -> list[dict[str, str]] | None:
    """The templates that transformers would use. gguf's own reader prefers other files, and knows no options."""
    templates = source.chat_templates or load_tokenizer(source, whole=True).chat_template
    if not templates:
        return None
    if isinstance(templates, str):
        templates = {"default": templates}
    return [{"name": name, "template": _with_thinking_fixed(text)} for name, text in templates.items()]


def _with_thinking_fixed(template: str) -> str:
    """llama.cpp passes enable_thinking to every template, which would override a saved default."""
    thinking = saved_options(template).get("enable_thinking")
    return template if thinking is None else f"{{% set enable_thinking = {thinking!r} %}}{template}"
