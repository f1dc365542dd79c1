from typing import Annotated

from typer import Argument, Option


def inspect(
    model: Annotated[str, Argument(help="A model's folder or Hub id.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a model's layers, parameters, cache sizes and runtimes."""
    import json

    from regraft.exporters.inspect import inspect
    from regraft.terminal import printable

    inspection = inspect(model)
    print(json.dumps(inspection.to_json(), indent=2) if as_json else printable(str(inspection)))
