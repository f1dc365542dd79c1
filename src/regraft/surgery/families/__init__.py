"""Every source format, by the name that `convert --source-format` takes."""

from regraft.surgery.architecture import MODEL_TYPE, Architecture
from regraft.surgery.families.apriel import APRIEL_H1_NAMES, AprielH1Config, read_apriel2
from regraft.surgery.families.family import Family, NameMap, offset_norms, split_projections, stack_experts
from regraft.surgery.families.multimodal import LlavaConfig, llava_names, text_model
from regraft.surgery.families.stock import LlamaConfig, MistralConfig, Qwen2Config, Qwen3Config, decoder_names
from regraft.surgery.families.variants import (
    GEMMA3_BLOCK,
    GRANITE_HYBRID_NAMES,
    MIXTRAL_NAMES,
    OLMO2_NAMES,
    Gemma3TextConfig,
    GraniteConfig,
    GraniteHybridConfig,
    Ministral3Config,
    MixtralConfig,
    Olmo2Config,
    Phi3Config,
    Qwen3MoeConfig,
    SmolLM3Config,
)

_UNCHANGED = NameMap({"": ""})

FAMILIES = {
    "llama": Family(("llama",), LlamaConfig.read, (decoder_names(),)),
    "mistral": Family(("mistral", "ministral"), MistralConfig.read, (decoder_names(),)),
    "qwen2": Family(("qwen2",), Qwen2Config.read, (decoder_names(),)),
    "qwen3": Family(("qwen3",), Qwen3Config.read, (decoder_names(),)),
    "granite": Family(("granite",), GraniteConfig.read, (decoder_names(),)),
    "granitemoehybrid": Family(
        ("granitemoehybrid",), GraniteHybridConfig.read, (GRANITE_HYBRID_NAMES,), split_projections
    ),
    "gemma3_text": Family(
        ("gemma3_text",), Gemma3TextConfig.read, (decoder_names(within_blocks=GEMMA3_BLOCK),), offset_norms
    ),
    "gemma3": text_model("gemma3", {"gemma3_text": Gemma3TextConfig}, GEMMA3_BLOCK, offset_norms),
    "phi3": Family(("phi3",), Phi3Config.read, (decoder_names(),), split_projections),
    "olmo2": Family(("olmo2",), Olmo2Config.read, (OLMO2_NAMES,)),
    "smollm3": Family(("smollm3",), SmolLM3Config.read, (decoder_names(),)),
    "qwen3_moe": Family(("qwen3_moe",), Qwen3MoeConfig.read, (decoder_names(),), stack_experts),
    "mixtral": Family(("mixtral",), MixtralConfig.read, (MIXTRAL_NAMES,), stack_experts),
    "ministral3": Family(("ministral3",), Ministral3Config.read, (decoder_names(),)),
    "mistral3": text_model(
        "mistral3", {"mistral": MistralConfig, "ministral": MistralConfig, "ministral3": Ministral3Config}
    ),
    "llava": Family(
        ("llava", "pixtral"),
        LlavaConfig.read,
        (
            llava_names(text="language_model.model.", head="language_model.lm_head.", vision=""),
            llava_names(text="model.language_model.", head="lm_head.", vision="model."),
        ),
    ),
    "apriel2": Family(("apriel2", "apriel2_text"), read_apriel2, (_UNCHANGED,)),
    "apriel_h1": Family(
        ("apriel_hybrid_ssm", "apriel_ssm_thinker_hybrid", "apriel_h"), AprielH1Config.read, (APRIEL_H1_NAMES,)
    ),
    "regraft": Family((MODEL_TYPE,), lambda config, shapes: Architecture.from_config(config), (_UNCHANGED,)),
}
