"""Write a model in another format, and check it against its source before it appears."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from regraft.checkpoint.output import staged, staged_file
from regraft.checkpoint.reader import locate, stored_tensors
from regraft.errors import UserError, import_extra, suggest
from regraft.execution.opening import open_any
from regraft.exporters.configs import QWEN3_5, apriel2_config, stock_config
from regraft.exporters.obstacles import running
from regraft.exporters.overlay import write_overlay
from regraft.exporters.runtimes import require, serve_with_overlay
from regraft.exporters.stock_weights import stock_weights
from regraft.mixers.attention.spec import AttentionSpec
from regraft.plan.weight import Weight, cast
from regraft.schema import Record
from regraft.surgery.blueprint import Blueprint, ModelSource, as_blueprint, open_model
from regraft.surgery.overlay import Overlay
from regraft.terminal import say

_FLOATS = ("float32", "bfloat16", "float16")
_DTYPES = {"apriel2": _FLOATS, "transformers": _FLOATS, "gguf": (*_FLOATS, "q8_0"), "overlay": ("float32",)}
# The KL above which an export is broken.
_EXACT_KL = 1e-5
_NEARLY_EXACT_KL = 1e-3  # for Qwen3.5, whose cancelled q/k norms still vary a little
_ROUNDED_KL = 0.1


class Export(Record):
    path: str
    """The folder or, for GGUF, the file."""
    format: str
    model_type: str
    largest_difference: float
    """From the source: of a float32 logit or, for Apriel 2 and an overlay, of a weight."""
    kl: float | None
    """KL(source ‖ export), where logits were compared."""
    commands: list[str]
    """Shell commands that run it."""


def export(
    model: ModelSource,
    out: str | Path,
    format: str,
    *,
    dtype: str | None = None,
    placement: str | Sequence[str] | None = None,
    overwrite: bool = False,
) -> Export:
    """Write `model` to `out` in `format`: apriel2, transformers, gguf or overlay.

    Without a `dtype`, no weight is rounded below float32. `placement` picks a supernet's mixers.
    """
    format, dtype = format.lower(), dtype and dtype.lower()
    if format not in _DTYPES:
        raise UserError(f"unknown format '{format}'. {suggest(format, _DTYPES)}")
    if dtype is not None and dtype not in _DTYPES[format]:
        raise UserError(f"the {format} format has no dtype '{dtype}'. Choose from: {', '.join(_DTYPES[format])}.")
    if format == "overlay":
        return _to_overlay(model, Path(out).expanduser().absolute(), overwrite)
    source = as_blueprint(model)
    if placement is not None:
        source = source.apply({"extract": source.architecture.placement(placement)})
    require(source.architecture, format)
    if format != "apriel2" and source.architecture.is_supernet:
        say("This is a supernet, so its main mixers are exported. --placement picks others.")
        source = source.apply({"extract": source.architecture.main_placement})
    write = {"apriel2": _to_apriel2, "transformers": _to_transformers, "gguf": _to_gguf}[format]
    return write(source, Path(out).expanduser().absolute(), dtype, overwrite)


def _to_overlay(model: ModelSource, out: Path, overwrite: bool) -> Export:
    source = open_any(model)
    overlay = Overlay.of(source)
    if not isinstance(model, Blueprint):  # a folder's report knows the planned context
        overlay = Overlay.at(source.location)
    with staged(out, overwrite, source.inputs) as folder:
        write_overlay(source, overlay, folder)
        written = Overlay.read(folder)
        error = max(float(_distance(weight, written.weights[name])) for name, weight in overlay.weights.items())
    teacher = overlay.teacher.name or "TEACHER"
    return Export(
        path=str(out),
        format="overlay",
        model_type=overlay.teacher.model_type,
        largest_difference=error,
        kl=None,
        commands=[
            shlex.join(["regraft", "generate", teacher, "--overlay", str(out), "--chat"]),
            serve_with_overlay(teacher, str(out)),
        ],
    )


def _to_apriel2(source: Blueprint, out: Path, dtype: str | None, overwrite: bool) -> Export:
    if names := list(source.architecture.placements):
        say(f"Apriel 2 has no named placements, so these names are left out: {', '.join(names)}.")
    config = apriel2_config(source.architecture) | {"dtype": dtype or source.dtype}
    with staged(out, overwrite, source.inputs) as folder:
        _write_folder(folder, source, config, source.plan, dtype)
        written = open_model(folder)
        if written.architecture != source.architecture.model_copy(update={"placements": {}}):
            raise UserError("Apriel 2's config would describe another model, so nothing was written.")
        error = float(np.max([_distance(weight, written.plan[name]) for name, weight in source.plan.items()]))
        if error != 0 and dtype is None:
            raise UserError(f"the exported weights differ from the source's by {error:.2g}, so nothing was written.")
    settings = [f"pretrained.path={out}", f"pretrained.format={config['model_type']}"]
    command = shlex.join(["fast-llm", "train", "gpt", "--config", "train.yaml", *settings])
    return Export(
        path=str(out),
        format="apriel2",
        model_type=config["model_type"],
        largest_difference=error,
        kl=None,
        commands=[command],
    )


def _to_transformers(source: Blueprint, out: Path, dtype: str | None, overwrite: bool) -> Export:
    config = stock_config(source.architecture) | {"dtype": dtype or source.dtype}
    with staged(out, overwrite, source.inputs) as folder:
        _write_folder(folder, source, config, stock_weights(source, config), dtype)
        from regraft.exporters import comparison  # imports torch, which a refusal should not wait for
        from regraft.model.tokenizer import load_tokenizer

        if (folder / "tokenizer.json").is_file():
            # Some stock types read this file as it stands, where the source's class rebuilds parts of it.
            rebuilt = load_tokenizer(source, whole=True).backend_tokenizer.to_str(pretty=True)
            (folder / "tokenizer.json").write_text(rebuilt, encoding="utf-8")
        comparison.check_tokenizer(source, folder)
        written = stored_tensors(locate(folder))
        error, kl = _checked(source, config, lambda name: written[name].read(), dtype)
    # vLLM's GDN has no float32, and on a CPU it has only bfloat16.
    vllm_dtype = ["--dtype", "bfloat16"] if "linear_attention" in config.get("layer_types", ()) else []
    commands = [["transformers", "serve", str(out)], ["vllm", "serve", str(out), *vllm_dtype]]
    return Export(
        path=str(out),
        format="transformers",
        model_type=config["model_type"],
        largest_difference=error,
        kl=kl,
        commands=[shlex.join(words) for words in commands],
    )


def _to_gguf(source: Blueprint, out: Path, dtype: str | None, overwrite: bool) -> Export:
    import_extra("gguf", "gguf", "Writing GGUF")
    from regraft.exporters.gguf_file import GgufModel

    config = stock_config(source.architecture, for_gguf=True) | {"dtype": source.dtype}
    attention = next(iter(running(source.architecture, AttentionSpec).values()))
    weights = stock_weights(source, config, for_gguf=True)
    model = GgufModel(config, weights, attention.rotary, dtype)
    file = out if out.suffix.lower() == ".gguf" else out / "model.gguf"
    with staged_file(out, overwrite) if file == out else staged(out, overwrite, source.inputs) as new:
        written = new if file == out else new / file.name
        _check_range(weights, dtype)
        model.write(written, source)
        error, kl = _checked(source, config, model.reader(written), dtype)
    command = shlex.join(["llama-server", "--model", str(file)])
    return Export(
        path=str(file), format="gguf", model_type=model.model_type, largest_difference=error, kl=kl, commands=[command]
    )


def _write_folder(
    folder: Path, source: Blueprint, config: Mapping[str, Any], weights: Mapping[str, Weight], dtype: str | None
) -> None:
    _check_range(weights, dtype)
    plan = {name: cast(weight, dtype or weight.dtype) for name, weight in weights.items()}
    replace(source, plan=plan).write_into(folder, config=config)


def _check_range(weights: Mapping[str, Weight], dtype: str | None) -> None:
    if dtype != "float16":
        return
    for name, weight in weights.items():
        if np.abs(weight.read().astype(np.float32)).max() > np.finfo(np.float16).max:
            raise UserError(f"{name} has values too large for float16. Use --dtype bfloat16.")


def _checked(
    source: Blueprint, config: Mapping[str, Any], read: Callable[[str], np.ndarray], dtype: str | None
) -> tuple[float, float]:
    """Refuse an export whose logits are not its source's. Return the largest difference and the KL."""
    from regraft.exporters.comparison import compare_logits

    say("Checking the export against its source.")
    error, kl = compare_logits(source, config, read)
    limit, advice = _NEARLY_EXACT_KL if config["model_type"] == QWEN3_5 else _EXACT_KL, ""
    if dtype not in (None, "float32"):
        limit, advice = _ROUNDED_KL, " Try a wider --dtype."
    if not kl <= limit:
        raise UserError(
            f"the export's logits differ from the source's by up to {error:.2g} (KL {kl:.2g}), so nothing was "
            f"written.{advice}"
        )
    return error, kl


def _distance(first: Weight, second: Weight) -> float:
    return np.abs(first.read().astype(np.float32) - second.read().astype(np.float32)).max()
