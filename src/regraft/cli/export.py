from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def export(
    model: Annotated[str, Argument(help="A folder or a Hub id.")],
    out: Annotated[Path, Argument(help="The folder to write. For GGUF it may be a file, named *.gguf.")],
    format: Annotated[str, Option(metavar="apriel2|transformers|gguf", help="What will read it.")],
    dtype: Annotated[
        str | None,
        Option(help="Round the weights to float32, bfloat16, float16 or, for GGUF, q8_0. By default none is rounded."),
    ] = None,
    placement: Annotated[str | None, Option(help="Which of a supernet's placements, or mixers, to export.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace OUT if it exists.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Write a checkpoint that runs without regraft."""
    import dataclasses
    import json

    from regraft.exporters.export import export
    from regraft.terminal import printable

    result = export(model, out, format, dtype=dtype, placement=placement, overwrite=overwrite)
    if as_json:
        print(json.dumps(dataclasses.asdict(result), indent=2))
        return
    measured = "weight: {:.2g}" if result.kl is None else "float32 logit: {:.2g} (KL {:.2g})"
    print(printable(f"Wrote {result.path} as {result.model_type}."))
    print(f"Largest error in a {measured.format(result.error, result.kl)}.")
    print("Run it with:", *map(printable, result.commands), sep="\n  ")
