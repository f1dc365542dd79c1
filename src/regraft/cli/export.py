from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from regraft.cli import options
from regraft.cli.output import print_json


def export(
    model: options.Model,
    out: Annotated[Path, Argument(help="The folder to write. For GGUF it may be a file, named *.gguf.")],
    format: Annotated[str, Option(metavar="apriel2|transformers|gguf", help="What will read it.")],
    dtype: Annotated[
        str | None,
        Option(help="Round the weights to float32, bfloat16, float16 or, for GGUF, q8_0. By default none is rounded."),
    ] = None,
    placement: options.Placement = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Write a checkpoint that runs without regraft."""

    from regraft.exporters.export import export
    from regraft.terminal import printable

    result = export(model, out, format, dtype=dtype, placement=placement, overwrite=overwrite)
    if as_json:
        print_json(result.to_json())
        return
    measured = "weight: {:.2g}" if result.kl is None else "float32 logit: {:.2g} (KL {:.2g})"
    print(printable(f"Wrote {result.path} as {result.model_type}."))
    print(f"Largest difference in a {measured.format(result.largest_difference, result.kl)}.")
    print("Run it with:", *map(printable, result.commands), sep="\n  ")
