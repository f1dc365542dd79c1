"""Our config.json, with the flat attributes that vLLM reads. It must import under vLLM's older transformers."""

import math
from typing import Any, Self

from transformers import PreTrainedConfig
from vllm import __version__

from regraft.exporters.runtimes import require
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.spec import MixerSpec
from regraft.surgery.architecture import MODEL_TYPE, Architecture
from regraft.vllm.layout import is_served_by_head
from regraft.vllm.versions import require_known

_BLOCK_TOKENS = 256  # in each of vLLM's blocks, unless --block-size is given. Prefixes are shared in such steps.


class _BlockSize:
    """A hook that vLLM calls before it starts any worker, so that they and its scheduler agree."""

    @staticmethod
    def verify_and_update_model_config(model_config: Any) -> None:
        pass

    @staticmethod
    def verify_and_update_config(vllm_config: Any) -> None:
        """Make each of vLLM's blocks cover whole blocks of a compressed cache."""
        cache, block = vllm_config.cache_config, vllm_config.model_config.hf_config.cache_block
        if block is None:
            return
        cache.block_size = math.lcm(cache.block_size if cache.user_specified_block_size else _BLOCK_TOKENS, block)
        cache.user_specified_block_size = True  # or vLLM would put back its own
        if cache.enable_prefix_caching:
            cache.mamba_block_size = cache.block_size


def _layer_type(spec: MixerSpec, by_head: bool) -> str:
    """vLLM reads from this only whether a layer keeps a state of fixed size."""
    native = all(
        isinstance(each, AttentionSpec) and not each.cache and not (by_head and each.bounded) for each in spec.members
    )
    return "full_attention" if native else "linear_attention"


class ServedConfig(PreTrainedConfig):
    """`--hf-overrides '{"placement": NAME}'` picks a supernet's mixers."""

    model_type = MODEL_TYPE
    has_no_defaults_at_init = True

    def __init__(self, **keys: Any) -> None:
        require_known(__version__)
        from vllm.model_executor.models.config import MODELS_CONFIG_MAP  # internal, so only for a known release

        MODELS_CONFIG_MAP["RegraftForCausalLM"] = _BlockSize
        super().__init__(**{"placement": None} | keys)
        self._flatten()

    def update(self, config_dict: dict[str, Any]) -> None:
        super().update(config_dict)
        self._flatten()

    def get_text_config(self, decoder: bool | None = None, encoder: bool | None = None) -> Self:
        return self  # transformers would take our `decoder` key for a nested config

    @property
    def served(self) -> Architecture:
        """The model with only the mixers that run."""
        return Architecture.from_config(vars(self)).placed(self.mixer_names)

    def _flatten(self) -> None:
        whole = Architecture.from_config(vars(self))
        self.mixer_names = whole.placement(self.placement or whole.main_placement)
        self.mixer_prefixes = [mixer.prefix(name) for mixer, name in zip(whole.mixers, self.mixer_names, strict=True)]
        served = self.served
        require(served, "vllm")
        self.num_hidden_layers = served.decoder.num_blocks
        self.rms_norm_eps = served.head.normalization.epsilon
        self.max_position_embeddings = served.context_limit
        caches = [spec.cache for spec in served.mixers if isinstance(spec, AttentionSpec) and spec.cache]
        self.cache_block = caches[0].block if caches else None
        by_head = is_served_by_head(served)
        self.layer_types = [_layer_type(spec, by_head) for spec in served.mixers]
        # vLLM sizes its pages, and checks the split among ranks, by these. Other layers may differ.
        attention = next(
            (each for spec in served.mixers for each in spec.members if isinstance(each, AttentionSpec)), None
        )
        self.head_dim = attention.head_size if attention else 1
        if attention and not by_head:
            self.num_attention_heads, self.num_key_value_heads = attention.heads, attention.head_groups
        else:  # any number of ranks that can share the MLP will do
            self.num_attention_heads, self.num_key_value_heads = served.hidden_size, 1
