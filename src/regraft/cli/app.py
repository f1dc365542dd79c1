"""The list of commands, and how their failures reach the user."""

import io
import os
import sys
from typing import Annotated

import typer

from regraft.cli.building import convert, distill, retrofit, search
from regraft.cli.forecasting import forecast
from regraft.cli.measuring import bench, eval
from regraft.cli.using import export, generate, inspect, preview
from regraft.errors import UserError, never_missing_interrupts
from regraft.version import __version__

app = typer.Typer(
    help="Turn a trained attention model into a faster hybrid that still answers like the original.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (retrofit, convert, inspect, preview, distill, search, eval, bench, forecast, generate, export):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"regraft {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model can write what the terminal's encoding cannot hold
    if os.environ.get("RANK", "0") != "0":  # under torchrun, every rank has the same results
        sys.stdout = io.StringIO()
    try:
        with never_missing_interrupts():
            app(prog_name="regraft")
    except (UserError, OSError) as error:
        from regraft.terminal import printable

        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
