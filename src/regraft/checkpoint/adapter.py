"""A PEFT adapter's config, and where its base model is."""

import re
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, model_validator

from regraft.checkpoint.header import ADAPTER_CONFIG
from regraft.checkpoint.location import Folder, Location, read_json
from regraft.checkpoint.reader import has_weights, locate
from regraft.checkpoint.side_files import OTHER_FILES, SIDE_FILES, copy_side_files
from regraft.checkpoint.tokenizer_files import vocabulary_file
from regraft.errors import UserError
from regraft.schema import Invalid, Size, parse_config

ADAPTER_WEIGHTS = "adapter_model.safetensors"

# Keys that bear only on training, or whose effect shows in which tensors are stored.
_PASSED_OVER = re.compile(
    r"auto_mapping|bias|ensure_weight_tying|eva_config|exclude_modules|fan_in_fan_out|inference_mode|layers_pattern"
    r"|layers_to_transform|lora_bias|lora_dropout|megatron_\w+|peft_version|qalora_group_size|runtime_config"
    r"|target_modules|task_type|unsloth_\w+|use_dora|(astra|corda|loftq|lora_ga)_config"
)


class LoraConfig(BaseModel, defer_build=True, allow_inf_nan=False):
    """The keys and defaults of peft's class. Any other key that is set is refused, so a new variant is too."""

    peft_type: Literal["LORA"]
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: Size = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Size] | None = None
    alpha_pattern: dict[str, float] | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    init_lora_weights: bool | str = True

    @model_validator(mode="before")
    @classmethod
    def _refuse_variants(cls, data: dict[str, Any]) -> Any:
        if data.get("peft_type") != "LORA":
            raise Invalid(f"regraft merges only LORA adapters, not {data.get('peft_type')}.", "peft_type")
        for key, value in data.items():
            if value and key not in cls.model_fields and not _PASSED_OVER.fullmatch(key):
                raise Invalid("regraft cannot merge an adapter with this setting. Merge it with peft first.", key)
        start = str(data.get("init_lora_weights", True)).lower()
        if start not in ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"):
            raise Invalid(f"'{start}' changes the base weights too. Merge it with peft first.", "init_lora_weights")
        return data

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha = _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        return alpha / self.rank(module) ** (0.5 if self.use_rslora else 1)


def read_adapter(location: Location) -> LoraConfig | None:
    path = location.file(ADAPTER_CONFIG)
    return parse_config(LoraConfig, read_json(path), f"{location}/{ADAPTER_CONFIG}") if path else None


def locate_base(adapter: Location, config: LoraConfig) -> Location:
    """Return where the base's weights are.

    As in transformers, weights in an adapter's local folder are its base, but those in its Hub repository are not.
    """
    if isinstance(adapter, Folder) and adapter.file("config.json") and has_weights(adapter, "(pytorch_)?model.*"):
        return adapter
    return named_base(adapter, config)


def named_base(adapter: Location, config: LoraConfig) -> Location:
    """Return the model that the adapter's config names as its base."""
    advice = f"{adapter} is an adapter. Name its base as base_model_name_or_path in its {ADAPTER_CONFIG}"
    if not (name := config.base_model_name_or_path):
        raise UserError(f"{advice}.")
    try:
        base = locate(f"{name}@{config.revision}" if config.revision and not Path(name).is_dir() else name)
    except UserError as error:
        raise UserError(f"{advice}: {error}") from None
    if base.file(ADAPTER_CONFIG):
        if name != str(adapter).partition("@")[0]:
            raise UserError(
                f"the base of {adapter}, {base}, has an adapter of its own. Merge that one with peft first."
            )
        raise ambiguous_adapter(adapter)
    return base


def ambiguous_adapter(location: Location) -> UserError:
    return UserError(
        f"{location} has both weights and an adapter, and nothing shows whether the weights already include it. "
        f"If they do, remove {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}. If they do not, move those two files into a "
        "folder of their own, set base_model_name_or_path to the weights' folder, and give the adapter's folder."
    )


class AdaptedFolder(Folder):
    """An adapter's side files laid over its base's, in a temporary folder. A tokenizer comes whole from one of them."""

    def __init__(self, adapter: Location, base: Location) -> None:
        self._adapter, self._base = adapter, base

    def __str__(self) -> str:
        return str(self._adapter)

    @cached_property
    def folder(self) -> Path:  # type: ignore[override]
        folder = Path(tempfile.mkdtemp(prefix="regraft-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        copy_side_files(self._base.folder, folder, OTHER_FILES if vocabulary_file(self._adapter.folder) else SIDE_FILES)
        copy_side_files(self._adapter.folder, folder)
        return folder


def _by_pattern(values: Mapping[str, Any] | None, module: str, default: float) -> Any:
    """Return the value of the first key that matches the end of the module's name."""
    try:
        return next((value for key, value in (values or {}).items() if re.match(rf"(.*\.)?({key})$", module)), default)
    except re.error as error:
        raise UserError(f"{ADAPTER_CONFIG} has a bad rank_pattern or alpha_pattern: {error.msg}.") from None
