"""A tokenizer as llama.cpp wants it: the tokens, and the name of one of the ways to split text that it has built in."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from regraft.errors import UserError

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_SIGNS_AND_SPACES = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"

# The steps of a byte-level pre-tokenizer, and llama.cpp's name for them.
SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_CONTRACTIONS + r"\p{N}{1,3}" + _SIGNS_AND_SPACES,): "llama-bpe",
    (_CONTRACTIONS + r"\p{N}" + _SIGNS_AND_SPACES,): "qwen2",
    (_CASED_WORDS + r"\p{N}" + _SIGNS_AND_SPACES.replace(r"[\r\n]*", r"[\r\n/]*"),): "tekken",
}


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    kinds: list[str]
    """For each token, the name of a `gguf.TokenType`."""
    splitter: str | None
    """None for SentencePiece, which merges by `scores` and splits nothing first."""
    scores: list[float]
    space_prefix: bool


def read_vocabulary(folder: Path, size: int) -> Vocabulary:
    """Read the tokenizer in `folder`, padded to the `size` rows of the embedding."""
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise UserError(f"GGUF holds the tokenizer, and {folder} has no tokenizer.json. Copy the teacher's into it.")
    try:
        return _vocabulary(json.loads(path.read_text(encoding="utf-8")), size)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a tokenizer that can be read ({error!r}).") from None


def _vocabulary(tokenizer: dict[str, Any], size: int) -> Vocabulary:
    model = tokenizer["model"]
    sentencepiece = bool(model.get("byte_fallback"))
    splitter = SPLITTERS.get(_steps(tokenizer["pre_tokenizer"]))
    if model["type"] != "BPE" or not (sentencepiece or splitter):
        raise UserError(
            "llama.cpp would split text differently from this model's tokenizer. GGUF export knows those of "
            "GPT-2, SmolLM, Llama, Mistral and Qwen. The other runtimes take any tokenizer."
        )

    entries = {
        index: (token, "BYTE" if sentencepiece and re.fullmatch("<0x[0-9A-F]{2}>", token) else "NORMAL")
        for token, index in model["vocab"].items()
    }
    for added in tokenizer["added_tokens"]:
        kind = "CONTROL" if added["special"] else "USER_DEFINED"
        entries[added["id"]] = (added["content"], "UNKNOWN" if added["content"] == model.get("unk_token") else kind)
    if max(entries) >= size:
        raise UserError(f"the tokenizer has {max(entries) + 1} tokens, and the model only {size}.")
    tokens, kinds = map(list, zip(*(entries.get(i, (f"[PAD{i}]", "UNUSED")) for i in range(size)), strict=True))

    # SentencePiece joins the pair that makes the best-scoring token, so a token scores by its earliest merge.
    made = ["".join(merge.split(" ") if isinstance(merge, str) else merge) for merge in model["merges"]]
    ranks = {token: rank for rank, token in reversed(list(enumerate(made)))}
    scores = [-float(ranks.get(token, len(made))) for token in tokens]
    preparation = json.dumps([tokenizer["normalizer"], tokenizer["pre_tokenizer"]])
    space_prefix = bool(re.search('"type": "Prepend"|"prepend_scheme": "(first|always)"', preparation))
    return Vocabulary(tokens, kinds, None if sentencepiece else splitter, scores, space_prefix)


def _steps(pre_tokenizer: dict[str, Any] | None) -> tuple[str, ...]:
    """The steps that split the text, in order. Each is a pattern or a name."""
    match pre_tokenizer:
        case {"type": "Sequence", "pretokenizers": steps}:
            return tuple(name for step in steps for name in _steps(step))
        case {"type": "Split", "pattern": {"Regex": pattern}}:
            return (pattern,)
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}:
            return ()
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ("ByteLevel",)
        case {"type": "Digits", "individual_digits": True}:
            return ("Digits",)
    return (str(pre_tokenizer),)
