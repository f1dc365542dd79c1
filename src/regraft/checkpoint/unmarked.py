"""Recognises outputs that have no manifest: single files, and the folders of releases 95da5e3 and 9dcccf3.

Those releases wrote fixed names, and wrote a config's keys in an order of their own. transformers sorts the keys and
adds its version, so neither another's model nor a hybrid that the user has saved again is taken for theirs. The names
below describe those releases, and do not follow today's code.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from regraft.checkpoint.header import INDEX_FILE, WEIGHTS_FILE

PLOT_CREATOR = "Drawn by regraft bench --plot"
"""Goes into a plot's metadata."""

# The first keys of every GGUF that regraft has written. llama.cpp's converter and its quantiser order them otherwise.
_GGUF_OPENING = re.compile(
    rb"GGUF.{28}general\.architecture.{12}(\w+).{8}general\.file_type.{16}general\.quantization_version"
    rb".{16}\1\.block_count.{16}\1\.context_length.{16}\1\.embedding_length.{16}\1\.feed_forward_length",
    re.DOTALL,
)
_CONFIG_KEYS = re.compile(
    "(model_type format_version architectures auto_map"  # ours
    "|model_type architectures auto_map bos_token_id eos_token_id"  # Apriel 2's
    "|model_type architectures .* num_hidden_layers intermediate_size hidden_act rms_norm_eps"  # a stock class's
    ") .* dtype"
)
_SIDE_FILE = re.compile(
    r"(generation_config|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken|chat_template)\.json"
    r"|\w*processor_config\.json|tokenizer\.model(\.v\d+)?|(vocab|merges)\.txt|\w+\.tiktoken|chat_template\.jinja"
    r"|additional_chat_templates/\w+\.jinja|(LICEN[CS]E|NOTICE|USE_POLICY)[\w.-]*"
)
_SEARCH_FILE = re.compile(
    r"search/(outputs-\d+/)?"
    r"(([0-9a-f]{32}|settings|errors|margin-weight|scorers|scorer-tokens|head-outputs|outputs-\d+)\.json"
    r"|(scorers|head-outputs)/[0-9a-f]{16}\.safetensors)"
)
_STEP = re.compile(r"\d+-(supernet|\d+-of-\d+)")
_CARD = re.compile(
    r"---\n.*\n## How it was made\n.*\nIt trained on [\d,]+ tokens, and the teacher generated [\d,]+\.\n"
    r"(\nThis builds another point [^\n]*\n\n`+sh\n[^\n]*\n`+\n)?\n*",
    re.DOTALL,
)
_SECONDS_TO_FINISH = 1  # for the small files that were written last


def is_our_file(path: Path) -> bool:
    """Whether `path` is a GGUF export or a plot of `regraft bench`."""
    if not path.is_file():
        return False
    if path.suffix.lower() != ".gguf":
        return PLOT_CREATOR.encode() in path.read_bytes()
    with path.open("rb") as file:
        return _GGUF_OPENING.match(file.read(1024)) is not None


def recognised_files(folder: Path) -> list[Path]:
    """The files in `folder` that an early release wrote, less those that show signs of editing."""
    if _CONFIG_KEYS.fullmatch(" ".join(_json(folder / "config.json"))):
        return _checkpoint_files(folder)
    if {"method", "surgery"} <= _json(folder / "scores.json").keys():
        is_found = _text(folder / "surgery.yaml").startswith("# Found by the method ")
        return _unedited([folder / "scores.json"], [folder / "surgery.yaml"] if is_found else [])
    return [folder / "model.gguf"] if is_our_file(folder / "model.gguf") else []


def _checkpoint_files(folder: Path) -> list[Path]:
    shards = _json(folder / INDEX_FILE).get("weight_map")
    weights = [INDEX_FILE, *map(str, shards.values())] if isinstance(shards, dict) else [WEIGHTS_FILE]
    results = [path for path in folder.iterdir() if path.name in {*weights, "tokenizer.json"}]
    editable = [folder / "config.json", folder / "modeling_regraft.py", *_matching(folder, _SIDE_FILE)]
    editable += _matching(folder, _SEARCH_FILE)
    if {"format_version", "stages"} <= _json(folder / "training.json").keys():
        results.append(folder / "training.json")
        editable.append(folder / "metrics.jsonl")
    if {"recipe", "layer_map"} <= _json(folder / "report.json").keys():
        results.append(folder / "report.json")
    if '<p class="eyebrow">regraft report</p>' in _text(folder / "report.html"):
        results.append(folder / "report.html")
    if _CARD.fullmatch(_text(folder / "README.md")):
        editable.append(folder / "README.md")
    steps = [step for step in folder.glob("steps/*") if _STEP.fullmatch(step.name)]
    results += [path for step in steps for path in recognised_files(step)]
    return _unedited(results, editable)


def _unedited(results: list[Path], editable: list[Path]) -> list[Path]:
    """`results`, which people do not edit by hand, and those of `editable` that are no newer than the last of them."""
    results = [path for path in results if path.is_file()]
    finished = max((path.stat().st_mtime for path in results), default=0) + _SECONDS_TO_FINISH
    return results + [path for path in editable if path.is_file() and path.stat().st_mtime <= finished]


def _matching(folder: Path, pattern: re.Pattern[str]) -> Iterator[Path]:
    return (path for path in folder.rglob("*") if pattern.fullmatch(path.relative_to(folder).as_posix()))


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def _json(path: Path) -> dict[str, Any]:
    """The JSON object at `path`, or an empty one if anything else is there."""
    try:
        content = json.loads(_text(path))
    except ValueError:
        return {}
    return content if isinstance(content, dict) else {}
