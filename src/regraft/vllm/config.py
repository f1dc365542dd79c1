"""Our config.json, with the flat attributes that vLLM reads. It must import under vLLM's older transformers."""

from typing import Any, Self

from transformers import PreTrainedConfig

from regraft.exporters.obstacles import running
from regraft.exporters.runtimes import require
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.spec import MixerSpec
from regraft.surgery.architecture import MODEL_TYPE, Architecture


def _layer_type(spec: MixerSpec) -> str:
    """vLLM reads from this only whether a layer keeps a state of fixed size."""
    return "full_attention" if isinstance(spec, AttentionSpec) and not spec.sink_tokens else "linear_attention"


class ServedConfig(PreTrainedConfig):
    """`--hf-overrides '{"placement": NAME}'` picks a supernet's mixers."""

    model_type = MODEL_TYPE
    has_no_defaults_at_init = True

    def __init__(self, **keys: Any) -> None:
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
        self.max_position_embeddings = served.embeddings.max_position_embeddings
        self.layer_types = [_layer_type(spec) for spec in served.mixers]
        # vLLM sizes its pages, and checks the split among ranks, by these. Other layers may differ.
        attention = next(iter(running(served, AttentionSpec).values()), None)
        self.num_attention_heads = attention.heads if attention else served.hidden_size
        self.num_key_value_heads = attention.head_groups if attention else 1
        self.head_dim = attention.head_size if attention else 1
