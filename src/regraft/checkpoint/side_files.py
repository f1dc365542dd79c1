"""The files that travel with the weights: tokenizer, generation config, processors and licence."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from regraft.checkpoint.location import read_json
from regraft.checkpoint.tokenizer_files import TOKENIZER_FILES, pin_tokenizer
from regraft.checkpoint.writer import write_json
from regraft.schema import Count, Positive, parse_config

GENERATION_CONFIG = "generation_config.json"
LICENCE_FILES = ("LICEN[CS]E*", "NOTICE*", "USE_POLICY*")
USED_QUESTIONS = "used_questions.json"
OTHER_FILES = (GENERATION_CONFIG, USED_QUESTIONS, "*processor_config.json", *LICENCE_FILES)
SIDE_FILES = (*TOKENIZER_FILES, *OTHER_FILES)
# AutoGPTQ, AutoAWQ and ModelOpt describe their quantisation in these, and some servers read it there.
QUANTISATION_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
REPORT = "report.json"

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# The settings that config.json held before there was a generation config. Old configs spell out these defaults.
_GENERATION_DEFAULTS = {
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": 0.0,
    "typical_p": 1.0,
    "num_beams": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": None,
    "suppress_tokens": None,
    "max_length": 20,
    "max_new_tokens": None,
}
# transformers saves the arguments that it was called with: paths on that machine, and sometimes a Hub token.
# An auto_map names code, which is not copied, or which trust_remote_code=True would fetch from another repository.
_NOT_COPIED = re.compile(r"\w*_(path|file|dir)|token|use_auth_token|auto_map")

_SHIM = '''"""Lets transformers load this checkpoint with trust_remote_code=True. The model lives in regraft."""

try:
    from regraft.model import RegraftConfig, RegraftForCausalLM
except ModuleNotFoundError as error:
    if error.name != "regraft":
        raise
    raise ImportError("This model needs regraft. In a clone of its repository, run: pip install .") from error

__all__ = ["RegraftConfig", "RegraftForCausalLM"]
'''


class _GenerationConfig(BaseModel, extra="allow", allow_inf_nan=False, defer_build=True):
    """The types of the settings that regraft's decoding reads. transformers checks none of them."""

    eos_token_id: int | list[int] | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: Positive | None = None
    no_repeat_ngram_size: Count | None = None


def copy_side_files(source: Path, folder: Path, patterns: Iterable[str] = SIDE_FILES, same_class: bool = False) -> None:
    """Copy the side files into `folder`, leaving out code and any setting that names a local path.

    Unless `folder` is for the `same_class` as `source`, the tokenizer is pinned to what that class made of it.
    """
    for pattern in patterns:
        for path in source.glob(pattern):
            if path.is_file() and path.suffix != ".py":
                copy = folder / path.relative_to(source)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)
    if not same_class:
        pin_tokenizer(source, folder)
    if not (folder / GENERATION_CONFIG).is_file() and (settings := read_generation_config(source)):
        write_json(folder / GENERATION_CONFIG, settings)
    configs = ("tokenizer_config.json", GENERATION_CONFIG, "*processor_config.json")
    for path in (path for pattern in configs for path in folder.glob(pattern)):
        settings = read_json(path)
        if (portable := without_local_settings(settings)) != settings:
            write_json(path, portable)


def read_generation_config(folder: Path) -> dict[str, Any]:
    """Return a model's generation settings. As in transformers, config.json has them if there is no file for them."""
    path = folder / GENERATION_CONFIG
    if path.is_file():
        return parse_config(_GenerationConfig, read_json(path), str(path)).model_dump(exclude_unset=True)
    if not (folder / "config.json").is_file():
        return {}
    config = read_json(folder / "config.json")
    settings = {}
    for section in (config.get("text_config") or {}, config):
        for key, default in _GENERATION_DEFAULTS.items():
            if section.get(key) not in (None, default):
                settings[key] = section[key]
        settings |= {key: section[key] for key in TOKEN_IDS if section.get(key) is not None}
    return settings


def write_shim(folder: Path) -> None:
    (folder / "modeling_regraft.py").write_text(_SHIM)


def without_local_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings without the keys in `_NOT_COPIED`, at any depth. Tables of tokens are left as they are."""
    return {
        key: without_local_settings(value) if isinstance(value, dict) and "tokens" not in key else value
        for key, value in settings.items()
        if isinstance(value, int | float) or not _NOT_COPIED.fullmatch(key)  # a rate can be named `drop_path`
    }
