from regraft.cli import options
from regraft.cli.output import print_json


def inspect(
    model: options.Model,
    as_json: options.AsJson = False,
) -> None:
    """Show a model's layers, parameters, cache sizes and runtimes."""

    from regraft.exporters.inspect import inspect
    from regraft.terminal import printable

    inspection = inspect(model)
    if as_json:
        print_json(inspection.to_json())
    else:
        print(printable(str(inspection)))
