"""Lets PEFT load a teacher's LoRA adapter on its hybrid, whose modules have other names and sizes.

PEFT passes over a tensor that fits no module. Here each is given its place, reported as left out, or refused.
"""

import copy
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from regraft.checkpoint.adapter import LoraConfig
from regraft.checkpoint.header import ADAPTER_CONFIG
from regraft.errors import UserError
from regraft.model.lora_names import find, homes_of
from regraft.schema import parse_config
from regraft.surgery.families.family import unwrapped

_STORED = "base_model.model."  # how PEFT begins each name in a file
_IN_A_LAYER = re.compile(r"\.(layers|blocks)\.\d+\.")
_TABLE = re.compile(r"(?:^|\.)(embed_tokens|lm_head)\.((?!lora_).*)")
_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")
_MERGE_IT = "To use it, give its folder to regraft retrofit as the source, which merges it first"


class TeacherAdapters:
    """A mixin, to be listed before `PreTrainedModel`. Adapters that were trained on the hybrid pass through."""

    _adapters_seen: tuple[str, ...] = ()

    def load_adapter(
        self: Any,
        peft_model_id: str | None = None,
        adapter_name: str | None = None,
        peft_config: Any = None,
        adapter_state_dict: dict[str, Tensor] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """As in transformers. The config of a teacher's adapter is rewritten to name the modules that it fits."""
        import peft

        hub, tensors = _hub_options(kwargs), adapter_state_dict
        if tensors is None and peft_model_id is not None:
            tensors = peft.load_peft_weights(str(peft_model_id), device="cpu", **hub)
        if tensors and _is_foreign(self, tensors):
            peft_config = peft_config or peft.PeftConfig.from_pretrained(str(peft_model_id), **hub)
            with _refusing(_MERGE_IT):
                moved = _translate(self, tensors, peft_config)
            moved.warn()
            peft_config = moved.config(peft_config)
            adapter_state_dict = {}
            for name, tensor in moved.tensors.items():
                # DoRA's magnitudes are stored without the ending that their parameters have.
                ending = ".weight" if name.endswith("magnitude_vector") else ""
                adapter_state_dict[_STORED + name + ending] = tensor
        load = super().load_adapter  # type: ignore[misc]
        return load(peft_model_id, adapter_name, peft_config, adapter_state_dict, *args, **kwargs)

    def _load_from_state_dict(self: Any, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        """Translate the tensors that `PeftModel` loads. It has already put LoRA on the modules that match."""
        configs = getattr(self, "peft_config", {})
        given = {key.removeprefix(prefix): tensor for key, tensor in state_dict.items() if key.startswith(prefix)}
        # PEFT names the adapter only in the keys that fit. It has just added that adapter, unless it loads one again.
        new = [name for name in configs if name not in self._adapters_seen]
        self._adapters_seen = tuple(configs)
        if configs and _is_foreign(self, given):
            if not new and len(configs) > 1:
                raise UserError("Load the teacher's adapter under a name that this hybrid does not have yet.")
            adapter = (new or list(configs))[-1]
            with _refusing(_MERGE_IT):
                moved = _translate(self, given, configs[adapter])
            with _refusing("Load it with the hybrid's own load_adapter, which rewrites its config"):
                moved.check_injected(self, adapter)
            moved.warn()
            for name in given:
                del state_dict[prefix + name]
            tensors = _idle_tensors(self, adapter) | {_named(key, adapter): each for key, each in moved.tensors.items()}
            state_dict.update({prefix + name: tensor for name, tensor in tensors.items()})
        super()._load_from_state_dict(state_dict, prefix, *args)  # type: ignore[misc]


@dataclass
class _Translation:
    settings: LoraConfig
    tensors: dict[str, Tensor] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    """The teacher's module for each of ours that is adapted."""
    left_out: dict[str, None] = field(default_factory=dict)

    def config(self, theirs: Any) -> Any:
        ours = copy.deepcopy(theirs)
        ours.target_modules = set(self.sources)
        ours.exclude_modules = ours.layers_to_transform = ours.layers_pattern = None
        ours.rank_pattern = self._by_module(self.settings.rank, theirs.r)
        ours.alpha_pattern = self._by_module(self._alpha, theirs.lora_alpha)
        return ours

    def check_injected(self, model: nn.Module, adapter: str) -> None:
        for ours, theirs in self.sources.items():
            layer: Any = model.get_submodule(ours)
            if adapter not in getattr(layer, "scaling", ()):
                raise UserError(f"its config does not target {ours}, where its {theirs} belongs")
            if (layer.r[adapter], layer.lora_alpha[adapter]) != (self.settings.rank(theirs), self._alpha(theirs)):
                raise UserError(f"its rank_pattern or alpha_pattern treats {ours} otherwise than its {theirs}")

    def warn(self) -> None:
        if self.left_out:
            warnings.warn(
                f"The teacher's adapter is left out of {', '.join(self.left_out)}: the projections that it adapts are "
                f"not there. {_MERGE_IT.replace('use it', 'use all of it')}.",
                stacklevel=3,
            )

    def _alpha(self, theirs: str) -> float:
        from peft.utils.other import get_pattern_key

        alphas = self.settings.alpha_pattern or {}
        return alphas.get(get_pattern_key(list(alphas), theirs), self.settings.lora_alpha)

    def _by_module(self, setting: Callable[[str], float], usual: float) -> dict[str, float]:
        return {ours: setting(theirs) for ours, theirs in self.sources.items() if setting(theirs) != usual}


def _translate(model: nn.Module, tensors: Mapping[str, Tensor], config: Any) -> _Translation:
    moved = _Translation(
        parse_config(LoraConfig, json.loads(json.dumps(config.to_dict(), default=list)), ADAPTER_CONFIG)
    )
    for name, tensor in tensors.items():
        theirs, found, ending = unwrapped(name).partition(".lora_")
        if found:
            homes, lost = homes_of(model, theirs)
            moved.left_out |= dict.fromkeys(lost)
            for home in homes:
                moved.tensors[f"{home.module}.lora_{ending}"] = home.share(f"lora_{ending}", tensor)
                moved.sources[home.module] = theirs
        elif table := _TABLE.search(theirs):
            module = "model.embed_tokens" if table[1] == "embed_tokens" else "lm_head"
            moved.tensors[f"{module}.{table[2]}"] = tensor
        else:
            raise UserError(f"it replaces {theirs}, and only the embedding and the head can be replaced")
    if not moved.sources:
        raise UserError(f"all that it adapts is gone, from {', '.join(moved.left_out)}")
    return moved


def _is_foreign(model: nn.Module, tensors: Mapping[str, Tensor]) -> bool:
    """Whether an adapter has a tensor for a layer's module that the model lacks."""
    from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING

    ending = re.compile(rf"(\.base_layer)*\.({'|'.join(PEFT_TYPE_TO_PREFIX_MAPPING.values())}).*")
    modules = (ending.subn("", unwrapped(name)) for name in tensors)
    return any(found and _IN_A_LAYER.search(module) and find(model, module) is None for module, found in modules)


def _named(key: str, adapter: str) -> str:
    """Insert the adapter's name: `q_proj.lora_A.weight` becomes `q_proj.lora_A.ADAPTER.weight`."""
    return re.sub(rf"\.lora_\w++(?!\.{re.escape(adapter)}(\.|$))", lambda match: f"{match[0]}.{adapter}", key)


def _idle_tensors(model: nn.Module, adapter: str) -> dict[str, Tensor]:
    """Return values with which LoRA changes nothing, for modules that match by chance, such as KDA's `q_proj`."""
    idle = {}
    for name, weight in model.named_parameters():
        module, _, ending = name.partition(".lora_")
        role, *rest = ending.split(".")
        if rest[:1] != [adapter]:
            continue
        if role == "magnitude_vector":
            base: Any = model.get_submodule(f"{module}.base_layer")
            idle[name] = base.weight.detach().norm(dim=0 if isinstance(base, nn.Embedding) else 1)
        else:  # A keeps its random start, so that the pair can still be trained
            idle[name] = weight.detach() if role == "A" and not weight.is_meta else torch.zeros(weight.shape)
    return idle


def _hub_options(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Collect the Hub's options from each argument of `load_adapter` that can hold them."""
    options = dict(kwargs.get("download_kwargs") or getattr(kwargs.get("load_config"), "download_kwargs", None) or {})
    if kwargs.get("local_files_only"):
        options["local_files_only"] = True
    options |= kwargs.get("adapter_kwargs") or {}
    return {name: options[name] for name in _HUB_OPTIONS if options.get(name)}


@contextmanager
def _refusing(advice: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(
            f"The teacher's adapter does not fit this hybrid: {str(error).rstrip('.')}. {advice}."
        ) from None
