from pathlib import Path
from typing import Annotated

from typer import Option

from regraft.cli import options
from regraft.cli.output import print_json


def search(
    model: options.Model,
    method: Annotated[str, Option(metavar="NAME", help="auto, loo, mmr, swap, window, supernet or uniform.")],
    out: Annotated[
        Path | None,
        Option("--out", metavar="OUT", help="The folder for surgery.yaml and scores.json.  [default: search-NAME]"),
    ] = None,
    mixer: Annotated[
        str | None, Option(metavar="KIND", help="window, gdn, kda or mamba.  [default: the method's own]")
    ] = None,
    layers: options.Layers = None,
    speedup: options.Speedup = None,
    context: options.Context = None,
    batch: options.Batch = None,
    target: options.Target = None,
    teacher: Annotated[
        str | None, Option("--teacher", metavar="TEACHER", help="The original, if MODEL is already a hybrid.")
    ] = None,
    data: options.Data = None,
    task: Annotated[
        str | None, Option(metavar="NAME[=PATH]", help="loo: rank by a multiple-choice task, such as mmlu, not by KL.")
    ] = None,
    steps: Annotated[
        int | None, Option(min=1, metavar="N", help="mmr: training steps for each layer.  [default: 100]")
    ] = None,
    config: Annotated[
        Path | None, Option(metavar="YAML", help="Further settings, with the keys of a recipe's search.")
    ] = None,
    seed: options.Seed = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Find which layers to convert, and write the surgery that does it."""
    from regraft.selection.search import search
    from regraft.terminal import printable

    out = out or Path(f"search-{method.lower()}")
    result = search(
        model,
        out,
        method=method,
        mixer=mixer,
        layers=layers,
        speedup=speedup,
        context=context,
        batch=batch,
        target=target,
        teacher=teacher,
        data=data or (),
        task=task,
        steps=steps,
        config=config,
        seed=seed or 0,
        overwrite=overwrite,
    )
    closing = f"Wrote {out / 'surgery.yaml'}, which `regraft convert -s` takes, and {out / 'scores.json'}."
    if as_json:
        print_json(result.to_json())
    else:
        print(printable(f"{result}\n{closing}"))
