"""Our config.json as vLLM reads it: as a stock class's where one will do, or else with flat attributes added."""

from typing import Any, Self

from transformers import AutoConfig, PreTrainedConfig
from vllm import __version__

from regraft.exporters.teacher_config import teacher_config
from regraft.mixers.attention.spec import AttentionSpec
from regraft.surgery.architecture import MODEL_TYPE, Architecture
from regraft.surgery.teacher import TEACHER_KEY
from regraft.vllm.sources import OWN_CONFIG_KEY
from regraft.vllm.versions import require_known


def config_for_vllm(config: dict[str, Any], name: str) -> PreTrainedConfig:
    architecture = Architecture.from_config(config)
    stock = teacher_config(architecture, (config.get(TEACHER_KEY) or {}).get("model_type"))
    if stock is None:
        return ServedConfig.from_dict(dict(config), name_or_path=name)
    ours = {"dtype": config.get("dtype"), "name_or_path": name, OWN_CONFIG_KEY: architecture.to_config()}
    return AutoConfig.for_model(**stock, **ours)


class ServedConfig(PreTrainedConfig):
    """`--hf-overrides '{"placement": NAME}'` picks a supernet's mixers."""

    model_type = MODEL_TYPE
    has_no_defaults_at_init = True

    def __init__(self, **keys: Any) -> None:
        require_known(__version__)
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
        self.num_hidden_layers = served.decoder.num_blocks
        self.rms_norm_eps = served.head.normalization.epsilon
        self.max_position_embeddings = served.context_limit
        # vLLM reads from these only whether any layer keeps a recurrent state.
        attends = [all(isinstance(spec, AttentionSpec) for spec in mixer.members) for mixer in served.mixers]
        self.layer_types = ["full_attention" if each else "linear_attention" for each in attends]
        # It checks the split among ranks by these, and fits such a state to the pages of its own attention.
        whole_layers = [spec for spec in served.mixers if isinstance(spec, AttentionSpec)]
        self.head_dim, self.num_attention_heads, self.num_key_value_heads = 1, served.hidden_size, 1
        for spec in sorted(whole_layers, key=lambda spec: spec.head_groups * spec.head_size)[-1:]:
            self.head_dim, self.num_attention_heads, self.num_key_value_heads = (
                spec.head_size,
                spec.heads,
                spec.head_groups,
            )
