"""Finding the settings that a format cannot express. Each format lists its fields, so a new field is noticed."""

from collections.abc import Collection, Iterator, Mapping

from pydantic import BaseModel

from regraft.mixers.registry import BUILT_IN
from regraft.mixers.spec import MixerSpec

Known = Mapping[str, Collection[str]]
"""The fields of each config class, by its name. `type` need not be listed."""


def known(**fields: str) -> dict[str, set[str]]:
    return {name: set(listed.split()) for name, listed in fields.items()}


# The fields of `format_version: 1`. That version is released, so this list must not grow.
VERSION_1 = known(
    Architecture="hidden_size vocab_size tie_word_embeddings bos_token_id eos_token_id pad_token_id embeddings "
    "decoder head vision_encoder image_token_index placements",
    Embeddings="max_position_embeddings",
    Head="normalization",
    BlockSequence="num_blocks block pattern blocks",
    Block="mixer mlp normalization",
    Normalization="epsilon",
    Mlp="intermediate_size activation gated add_linear_biases layer_1 layer_2",
    Projection="bias",
    Bias="enabled",
    AttentionSpec="heads head_groups head_size window_size sink_tokens rotary qk_norm causal cross_document_attention "
    "add_linear_biases query_layer key_layer value_layer dense_layer",
    HeadNorm="epsilon",
    PlainRotary="theta",
    Llama3Rotary="theta scale_factor low_frequency_factor high_frequency_factor original_context_length",
    YarnRotary="theta scale_factor attention_factor beta_fast beta_slow original_context_length truncate",
    PixtralRotary="theta patch_size max_image_size",
    GdnSpec="value_heads key_heads key_head_dim value_head_dim convolution_layer norm_eps",
    KdaSpec="heads head_dim convolution_layer normalization",
    Convolution="kernel_size activation",
    GatedNorm="epsilon activation",
    MambaSpec="d_inner d_xb state_size dt_rank d_conv repeat_kv_before_conv conv_bias dt_proj_bias add_linear_biases "
    "dt_min dt_max dt_init_floor",
    StochasticSpec="mixers main_mixer_name sampling_strategy sampling_weights",
    VisionEncoder="hidden_size embeddings encoder adapter max_image_size",
    PatchEmbeddings="patch_height patch_width input_channels normalization",
    Adapter="intermediate_size activation add_linear_biases gated",
)


def extended(base: Known, **fields: str) -> Known:
    return {**base, **{name: {*base.get(name, ()), *more} for name, more in known(**fields).items()}}


def unknown_settings(config: object, fields: Known, path: str = "") -> Iterator[str]:
    """Yield the key, such as `mixer.rotary.size`, of each setting that is not in `fields` and not at its default.

    A mixer from another package is passed over, since its fields are that package's concern.
    """
    if isinstance(config, Mapping | list | tuple):
        for name, value in config.items() if isinstance(config, Mapping) else enumerate(config):
            yield from unknown_settings(value, fields, f"{path}{name}.")
    if not isinstance(config, BaseModel) or (isinstance(config, MixerSpec) and config.type not in BUILT_IN):
        return
    cls = type(config)
    if cls.__name__ not in fields:
        yield f"{path}type: {getattr(config, 'type', cls.__name__)}"
        return
    for name, value in config:
        if name in fields[cls.__name__]:
            yield from unknown_settings(value, fields, f"{path}{name}.")
        elif name != "type" and value != cls.model_fields[name].get_default(call_default_factory=True):
            yield path + name
