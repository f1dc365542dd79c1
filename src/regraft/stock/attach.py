"""`attach` and `detach`: an overlay on a loaded stock model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import GenerationConfig

from regraft.checkpoint.location import read_json
from regraft.checkpoint.writer import write_json
from regraft.errors import UserError
from regraft.mixers.attention.compressed import CompressedCache
from regraft.model.causal_lm import RegraftForCausalLM
from regraft.plan.weight import Held
from regraft.stock.hooks import Hooked
from regraft.stock.shim import SHIM_FILE, SHIM_TEXT, config_keys
from regraft.stock.survey import Survey
from regraft.surgery.overlay import OVERLAY_FOLDER, Overlay

Model = TypeVar("Model", bound=nn.Module)


def attach(model: Model, overlay: str | Path | Overlay) -> Model:
    """Make a loaded transformers model run on an overlay's compressed cache, and return it.

    `overlay` is an overlay's folder or Hub id, or a whole hybrid. The model may be its teacher, or a quantised or
    fine-tuned copy. No weight changes. An earlier overlay is replaced.
    """
    if any(isinstance(each, RegraftForCausalLM) for each in model.modules()):
        raise UserError("This model is in regraft's own class. Attach the overlay to its teacher.")
    overlay = overlay if isinstance(overlay, Overlay) else Overlay.read(overlay)
    hooked = Hooked(model)
    check_fit(overlay, hooked.survey)
    # Its files may be gone, or be the ones to overwrite, by the time that the model is saved.
    overlay = replace(overlay, weights={name: Held.of(weight.read()) for name, weight in overlay.weights.items()})
    hooked.routes = hooked.compressing(compressors(overlay))
    methods = _Methods(hooked, overlay)
    vars(hooked.root).update({name: getattr(methods, name) for name in _Methods.NAMES if hasattr(hooked.root, name)})
    return model


def detach(model: Model) -> Model:
    """Undo `attach`, and return the model."""
    hooked = Hooked(model)
    hooked.routes = {}
    for name in _Methods.NAMES:
        if isinstance(getattr(vars(hooked.root).get(name), "__self__", None), _Methods):
            delattr(hooked.root, name)
    return model


def compressors(overlay: Overlay) -> dict[int, CompressedCache]:
    """Return each layer's scorer and quantiser. They are no part of the model, so its state dict stays as it was."""
    made = {}
    with torch.inference_mode(False), torch.device("cpu"):
        for index, layer in overlay.layers.items():
            made[index] = CompressedCache(layer.cache.layout(layer.head_size), overlay.teacher.hidden_size)
            made[index].load_state_dict({name: torch.from_numpy(x) for name, x in overlay.tensors(index).items()})
    return made


def check_fit(overlay: Overlay, model: Survey) -> None:
    """Refuse a model of another architecture than the overlay's teacher. Its vocabulary may have been resized."""
    teacher = overlay.teacher
    pairs: dict[str, tuple[object, object]] = {
        "model type": (teacher.model_type, model.model_type),
        "number of layers": (teacher.layers, len(model.layers)),
        "hidden size": (teacher.hidden_size, model.hidden_size),
        "sliding window": (teacher.window, model.shortest_window(overlay.layers)),
    }
    for index, theirs in overlay.layers.items():
        if index < len(model.layers):
            ours = model.layers[index]
            pairs[f"number of heads in layer {index}"] = theirs.heads, ours.heads
            pairs[f"number of KV heads in layer {index}"] = len(theirs.cache.heads), ours.kv_heads
            pairs[f"head size in layer {index}"] = theirs.head_size, ours.head_size
    for what, (wanted, found) in pairs.items():
        if wanted != found:
            raise UserError(
                f"This overlay was made for {teacher.name or 'another architecture'}, whose {what} is {wanted}. "
                f"That of this {model.model_class} is {found}."
            )


@dataclass
class _Methods:
    """The methods that an attached model has in place of its class's."""

    NAMES = ("save_pretrained", "_prepare_cache_for_generation", "init_continuous_batching")

    hooked: Hooked
    overlay: Overlay

    @property
    def model(self) -> Any:
        return self.hooked.root

    def _stock(self, name: str) -> Callable[..., Any]:
        return getattr(type(self.model), name).__get__(self.model)

    def save_pretrained(
        self, save_directory: str | Path, is_main_process: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Save the model as transformers does, and add the overlay and the shim that attaches it."""
        if kwargs.get("push_to_hub"):
            raise UserError("save_pretrained(push_to_hub=True) would leave the overlay out. Call model.push_to_hub().")
        self._stock("save_pretrained")(save_directory, is_main_process, *args, **kwargs)
        folder = Path(save_directory)
        if not (is_main_process and self.model.should_save_on_this_rank(is_main_process)):
            return
        self.overlay.write(folder / OVERLAY_FOLDER)
        if (path := folder / "config.json").is_file():  # a model with an adapter saves only that
            write_json(path, read_json(path) | config_keys(self.model.config))
            (folder / SHIM_FILE).write_text(SHIM_TEXT)

    def _prepare_cache_for_generation(
        self, generation_config: GenerationConfig, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        """Put the compressed layers in before the first pass, so that they hear that drafts will be rolled back."""
        if generation_config.cache_implementation not in (None, "dynamic"):
            raise UserError(
                f"cache_implementation='{generation_config.cache_implementation}' cannot hold an overlay's layers. "
                "Pass cache_implementation='dynamic'."
            )
        self._stock("_prepare_cache_for_generation")(generation_config, model_kwargs, *args, **kwargs)
        if (cache := model_kwargs.get("cache")) is not None:
            self.hooked.prepare(cache)
            if generation_config.is_assistant:
                cache.activate_past_recording(recurrent_states_to_keep=generation_config.num_assistant_tokens)

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> None:
        raise UserError("transformers' continuous batching cannot hold an overlay's layers. Use generate, or vLLM.")
