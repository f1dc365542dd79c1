"""Loading any checkpoint in its stock class, with safetensors only and no code from the checkpoint."""

import importlib.util
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from regraft.checkpoint.location import Location, read_json
from regraft.checkpoint.reader import Stored, stored_tensors
from regraft.errors import UserError, install_command
from regraft.stock.shim import remove_keys
from regraft.stock.survey import survey
from regraft.surgery.architecture import MODEL_TYPE
from regraft.surgery.source import weights_file

# For each format of quantised weights: the modules with which transformers loads it, and our extra that has them.
_LIBRARIES = {
    "fp8": ((), "quantised"),
    "mxfp4": ((), "quantised"),
    "compressed-tensors": (("compressed_tensors",), "quantised"),
    "awq": (("gptqmodel",), "gptq"),
    "gptq": (("gptqmodel", "optimum"), "gptq"),
}
_QUANTISED_TENSORS = (".weight_scale", ".weight_scale_inv", ".weight_packed", ".qweight")


def read_config(location: Location) -> PreTrainedConfig:
    """Return a checkpoint's config. That of a hybrid in a stock class is its teacher's."""
    if (path := location.file("config.json")) is None:
        raise UserError(f"{location} has no config.json.")
    stated = read_json(path)
    model_type = stated.get("model_type")
    if model_type == MODEL_TYPE:
        raise UserError(f"{location} is in regraft's own class, which has no stock one. Give its teacher.")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        remedy = "It needs remote code, which regraft does not run" if "auto_map" in stated else "A newer one may"
        raise UserError(
            f"{location} has the model_type {model_type!r}, which transformers {transformers.__version__} does not "
            f"know. {remedy}."
        )
    try:
        config = AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
    except Exception as error:
        raise UserError(f"transformers cannot read the config.json of {location}: {error}") from error
    remove_keys(config)
    weights_file(stated, location)  # which refuses a config that names anything but safetensors beside it
    if (method := quantisation(config)) and not any(known.startswith(method) for known in AUTO_QUANTIZER_MAPPING):
        raise UserError(f"{location} has {method} weights, which transformers would read without their scales.")
    # Either could name a kernel on the Hub, which is code.
    config._attn_implementation = config._experts_implementation = None
    return config


def load_stock(location: Location, dtype: torch.dtype, device: torch.device | str) -> PreTrainedModel:
    """Return the model, whole and frozen, and without any overlay. Quantised weights are left to their library."""
    config = read_config(location)
    model_class = getattr(transformers, survey(config).model_class)
    check_libraries(config, str(location))
    for shard in {tensor.shard.name for tensor in tensors_of(location).values()}:
        location.file(shard)  # which downloads it
    # Quantised layers are laid out for the device that they are loaded to.
    placement = {"device_map": device} if quantisation(config) else {}
    try:
        with _without_progress_bars():
            model, report = model_class.from_pretrained(
                location.folder,
                config=config,
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **placement,
            )
    except ImportError as error:
        raise UserError(f"{location} needs a library that is missing. {error}") from error
    _refuse(location, "lacks", report["missing_keys"])
    _refuse(location, "has another shape than its config says for", [name for name, *_ in report["mismatched_keys"]])
    _refuse(location, "has quantised weights that transformers ignores:", _scales(report["unexpected_keys"]))
    if placement:
        with torch.inference_mode(False), torch.no_grad():  # compressed-tensors unpacks its weights in the first pass
            model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=device))
    return (model if placement else model.to(device)).requires_grad_(False).eval()


def tensors_of(location: Location) -> dict[str, Stored]:
    """Return the tensors that transformers will read. Refuses quantised ones that it would take for plain numbers."""
    config = read_json(location.folder / "config.json")
    tensors = stored_tensors(location, weights_file(config, location))
    if not any(each.get("quantization_config") for each in (config, config.get("text_config") or {})):
        _refuse(location, "has no quantization_config in its config.json, by which to read", _scales(tensors))
    return tensors


def _scales(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.endswith(_QUANTISED_TENSORS) and not name.startswith("mtp.")]


def quantisation_config(config: PreTrainedConfig) -> Any:
    """Return the `quantization_config` of the whole model, or else that of its text model, or None."""
    text = config.get_text_config(decoder=True)
    return getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None)


def quantisation(config: PreTrainedConfig) -> str | None:
    """Return the format of the weights, such as "awq", if they are quantised."""
    stated = quantisation_config(config)
    return str(dict(stated).get("quant_method", "bitsandbytes")).lower() if stated else None


def check_libraries(config: PreTrainedConfig, name: str) -> None:
    """Refuse quantised weights whose library is not installed, before they are downloaded."""
    if method := quantisation(config):
        modules, extra = _LIBRARIES.get(method, ((), "quantised"))
        if missing := [module for module in ("accelerate", *modules) if not importlib.util.find_spec(module)]:
            raise UserError(f"{name} has {method} weights, which need {missing[0]}. Run: {install_command(extra)}")


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    hook = transformers.logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(hook)


def _refuse(location: Location, fault: str, names: Collection[str]) -> None:
    """transformers would go on, with random or unscaled numbers for such tensors."""
    if names:
        others = f" and {len(names) - 1} more tensors" if len(names) > 1 else ""
        raise UserError(f"{location} {fault} {min(names)}{others}.")
