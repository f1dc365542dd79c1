"""Our config.json, as transformers holds it."""

import sys
import warnings
from collections.abc import Mapping
from typing import Any, Self

from transformers import PreTrainedConfig

from regraft.errors import UserError
from regraft.mixers.attention.spec import AttentionSpec
from regraft.schema import Document
from regraft.surgery.architecture import Architecture
from regraft.surgery.families.rope import RopeParameters
from regraft.surgery.teacher import TEACHER_KEY

# The queries and values, as PEFT has it for Llama. GDN and Mamba make theirs in one projection with others.
LORA_TARGETS = ["q_proj", "v_proj", "in_proj_qkvz", "in_proj"]
_ROPE_KEYS = ("rope_theta", "rope_parameters", "rope_scaling")


class RegraftConfig(PreTrainedConfig):
    """Keeps the file's keys as attributes. `architecture` is their checked form.

    Scripts that were written for the teacher read and set the flat attributes of its config, so those are here too.
    """

    model_type = "regraft"
    has_no_defaults_at_init = True
    keys_to_ignore_at_inference = ["cache"]  # noqa: RUF012  # Trainer adds a list to it

    # `from_pretrained` takes a keyword only if the config already has an attribute of that name.
    bos_token_id = eos_token_id = pad_token_id = None
    attention_dropout = 0.0
    initializer_range = 0.02
    pretraining_tp = 1

    def __init__(self, **keys: Any) -> None:
        # In a file, only the RoPE settings under `decoder` count.
        # A loaded model may be trained before it is saved, and then no longer has its teacher's weights.
        super().__init__(**{key: value for key, value in keys.items() if key not in (*_ROPE_KEYS, TEACHER_KEY)})
        self.use_cache = keys.get("use_cache", True)  # the base class drops it, as a setting of generation

    @classmethod
    def from_architecture(cls, architecture: Architecture) -> Self:
        return cls(**architecture.to_config())

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **keywords: Any) -> Any:
        rope = {key: keywords.pop(key) for key in _ROPE_KEYS if key in keywords}
        result = super().from_dict(config_dict, **keywords)
        config = result[0] if isinstance(result, tuple) else result
        config.update(rope)
        return result

    def __setattr__(self, key: str, value: Any) -> None:
        if key in _ROPE_KEYS:
            self._set_rope(key, value)
            return
        if key == "attention_dropout" and value:
            warnings.warn("regraft trains without dropout, so attention_dropout has no effect.", stacklevel=2)
        super().__setattr__(key, value)

    @property
    def architecture(self) -> Architecture:
        return Architecture.from_config(vars(self))

    @property
    def num_hidden_layers(self) -> int:
        return self.decoder["num_blocks"]

    @num_hidden_layers.setter
    def num_hidden_layers(self, depth: int) -> None:
        self.decoder: dict[str, Any] = self.decoder | {"num_blocks": depth}

    @property
    def max_position_embeddings(self) -> int:
        return self.architecture.context_limit

    @max_position_embeddings.setter
    def max_position_embeddings(self, length: int) -> None:
        self.embeddings: dict[str, Any] = self.embeddings | {"max_position_embeddings": length}

    @property
    def num_attention_heads(self) -> int:
        return sum(group.heads for group in self._first_attention())

    @property
    def num_key_value_heads(self) -> int:
        return sum(group.head_groups for group in self._first_attention())

    @property
    def head_dim(self) -> int:
        return self._first_attention()[0].head_size

    @property
    def intermediate_size(self) -> int:
        return self.architecture.decoder.layers[0].mlp.intermediate_size

    @property
    def hidden_act(self) -> str:
        return self.architecture.decoder.layers[0].mlp.activation

    @property
    def rms_norm_eps(self) -> float:
        return self.architecture.head.normalization.epsilon

    def to_dict(self) -> dict[str, Any]:
        # PEFT calls this just before it looks our model_type up. To register on import, we would have to import PEFT.
        tables = sys.modules.get("peft.utils.constants")
        getattr(tables, "TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING", {}).setdefault("regraft", LORA_TARGETS)
        return super().to_dict()

    def get_text_config(self, decoder: bool | None = None, encoder: bool | None = None) -> Self:
        return self  # transformers would take our `decoder` key for a nested config

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Do nothing, since a registered class has its source copied into every checkpoint that is saved."""

    def _first_attention(self) -> list[AttentionSpec]:
        """Return the groups of KV heads of the first layer that has nothing but attention."""
        for mixer in self.architecture.mixers:
            groups = [member for member in mixer.main.members if isinstance(member, AttentionSpec)]
            if len(groups) == len(mixer.main.members):
                return groups
        raise AttributeError("This model has no attention layer.")

    def _set_rope(self, key: str, value: Any) -> None:
        """Write a RoPE setting, in transformers' spelling, into every layer that rotates."""
        architecture = self.architecture
        rotaries = {spec.rotary for spec in architecture.attentions if spec.rotated}
        if len(rotaries) != 1:
            raise UserError(f"This model's layers do not share one RoPE, so {key} cannot be set. Use a surgery.")
        old, length = rotaries.pop(), architecture.embeddings.max_position_embeddings
        if key == "rope_theta":
            new = old.model_dump(mode="json") | {"theta": value}
        else:
            document = Document(value or {}, key)
            with document.blamed():
                new = document.parse(RopeParameters).rotary(old.theta, length, length)
        self.decoder = _with_rotary(architecture.to_config()["decoder"], new)


def _with_rotary(config: Any, rotary: Mapping[str, Any]) -> Any:
    """Return part of a config with each of its RoPE settings replaced."""
    if not isinstance(config, dict):
        return config
    if config.get("type") == "attention" and config["rotary"]["type"] != "none":
        return config | {"rotary": dict(rotary)}
    return {key: _with_rotary(value, rotary) for key, value in config.items()}
