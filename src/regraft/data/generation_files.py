"""Files of the teacher's generations. One that outlives its run says on each line what it was made from."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from regraft.checkpoint.output import write_whole
from regraft.data.documents import BadRow
from regraft.data.fields import normal_fields
from regraft.data.readers.json_rows import JsonLines
from regraft.data.readers.rows import all_rows
from regraft.data.sources import Sources, as_sources, fingerprint
from regraft.errors import UserError
from regraft.model.tokenizer import tokenizer_fingerprint
from regraft.surgery.blueprint import Blueprint
from regraft.terminal import say_once

Generation = dict[str, Any]
"""One line: `messages` or `text`, with `tokens`, `finish_reason` and perhaps `origin`."""

_MISMATCHES = {
    "teacher": "by another teacher",
    "tokenizer": "with another tokenizer, chat template or template option",
    "prompts": "for other prompts than the data has",
}


def origin_of(teacher: Blueprint, tokenizer: PreTrainedTokenizerBase, data: Sources) -> dict[str, str]:
    """Digests of the content of the teacher, of its tokenizer, and of the sources of prompts in `data`."""
    asked = [source for source in as_sources(data) if source.open().holds_prompts]
    contents = fingerprint(asked)
    prompts = sorted(json.dumps([contents[each.path], each.columns], sort_keys=True) for each in asked)
    return {
        "teacher": teacher.fingerprint(),
        "tokenizer": tokenizer_fingerprint(tokenizer),
        "prompts": hashlib.sha256("".join(prompts).encode()).hexdigest()[:16],
    }


def can_reuse(path: Path, origin: dict[str, str]) -> bool:
    """Whether `path` holds generations of this origin. Those of another origin, and any other file, are refused."""
    if not path.exists():
        return False
    found = [row.get("origin") for row in read_generations(path)]
    for name, mismatch in _MISMATCHES.items():
        if any(isinstance(each, dict) and each.get(name) != origin[name] for each in found):
            raise UserError(
                f"{path} was written {mismatch}. Choose another `generated.path`. "
                "To train on that file anyway, give it to --data."
            )
    if all(isinstance(each, dict) for each in found):
        return True
    say_once(
        f"{path} does not say which teacher wrote it, so it is left as it is and the teacher writes afresh. "
        "To train on that file, give it to --data. To keep the new text, choose another `generated.path`."
    )
    return False


def read_generations(path: Path) -> list[Generation]:
    refusal = UserError(f"{path} exists, but does not hold a teacher's generations. Choose another path.")
    try:
        rows = [normal_fields(row.value()) for row in all_rows(JsonLines(path))] if path.is_file() else []
    except BadRow as error:
        raise refusal from error
    if not rows or not all(isinstance(row.get("tokens"), int) for row in rows):
        raise refusal
    return rows


def write_rows(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    write_whole(path, "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows))
