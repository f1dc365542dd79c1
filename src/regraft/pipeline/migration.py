"""Turns the work folder of a run that an earlier release stopped into today's journal. Safe to stop and repeat."""

import json
import re
import warnings
from itertools import groupby
from pathlib import Path

import torch

from regraft.errors import UserError
from regraft.execution.journal import TENSORS, Journal, remove_folder
from regraft.execution.ranks import on_first_rank
from regraft.training.state import POSITION, save_tensors

_PART = re.compile(r"model\.decoder\.blocks\.\d+\.\w+(\.mixers\.[^.]+)?|model\.\w+|lm_head")


def migrate(journal: Journal) -> None:
    try:
        on_first_rank(lambda: _migrate(journal))
    except ValueError as error:
        raise UserError(f"The stopped run is damaged ({error}). Delete {journal.folder} to start afresh.") from None


def _migrate(journal: Journal) -> None:
    for path in sorted(journal.folder.glob("generations.jsonl.rounds/*.jsonl")):
        journal.write(f"round-{int(path.stem)}", [json.loads(line) for line in path.read_bytes().splitlines()])
    for path in journal.folder.glob("*journal.json"):
        saved, step = json.loads(path.read_bytes()), path.name.removesuffix("journal.json").rstrip("-")
        entries = {key: value if key == "errors" else [value, 0, 0] for key, value in saved["entries"].items()}
        for key, value in (entries | {"effort": saved["effort"]}).items():
            (journal.within(f"{step}.searching") if step else journal).write(key, value)
        path.unlink()
    for checkpoint in sorted(journal.folder.rglob("checkpoint-*")):
        position = json.loads((checkpoint / "position.json").read_bytes())
        Journal(checkpoint.parent).write(POSITION, position | {"files": _unpack(checkpoint), "lone_tokens": False})
        remove_folder(checkpoint)


def _unpack(checkpoint: Path) -> dict[str, str]:
    """A `torch.distributed.checkpoint` of weights and optimiser state, as a file for each part."""
    import torch.distributed.checkpoint as dcp

    files, sizes = {}, dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    for part, names in groupby(sorted(sizes), lambda name: next(_PART.finditer(name))[0]):
        tensors = {name: torch.empty(sizes[name].size) for name in names}  # type: ignore[union-attr]
        with warnings.catch_warnings(action="ignore"):  # that there is only one process
            dcp.load(tensors, checkpoint_id=checkpoint, no_dist=True)
        files[part] = save_tensors(checkpoint.with_name(TENSORS), tensors)
    return files
