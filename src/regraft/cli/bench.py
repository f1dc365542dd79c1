from pathlib import Path
from typing import Annotated

from typer import Option

from regraft.cli import options
from regraft.cli.output import print_json


def bench(
    model: options.Model,
    vs: Annotated[str | None, Option(metavar="TEACHER", help="The model to compare with.")] = None,
    batch: Annotated[
        list[int] | None, Option(metavar="B", help="Sequences decoded at once. Repeatable. [default: 1, 8]")
    ] = None,
    context: Annotated[
        list[int] | None, Option(metavar="T", help="Tokens in each. Repeatable. [default: 256, 2048]")
    ] = None,
    placement: options.Placement = None,
    plot: Annotated[Path | None, Option(help="Also draw the figures, in a .png, .svg or .pdf file.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure prefill and decode speed, and memory."""

    from regraft.evaluation.speed import comparison, display

    if plot is not None:
        display.check_plot_path(plot)
    result = comparison.bench(
        model, vs, batches=batch or comparison.BATCHES, contexts=context or comparison.CONTEXTS, placement=placement
    )
    if as_json:
        print_json(result)
    else:
        print(display.format_bench(result))
    if plot is not None:
        display.plot_bench(result).savefig(plot, dpi=150)
