"""A model's shapes without its weights, for a forecast or a preview."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from regraft.checkpoint.adapter import ADAPTER_WEIGHTS, locate_base, read_adapter
from regraft.checkpoint.location import Folder, Location, Unreachable, read_json
from regraft.checkpoint.reader import has_weights, locate, stored_tensors
from regraft.checkpoint.side_files import QUANTISATION_FILES
from regraft.errors import UserError
from regraft.plan.initialiser import filled
from regraft.plan.weight import RAW_DTYPES
from regraft.surgery.blueprint import Blueprint
from regraft.surgery.source import described, read_config, read_source


def outline(source: str | Path) -> Blueprint:
    """Return the model in a folder, a Hub id or a config.json. Weights that are not in a folder here are zeros.

    It is checked as `open_model` checks it. If the weights' headers are not at hand, only its configs are checked.
    """
    location = locate_config(source)
    adapter = read_adapter(location)
    base = locate_base(location, adapter) if adapter else location
    if not isinstance(base, Folder) or has_weights(base):
        with suppress(Unreachable):  # offline, a cached config still gives a forecast
            model = Blueprint(*read_source(location, None))
            if all(isinstance(each, Folder) for each in (location, base)):
                return model
            return replace(model, plan={name: filled(each.shape, each.dtype, 0.0) for name, each in model.plan.items()})
    elif adapter and isinstance(location, Folder) and has_weights(location, "adapter_model"):
        stored_tensors(location, ADAPTER_WEIGHTS)
    return _from_config(location, base)


def locate_config(source: str | Path) -> Location:
    path = Path(source).expanduser()
    return locate(path.parent if path.name == "config.json" and path.is_file() else source)


def _from_config(location: Location, base: Location) -> Blueprint:
    config, format = read_config(base, None)
    if format == "apriel2":  # its configs leave out what only the names of its tensors show
        return Blueprint(*read_source(location, None))
    architecture = described(config, {}, format, base)
    if isinstance(base, Folder):
        _refuse_quantised(base)
    stated = (each.get(key) for each in (config, config.get("text_config") or {}) for key in ("dtype", "torch_dtype"))
    dtype = next((name for name in stated if isinstance(name, str) and name in RAW_DTYPES), "bfloat16")
    plan = {name: filled(shape, dtype, 0.0) for name, shape in architecture.shapes().items()}
    return Blueprint(architecture, plan, location)


def _refuse_quantised(folder: Folder) -> None:
    for path in filter(None, map(folder.file, QUANTISATION_FILES)):
        modelopt = read_json(path).get("quantization")
        only_kv_cache = isinstance(modelopt, dict) and not modelopt.get("quant_algo")
        if not only_kv_cache:
            raise UserError(
                f"{folder} has {path.name}, but its config.json has no quantization_config, "
                "so transformers cannot read its quantised weights."
            )
