"""A tokenizer's files, made to mean the same beside any config.json.

transformers picks a tokenizer's class partly by `model_type`, and some classes rebuild what tokenizer.json says. Since
`convert` does not import transformers, its rule is restated here, and a test holds the two together.
"""

import re
from pathlib import Path
from typing import Any

from regraft.checkpoint.location import read_json
from regraft.checkpoint.writer import write_json
from regraft.errors import UserError

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
TOKENIZER_FILES = (
    "tokenizer*.json",
    "tokenizer.model*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tekken.json",
    "*.tiktoken",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)

_PLAIN = "PreTrainedTokenizerFast"  # reads tokenizer.json as it stands
# For these model types, transformers ignores the class that the files name.
_IMPOSED = {"qwen2": "Qwen2Tokenizer"} | dict.fromkeys(
    "granite granitemoehybrid llava ministral ministral3 mistral mistral3 mixtral olmo2 phi3 pixtral".split(),  # noqa: SIM905
    _PLAIN,
)
# For these, it has a class to use if the files name none.
_DEFAULT = {
    "qwen3": "Qwen2Tokenizer",
    "qwen3_moe": "Qwen2Tokenizer",
    "gemma3": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
}
# mistral-common assumes these settings, so no file states them.
_TEKKEN = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>", "add_bos_token": True}


def vocabulary_file(folder: Path) -> Path | None:
    return next((folder / name for name in VOCABULARY_FILES if (folder / name).is_file()), None)


def implied_settings(folder: Path) -> dict[str, Any]:
    """Return the settings that are only in files which AutoTokenizer does not read."""
    settings, vocabulary = _settings(folder / "tokenizer_config.json"), vocabulary_file(folder)
    implied = dict(_TEKKEN) if vocabulary and vocabulary.name == "tekken.json" else {}
    path = folder / "chat_template.json"
    if path.is_file() and not (folder / "chat_template.jinja").is_file():
        implied["chat_template"] = read_json(path).get("chat_template")
        if not isinstance(implied["chat_template"], str):
            raise UserError(f"{path} should have the template's text under the key chat_template.")
    return {key: value for key, value in implied.items() if settings.get(key) is None}


def pin_tokenizer(source: Path, copy: Path) -> None:
    """Complete the tokenizer_config.json in `copy`, so that it gives the ids and the chats that `source` does."""
    if not (vocabulary_file(source) and vocabulary_file(copy)):
        return
    settings, config = _settings(source / "tokenizer_config.json"), _settings(source / "config.json")
    changes, named = implied_settings(source), settings.get("tokenizer_class")
    if not settings.get("auto_map"):  # with an auto_map, transformers ignores the model_type
        model_type = config.get("model_type", "")
        used = _IMPOSED.get(model_type) or named or config.get("tokenizer_class") or _DEFAULT.get(model_type, _PLAIN)
        if used in ("LlamaTokenizer", "LlamaTokenizerFast") and _is_byte_level(source / "tokenizer.json"):
            used = _PLAIN
        if used != named:
            changes["tokenizer_class"] = used
    if changes:
        write_json(copy / "tokenizer_config.json", settings | changes)


def _is_byte_level(path: Path) -> bool:
    """Search the file's bytes, since parsing it would take more memory than converting the weights does."""
    return path.is_file() and re.search(rb'"type"\s*:\s*"ByteLevel"', path.read_bytes()) is not None


def _settings(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
