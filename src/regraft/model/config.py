"""Our config.json, as transformers holds it."""

import sys
from typing import Any, Self

from transformers import PreTrainedConfig

from regraft.surgery.architecture import Architecture

# The queries and values, as PEFT has it for Llama. GDN and Mamba make theirs in one projection with others.
LORA_TARGETS = ["q_proj", "v_proj", "in_proj_qkvz", "in_proj"]


class RegraftConfig(PreTrainedConfig):
    """Keeps the file's keys as attributes; `architecture` is their checked form."""

    model_type = "regraft"
    has_no_defaults_at_init = True
    keys_to_ignore_at_inference = ["cache"]  # noqa: RUF012  # Trainer adds a list to it

    def __init__(self, **keys: Any) -> None:
        super().__init__(**keys)

    @classmethod
    def from_architecture(cls, architecture: Architecture) -> Self:
        return cls(**architecture.to_config())

    @property
    def architecture(self) -> Architecture:
        return Architecture.from_config(self.to_dict())

    @property
    def num_hidden_layers(self) -> int:
        return self.decoder["num_blocks"]

    @property
    def max_position_embeddings(self) -> int:
        return self.architecture.context_limit

    def to_dict(self) -> dict[str, Any]:
        # PEFT calls this just before it looks our model_type up. To register on import, we would have to import PEFT.
        tables = sys.modules.get("peft.utils.constants")
        getattr(tables, "TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING", {}).setdefault("regraft", LORA_TARGETS)
        return super().to_dict()

    def get_text_config(self, decoder: bool | None = None, encoder: bool | None = None) -> Self:
        return self  # transformers would take our `decoder` key for a nested config

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Does nothing: a registered class has its source copied into every checkpoint that is saved."""
