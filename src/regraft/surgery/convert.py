"""`regraft convert`."""

from collections.abc import Sequence
from pathlib import Path

from regraft.checkpoint.output import check_output
from regraft.checkpoint.writer import MAX_SHARD_SIZE
from regraft.surgery.blueprint import Blueprint, Surgery, as_document, open_model


def convert(
    source: str | Path,
    out: str | Path,
    surgeries: Sequence[Surgery] | Surgery = (),
    *,
    source_format: str | None = None,
    seed: int = 0,
    max_shard_size: int = MAX_SHARD_SIZE,
    overwrite: bool = False,
    dry_run: bool = False,
) -> Blueprint:
    """Apply `surgeries` (mappings or YAML files) to `source` in order, and write the result to the folder `out`.

    A dry run makes the same checks, but reads no weights and writes nothing; `out` may then exist.
    """
    if isinstance(surgeries, str) or not isinstance(surgeries, Sequence):
        surgeries = [surgeries]
    files = [surgery for surgery in surgeries if isinstance(surgery, str | Path)]
    check_output(out, overwrite or dry_run, [source, *files])
    documents = [as_document(surgery) for surgery in surgeries]
    blueprint = open_model(source, source_format)
    for document in documents:
        blueprint = blueprint.apply(document, seed)
    if not dry_run:
        blueprint.write(out, overwrite, max_shard_size)
    return blueprint
