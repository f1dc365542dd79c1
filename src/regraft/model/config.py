"""Our config.json, as transformers holds it."""

from typing import Any, Self

from transformers import PreTrainedConfig

from regraft.surgery.architecture import Architecture


class RegraftConfig(PreTrainedConfig):
    """Keeps the file's keys as attributes; `architecture` is their checked form."""

    model_type = "regraft"
    has_no_defaults_at_init = True
    keys_to_ignore_at_inference = ("cache",)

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
        return self.embeddings["max_position_embeddings"]

    def get_text_config(self, decoder: bool | None = None, encoder: bool | None = None) -> Self:
        return self  # transformers would take our `decoder` key for a nested config

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Does nothing: a registered class has its source copied into every checkpoint that is saved."""
